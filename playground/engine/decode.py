"""The decode step, with speculative decoding: a draft proposes tokens, and the model verifies them.

Both sample with the same random numbers, and a proposal is accepted only if it equals the model's
own sample. The text is therefore the same as without a draft.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from playground.backends.network import MAX_ROWS
from playground.backends.runner import ModelRunner, RunnerSequence
from playground.backends.sequence_state import ModelSequenceState
from playground.engine.rows import Row, compute_rows
from playground.models.draft import Draft

TIME_SLICE = 0.008  # Seconds that a queue may run while others wait.
_DRAFT_CONTEXT = 64  # Trailing tokens that a draft model prefills. Its proposals need not be exact.
_MAX_PENDING_TOKENS = 4  # After rejections, the most tokens that a verifying pass recomputes.


class DecodeSequence(RunnerSequence):
    cost = 0.0  # The approximate multiply-adds of one decode step.
    # The `id` of each base network, if step time is independent of batch size, as on a GPU.
    flat_cost_networks: frozenset[int] = frozenset()
    batch_fraction = 1 / MAX_ROWS  # The fraction of a batch's rows that the sequence uses.
    draft: Draft | None = None
    draft_state: ModelSequenceState | None = None
    rows: Mapping[Any, Row] = frozendict()  # A sequence with rows takes one step at a time.

    def combine_rows(self) -> None:
        """Compute `logits` from the logits of `rows`."""


@dataclass
class DecodeRequest:
    """Asks for 1 to `max_steps` decode steps for each sequence, no sooner than `not_before`."""

    sequences: list[DecodeSequence]  # The engine removes each one that it has scheduled.
    max_steps: int
    not_before: float = 0


def decode_batch(
    runner: ModelRunner, sequences: list[DecodeSequence], max_steps: int, max_passes: int
) -> int:
    """Extend each sequence by 1 to `max_steps` tokens in `max_passes`, and return their number."""
    start, first = time.monotonic(), sequences[0]
    if rows := [row for sequence in sequences for row in sequence.rows.values()]:
        compute_rows(runner, rows)
        for sequence in sequences:
            sequence.combine_rows()
    may_speculate = len(sequences) == 1 and max_steps > 1 and not first.sampling.constraint
    draft, proposals = first.draft if may_speculate else None, []
    if draft and draft.is_profitable():
        count = min(draft.speculative_token_count, max_steps - 1)
        proposals = _propose_tokens(runner, first, draft, count)
    step_count = runner.decode(sequences, min(max_steps, max_passes), TIME_SLICE, proposals)
    if draft:
        draft.add_timing(step_count, time.monotonic() - start, speculated=bool(proposals))
    return step_count


def _propose_tokens(
    runner: ModelRunner, sequence: DecodeSequence, draft: Draft, count: int
) -> list[int]:
    (target,), state, network = sequence.states, sequence.draft_state, draft.network
    if target.pending_count > _MAX_PENDING_TOKENS:
        runner.prefill([target], target.pending_count)
    if not state or state.pending_count > _DRAFT_CONTEXT or state.remaining_steps < count:
        length = min(_DRAFT_CONTEXT, (network.window or 2 * _DRAFT_CONTEXT) // 2)
        state = sequence.draft_state = ModelSequenceState(network, target.token_ids[-length:])
    while state.pending_count:
        runner.prefill([state], min(state.pending_count, network.max_batched_tokens))
    proposer = RunnerSequence([state.fork()])  # Proposals must not enter the n-gram index.
    proposer.sampling, proposals = sequence.sampling.fork(), list[int]()
    while len(proposals) < count:
        runner.decode([proposer], count - len(proposals), TIME_SLICE)
        proposals += proposer.sampling.take_outputs()[0]
    return proposals
