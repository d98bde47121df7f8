"""Fills the ${name} slots of a template sequentially."""

import functools
import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from playground.engine.job import Interrupted, Job, Work
from playground.engine.prefix_cache import count_common_prefix
from playground.engine.tokenized_text import (
    TokenizedText,
    encode_continuation,
    truncate_continuation,
)
from playground.models.registry import ModelRegistry
from playground.protocol.errors import BadRequest, TooLarge, attribute_errors_to
from playground.protocol.events import Tokens
from playground.protocol.options import (
    FillOptions,
    Sampling,
    SlotOptions,
    Trait,
    get_option_names,
    get_option_traits,
)
from playground.protocol.parsing import parse_options
from playground.protocol.replies import Filled, Token
from playground.sampling.bans import contains_phrase
from playground.sampling.layout import LOGPROB
from playground.tasks import memory
from playground.tasks.completion import Completion
from playground.tasks.ensembles import create_ensemble
from playground.tasks.generation_loop import GenerationLoop, Settings, resolve_seed
from playground.tasks.task import Task
from playground.tokenization.normalization import ends_in_space
from playground.tokenization.tokenizer import Tokenizer

_SLOT = re.compile(r"(?<!\$)\$\{([^\W\d]\w*)\}")
_MAX_BANS = 8  # The maximum number of distinct `ban` lists, since each compiles a `BanMatcher`.
# The maximum number of markers, spaces or partial characters before a slot's visible text.
_MAX_BLANK_TOKENS = 3


class Fill(Task[FillOptions]):
    def __init__(
        self, registry: ModelRegistry, options: FillOptions, context: TokenizedText | None = None
    ) -> None:
        """`context` precedes the template, and is extended as the template is filled."""
        super().__init__(registry, options)
        limits = registry.limits
        limits.check("prompt", len(options.template), param="template")
        parts = _SLOT.split(options.template, maxsplit=limits.slots + 1)
        limits.check("slots", len(parts) // 2)
        self._names, self._fixed_texts = parts[1::2], [_unescape_text(part) for part in parts[::2]]
        for name in options.slots.keys() - self._names:
            raise BadRequest.for_option("slots", f"the template has no slot {name[:80]!r}.")
        self._seed = resolve_seed(options)
        settings = Settings.from_options(limits, options, create_ensemble(registry, options))
        self.context = context or settings.ensemble.create_context("")
        self._slots: dict[str, SlotOptions] = {}
        self._settings: dict[str, Settings] = {}
        self._unique_names = list(dict.fromkeys(self._names))
        # Usage summed over all slots, keyed by limit name.
        self._totals = Counter(prompt=len(options.template))
        self._bans: set[tuple[str, ...]] = set()
        self._schemas: set[str] = set()
        # Estimated bytes per allocation. Slots that share an allocation use the same key.
        self._allocations: Counter[object] = Counter()
        self._charge_slot(settings, 0)

    @property
    def is_prepared(self) -> bool:
        return len(self._settings) == len(self._unique_names)

    def prepare_step(self) -> None:
        """Validate the next slot or, once all slots are valid, build the next slot's sampler."""
        if len(self._slots) < len(self._unique_names):
            self._validate_slot(self._unique_names[len(self._slots)])
            return
        name = self._unique_names[len(self._settings)]
        slot, following = self._slots[name], self._fixed_texts[self._names.index(name) + 1]
        with attribute_errors_to("slots"):
            ensemble = create_ensemble(self.registry, slot)
            settings = Settings.from_options(self.registry.limits, slot, ensemble, following)
        choices = [
            choice for choice in slot.choices or () if not contains_phrase(choice, *slot.banned)
        ]
        if slot.choices and not choices:
            raise BadRequest(f"In slots, {name}: `ban` leaves none of the choices.", "slots")
        self._slots[name] = slot = msgspec.structs.replace(slot, choices=choices or None)
        if not slot.is_constrained:
            slot = msgspec.structs.replace(slot, stop=[*slot.stops, "\n"])
        self._settings[name] = settings._replace(options=slot)
        self._allocations |= Counter(memory.get_table_allocations(settings))
        self._charge_slot(settings, slot.n or self.registry.limits.n)

    def _charge_slot(self, settings: Settings, max_tokens: int) -> None:
        """Add one slot's sampling memory and model states to `memory_bytes`."""
        ensemble, token_count = settings.ensemble, self._totals["tokens"]
        networks = frozenset(model.network for model in ensemble.models)
        text = "".join(self._fixed_texts)
        state_bytes = memory.estimate_sequence_bytes(ensemble, self.context, 2, token_count, text)
        sampling_bytes = memory.estimate_sampling_bytes(settings, 1, max_tokens)
        # `|=` keeps the maximum for each key.
        self._allocations |= Counter({networks: state_bytes, "sampling": sampling_bytes})
        self.charge_memory(self._allocations.total())
        self.output_bytes = token_count * memory.BYTES_PER_TOKEN

    def _validate_slot(self, name: str) -> None:
        limits, slot = self.registry.limits, self._parse_slot_options(name)
        choices = slot.choices or []
        self._schemas.add(json.dumps(slot.json_schema, ensure_ascii=False))
        self._totals["schema"] = sum(map(len, self._schemas))
        self._totals.update(
            tokens=slot.n or limits.n, choices=len(choices), prompt=sum(map(len, choices))
        )
        for limit, total in self._totals.items():
            limits.check(limit, total, param="slots")
        self._bans.add(tuple(slot.banned))
        if len(self._bans) > _MAX_BANS:
            raise TooLarge.for_option("slots", f"they may have {_MAX_BANS} different bans in all.")
        self._slots[name] = slot

    def run(self, job: Job) -> Work[Filled]:
        filled = Filled("", {}, "stop", self._seed)
        job.set_timeout(self.options.timeout)
        try:
            yield from self._append_text(job, filled, "", None, 0)
            for index, name in enumerate(self._names):
                yield None
                value = filled.slots.get(name, "")
                if name not in filled.slots and self._slots[name].choices:
                    value = yield from self._select_choice(job, filled, index)
                elif name not in filled.slots:
                    yield from self._generate_slot(job, filled, index)
                yield from self._append_text(job, filled, value, name, index + 1)
        except Interrupted as interruption:
            filled.finish = interruption.finish
        return filled

    def _parse_slot_options(self, name: str) -> SlotOptions:
        overrides = self.options.slots.get(name, {})
        fields: dict[str, Any] = (
            {"choices": overrides} if isinstance(overrides, list) else overrides
        )
        try:
            for key in fields.keys() & get_option_names(Trait.REQUEST_WIDE):
                raise BadRequest(f"{key} belongs to the whole request.")
            # A slot with its own regex or schema inherits no other restriction.
            is_constrained = fields.get("regex") or fields.get("json_schema") is not None
            excluded = get_option_names(Trait.RESTRICTING) if is_constrained else ()
            inherited = get_option_traits(Sampling).keys() - excluded
            shared = {key: getattr(self.options, key) for key in inherited}
            # Parse only `fields`, so that the values in `shared` are not copied per slot.
            parsed = parse_options(SlotOptions, fields)
            return SlotOptions(**shared | {key: getattr(parsed, key) for key in fields})
        except BadRequest as error:
            raise BadRequest(f"In slots, {name}: {error}", "slots") from None

    def _append_text(
        self, job: Job, filled: Filled, value: str, slot: str | None, index: int
    ) -> Work[None]:
        """Append `value`, the text of `slot`, and then the fixed text before slot `index`."""
        fixed, context = self._fixed_texts[index], self.context
        self.registry.limits.check("prompt", len(context.text) + len(value) + len(fixed))
        is_unfinished = self.options.heal or ends_in_space(
            fixed if index else context.text[-8:] + fixed
        )
        heal = is_unfinished and index < len(self._names)
        self.context = yield from context.with_text_async(job, value + fixed, heal)
        filled.text += value + fixed
        tokens = [Token(value, None, None, slot=slot), Token(fixed, None, None)]
        if job.streaming and value + fixed:
            job.send(Tokens([token for token in tokens if token.token]))

    def _generate_slot(self, job: Job, filled: Filled, index: int) -> Work[None]:
        name, following = self._names[index], self._fixed_texts[index + 1]
        limits, slot, settings = self.registry.limits, self._slots[name], self._settings[name]
        ensemble = settings.ensemble
        context = yield from ensemble.retokenize_context(job, self.context)
        seed = self._seed if slot.seed is None else slot.seed
        loop = _SlotLoop(settings, context, seed, [index], limits.get_max_sample_length(slot.n, 1))
        loop.set_slot(name, following, is_last=index + 1 == len(self._names))
        yield from loop.run(job)
        (completion,) = loop.completions
        filled.slots[name] = completion.text
        filled.text += completion.text
        filled.truncated |= loop.is_truncated()
        self.context = completion.extend_context(loop.context)
        if completion.finish in ("cancelled", "timeout"):
            raise Interrupted(completion.finish)
        if slot.is_constrained and completion.finish == "length":
            filled.finish = "length"
        if not (completion.text.strip() or slot.is_constrained):
            raise BadRequest(f"The options of the slot {name} leave it nothing to write.", "slots")

    def _select_choice(self, job: Job, filled: Filled, index: int) -> Work[str]:
        """Return the choice of highest joint probability with a prefix of the following text."""
        name, following = self._names[index], self._fixed_texts[index + 1]
        slot = self._slots[name]
        choices = list(dict.fromkeys(slot.choices or ()))
        ensemble = create_ensemble(self.registry, msgspec.structs.replace(slot, alternatives=0))
        context = yield from ensemble.retokenize_context(job, self.context)
        # A token may span the end of a choice and `suffix`, so tokenize them together.
        suffix = truncate_continuation(context.tokenizer, following)
        texts = [choice + suffix for choice in choices]
        # Score every choice from `common_count`, since a choice may retokenize the context's end.
        common_count = len(context.ids)
        for text in texts:
            extended = yield from context.with_text_async(job, text)
            common_count = min(common_count, count_common_prefix(context.ids, extended.ids))
            yield None
        start, rest = context.split(common_count)
        sequence, scores = (yield from ensemble.prefill(job, start)), []
        for text in texts:
            ids = (yield from context.with_text_async(job, text)).ids
            filled.truncated |= ensemble.exceeds_window(len(ids) - 1)
            targets = ensemble.encode_targets(ids[common_count:].tolist(), [rest + text])
            logprob_tables = yield from ensemble.score(job, [sequence.fork()], targets)
            scores.append(logprob_tables[:, 0, 0, LOGPROB].sum())
        likelihoods = np.exp(np.array(scores) - max(scores))
        probabilities = dict(zip(choices, (likelihoods / likelihoods.sum()).tolist(), strict=True))
        filled.probabilities = (filled.probabilities or {}) | {name: probabilities}
        filled.slots[name] = choices[int(likelihoods.argmax())]
        return filled.slots[name]


def _unescape_text(fixed: str) -> str:
    if invalid := re.search(r"(?<!\$)\$\{.{0,20}", fixed):
        raise BadRequest.for_option(
            "template", f"{invalid[0]!r} is not a slot. Write ${{name}}, or $${{ for a ${{."
        )
    return fixed.replace("$${", "${")


class _SlotLoop(GenerationLoop):
    """Generates one slot's text, which cannot end while it is only whitespace."""

    needs_records = True

    def set_slot(self, name: str, following: str, is_last: bool) -> None:
        """End the slot at a line break, or at the first token of `following`."""
        ensemble = self.settings.ensemble
        ids, texts = encode_continuation(ensemble.primary_model.tokenizer, following)
        self._name, self._next_text = name, next(filter(None, texts), None)
        self._end_ids = self.settings.sampler.end_ids | ensemble.tokenizer.line_break_ids
        self._end_ids |= {*ensemble.encode_targets(ids[:1], [])}
        self._is_single_word = not ids and not is_last  # Only spaces precede the next slot.

    def get_end_ids(self) -> frozenset[int]:
        return self._end_ids

    def get_allowed_ids(self, completion: Completion) -> Sequence[int] | None:
        if completion.constraint:
            return super().get_allowed_ids(completion)
        if completion.text.strip():
            return None
        must_be_visible = completion.token_count >= min(_MAX_BLANK_TOKENS, self.n - 1)
        stops, healing_ids = tuple(self.settings.options.stops), completion.decoder.allowed_ids
        tokenizer = self.settings.ensemble.tokenizer
        first_ids = _get_allowed_first_ids(tokenizer, stops, must_be_visible) - self._end_ids
        if healing_ids is None:
            return list(first_ids)
        visible_ids = [
            i for i in healing_ids if not must_be_visible or completion.decoder.peek(i).strip()
        ]
        return list(first_ids.intersection(visible_ids)) or healing_ids

    def is_end_token(self, completion: Completion, ids: tuple[int, ...], token: Token) -> bool:
        if not completion.text.strip():
            return False
        markers = self.settings.ensemble.tokenizer.spellings.markers
        starts_word = token.token.startswith(" ") or ids[0] in markers
        return (
            ids[0] in self._end_ids
            or token.token == self._next_text
            or (self._is_single_word and starts_word)
        )

    def send_records(self, job: Job) -> None:
        for token in self.unsent_records:
            token.slot = self._name
        super().send_records(job)


@functools.lru_cache(16)
def _get_allowed_first_ids(
    tokenizer: Tokenizer, stops: tuple[str, ...], visible: bool
) -> frozenset[int]:
    return frozenset(
        token_id
        for token_id, text in enumerate(tokenizer.spellings.texts)
        if (text.strip() or not visible) and not any(stop in text for stop in stops)
    )
