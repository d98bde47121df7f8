"""Scores a text under an ensemble, and fits the mixture weights that maximize its likelihood."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from playground.backends.runner import LogprobTables
from playground.engine.ensemble import Ensemble
from playground.engine.job import Job, Work
from playground.engine.tokenized_text import TokenizedText, format_notes_prefix
from playground.models.registry import ModelRegistry
from playground.protocol.errors import BadRequest
from playground.protocol.options import Blending, FitOptions, ScoreOptions
from playground.protocol.replies import Fitted, Scored, Token
from playground.sampling.layout import FIRST_MEMBER, LOGPROB, MAX_MEMBERS
from playground.tasks import memory
from playground.tasks.ensembles import create_ensemble
from playground.tasks.task import Task
from playground.tokenization.detokenizer import IncrementalDetokenizer, decode_tokens
from playground.tokenization.normalization import normalize
from playground.tokenization.tokenizer import Prompt

_RECORDS_PER_SLICE = 4000
_PREFIX_CHARACTERS_PER_TOKEN = 6  # An upper bound on the mean characters per token in typical text.
_MAX_FIT_ITERATIONS, _FIT_TOLERANCE = 2000, 1e-4


class _Passage:
    """A text tokenized by the primary model. The first token is context; the rest are scored."""

    def __init__(
        self, ensemble: Ensemble, text: str, ids: Sequence[int] = (), is_verbatim: bool = False
    ) -> None:
        tokenizer = ensemble.primary_model.tokenizer
        notes, notes_ids = format_notes_prefix(ensemble.notes), []
        if ids:
            ends = list(itertools.accumulate(map(len, decode_tokens(tokenizer, ids)), initial=0))
            self.ids, self.spans = list(ids), list(itertools.pairwise(ends))
        else:
            encoder = tokenizer.verbatim if is_verbatim else tokenizer
            self.ids, self.spans = encoder.encode_with_offsets(notes + text)
        if notes_length := len(notes):
            first = sum(end <= notes_length for _, end in self.spans)
            notes_ids, self.ids = self.ids[:first], self.ids[first:]
            self.spans = [
                (max(start - notes_length, 0), end - notes_length)
                for start, end in self.spans[first:]
            ]
        self.texts = [text[start:end] for start, end in self.spans]
        self.scored_text = "".join(self.texts[1:])
        self.byte_count = len(normalize(self.scored_text).encode())
        context = "".join(self.texts[:1])
        self.context = TokenizedText(
            tokenizer, context, False, notes_ids + self.ids[:1], ensemble.notes, is_verbatim
        )
        self.context.is_chat_prompt = is_verbatim and tokenizer.is_chat_prompt(self.ids)

    def score(self, job: Job, ensemble: Ensemble) -> Work[LogprobTables]:
        """Return a logprob table for each target, and one for the token after the text."""
        sequence = yield from ensemble.prefill(job, self.context)
        targets = ensemble.encode_targets(self.ids[1:], self.texts[1:])
        return (yield from ensemble.score(job, [sequence], [*targets, 0]))[:, 0]

    def estimate_bytes(self, ensemble: Ensemble, table_count: int = 1) -> int:
        """Estimate the peak bytes of `score`, with `table_count` copies of its logprob tables."""
        target_count = len(ensemble.encode_targets(self.ids, self.texts)) + 1
        return (
            memory.estimate_sequence_bytes(ensemble, self.context, 1, len(self.ids))
            + memory.estimate_text_bytes(len(self.scored_text), 2 * len(self.ids))
            + memory.estimate_logprob_bytes(ensemble, table_count * target_count)
        )

    def compute_bits_per_byte(self, logprobs: LogprobTables) -> float:
        return -float(logprobs.sum()) / math.log(2) / self.byte_count


class Score(Task[ScoreOptions]):
    def __init__(
        self,
        registry: ModelRegistry,
        options: ScoreOptions,
        ids: Sequence[int] = (),
        is_verbatim: bool = False,
    ) -> None:
        """`ids`, if given, replace the tokenization of `options.text`. See `Tokenizer.verbatim`."""
        super().__init__(registry, options)
        registry.limits.check("prompt", len(options.text), param="text")
        self._ensemble = ensemble = create_ensemble(registry, options)
        records_per_token = 1 + options.alternatives
        prefix_length = _PREFIX_CHARACTERS_PER_TOKEN * registry.limits.records // records_per_token
        prefix = options.text[:prefix_length]
        # Check `records` on `prefix` first, to reject a long text without tokenizing all of it.
        if not ids and 2 * len(prefix) < len(options.text):
            token_count = len(ensemble.primary_model.tokenizer.encode(prefix))
            registry.limits.check("records", token_count * records_per_token, param="text")
        self._passage = passage = _Passage(ensemble, options.text, ids, is_verbatim)
        registry.limits.check("records", len(passage.ids) * records_per_token, param="text")
        record_bytes = memory.estimate_record_bytes(ensemble, len(passage.ids) + 1)
        self.charge_memory(passage.estimate_bytes(ensemble), record_bytes)

    def run(self, job: Job) -> Work[Scored]:
        passage, ensemble = self._passage, self._ensemble
        logprob_tables = yield from passage.score(job, ensemble)
        decoder = IncrementalDetokenizer(
            ensemble.primary_model.tokenizer, Prompt([], healed_prefix=" ")
        )
        tokens = []
        if passage.ids:
            decoder.push(passage.ids[0])
            first = Token(passage.texts[0], passage.ids[0], None, start=0, end=passage.spans[0][1])
            if ensemble.blend.alternative_count:
                first.members = {model.name: None for model in ensemble.models}
                first.alternatives = []
            tokens.append(first)

        group_size = 1 + _RECORDS_PER_SLICE // (1 + ensemble.blend.alternative_count)
        table_offset = 0
        for start in range(1, len(passage.ids), group_size):
            yield None
            part = slice(start, start + group_size)
            ids, texts = passage.ids[part], passage.texts[part]
            table_end = table_offset + len(ensemble.encode_targets(ids, texts))
            part_tables, table_offset = logprob_tables[table_offset:table_end], table_end
            scored = ensemble.build_scored_tokens(part_tables, ids, texts, decoder)
            for token, text, span in zip(scored, texts, passage.spans[part], strict=True):
                token.token, (token.start, token.end) = text, span
            tokens += scored

        logprobs, scored_count = logprob_tables[:-1, 0, LOGPROB], len(tokens) - 1
        return Scored(
            tokens,
            ensemble.build_next_tokens(logprob_tables[-1], decoder),
            math.exp(min(-logprobs.sum() / scored_count, 700)) if scored_count > 0 else None,
            passage.compute_bits_per_byte(logprobs) if passage.byte_count else None,
            ensemble.exceeds_window(len(passage.context.ids) + scored_count),
        )


class Fit(Task[FitOptions]):
    def __init__(self, registry: ModelRegistry, options: FitOptions) -> None:
        super().__init__(registry, options)
        registry.limits.check("prompt", len(options.text), param="text")
        vocabularies = {
            name: model.tokenizer.vocabulary_hash for name, model in registry.models.items()
        }
        default = vocabularies[registry.default_model.name]
        compatible = [name for name, vocabulary in vocabularies.items() if vocabulary == default]
        names = list(dict.fromkeys(options.models or compatible))
        # Models with one vocabulary are scored in groups, so `names` may exceed `MAX_MEMBERS`.
        group_size = MAX_MEMBERS if len(set(map(vocabularies.get, names))) == 1 else len(names)
        self._ensembles = []
        for group in itertools.batched(names, group_size, strict=False):
            models: list[tuple[float, str]] = [(1, name) for name in group]
            blending = Blending(models=models, recall=options.recall, notes=options.notes)
            self._ensembles.append(create_ensemble(registry, blending))
        self._passage = passage = _Passage(self._ensembles[0], options.text)
        if not passage.byte_count:
            raise BadRequest.for_option("text", "it is too short to tell the models apart.")
        # `table_count` covers the optimizer's copies of each ensemble's logprobs.
        self.charge_memory(
            *(passage.estimate_bytes(ensemble, table_count=5) for ensemble in self._ensembles)
        )

    def run(self, job: Job) -> Work[Fitted]:
        columns = []
        for ensemble in self._ensembles:
            columns.append((yield from self._passage.score(job, ensemble))[:-1, 0, FIRST_MEMBER:].T)
        logprobs = np.concatenate(columns)
        maxima = logprobs.max(axis=0)
        probs = np.ascontiguousarray(np.exp(logprobs - maxima))
        weights = yield from _fit_mixture_weights(probs, np.ones(len(probs)))
        # A blend has at most `MAX_MEMBERS` models, so refit with the largest weights.
        if len(weights) > MAX_MEMBERS:
            weights[np.argsort(-weights)[MAX_MEMBERS:]] = 0
            weights = yield from _fit_mixture_weights(probs, weights)
        bits = self._passage.compute_bits_per_byte(
            np.log(np.einsum("m,mt->t", weights, probs)) + maxima
        )
        names = [model.name for ensemble in self._ensembles for model in ensemble.models]
        token_count = len(self._passage.context.ids) + len(self._passage.ids) - 1
        truncated = any(ensemble.exceeds_window(token_count) for ensemble in self._ensembles)
        return Fitted(list(zip(weights.round(6).tolist(), names, strict=True)), bits, truncated)


def _fit_mixture_weights(probs: LogprobTables, weights: LogprobTables) -> Work[LogprobTables]:
    """Run expectation-maximization on `probs[model, token]`. The problem is convex."""
    weights /= weights.sum()
    for _ in range(_MAX_FIT_ITERATIONS):
        yield None
        # Use einsum, since a BLAS matmul would start threads that contend with the engine's.
        gains = (
            np.einsum("mt,t->m", probs, 1 / np.einsum("m,mt->t", weights, probs)) / probs.shape[1]
        )
        weights *= gains
        # log(max(gains)) bounds the remaining improvement, in nats per token.
        if gains[weights > 0].max() < 1 + _FIT_TOLERANCE:
            break
    return weights
