"""Generates and ranks candidates for the gap between a prefix and a suffix."""

from msgspec.structs import replace

from playground.engine.ensemble import Ensemble
from playground.engine.job import Interrupted, Job, Work
from playground.engine.offset_ensemble import OffsetEnsemble
from playground.engine.tokenized_text import TokenizedText, encode_continuation, format_notes_prefix
from playground.models.formats.transformer_source import DEFAULT_LENGTH
from playground.models.registry import ModelRegistry
from playground.protocol.errors import BadRequest
from playground.protocol.options import InfillOptions
from playground.protocol.replies import Candidate, Infilled
from playground.sampling.layout import LOGPROB
from playground.tasks import memory
from playground.tasks.completion import Completion
from playground.tasks.ensembles import create_ensemble
from playground.tasks.generation_loop import GenerationLoop, Settings, resolve_seed
from playground.tasks.task import Task
from playground.tokenization.fill_in_middle import build_fim_prompt, get_fim_marker_ids
from playground.tokenization.normalization import ends_in_space

_EMPTY_SCORE = -100.0  # The score of a candidate with no tokens.


class Infill(Task[InfillOptions]):
    def __init__(self, registry: ModelRegistry, options: InfillOptions) -> None:
        super().__init__(registry, options)
        registry.limits.check("prompt", len(options.prefix) + len(options.suffix))
        ensemble = create_ensemble(registry, replace(options, alternatives=0))
        settings = Settings.from_options(registry.limits, options, ensemble)
        self._seed = resolve_seed(options)
        n = registry.limits.get_max_sample_length(options.n, options.samples)
        self._is_truncated, markers = False, get_fim_marker_ids(ensemble.tokenizer)
        is_directed = isinstance(ensemble, OffsetEnsemble) and ensemble.director
        if is_directed or not (options.mode or ensemble.tokenizer.prefers_fim):
            markers = []
        if markers:
            window = ensemble.primary_model.network.window or DEFAULT_LENGTH
            context, self._is_truncated = _build_fim_context(ensemble, options, window, n)
            n = min(n, max(window - len(context.ids), 1))  # A sliding window would lose a marker.
            settings.sampler.add_end_ids(markers)
        elif options.mode:
            raise BadRequest.for_option(
                "mode", "this model has no tokens for filling in the middle."
            )
        else:
            heal = options.heal or ends_in_space(options.prefix)
            context = ensemble.create_context(options.prefix, heal)
        self.prompt_tokens = len(context.ids)
        self._loop = GenerationLoop(settings, context, self._seed, range(options.samples), n)
        self._loop.needs_records = self._uses_fim = bool(markers)
        # Tokens have leading spaces, not trailing ones, so append the space before the suffix.
        needs_space = options.suffix[:1].isalnum() and not (markers or options.is_constrained)
        self._space = " " if needs_space else ""
        self._suffix = encode_continuation(
            ensemble.primary_model.tokenizer, self._space + options.suffix
        )
        max_tokens = self._loop.max_tokens
        self.charge_memory(
            memory.estimate_sequence_bytes(ensemble, context, 2 * options.samples, max_tokens),
            memory.estimate_generation_bytes(settings, options.samples, max_tokens),
            memory.estimate_text_bytes(len(options.suffix), options.samples * max_tokens),
        )

    def run(self, job: Job) -> Work[Infilled]:
        completions = self._loop.completions
        job.set_timeout(self.options.timeout)
        yield from self._loop.run(job)
        if any(completion.finish == "cancelled" for completion in completions):
            raise Interrupted("cancelled")
        job.set_timeout(None)  # Candidates that were generated before the timeout are ranked.
        # A fill-in-the-middle model has read the suffix, so its own logprobs are the scores.
        # After a timeout before any token, the prefix may not be prefilled, so nothing is scored.
        if self._uses_fim or all(
            sample.finish == "timeout" and not sample.token_count for sample in completions
        ):
            scores = [
                sample.logprob / sample.token_count if sample.token_count else _EMPTY_SCORE
                for sample in completions
            ]
            truncated = self._is_truncated or self._loop.is_truncated()
        else:
            scores = yield from self._score_suffix(job)
            truncated = self._loop.is_truncated(extra_count=len(self._suffix[0]))
        candidates = map(self._create_candidate, completions, scores, strict=False)
        ranked = sorted(candidates, key=lambda candidate: -candidate.score)
        return Infilled(ranked, self._seed, truncated)

    def _create_candidate(self, completion: Completion, score: float) -> Candidate:
        last_character = (completion.text or self.options.prefix)[-1:]
        text = completion.text + (self._space if last_character.strip() else "")
        return Candidate(text, score, completion.finish, completion.token_count)

    def _score_suffix(self, job: Job) -> Work[list[float]]:
        loop, (ids, texts) = self._loop, self._suffix
        ensemble, sequences = loop.settings.ensemble, []
        for completion in loop.completions:
            if completion.has_exact_ids and completion.sequence.matches_generated_ids(
                completion.ids
            ):
                sequences.append(completion.sequence)  # Reuse avoids copying its states.
                continue
            context = completion.extend_context(loop.context)
            yield None
            sequences.append((yield from ensemble.prefill(job, context)))
        targets = ensemble.encode_targets(ids, texts)
        logprob_tables = yield from ensemble.score(job, sequences, targets)
        totals = logprob_tables[:, :, 0, LOGPROB].sum(axis=0)
        return [float(total) / max(len(ids), 1) for total in totals]


def _build_fim_context(
    ensemble: Ensemble, options: InfillOptions, window: int, n: int
) -> tuple[TokenizedText, bool]:
    """Return the notes, prefix and suffix with their markers, and whether any was truncated."""
    tokenizer, mode = ensemble.tokenizer, options.mode or "psm"
    notes = tokenizer.encode(format_notes_prefix(ensemble.notes))
    kept_ids = notes[: window // 2]
    free_count = window - len(kept_ids)
    max_length = min(max(free_count - n, free_count // 4), options.prompt_window or window)
    ids, truncated = build_fim_prompt(tokenizer, options.prefix, options.suffix, mode, max_length)
    context = TokenizedText(tokenizer, options.prefix, ids=kept_ids + ids, notes=ensemble.notes)
    return context, truncated or kept_ids != notes
