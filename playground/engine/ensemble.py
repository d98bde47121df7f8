"""The contract of an ensemble, which predicts as one model, and of its sequences."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Self

from playground.backends.network import BLOCK_TOKENS
from playground.backends.runner import NGRAM_BYTES_PER_TOKEN, Blend, LogprobTables
from playground.backends.sequence_state import ModelSequenceState
from playground.engine.decode import DecodeSequence
from playground.engine.job import Job, Work
from playground.engine.tokenized_text import TokenizedText
from playground.engine.window import get_min_stride
from playground.models.model import Model
from playground.protocol.errors import BadModel
from playground.protocol.options import Blending, Sampling
from playground.protocol.replies import Token
from playground.sampling.layout import FIRST_MEMBER, ID, LOGPROB, RECALLED
from playground.sampling.sampler import Sampler
from playground.tokenization.detokenizer import IncrementalDetokenizer
from playground.tokenization.healing import SplitFilter
from playground.tokenization.tokenizer import Tokenizer


class Sequence(DecodeSequence, ABC):
    """One text, which `Ensemble.prefill` creates.

    To extend it: set its `sampling`, `configure`, `prepare`, request a decode, and `take_outputs`.
    """

    ensemble: Ensemble

    @abstractmethod
    def fork(self) -> Self: ...

    @abstractmethod
    def configure(
        self,
        ensemble: Ensemble,
        sampler: Sampler,
        allowed_ids: Iterable[int] | None,
        with_logprobs: bool,
    ) -> None:
        """Switch to `ensemble` and its `sampler`. See `SamplingState.configure`."""

    @abstractmethod
    def prepare(self, job: Job) -> Work[int]:
        """Run any pending prefill, and return the maximum number of decode steps after it."""

    @abstractmethod
    def rewind(self, job: Job, position: int, unsent_count: int) -> Work[Self]:
        """Return the sequence after its first `position` sampled ids. `self` becomes invalid.

        The last `unsent_count` of those ids start its next output. `position` never decreases
        between calls. The caller assigns a new `sampling`, and calls `configure`.
        """

    @abstractmethod
    def take_outputs(
        self, detokenizer: IncrementalDetokenizer
    ) -> Iterator[tuple[tuple[int, ...], Token]]:
        """Yield the ids for `detokenizer`, and the record, of each newly decoded token."""

    @abstractmethod
    def list_states(self) -> list[ModelSequenceState]:
        """Return the states that a later request may continue."""

    def save_recent_states(self) -> None:
        """Checkpoint small recurrent states for `list_states`, near the end of a generation.

        The final states cannot be reused if they include tokens past the end of the text.
        """

    def convert_for(self, ensemble: Ensemble) -> Sequence:
        """Return the same text as a sequence that `configure` can switch to `ensemble`."""
        return self

    def take_ids(self, max_count: int, end_ids: frozenset[int]) -> list[int]:
        """Take up to `max_count` outputs as ids with no records, unless one is in `end_ids`."""
        return []

    def matches_generated_ids(self, ids: list[int]) -> bool:
        """Return whether the states hold the prompt followed by exactly `ids`."""
        return False


class Ensemble(ABC):
    """`TokenEnsemble` blends models of one vocabulary, and `ByteEnsemble` those of several.

    Input is in the tokens of `primary_model`, the first member with a weight. Predictions are
    over the ids of `tokenizer`, as logprob tables, from which `Token` records are built.
    """

    def __init__(
        self, weights: dict[Model, float], options: Blending, tokenizer: Tokenizer
    ) -> None:
        """A member whose weight is 0 is only reported in the records."""
        self.models, self.tokenizer = list(weights), tokenizer
        self.weighted_models = [model for model, weight in weights.items() if weight]
        self.primary_model, self.notes = self.weighted_models[0], options.notes or ""
        self.recall = options.recall
        self.prompt_window = options.prompt_window if isinstance(options, Sampling) else None
        self.uses_ngrams = bool(self.recall or any(m.voice_ngrams for m in self.weighted_models))
        is_product, vocab_size = options.blend == "product", len(tokenizer.pieces)
        total = 1 if is_product else sum(weights.values())
        blend_weights = [weight / total for weight in weights.values()]
        alternative_count = min(options.alternatives, vocab_size)
        self.blend = Blend(
            blend_weights, is_product, vocab_size, alternative_count, range(len(blend_weights))
        )

    @abstractmethod
    def prefill(self, job: Job, context: TokenizedText) -> Work[Sequence]: ...

    @abstractmethod
    def score(self, job: Job, sequences: list[Sequence], targets: list[int]) -> Work[LogprobTables]:
        """Extend each sequence by `targets`, and return their tables: [target, sequence]."""

    @abstractmethod
    def encode_targets(self, ids: list[int], texts: list[str]) -> list[int]:
        """Convert tokens of `primary_model`, as `ids` and `texts`, to the targets of `score`."""

    @abstractmethod
    def build_scored_tokens(
        self,
        tables: LogprobTables,
        ids: list[int],
        texts: list[str],
        detokenizer: IncrementalDetokenizer,
    ) -> list[Token]:
        """Return a record for each of `ids`, given the `tables` of their targets."""

    @abstractmethod
    def build_next_tokens(
        self, table: LogprobTables, detokenizer: IncrementalDetokenizer
    ) -> list[Token]:
        """Return the records of the alternatives in `table`."""

    @abstractmethod
    def create_sampler(self, options: Sampling, favoured: str = "") -> Sampler:
        """The first token of `favoured` gets a bias, so the output tends to start that text."""

    @abstractmethod
    def get_detokenizer(self, context: TokenizedText) -> IncrementalDetokenizer:
        """Return a detokenizer at the end of `context`, for the outputs that continue it."""

    def prefill_part(
        self, job: Job, context: TokenizedText, max_count: int | None
    ) -> Work[tuple[int, int]]:
        """Cache more of `context`, and return the cached and the total token count.

        An ensemble with a slow prefill stops after `max_count` tokens.
        """
        yield from self.prefill(job, context)
        return len(context.ids), len(context.ids)

    def heal_last_word(
        self, job: Job, context: TokenizedText, is_usable: SplitFilter
    ) -> Work[TokenizedText]:
        """Return `context`, healed at the most probable split of its last word."""
        yield from ()
        return context

    def create_context(self, text: str, heal: bool = False) -> TokenizedText:
        return TokenizedText(self.primary_model.tokenizer, text, heal, notes=self.notes)

    def retokenize_context(self, job: Job, context: TokenizedText) -> Work[TokenizedText]:
        """Return `context` with this ensemble's notes, in the tokens of `primary_model`."""
        return context.retokenize_text(job, self.primary_model.tokenizer, self.notes)

    def list_banned_words(self) -> list[str]:
        return [word for model in self.weighted_models for word in model.banned]

    def estimate_memory(self, prompt_length: int, sequence_count: int, new_length: int) -> int:
        """Return the peak bytes of the caches and n-gram indexes. Lengths are in tokens."""
        total, length = 0, prompt_length + new_length
        for network in {model.network for model in self.models}:
            window = network.window or length
            total += network.estimate_cache_bytes(min(prompt_length, window))
            if length <= window:
                total += sequence_count * network.estimate_fork_bytes(prompt_length, new_length)
            elif new_length <= get_min_stride(window // 2):
                # Each sequence's window slides once, in turn, to the same prompt token.
                total += network.estimate_cache_bytes(window) * (sequence_count > 1)
                # A fork copies at most one block of a cache that it shares.
                own_count = min(new_length + BLOCK_TOKENS, window)
                total += sequence_count * network.estimate_fork_bytes(window - own_count, own_count)
            else:
                total += sequence_count * network.estimate_cache_bytes(window)
        indexed_count = (prompt_length + 2 * sequence_count * new_length) * self.uses_ngrams
        return total + NGRAM_BYTES_PER_TOKEN * indexed_count

    def exceeds_window(self, token_count: int) -> bool:
        return any(token_count > (m.network.window or token_count) for m in self.weighted_models)

    def check_finite(self, tables: LogprobTables) -> LogprobTables:
        if not math.isfinite(tables.sum()):
            names = ", ".join(model.name for model in self.models)
            raise BadModel(f"Non-finite logprobs from {names}; check the weights for NaN or Inf.")
        return tables

    def build_records(self, rows: list[list[float]], get_text: Callable[[int], str]) -> list[Token]:
        """Return a record with the members' logprobs for each of a table's `rows`."""
        names = [model.name for model in self.models]
        if len(names) == 1:  # A fast path for one member, three times as fast as the general case.
            return [
                Token(get_text(int(i)), int(i), logprob, recalled or None, {names[0]: member})
                for i, logprob, recalled, member in rows
            ]
        return [
            Token(
                get_text(int(row[ID])),
                int(row[ID]),
                row[LOGPROB],
                row[RECALLED] or None,
                dict(zip(names, row[FIRST_MEMBER:], strict=False)),
            )
            for row in rows
        ]

    def iter_records(
        self, tables: LogprobTables, get_text: Callable[[int], str]
    ) -> Iterator[Token]:
        """Yield the record of each table's token, with members and alternatives if requested.

        Records are built lazily, since a token's text depends on the tokens before it.
        """
        if self.blend.alternative_count:
            for table in tables.tolist():
                token, *token.alternatives = self.build_records(table, get_text)
                yield token
        else:
            columns = tables[:, 0, (ID, LOGPROB, RECALLED)].T.tolist()
            for token_id, logprob, recalled in zip(*columns, strict=True):
                yield Token(get_text(int(token_id)), int(token_id), logprob, recalled or None)
