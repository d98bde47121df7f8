"""A request's sampling options, compiled to tables over one vocabulary."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from playground.protocol.errors import BadRequest
from playground.protocol.options import Sampling
from playground.sampling import bans, pieces, utf8
from playground.sampling.layout import pad_vocab_size
from playground.sampling.penalties import compute_penalty_exemptions
from playground.sampling.word_bias import build_word_trie
from playground.tokenization.detokenizer import IncrementalDetokenizer
from playground.tokenization.normalization import normalize
from playground.tokenization.tokenizer import Tokenizer

# The logit bias in nats for the first token of `create_sampler`'s `favoured` text, such as the text
# after a template slot. That token is then sampled soon after it becomes probable.
FAVOURED_BIAS = 3.0
# The number of trailing tokens replayed to restore the word trie's node and the UTF-8 state.
_REPLAYED_TOKENS = 64


class History(NamedTuple):
    """The text before a sequence's next token."""

    prompt: str
    decoder: IncrementalDetokenizer  # The detokenizer's state at the end of `prompt`.
    generated_ids: Sequence[int]


class Sampler:
    compiled: Any = None  # The runner caches its native representation of these tables here.

    def __init__(
        self, tokenizer: Tokenizer, options: Sampling, model_bans: Iterable[str], uses_ngrams: bool
    ) -> None:
        self.tokenizer, self.options, self.end_ids = tokenizer, options, tokenizer.end_ids
        self.bias = np.full(pad_vocab_size(len(tokenizer.pieces)), -np.inf, np.float32)
        self.bias[: len(tokenizer.pieces)] = 0
        self.bias[list(tokenizer.suppressed_ids)] = -np.inf
        if options.end:
            self.add_end_ids(pieces.find_piece_ids(tokenizer, "end", options.end))
        words = {}
        for key, amount in (options.bias or {}).items():
            if pieces.is_word(tokenizer, key):
                words[key] = amount
            else:
                self.bias[pieces.find_piece_ids(tokenizer, "bias", key)] += amount
        _validate_words("bias", list(words))
        self.words = build_word_trie(tokenizer, tuple(words.items())) if words else None
        if options.allow and self.get_bias(None, "").max() == -np.inf:
            raise BadRequest.for_option("allow", "it matches no piece that can be written.")

        table = pieces.build_allow_automaton(tokenizer, options.allow) if options.allow else None
        self.automaton = utf8.build_utf8_automaton(tokenizer) if table is None else table
        _validate_words("ban", options.banned)
        banned = frozenset(options.banned).union(model_bans)
        self.ban_matcher = bans.get_matcher(banned) if banned else None
        self.penalty_exemptions = compute_penalty_exemptions(tokenizer, uses_ngrams)

    def add_end_ids(self, ids: list[int]) -> None:
        """Add `ids` to `end_ids`, and unmask any of them that are suppressed special tokens."""
        self.end_ids = self.end_ids.union(ids)
        self.bias[list(self.tokenizer.suppressed_ids.intersection(ids))] = 0

    def get_bias(
        self, allowed_ids: Iterable[int] | None, healed_prefix: str
    ) -> NDArray[np.float32]:
        """Return the bias, with -inf outside the option `allow` and outside `allowed_ids`."""
        bias, pattern = self.bias, self.options.allow
        if pattern:
            bias = _mask_bias(bias, pieces.find_allowed_ids(self.tokenizer, pattern, healed_prefix))
        if allowed_ids is None:
            return bias
        bias = _mask_bias(bias, ids := list(allowed_ids))
        if bias.max() == -np.inf:
            if pattern:  # The option `allow` takes precedence over `allowed_ids`.
                return self.get_bias(None, "")
            bias[ids] = 0  # Unmask suppressed ids, such as an unknown token in a `qa` answer.
        return bias

    def get_automaton_state(self, history: History) -> int:
        if self.automaton is None:
            return 0
        byte_ids = utf8.get_high_byte_ids(self.tokenizer)
        partial_ids = [byte_ids[byte] for byte in history.decoder.partial if byte_ids]
        token_ids = [*partial_ids, *history.generated_ids[-_REPLAYED_TOKENS:]]
        return utf8.follow_tokens(self.automaton, token_ids)

    def get_word_node(self, history: History) -> int:
        if not self.words:
            return 0
        prompt = normalize(history.prompt[-_REPLAYED_TOKENS:]).lower()
        prompt = prompt.removesuffix(history.decoder.healed_prefix.lower().lstrip(" "))
        root = int(bans.is_letter(prompt[-1:]))
        return self.words.follow_tokens(root, history.generated_ids[-_REPLAYED_TOKENS:])


def _validate_words(option: str, words: list[str]) -> None:
    try:
        bans.validate_words(words, "banned" if option == "ban" else "favoured")
    except ValueError as error:
        raise BadRequest.for_option(option, f"{error}.") from None


def _mask_bias(bias: NDArray[np.float32], ids: NDArray[Any] | list[int]) -> NDArray[np.float32]:
    masked = np.full_like(bias, -np.inf)
    masked[ids] = bias[ids]
    return masked
