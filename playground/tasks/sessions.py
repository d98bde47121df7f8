"""Sessions: texts whose model states are kept between commands, and the tasks that use them.

A session's options change as its commands arrive; its text changes as they run, in that order.
"""

from typing import Any

from msgspec import json
from msgspec.structs import replace

from playground.engine.job import Job, Work
from playground.engine.tokenized_text import TokenizedText
from playground.models.registry import ModelRegistry
from playground.protocol.errors import BadRequest
from playground.protocol.options import (
    FillOptions,
    GenerateOptions,
    Request,
    Sampling,
    StepOptions,
    Trait,
    get_option_names,
    get_option_traits,
)
from playground.protocol.parsing import merge_options, parse_options
from playground.protocol.replies import Filled, Generated, SavedSession, Stepped
from playground.tasks import memory
from playground.tasks.ensembles import create_ensemble
from playground.tasks.fill import Fill
from playground.tasks.generate import Generate
from playground.tasks.generation_loop import Settings
from playground.tasks.task import Fields, Task

_DEFAULT_ALTERNATIVES = 10  # The default `alternatives` of the `step` command.


class Session:
    def __init__(self, name: str, options: GenerateOptions, context: TokenizedText) -> None:
        self.name, self.options, self.context = name, options, context

    def resolve_options(self, fields: Fields) -> GenerateOptions:
        options = merge_options(self.options, fields)
        if options.samples > 1:
            raise BadRequest.for_option(
                "samples", "a session is one text. Fork it to write several."
            )
        return options

    def set_options(self, registry: ModelRegistry, fields: Fields) -> None:
        if "prompt" in fields:
            raise BadRequest.for_option("prompt", "to add text to a session, use step.")
        options = self.resolve_options(fields)
        Settings.from_options(registry.limits, options, create_ensemble(registry, options))
        self.options = replace(options, id=None)

    def get_sampling_options(self) -> dict[str, Any]:
        """Return the sampling options that persist between commands."""
        names, transient = get_option_traits(Sampling), get_option_names(Trait.TRANSIENT)
        return {name: getattr(self.options, name) for name in names if name not in transient}

    def estimate_bytes(self) -> int:
        """Estimate the bytes retained between commands, including deselected models' states."""
        text_bytes = memory.estimate_text_bytes(len(self.context.text), len(self.context.ids))
        state_bytes = self.context.count_state_bytes()
        return memory.estimate_request_bytes(self.options) + text_bytes + state_bytes


class Start(Task[GenerateOptions]):
    def __init__(self, registry: ModelRegistry, name: str, fields: Fields) -> None:
        super().__init__(registry, options := parse_options(GenerateOptions, fields))
        registry.limits.check("prompt", len(options.prompt), param="prompt")
        self._ensemble = create_ensemble(registry, options)
        Settings.from_options(registry.limits, options, self._ensemble)
        context = self._ensemble.create_context(options.prompt, options.heal)
        self.session = Session(name, replace(options, id=None, prompt="", heal=False), context)
        self.session.resolve_options({})
        self.charge_memory(memory.estimate_sequence_bytes(self._ensemble, context))

    def run(self, job: Job) -> Work[dict[str, Any]]:
        yield from self._ensemble.prefill(job, self.session.context)
        return {"session": self.session.name}


class Fork(Task[Request]):
    def __init__(self, registry: ModelRegistry, name: str, parent: Session, fields: Fields) -> None:
        super().__init__(registry, parse_options(Request, fields))
        self._parent, self.session = parent, Session(name, parent.options, parent.context)
        self.charge_memory(parent.estimate_bytes())

    def run(self, job: Job) -> Work[dict[str, Any]]:
        self.session.context = self._parent.context  # Queued commands may have extended the text.
        yield from ()
        return {"session": self.session.name}


class Get(Task[Request]):
    def __init__(self, registry: ModelRegistry, session: Session, fields: Fields) -> None:
        super().__init__(registry, parse_options(Request, fields))
        self._session = session
        self._sampling = json.decode(json.encode(session.get_sampling_options()))
        self.charge_memory(memory.estimate_text_bytes(len(session.context.text), 0))

    def run(self, job: Job) -> Work[SavedSession]:
        yield from ()
        context = self._session.context
        text = context.text + context.decoder.create_continuation().flush()
        return SavedSession(self._session.name, text, self._sampling)


class Step(Task[StepOptions]):
    def __init__(self, registry: ModelRegistry, session: Session, fields: Fields) -> None:
        super().__init__(registry, options := parse_options(StepOptions, fields))
        if options.text is not None and options.token_id is not None:
            raise BadRequest.for_option("token_id", "give text or a token, not both.")
        alternatives = session.options.alternatives or _DEFAULT_ALTERNATIVES
        alternatives = alternatives if options.alternatives is None else options.alternatives
        self._session = session
        self._ensemble = create_ensemble(
            registry, replace(session.options, alternatives=alternatives)
        )
        vocab_size = len(self._ensemble.primary_model.tokenizer.pieces)
        if (options.token_id or 0) >= vocab_size:
            raise BadRequest.for_option("token_id", f"the last token id is {vocab_size - 1}.")
        text = options.text or ""
        sequence_bytes = memory.estimate_sequence_bytes(self._ensemble, session.context, 2, 1, text)
        self.charge_memory(sequence_bytes, memory.estimate_record_bytes(self._ensemble, 1))

    def run(self, job: Job) -> Work[Stepped]:
        options, ensemble = self.options, self._ensemble
        context = previous = yield from ensemble.retokenize_context(job, self._session.context)
        self.registry.limits.check("prompt", len(previous.text) + len(options.text or ""))
        if options.text:
            context = yield from previous.with_text_async(job, options.text)
        elif options.token_id is not None:
            healing_ids = previous.decoder.allowed_ids
            if healing_ids is not None and options.token_id not in healing_ids:
                # `token_id` does not match the text that healing removed, so restore that text.
                context = yield from previous.with_text_async(job, "")
            decoder = context.decoder.create_continuation()
            context = context.with_tokens(
                [options.token_id], decoder.push(options.token_id), decoder
            )
        sequence = yield from ensemble.prefill(job, context)
        # The target id 0 is arbitrary, since only the alternatives are read.
        logprob_tables = yield from ensemble.score(job, [sequence], [0])
        context.retain_states(sequence.list_states())
        self._session.context = context
        next_tokens = ensemble.build_next_tokens(logprob_tables[0, 0], context.decoder)
        added = context.text[len(previous.text) :]
        return Stepped(
            self._session.name, added, next_tokens, ensemble.exceeds_window(len(context.ids))
        )


class Continue(Generate):
    """`generate` in a session. A prompt is added to the text first."""

    def __init__(self, registry: ModelRegistry, session: Session, fields: Fields) -> None:
        super().__init__(registry, session.resolve_options(fields), session.context)
        self._session = session
        self._charge_generation(self.settings, self.options.prompt)

    def run(self, job: Job) -> Work[Generated]:
        options, ensemble = self.options, self.settings.ensemble
        self.context = yield from ensemble.retokenize_context(job, self._session.context)
        self.registry.limits.check("prompt", len(self.context.text) + len(options.prompt))
        # A constraint needs a text that does not end inside a character or a fastai repeat.
        if options.prompt or options.heal or options.is_constrained:
            self.context = yield from self.context.with_text_async(
                job, options.prompt, options.heal
            )
        loop = yield from self.run_loop(job)
        self._session.context = loop.completions[0].extend_context(loop.context)
        return self.build_reply(job, loop)


class FillSession(Fill):
    """`fill` in a session. The filled template is added to the text."""

    def __init__(self, registry: ModelRegistry, session: Session, fields: Fields) -> None:
        options = parse_options(FillOptions, {**session.get_sampling_options(), **fields})
        super().__init__(registry, options, session.context)
        self._session = session

    def run(self, job: Job) -> Work[Filled]:
        self.context = self._session.context  # Queued commands may have extended the text.
        self.registry.limits.check("prompt", len(self.context.text) + len(self.options.template))
        filled = yield from super().run(job)
        self._session.context = self.context
        return filled
