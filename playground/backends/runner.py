"""The boundary between the engine and the back ends. No memory address crosses it."""

from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from playground.backends.sequence_state import ModelSequenceState
from playground.sampling.constraint import Constraint
from playground.sampling.layout import FIRST_MEMBER
from playground.sampling.sampler import History, Sampler
from playground.tokenization.tokenizer import Tokenizer

Logits = NDArray[np.float32]
LogprobTables = NDArray[np.float64]  # The last two axes are those of `sampling.layout`.
MAX_STEPS = 128  # Decode steps in one call of `ModelRunner.decode`.
NGRAM_BYTES_PER_TOKEN = 56  # An upper bound on an `NgramIndex`'s memory per token.


class NgramIndex(Protocol):
    """The n-grams of a text, which recall and instant voices mix into a prediction."""

    def fork(self) -> Self: ...

    def extend(self, tokens: Sequence[int]) -> None: ...


@dataclass(eq=False)
class Blend:
    """How the members' logits combine into one distribution. Lists are indexed by member."""

    weights: Sequence[float]
    is_product: bool
    vocab_size: int
    alternative_count: int
    logits_indexes: Sequence[int]  # Indexes into `RunnerSequence.states` or `.logits`.
    recall: float = 0
    voices: Sequence[NgramIndex | None] = ()
    compiled: Any = None  # The runner's cached representation of these fields.

    @property
    def table_shape(self) -> tuple[int, int]:
        return 1 + self.alternative_count, FIRST_MEMBER + len(self.weights)


class SamplingState(Protocol):
    """One sequence's random numbers, penalties and sampled outputs."""

    constraint: Constraint | None
    excluded_ids: list[int]  # Ids that are masked for the next token only.
    ids: list[int]  # Sampled ids that `take_outputs` has not yet returned.

    def configure(
        self,
        blend: Blend,
        sampler: Sampler,
        history: History,
        allowed_ids: Iterable[int] | None,
        with_logprobs: bool,
    ) -> None:
        """Set the sampling parameters. Unless `with_logprobs`, logprobs may be unnormalized."""

    def has_candidates(self) -> bool:
        """Return whether the bias, the constraint and the automaton leave any token to sample."""

    def take_outputs(self, max_count: int = MAX_STEPS) -> tuple[list[int], LogprobTables]:
        """Remove the oldest of `ids`, with their tables. `decode` requires empty `ids`."""

    def fork(self) -> Self:
        """Return a copy that gets the same random numbers."""


@dataclass(eq=False)
class RunnerSequence:
    """One sequence of a batch."""

    states: list[ModelSequenceState]  # One state per distinct network.
    ngram_index: NgramIndex | None = None  # Indexes the prompt and the generated tokens.
    logits: Logits | None = None  # [member, padded vocab], if the engine computes them itself.
    sampling: SamplingState = field(init=False, repr=False)  # Only `decode` needs it.


class ModelRunner(Protocol):
    """Executes batches, on one thread at a time. No result depends on the rest of its batch."""

    def create_sampling_state(
        self,
        seed: int,
        index: int,
        constraint: Constraint | None = None,
        retry_count: int = 0,
        excluded_ids: Collection[int] = (),
    ) -> SamplingState:
        """Each combination of `seed`, `index` and `retry_count` has its own random numbers."""

    def create_ngram_index(
        self,
        tokenizer: Tokenizer,
        tokens: Sequence[int],
        note_token_count: int = 0,
        earlier: Any = None,
    ) -> NgramIndex:
        """`earlier` is the index of the text before `tokens`, and must not be extended later."""

    def prefill(self, states: Sequence[ModelSequenceState], token_count: int) -> None:
        """Compute the next `token_count` pending tokens of each state."""

    def prefill_in_parts(self, state: ModelSequenceState, max_token_count: int) -> Iterator[None]:
        """Compute 1 to `max_token_count` pending tokens in one pass, yielding between its parts.

        Other batches may run at a yield. If the iterator is closed there, `state` is unchanged.
        """

    def compute_logits(
        self, states: Sequence[ModelSequenceState], token_count: int
    ) -> list[Logits]:
        """Compute the next `token_count` tokens of each state. Return [step, padded vocab] each."""

    def predict(
        self, blend: Blend, sequences: Sequence[RunnerSequence], is_healing: bool = False
    ) -> Logits:
        """Compute each last token. Return [sequence, plain | biased by recall, padded vocab]."""

    def score(
        self, blend: Blend, sequences: Sequence[RunnerSequence], targets: Sequence[int]
    ) -> LogprobTables:
        """Extend each sequence by `targets`, and return their tables: [target, sequence]."""

    def score_in_parts(
        self, blend: Blend, sequences: Sequence[RunnerSequence], targets: Sequence[int]
    ) -> Generator[None, None, LogprobTables]:
        """Like `score`, for as many of `targets` as fit one pass, yielding between its parts.

        If the generator is closed at a yield, those targets remain as pending tokens.
        """

    def decode(
        self,
        sequences: Sequence[RunnerSequence],
        max_steps: int,
        max_seconds: float,
        proposals: Sequence[int] = (),
    ) -> int:
        """Extend each sequence by 1 to `max_steps` sampled tokens, and return their number.

        The ids and logprobs go to its `sampling`. `max_seconds` bounds work whose cost per step
        varies. `proposals` are a draft's next tokens for a batch of one, which one pass verifies.
        If a batch of several raises an exception, each of its sequences is unchanged.
        """

    def set_preemption(self, is_requested: bool) -> None:
        """From any thread, make `decode` return after its current step."""

    def close(self) -> None: ...
