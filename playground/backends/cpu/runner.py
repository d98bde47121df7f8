"""The `ModelRunner`. It samples on the CPU kernels, whichever back end computes the logits."""

import math
import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import numpy as np

from playground.backends.cpu.kernels import ngrams
from playground.backends.cpu.kernels.blend import score_tokens
from playground.backends.cpu.kernels.native import (
    Array,
    Ids,
    Int64s,
    addressof,
    compile_entry_point,
    compile_kernel,
)
from playground.backends.cpu.kernels.sample import sample_tokens
from playground.backends.cpu.kernels.thread_pool import ThreadPool, build_program, create_call
from playground.backends.cpu.network import CpuNetwork, Executor
from playground.backends.cpu.ngram_index import CpuNgramIndex
from playground.backends.cpu.sampling_state import CpuSamplingState, create_blend_record
from playground.backends.network import MAX_ROWS, EagerNetwork, Network
from playground.backends.runner import Blend, Logits, LogprobTables, ModelRunner, RunnerSequence
from playground.backends.sequence_state import ModelSequenceState
from playground.sampling.layout import pad_vocab_size

# Maps each state to the address of its first step's logits, and the byte stride between steps.
_LogitsRows = dict[ModelSequenceState, tuple[int, int]]
_Executors = dict[Network, Executor]  # Keyed by base network, if its pass runs in parts.
# The row limit of a scoring pass that runs in parts. The logits kernel cannot be split.
_SCORED_ROWS = 32


class CpuModelRunner(ModelRunner):
    create_sampling_state: Any = CpuSamplingState
    create_ngram_index: Any = CpuNgramIndex

    def __init__(self) -> None:
        self.pool, self._is_preempted = ThreadPool(), False
        for kernel in (sample_tokens, score_tokens):
            compile_kernel(kernel, None)  # Compile before the first request.
        compile_entry_point(ngrams.append_tokens)

    def set_preemption(self, is_requested: bool) -> None:
        self._is_preempted = is_requested
        self.pool.set_preemption(is_requested)

    def close(self) -> None:
        self.pool.close()

    def prefill(self, states: Sequence[ModelSequenceState], token_count: int) -> None:
        self._forward(states, token_count, with_logits=False)

    def prefill_in_parts(self, state: ModelSequenceState, max_token_count: int) -> Iterator[None]:
        with _reserve_executors([state], max_token_count, MAX_ROWS) as (executors, max_steps):
            pass_count = math.ceil(max_token_count / max_steps)
            token_count = math.ceil(max_token_count / pass_count)
            yield from self._forward_in_parts([state], token_count, executors, with_logits=False)

    def compute_logits(
        self, states: Sequence[ModelSequenceState], token_count: int
    ) -> list[Logits]:
        self._forward(states, token_count)
        logits = {
            state: network.logits[index : token_count * len(batch) : len(batch)].copy()
            for network, batch in _group_by_network(states).items()
            for index, state in enumerate(batch)
        }
        return [logits[state] for state in states]

    def predict(
        self, blend: Blend, sequences: Sequence[RunnerSequence], is_healing: bool = False
    ) -> Logits:
        records = self._bind_blends(blend, sequences, self._forward(_list_states(sequences), 1))
        logits = np.empty((len(sequences), 2, pad_vocab_size(blend.vocab_size)), np.float32)
        records["output"], records["is_healing"] = list(map(addressof, logits)), is_healing
        records["logprobs"] = False
        self._run_scoring(blend, records, [0], appended_count=0)
        return logits

    def score(
        self, blend: Blend, sequences: Sequence[RunnerSequence], targets: Sequence[int]
    ) -> LogprobTables:
        for state in (states := _list_states(sequences)):
            state.token_ids.extend(targets)
        return self._score_logits(blend, sequences, targets, self._forward(states, len(targets)))

    def score_in_parts(
        self, blend: Blend, sequences: Sequence[RunnerSequence], targets: Sequence[int]
    ) -> Generator[None, None, LogprobTables]:
        states = _list_states(sequences)
        with _reserve_executors(states, len(targets), _SCORED_ROWS) as (executors, max_steps):
            targets = targets[:max_steps]
            for state in states:
                state.token_ids.extend(targets)
            rows = yield from self._forward_in_parts(states, len(targets), executors)
            return self._score_logits(blend, sequences, targets, rows)

    def decode(
        self,
        sequences: Sequence[RunnerSequence],
        max_steps: int,
        max_seconds: float,
        proposals: Sequence[int] = (),
    ) -> int:
        states = _list_states(sequences)
        samplings = [cast(CpuSamplingState, sequence.sampling) for sequence in sequences]
        # A checkpoint undoes a rejected proposal, or the progress of a batch in which an eager
        # network then raises an exception.
        checkpoints = {
            state: state.fork()
            for state in states
            if (proposals and not state.is_truncatable)
            or (len(sequences) > 1 and isinstance(state.network, EagerNetwork))
        }
        try:
            if proposals:
                rows, programs = self._verify_proposals(states[0], proposals), list[Int64s]()
            else:
                rows, programs = self._prepare_decode(sequences, states, samplings, max_steps)
        except Exception:
            for state, checkpoint in checkpoints.items():
                state.restore(checkpoint)
            raise

        max_steps = 1 if proposals else max_steps
        for sequence, sampling in zip(sequences, samplings, strict=True):
            if ngram_index := cast(CpuNgramIndex | None, sequence.ngram_index):
                ngram_index.reserve_capacity(max_steps + len(proposals))
            sampling.bind_logits(
                _list_member_rows(sampling.blend, sequence, rows), ngram_index, proposals
            )
        addresses = np.array([sampling.address for sampling in samplings])
        programs.append(build_program([create_call(sample_tokens, len(sequences), addresses)]))
        step, has_failed = np.concatenate(programs), False
        eager_batches = _list_eager_batches(sequences, samplings)
        for _ in self._run_steps(step, samplings, max_steps, max_seconds, bool(eager_batches)):
            try:
                for network, caches, sources in eager_batches:
                    input_ids = [[sampling.last_id] for sampling in sources]
                    network.forward(caches, np.array(input_ids, np.int32), with_logits=True)
            except Exception:
                if len(sequences) == 1:
                    raise
                has_failed = True  # The steps so far are valid. The next call isolates the fault.
                break

        for sequence, sampling in zip(sequences, samplings, strict=True):
            token_ids = sampling.collect_new_ids()
            for state in sequence.states:
                state.token_ids.extend(token_ids)
                if has_failed and state in checkpoints:
                    state.restore(checkpoints[state])
                elif not proposals:
                    state.computed_count = len(state.token_ids) - 1
                elif len(token_ids) <= len(proposals) and state in checkpoints:
                    state.restore(checkpoints[state])  # The next pass prefills accepted tokens.
                else:
                    state.truncate(len(state.token_ids) - 1)
        return len(token_ids)

    def _forward(
        self, states: Sequence[ModelSequenceState], token_count: int, with_logits: bool = True
    ) -> _LogitsRows:
        """Compute the next `token_count` tokens of each state, in one pass for each network."""
        rows: _LogitsRows = {}
        for network, batch in _group_by_network(states).items():
            caches, token_ids = _collect_inputs(batch, token_count)
            if isinstance(network, CpuNetwork):
                network.forward(self.pool, caches, token_ids, with_logits)
            else:
                cast(EagerNetwork, network).forward(caches, token_ids, with_logits)
            for state in batch:
                state.computed_count += token_count
            rows |= _locate_logits(network.logits, batch)
        return rows

    def _forward_in_parts(
        self,
        states: Sequence[ModelSequenceState],
        token_count: int,
        executors: _Executors,
        with_logits: bool = True,
    ) -> Generator[None, None, _LogitsRows]:
        """Like `_forward`, but yield between the parts of each pass that has an executor."""
        rows: _LogitsRows = {}
        for network, executor in executors.items():
            batch = [state for state in states if state.network.base is network]
            forks = [state.fork() for state in batch]  # A cancelled pass modifies only `forks`.
            caches, token_ids = _collect_inputs(forks, token_count)
            program = executor.prepare_forward(caches, token_ids, with_logits)
            part_count = min(cast(CpuNetwork, network).count_parts(token_ids.size), len(program))
            for index, part in enumerate(np.array_split(program, part_count)):
                if index or rows:
                    yield None
                self.pool.run(part)
            for state, fork in zip(batch, forks, strict=True):
                fork.computed_count += token_count
                state.restore(fork)
            rows |= _locate_logits(executor.workspace.logits, batch)
        # `other_states` run last, since another batch would overwrite their logits.
        other_states = [state for state in states if state not in rows]
        return rows | self._forward(other_states, token_count, with_logits)

    def _prepare_decode(
        self,
        sequences: Sequence[RunnerSequence],
        states: list[ModelSequenceState],
        samplings: list[CpuSamplingState],
        max_steps: int,
    ) -> tuple[_LogitsRows, list[Int64s]]:
        """Return the logits addresses, and the programs that compute one decode step per run."""
        token_addresses: dict[ModelSequenceState, int] = {}
        for sequence, sampling in zip(sequences, samplings, strict=True):
            token_addresses |= sampling.load_inputs(sequence.states)
        for state in states:
            if state.pending_count:
                self.prefill([state], state.pending_count)
        rows, programs = _LogitsRows(), []
        for network, batch in _group_by_network(states).items():
            rows |= _locate_logits(network.logits, batch)
            if isinstance(network, CpuNetwork):
                caches = [state.get_writable_cache() for state in batch]
                addresses = [token_addresses[state] for state in batch]
                programs.append(network.prepare_decode(caches, addresses, max_steps))
            else:
                self._forward(batch, 1)
        return rows, programs

    def _verify_proposals(self, state: ModelSequenceState, proposals: Sequence[int]) -> _LogitsRows:
        """Compute the logits after the last token and after each proposal, in one pass."""
        pending_count = state.pending_count
        state.token_ids.extend(proposals)
        start, stride = self._forward([state], pending_count + 1 + len(proposals))[state]
        del state.token_ids[-len(proposals) :]
        return {state: (start + pending_count * stride, stride)}

    def _run_steps(
        self,
        step: Int64s,
        samplings: list[CpuSamplingState],
        max_steps: int,
        max_seconds: float,
        has_eager_networks: bool,
    ) -> Iterator[None]:
        """Repeat the kernels of `step`. If Python has work between steps, yield there."""
        constrained = [sampling for sampling in samplings if sampling.constraint]
        if not constrained and not has_eager_networks:
            self.pool.run(step, max_steps)
            return
        deadline = time.monotonic() + max_seconds if constrained else math.inf
        for remaining_count in reversed(range(max_steps)):
            self.pool.run(step)
            are_ready = [sampling.update_mask() for sampling in constrained]
            if not (remaining_count and all(are_ready)) or time.monotonic() > deadline:
                return
            if has_eager_networks and self._is_preempted:
                return
            yield

    def _bind_blends(
        self, blend: Blend, sequences: Sequence[RunnerSequence], rows: _LogitsRows
    ) -> Array:
        records = np.repeat(create_blend_record(blend), len(sequences))
        for record, sequence in zip(records, sequences, strict=True):
            record["rows"][: len(blend.weights)] = _list_member_rows(blend, sequence, rows)
            if sequence.ngram_index:
                record["history"] = cast(CpuNgramIndex, sequence.ngram_index).address
        return records

    def _score_logits(
        self,
        blend: Blend,
        sequences: Sequence[RunnerSequence],
        targets: Sequence[int],
        rows: _LogitsRows,
    ) -> LogprobTables:
        for sequence in sequences:
            if sequence.ngram_index:
                sequence.ngram_index.extend(targets)
        records = self._bind_blends(blend, sequences, rows)
        return self._run_scoring(blend, records, targets, appended_count=len(targets))

    def _run_scoring(
        self, blend: Blend, records: Array, targets: Sequence[int], appended_count: int
    ) -> LogprobTables:
        """`appended_count` is the number of `targets` that the n-gram indexes already hold."""
        tables = np.zeros((len(records), len(targets), *blend.table_shape))
        records["logprob_tables"], ids = list(map(addressof, tables)), np.array(targets, np.int32)
        arguments = (records, len(records), appended_count, ids)
        self.pool.run(
            build_program([create_call(score_tokens, len(records) * len(ids), *arguments)])
        )
        return tables.swapaxes(0, 1)


def _list_states(sequences: Sequence[RunnerSequence]) -> list[ModelSequenceState]:
    return [state for sequence in sequences for state in sequence.states]


def _list_eager_batches(
    sequences: Sequence[RunnerSequence], samplings: list[CpuSamplingState]
) -> list[tuple[EagerNetwork, list[Any], list[CpuSamplingState]]]:
    """Return each eager network, with the cache and the sampling state of each of its rows."""
    batches: dict[Network, tuple[EagerNetwork, list[Any], list[CpuSamplingState]]] = {}
    for sequence, sampling in zip(sequences, samplings, strict=True):
        for state in sequence.states:
            if isinstance(network := state.network.base, EagerNetwork):
                _, caches, sources = batches.setdefault(network, (network, [], []))
                caches.append(state.cache)
                sources.append(sampling)
    return list(batches.values())


def _group_by_network(
    states: Sequence[ModelSequenceState],
) -> dict[Network, list[ModelSequenceState]]:
    """Return the batch of each base network."""
    batches: dict[Network, list[ModelSequenceState]] = defaultdict(list)
    for state in states:
        batches[state.network.base].append(state)
    return batches


@contextmanager
def _reserve_executors(
    states: Sequence[ModelSequenceState], step_count: int, row_count: int
) -> Iterator[tuple[_Executors, int]]:
    """Yield an executor per network whose pass can be split, and the maximum steps per pass.

    A pass with an executor may have `row_count` rows, even if `max_batched_tokens` is lower.
    """
    with ExitStack() as stack:
        executors, max_steps = _Executors(), step_count
        for network, batch in _group_by_network(states).items():
            max_rows = network.max_batched_tokens
            if (
                isinstance(network, CpuNetwork)
                and network.count_parts(step_count * len(batch)) > 1
                and (executor := stack.enter_context(network.reserve_executor()))
            ):
                executors[network], max_rows = executor, max(max_rows, row_count)
            max_steps = min(max_steps, max_rows // len(batch))
        yield executors, max_steps


def _collect_inputs(batch: list[ModelSequenceState], token_count: int) -> tuple[list[Any], Ids]:
    """Return the writable caches of `batch`, and its next token ids: [sequence, step]."""
    chunks = [s.token_ids[s.computed_count : s.computed_count + token_count] for s in batch]
    return [state.get_writable_cache() for state in batch], np.array(chunks, np.int32)


def _locate_logits(logits: Logits, batch: list[ModelSequenceState]) -> _LogitsRows:
    start, row_bytes = addressof(logits), logits.strides[0]
    return {s: (start + i * row_bytes, len(batch) * row_bytes) for i, s in enumerate(batch)}


def _list_member_rows(
    blend: Blend, sequence: RunnerSequence, rows: _LogitsRows
) -> list[tuple[int, int]]:
    if sequence.logits is not None:
        return [(addressof(sequence.logits[index]), 0) for index in blend.logits_indexes]
    return [rows[sequence.states[index]] for index in blend.logits_indexes]
