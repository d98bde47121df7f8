"""A sequence's sampling state and a blend, as the records that the sampling kernels read."""

import copy
import hashlib
from collections.abc import Collection, Iterable, Sequence
from typing import Self, cast

import numpy as np

from playground.backends.cpu.kernels.blend import BLEND
from playground.backends.cpu.kernels.native import Array, addressof
from playground.backends.cpu.kernels.sample import PARAMS, SAMPLE
from playground.backends.cpu.kernels.word_bias import TRIE
from playground.backends.cpu.ngram_index import CpuNgramIndex, load_gate_weights
from playground.backends.runner import MAX_STEPS, Blend, LogprobTables, SamplingState
from playground.backends.sequence_state import ModelSequenceState
from playground.sampling import utf8
from playground.sampling.constraint import Constraint
from playground.sampling.layout import ID, PENALTY_RANGE, pad_vocab_size
from playground.sampling.penalties import compute_repetition_penalties
from playground.sampling.sampler import History, Sampler


def create_blend_record(blend: Blend) -> Array:
    """Return a new BLEND record. The caller sets its logits and output addresses."""
    if blend.compiled is None:
        blend.compiled = record = np.zeros((), BLEND)
        record["weights"][: len(blend.weights)] = blend.weights
        record["member_count"], record["product"] = len(blend.weights), blend.is_product
        record["primary_member"] = next(i for i, weight in enumerate(blend.weights) if weight)
        record["single_model"] = [weight for weight in blend.weights if weight] == [1]
        record["vocab_size"] = blend.vocab_size
        record["padded_vocab_size"] = pad_vocab_size(blend.vocab_size)
        record["alternative_count"], record["logprobs"] = blend.alternative_count, True
        record["recall"], record["gates"] = blend.recall, addressof(load_gate_weights())
        voices = cast(Sequence[CpuNgramIndex | None], blend.voices)
        record["voices"][: len(voices)] = [voice.address if voice else 0 for voice in voices]
    return cast(Array, blend.compiled.copy())


def _get_params_address(sampler: Sampler) -> int:
    if sampler.compiled is None:
        params, options = np.zeros((), PARAMS), sampler.options
        addresses = tuple(addressof(array) for array in sampler.words) if sampler.words else ()
        trie = np.array(addresses, TRIE) if addresses else None
        params["penalties"] = compute_repetition_penalties(options.repetition_penalty)
        params["exempt"] = addressof(sampler.penalty_exemptions)
        params["presence"] = options.presence_penalty
        params["frequency"] = options.frequency_penalty
        params["words"] = 0 if trie is None else addressof(trie)
        params["transitions"] = 0 if sampler.automaton is None else addressof(sampler.automaton)
        params["temp"], params["min_p"] = options.temp, options.min_p or 0
        params["top_k"] = min(options.top_k or 0, len(sampler.bias))
        params["top_p"] = 1 if options.top_p is None else options.top_p
        sampler.compiled = addressof(params), params, trie
    return int(sampler.compiled[0])


class CpuSamplingState(SamplingState):
    def __init__(
        self,
        seed: int,
        index: int,
        constraint: Constraint | None = None,
        retry_count: int = 0,
        excluded_ids: Collection[int] = (),
    ) -> None:
        self._record, self.constraint = np.zeros((), SAMPLE), constraint
        self._record["mask"] = addressof(constraint.mask) if constraint else 0
        # Derive a new RNG key for each retry. Reusing the random number would bias sampling toward
        # the ids adjacent to `excluded_ids`.
        name = f"{seed} {index} {retry_count}" if retry_count else f"{seed} {index}"
        self._record["key"] = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest())
        self.excluded_ids, self.ids = list(excluded_ids), []
        self._taken_count = 0  # The index in `_logprob_tables` of the table for `ids[0]`.
        self._token_counts: Array | None = None
        self._sampler: Sampler | None = None

    def configure(
        self,
        blend: Blend,
        sampler: Sampler,
        history: History,
        allowed_ids: Iterable[int] | None,
        with_logprobs: bool,
    ) -> None:
        if not self._sampler:
            self._load_penalty_state(sampler, history.generated_ids)
        if sampler is not self._sampler:
            self._record["automaton_state"] = sampler.get_automaton_state(history)
            self._record["word_node"] = sampler.get_word_node(history)
        healed_prefix = "" if history.generated_ids else history.decoder.healed_prefix
        self._bias = sampler.get_bias(allowed_ids, healed_prefix)
        if self.excluded_ids:
            self._bias = self._bias.copy()
            self._bias[self.excluded_ids] = -np.inf
        self.blend, self._sampler, self._blend_record = blend, sampler, create_blend_record(blend)
        self._blend_record["logprobs"] = with_logprobs
        self._blend_record["is_healing"] = bool(healed_prefix)
        self._record["params"] = _get_params_address(sampler)
        self._record["bias"] = addressof(self._bias)
        self._update_addresses()

    def has_candidates(self) -> bool:
        assert self._sampler
        vocab_size, automaton = self.blend.vocab_size, self._sampler.automaton
        is_candidate = self._bias[:vocab_size] > -np.inf
        if self.constraint:
            is_candidate &= np.unpackbits(self.constraint.mask, bitorder="little")[:vocab_size] > 0
        if automaton is not None:
            is_candidate &= automaton[self._record["automaton_state"]] != utf8.REJECTED
        return bool(is_candidate.any())

    def take_outputs(self, max_count: int = MAX_STEPS) -> tuple[list[int], LogprobTables]:
        ids, self.ids = self.ids[:max_count], self.ids[max_count:]
        tables = self._logprob_tables[self._taken_count :][: len(ids)]
        self._taken_count += len(ids)
        if not self.ids:
            self._taken_count = self._record["tables_filled"] = 0
        return ids, tables

    def fork(self) -> Self:
        other = copy.copy(self)
        other._record, other._blend_record = self._record.copy(), self._blend_record.copy()
        other._token_counts, other.ids = copy.copy(self._token_counts), []
        other._update_addresses()
        return other

    def load_inputs(self, states: list[ModelSequenceState]) -> dict[ModelSequenceState, int]:
        """Return the address of each state's input token, which the kernel overwrites."""
        self._inputs[: len(states)] = [state.token_ids[-1] for state in states]
        size = self._inputs.itemsize
        return {state: self.address + size * index for index, state in enumerate(states)}

    def bind_logits(
        self,
        rows: list[tuple[int, int]],
        ngram_index: CpuNgramIndex | None,
        proposals: Sequence[int],
    ) -> None:
        self._rows[: len(rows)] = rows
        self._blend_record["history"] = ngram_index.address if ngram_index else 0
        self._record["proposal_count"] = len(proposals)
        if proposals:
            self._record["proposals"][: len(proposals)] = proposals

    @property
    def last_id(self) -> int:
        """The token that the kernel sampled last."""
        return int(self._inputs.item(0))

    def update_mask(self) -> bool:
        """Advance the constraint by the sampled token. Return whether another step may follow."""
        assert self.constraint
        self.constraint.accept_token(self.last_id)
        return not self.constraint.is_blocked

    def collect_new_ids(self) -> list[int]:
        """Append the ids that the kernel has just sampled to `ids`, and return them."""
        rows = slice(self._taken_count + len(self.ids), int(self._record["tables_filled"]))
        new_ids: list[int] = self._logprob_tables[rows, 0, ID].astype(int).tolist()
        self.ids += new_ids
        self.excluded_ids = []
        return new_ids

    def _load_penalty_state(self, sampler: Sampler, generated_ids: Sequence[int]) -> None:
        count, recent_ids = len(generated_ids), list(generated_ids[-PENALTY_RANGE:])
        self._record["count"] = count
        if recent_ids:
            slots = np.arange(count - len(recent_ids), count) % PENALTY_RANGE
            self._record["recent"][slots] = recent_ids
        if sampler.options.presence_penalty or sampler.options.frequency_penalty:
            counts = np.bincount(np.array(generated_ids, int), minlength=len(sampler.bias))
            self._token_counts = counts.astype(np.float32)

    def _update_addresses(self) -> None:
        record, counts = self._record, self._token_counts
        self._logprob_tables = np.zeros((MAX_STEPS, *self.blend.table_shape))
        self._blend_record["logprob_tables"] = addressof(self._logprob_tables)
        record["blend"] = addressof(self._blend_record)
        record["counts"] = 0 if counts is None else addressof(counts)
        self.address = addressof(record)
        self._inputs, self._rows = record["inputs"], self._blend_record["rows"]
