"""An ensemble of models that share a vocabulary, whose logits blend token by token."""

import copy
import itertools
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np

from playground.backends.network import MAX_ROWS, Network
from playground.backends.runner import (
    MAX_STEPS,
    LogprobTables,
    ModelRunner,
    NgramIndex,
    RunnerSequence,
)
from playground.backends.sequence_state import ModelSequenceState
from playground.engine.ensemble import Ensemble, Sequence
from playground.engine.job import Job, Work
from playground.engine.prefix_cache import get_checkpoint_spacing
from playground.engine.tokenized_text import TokenizedText, encode_continuation
from playground.models.model import Model
from playground.protocol.options import Blending, Sampling
from playground.protocol.replies import Token
from playground.sampling.layout import LOGPROB, RECENT_TOKENS
from playground.sampling.sampler import FAVOURED_BIAS, History, Sampler
from playground.tokenization.detokenizer import IncrementalDetokenizer
from playground.tokenization.healing import SplitFilter, select_split

_MIN_RECENT_SPACING = 8  # Tokens between recent checkpoints. Clients usually discard fewer.


class TokenEnsemble(Ensemble):
    def __init__(self, weights: dict[Model, float], options: Blending) -> None:
        super().__init__(weights, options, next(m for m, w in weights.items() if w).tokenizer)
        # Members on one network, such as instant voices, share one state.
        self.models_by_network = {model.network: model for model in reversed(self.models)}
        networks = list(self.models_by_network)
        self.blend.logits_indexes = [networks.index(model.network) for model in self.models]
        self.blend.recall, self.blend.voices = self.recall, [m.voice_ngrams for m in self.models]
        row_counts = Counter(network.base for network in networks)
        self.batch_fraction = max(row_counts[n.base] / n.max_batched_tokens for n in networks)
        self.cost = sum(model.parameters for model in self.models_by_network.values())
        is_flat = all(network.has_flat_step_cost for network in networks)
        self.flat_cost_networks = frozenset(map(id, row_counts) if is_flat else ())

    def create_ngram_index(self, runner: ModelRunner, context: TokenizedText) -> NgramIndex | None:
        """Return the index for a sequence that continues `context`, if any member needs one."""
        if self.recall:
            return context.create_ngram_index(runner)
        if any(self.blend.voices):  # A voice looks up only the last few tokens of the text.
            recent = runner.create_ngram_index(context.tokenizer, context.ids[-RECENT_TOKENS:])
            return runner.create_ngram_index(context.tokenizer, (), earlier=recent)
        return None

    def create_sequence(self, context: TokenizedText) -> TokenSequence:
        return TokenSequence(self, context)

    def prefill(self, job: Job, context: TokenizedText) -> Work[Sequence]:
        sequence = self.create_sequence(context)
        yield from sequence.prepare(job)
        context.retain_states(sequence.list_states())
        return sequence

    def heal_last_word(
        self, job: Job, context: TokenizedText, is_usable: SplitFilter
    ) -> Work[TokenizedText]:
        splits = context.list_word_splits()
        alternatives = [split for split in splits[1:] if is_usable(split)]
        if not alternatives:
            return context
        stem = context.without_last_word(splits[0])
        sequence, logprobs = (yield from self.prefill(job, stem)), []
        for split in (splits[0], *alternatives):
            head_tables = yield from self.score(job, [branch := sequence.fork()], split.head_ids)
            yield from branch.prepare(job)
            for state in branch.states:  # The selected split's prefill reuses these states.
                job.engine.prefix_cache.store_state(state)
            logits = job.engine.runner.predict(self.blend, [branch])[0, 0, : self.blend.vocab_size]
            mass = np.logaddexp.reduce(logits[split.allowed_ids]) - np.logaddexp.reduce(logits)
            logprobs.append(head_tables[:, 0, 0, LOGPROB].sum() + mass)
        return context.with_word_split(stem, select_split(alternatives, logprobs))

    def score(self, job: Job, sequences: list[Sequence], targets: list[int]) -> Work[LogprobTables]:
        tables = np.zeros((len(targets), len(sequences), *self.blend.table_shape))
        row_count = int(1 / self.batch_fraction + 1e-9)
        for first in range(0, len(sequences), row_count):
            batch, start = sequences[first : first + row_count], 0
            while start < len(targets):
                step_count: float = max(row_count, MAX_ROWS)
                for sequence in batch:
                    yield from sequence.prepare(job)
                    step_count = min(step_count, *(s.remaining_steps for s in sequence.states))
                yield None
                next_targets = targets[start : start + int(step_count)]
                chunk = yield from job.engine.runner.score_in_parts(self.blend, batch, next_targets)
                tables[start : (start := start + len(chunk)), first : first + row_count] = chunk
        return self.check_finite(tables)

    def encode_targets(self, ids: list[int], texts: list[str]) -> list[int]:
        return ids

    def build_scored_tokens(
        self,
        tables: LogprobTables,
        ids: list[int],
        texts: list[str],
        detokenizer: IncrementalDetokenizer,
    ) -> list[Token]:
        if not self.blend.alternative_count:
            detokenizer.push(*ids)
            return list(self.iter_records(tables, lambda _: ""))
        tokens = []
        for token_id, token in zip(ids, self.iter_records(tables, detokenizer.peek), strict=True):
            tokens.append(token)
            detokenizer.push(token_id)
        return tokens

    def build_next_tokens(
        self, table: LogprobTables, detokenizer: IncrementalDetokenizer
    ) -> list[Token]:
        return self.build_records(table[1:].tolist(), detokenizer.peek)

    def create_sampler(self, options: Sampling, favoured: str = "") -> Sampler:
        sampler = Sampler(self.tokenizer, options, self.list_banned_words(), self.uses_ngrams)
        if favoured:
            sampler.bias[encode_continuation(self.tokenizer, favoured)[0][:1]] += FAVOURED_BIAS
        return sampler

    def get_detokenizer(self, context: TokenizedText) -> IncrementalDetokenizer:
        return context.decoder


class TokenSequence(Sequence):
    ensemble: TokenEnsemble

    def __init__(self, ensemble: TokenEnsemble, context: TokenizedText) -> None:
        super().__init__([])
        self.ensemble, self._context, self._generated_ids = ensemble, context, array("i")
        self._prefilled_ensemble: Ensemble | None = None
        # The states at the last rewind, so that each token is computed at most twice.
        self._checkpoints: list[ModelSequenceState] = []
        self._recent_states: dict[Network, list[ModelSequenceState]] = {}

    def fork(self) -> Self:
        other = copy.copy(self)
        other.states, other._generated_ids = [s.fork() for s in self.states], self._generated_ids[:]
        other.ngram_index = self.ngram_index and self.ngram_index.fork()
        return other

    def convert_for(self, ensemble: Ensemble) -> Sequence:
        assert isinstance(ensemble, TokenEnsemble)
        if type(ensemble) is type(self.ensemble):
            return self
        other = ensemble.create_sequence(self._context)
        other._generated_ids, other._checkpoints = self._generated_ids, self.list_states()
        other.sampling = self.sampling
        return other

    def configure(
        self,
        ensemble: Ensemble,
        sampler: Sampler,
        allowed_ids: Iterable[int] | None,
        with_logprobs: bool,
    ) -> None:
        assert isinstance(ensemble, TokenEnsemble)
        self.ensemble = ensemble
        history = History(self._context.text, self._context.decoder, self._generated_ids)
        self.sampling.configure(ensemble.blend, sampler, history, allowed_ids, with_logprobs)

    def rewind(self, job: Job, position: int, unsent_count: int) -> Work[Self]:
        yield from ()
        del self._generated_ids[position:]
        self._checkpoints = self._checkpoints + [s for s in self.states if s.is_truncatable]
        self.states, self.draft_state, self._prefilled_ensemble = [], None, None  # See `prepare`.
        return self

    def prepare(self, job: Job) -> Work[int]:
        if self._prefilled_ensemble is not self.ensemble:
            yield from self._update_members(job)
        max_steps = float(MAX_STEPS)
        for state in self.states:
            if state.remaining_steps < 1:
                self._checkpoints = [s for s in self._checkpoints if s.network is not state.network]
                tokenizer = self.ensemble.models_by_network[state.network].tokenizer
                yield from self._context.slide_window(job, state, tokenizer)
            max_steps = min(max_steps, state.remaining_steps)
        return int(max_steps)

    def _update_members(self, job: Job) -> Work[None]:
        """Prefill the text for each new network, and cache the state of each removed one."""
        ensemble, states, prefilled_ids = self.ensemble, [], self._generated_ids
        previous = {state.network: state for state in self.states}
        # Prefill feeds a sequence-to-sequence model's encoder, so its output is scored instead.
        if any(network.is_seq2seq for network in ensemble.models_by_network):
            previous, prefilled_ids = {}, array("i")
        for network, model in ensemble.models_by_network.items():
            if (state := previous.pop(network, None)) is None:
                state = yield from self._context.prefill(
                    job, model, ensemble.prompt_window, prefilled_ids, self._checkpoints
                )
            states.append(state)
        for state in previous.values():
            job.engine.prefix_cache.store_state(state)
        for token_id in self._generated_ids[len(prefilled_ids) :]:
            yield None
            job.engine.runner.score(ensemble.blend, [RunnerSequence(states)], [token_id])
        if not self.states:
            self._checkpoints = [state.fork() for state in states] if prefilled_ids else []
        self.states, self.draft_state = states, None
        self.draft = ensemble.primary_model.draft if len(states) == 1 else None
        self._finish_prefill(job, ensemble)

    def _finish_prefill(self, job: Job, ensemble: TokenEnsemble) -> None:
        """Record that `ensemble` has read the text, and take its costs and n-gram index."""
        self._prefilled_ensemble = ensemble
        self.cost, self.batch_fraction = ensemble.cost, ensemble.batch_fraction
        self.flat_cost_networks = ensemble.flat_cost_networks
        self.ngram_index = ensemble.create_ngram_index(job.engine.runner, self._context)
        if self.ngram_index:
            self.ngram_index.extend(self._generated_ids)

    def save_recent_states(self) -> None:
        for state in self.states:
            spacing = max(get_checkpoint_spacing(state), _MIN_RECENT_SPACING)
            if state.is_truncatable or spacing > MAX_STEPS:
                continue
            recent = self._recent_states.get(state.network, [])[-1:]
            if all(abs(state.computed_count - s.computed_count) >= spacing for s in recent):
                self._recent_states = self._recent_states | {state.network: [*recent, state.fork()]}

    def list_states(self) -> list[ModelSequenceState]:
        return [*itertools.chain(*self._recent_states.values()), *self.states]

    def matches_generated_ids(self, ids: list[int]) -> bool:
        return self._generated_ids.tolist() == ids and not any(s.pending_count for s in self.states)

    def take_ids(self, max_count: int, end_ids: frozenset[int]) -> list[int]:
        may_take = max_count > 0 and end_ids.isdisjoint(self.sampling.ids)
        return self._take_sampled(max_count)[0] if may_take else []

    def take_outputs(
        self, detokenizer: IncrementalDetokenizer
    ) -> Iterator[tuple[tuple[int, ...], Token]]:
        if self.sampling.ids:
            ids, tables = self._take_sampled(MAX_STEPS)
            tokens = self.ensemble.iter_records(tables, detokenizer.peek)
            yield from zip(zip(ids, strict=True), tokens, strict=True)

    def _take_sampled(self, max_count: int) -> tuple[list[int], LogprobTables]:
        ids, tables = self.sampling.take_outputs(max_count)
        self._generated_ids.extend(ids)
        if self.draft_state:
            self.draft_state.token_ids.extend(ids)
        return ids, self.ensemble.check_finite(tables)
