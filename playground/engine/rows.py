"""Model states that read different prompts, and whose logits the engine combines itself."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from playground.backends.network import MAX_ROWS
from playground.backends.runner import Logits, ModelRunner
from playground.backends.sequence_state import ModelSequenceState
from playground.tokenization.token_map import TokenMap

_MAX_STEP_TOKENS = 8  # Tokens per row per pass. One base token may map to several voice tokens.


class Row:
    """One network's state for a prompt of its own, followed by a sequence's tokens."""

    def __init__(self, state: ModelSequenceState, token_map: TokenMap) -> None:
        """`token_map` is from the sequence's vocabulary to the network's."""
        self.state, self._token_map = state, token_map
        self.lookahead_count = 0  # The count of `state.token_ids` past the end of the sequence.
        self.logits = np.empty((0, 0), np.float32)  # The latest pass's [step, padded vocab].

    def fork(self) -> Self:
        other = copy.copy(self)
        other.state = self.state.fork()
        return other

    @property
    def needs_pass(self) -> bool:
        return self.state.pending_count >= 0

    def append(self, token_id: int) -> None:
        ids = self._token_map.convert_ids([token_id])
        self.state.token_ids.extend(ids[self.lookahead_count :])
        self.lookahead_count = max(self.lookahead_count - len(ids), 0)

    def compute_lookahead(self, runner: ModelRunner, next_ids: Sequence[int]) -> None:
        """Run one pass over the pending tokens, and as many of `next_ids` as fit.

        The caller must then `append` each of `next_ids`.
        """
        state, token_count = self.state, self.state.pending_count + 1
        max_count = min(state.network.max_batched_tokens - token_count, state.remaining_steps - 1)
        ids = self._token_map.convert_ids(next_ids)[: max(int(max_count), 0)]
        state.token_ids.extend(ids)
        self.lookahead_count = len(ids)
        (self.logits,) = runner.compute_logits([state], token_count + len(ids))

    def compute_logprobs(self, vocab_size: int) -> Logits:
        """Return the prediction at the end of the sequence, unless the row `needs_pass`."""
        return log_softmax(self.logits[-1 - self.lookahead_count, :vocab_size])


def compute_rows(runner: ModelRunner, rows: Iterable[Row]) -> None:
    """Compute the logits of `rows`. Rows with equal pending token counts share a pass.

    After an exception, each row is either computed or unchanged.
    """
    groups: dict[int, list[tuple[Row, ModelSequenceState]]] = defaultdict(list)
    for row in (row for row in rows if row.needs_pass):
        state = row.state.fork()
        while state.pending_count >= _MAX_STEP_TOKENS:
            runner.prefill([state], _MAX_STEP_TOKENS)
        groups[state.pending_count + 1].append((row, state))
    for token_count, group in groups.items():
        for batch in itertools.batched(group, MAX_ROWS // token_count, strict=False):
            batch_logits = runner.compute_logits([state for _, state in batch], token_count)
            for (row, state), logits in zip(batch, batch_logits, strict=True):
                row.state, row.logits = state, logits


def log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted
