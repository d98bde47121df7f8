"""The repetition penalty."""

import functools

import numpy as np
from numpy.typing import NDArray

from playground.sampling.layout import PENALTY_RANGE, pad_vocab_size
from playground.tokenization.tokenizer import Tokenizer

_DECAY = 2.0 ** (-np.arange(PENALTY_RANGE) / 10)


def compute_repetition_penalties(strength: float) -> NDArray[np.float64]:
    """Return the logit offset in nats for a repeated token, indexed by its distance in tokens."""
    return np.log1p(-strength * _DECAY)


def list_word_continuations(tokenizer: Tokenizer) -> list[bool]:
    """Return a flag per token id: true if the token starts with a letter or a non-ASCII byte."""
    texts, partial = tokenizer.spellings.texts, tokenizer.spellings.bytes
    spellings = ((text, partial.get(token_id, b"")) for token_id, text in enumerate(texts))
    return [text[:1].isalpha() or data > b"\x7f" or data.isalpha() for text, data in spellings]


@functools.lru_cache(64)
def compute_penalty_exemptions(tokenizer: Tokenizer, uses_ngrams: bool) -> NDArray[np.uint8]:
    """Return a flag per token id, which is 1 if the token is exempt from the repetition penalty.

    With `uses_ngrams`, word-continuation tokens are exempt, since penalizing them would corrupt the
    multi-token names that recall and instant voices generate.
    """
    flags = np.zeros(pad_vocab_size(len(tokenizer.pieces)), np.uint8)
    if uses_ngrams:
        flags[: len(tokenizer.pieces)] = list_word_continuations(tokenizer)
    flags[list(tokenizer.line_break_ids)] = 1
    return flags
