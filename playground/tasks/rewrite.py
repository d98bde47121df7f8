"""Rewrites a passage in other words, or in other voices, so that it fits its context."""

import re

from msgspec.structs import replace

from playground.engine.job import Interrupted, Job, Work
from playground.engine.story_prompts import format_styles
from playground.engine.tokenized_text import TokenizedText
from playground.models.model import Model
from playground.models.registry import ModelRegistry
from playground.protocol.errors import BadRequest
from playground.protocol.options import RewriteOptions, Sampling
from playground.protocol.replies import Rewording, Rewritten
from playground.tasks import memory
from playground.tasks.completion import Completion
from playground.tasks.ensembles import create_offset_ensemble, format_chat_template_error
from playground.tasks.generation_loop import GenerationLoop, Settings, resolve_seed
from playground.tasks.passage import (
    CLOSING_BRACKET,
    DEFAULT_MANNER,
    EXAMPLES,
    OPENING_BRACKET,
    Passage,
)
from playground.tasks.task import Task
from playground.tokenization.chat import Message
from playground.tokenization.chat_frame import SLOT, get_frame_with_examples
from playground.tokenization.detokenizer import IncrementalDetokenizer
from playground.tokenization.tokenizer import Prompt

_BANNABLE_PHRASE = re.compile(r"[A-Za-z]+(?: [A-Za-z]+)*")
_MAX_BANNED_CHARACTERS = 40
# If no sample is usable, as when all copy the passage, a second attempt has the copy penalty that
# any recall enables.
_RETRY_RECALL = 0.001
# A voice's offset alone changes the meaning before it changes the style. So the request names each
# strong voice, and its offset is scaled down.
_NAMED_VOICE_SCALE = 0.35


class Rewrite(Task[RewriteOptions]):
    def __init__(self, registry: ModelRegistry, options: RewriteOptions) -> None:
        super().__init__(registry, options)
        limits, self._direction = registry.limits, (options.direction or "").strip()
        limits.check("rewrite", len(options.text))
        limits.check("direction", len(self._direction))
        limits.check("samples", options.samples, param="samples")
        self._passage = passage = Passage(options.prefix, options.text, options.suffix)
        if not passage.words:
            raise BadRequest.for_option("text", "it has no word to rewrite.")
        sampling = self._build_sampling_options()
        ensemble = create_offset_ensemble(registry, sampling)
        base, styles = ensemble.primary_model, ensemble.styles
        if not base.info.has_chat_template:
            raise BadRequest.for_option("base", format_chat_template_error(registry, base))
        models = [
            (strength * (_NAMED_VOICE_SCALE if voice in styles else 1), voice.name)
            for voice, strength in ensemble.strengths.items()
        ]
        sampling = replace(sampling, base=base.name, models=models)
        manners = [self._direction, format_styles(styles.values())]
        context = _build_context(base, passage, "; ".join(filter(None, manners)) or DEFAULT_MANNER)
        n = 2 * len(base.tokenizer.encode(passage.text)) + (60 if self._direction else 16)
        # A phrase has few tokens, and its samples are often equal.
        sample_count = min(options.samples * (2 if passage.is_phrase else 1), limits.samples)
        self._seed, self._attempts = resolve_seed(sampling), list[GenerationLoop]()
        for index, attempt in enumerate([sampling, replace(sampling, recall=_RETRY_RECALL)]):
            ensemble = create_offset_ensemble(registry, attempt)
            settings = Settings.from_options(limits, attempt, ensemble)
            indexes = range(index * sample_count, (index + 1) * sample_count)
            self._attempts.append(GenerationLoop(settings, context, self._seed, indexes, n))
            self.charge_memory(
                memory.estimate_sequence_bytes(ensemble, context, sample_count, n),
                memory.estimate_generation_bytes(settings, sample_count, n),
            )

    def run(self, job: Job) -> Work[Rewritten]:
        job.set_timeout(self.options.timeout)
        scores: dict[str, float] = {}
        while self._attempts and not scores:
            loop = self._attempts.pop(0)
            loop.needs_records = True
            yield from loop.run(job)
            finishes = {completion.finish for completion in loop.completions}
            if "cancelled" in finishes:
                raise Interrupted("cancelled")
            if "timeout" in finishes:
                self._attempts.clear()
            scores = dict(filter(None, map(self._score_completion, loop.completions)))
        best = sorted(scores, key=lambda text: -scores[text])[: self.options.samples]
        spaces = self._passage.outer_spaces
        return Rewritten([Rewording(text.join(spaces)) for text in best], self._seed)

    def _score_completion(self, completion: Completion) -> tuple[str, float] | None:
        """Return the replacement in `completion` and its score, or None if it has none."""
        passage = self._passage
        reply = completion.text if self._direction else passage.truncate_run_on(completion.text)
        is_complete = completion.finish == "stop" or reply != completion.text
        if not (is_complete and (text := passage.extract_replacement(reply))):
            return None
        penalty = 0 if self._direction else passage.compute_penalty(text)
        return text, completion.logprob / completion.token_count - penalty

    def _build_sampling_options(self) -> Sampling:
        options, text = self.options, self._passage.text
        banned = Sampling(ban=options.ban).banned
        is_bannable = len(text) <= _MAX_BANNED_CHARACTERS and _BANNABLE_PHRASE.fullmatch(text)
        if self._passage.is_phrase and is_bannable and not self._direction:
            banned.append(text)
        return Sampling(
            base=options.base,
            models=options.models,
            temp=options.temp,
            min_p=0.03,
            repetition_penalty=0,
            ban=banned,
            seed=options.seed,
            stop=[stop for stop in (CLOSING_BRACKET, " ]", "\n") if stop not in text],
        )


def _build_context(base: Model, passage: Passage, manner: str) -> TokenizedText:
    """Return a context whose ids are the chat, and whose text is what the voices read."""
    request = (Message("user", SLOT),)
    frame = get_frame_with_examples(base.tokenizer, EXAMPLES, request, base.network.window)
    head_ids, tail_ids = frame.segments
    ids = head_ids + frame.encode_text(passage.format_request(manner)) + tail_ids
    ids += frame.encode_text(passage.left + OPENING_BRACKET)
    context = TokenizedText(base.tokenizer, passage.prefix.rstrip() + " ", ids=ids)
    # As in healing, the first token must supply the space after the bracket.
    prompt = Prompt([], " ", base.tokenizer.word_start_ids or None)
    context.decoder = IncrementalDetokenizer(base.tokenizer, prompt)
    context.is_chat_prompt = True
    return context
