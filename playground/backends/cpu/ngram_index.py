"""Allocates the n-gram index of a prompt, a voice's text or a sequence, for kernels/ngrams.py."""

import copy
import functools
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from playground.backends.cpu.kernels import ngrams
from playground.backends.cpu.kernels.matrix import pad
from playground.backends.cpu.kernels.native import (
    Floats,
    Ids,
    Int64s,
    addressof,
    compile_entry_point,
)
from playground.backends.cpu.kernels.ngrams import ENTRY_SIZE, INDEX, MAX_ORDER, NO_TOKEN
from playground.backends.cpu.kernels.tile import PANEL
from playground.sampling.layout import RECENT_TOKENS
from playground.sampling.penalties import list_word_continuations
from playground.tokenization.sentences import TERMINATORS
from playground.tokenization.tokenizer import Tokenizer

_SENTENCE_BOUNDARY = re.compile(f"[{TERMINATORS}:\"'“”‘’«(\\[—]")
_MAX_COMMON_WORDS = 5000
_WORD_CLASSES = (
    {"the", "a", "an", "his", "my", "our", "your", "their", "its"},
    {"in", "into", "from", "on", "near"},
)
# Matches the words that stay lowercase in title case.
_MINOR_WORD = re.compile("an?|the|and|but|n?or|as|at|by|for|from|in|into|of|on|to|with")
GATES_PATH = Path(__file__).with_name("gates.npy")  # [recall | voice, row, lane]


class CpuNgramIndex:
    def __init__(
        self,
        tokenizer: Tokenizer,
        tokens: Sequence[int],
        note_token_count: int = 0,
        earlier: CpuNgramIndex | None = None,
        spare_capacity: int = 0,
    ) -> None:
        """`earlier` is the index of the text before `tokens`, and must not be extended later."""
        self._flags, self._earlier = compute_token_flags(tokenizer), earlier
        self._record = np.zeros((), INDEX)
        self._record["flags"] = addressof(self._flags)
        self._record["padded_vocab_size"] = self._flags.shape[1]
        self._common_words = _list_common_words(tokenizer)
        self._record["common_words"] = addressof(self._common_words)
        self._record["common_word_count"] = len(self._common_words)
        # `_context` copies the tokens that precede `tokens`, as context for the first n-grams.
        self._context = (
            earlier._get_ids()[-RECENT_TOKENS:] if earlier else np.full(2 * MAX_ORDER, NO_TOKEN)
        )
        earlier_length = earlier._record["offset"] + earlier._record["length"] if earlier else 0
        self._record["offset"] = earlier_length - len(self._context)
        self._record["note_token_count"] = (
            earlier._record["note_token_count"] if earlier else note_token_count
        )
        self._record["earlier"] = earlier.address if earlier else 0
        self._rebuild_index(tokens, spare_capacity)

    def fork(self) -> Self:
        other = copy.copy(self)
        other._record, other._entries = self._record.copy(), self._entries.copy()
        other._heads, other._counts = self._heads.copy(), self._counts.copy()
        other._update_addresses()
        return other

    def reserve_capacity(self, token_count: int) -> None:
        """Ensure capacity for `token_count` more entries, which a kernel may then append."""
        length = int(self._record["length"])
        if length + token_count >= len(self._entries):
            local_ids = self._get_ids()[len(self._context) :]
            self._rebuild_index(local_ids, spare_capacity=max(token_count, len(local_ids)))

    def extend(self, tokens: Sequence[int] | Ids) -> None:
        self.reserve_capacity(len(tokens))
        if len(tokens):
            ids = np.array(tokens, np.int32)
            compile_entry_point(ngrams.append_tokens)(self.address, addressof(ids), len(ids))

    def _get_ids(self) -> Ids:
        return self._entries[: int(self._record["length"]), 0]

    def _rebuild_index(self, tokens: Sequence[int] | Ids, spare_capacity: int) -> None:
        capacity = len(tokens) + spare_capacity + 1
        self._entries = np.zeros((len(self._context) + capacity, ENTRY_SIZE), np.int32)
        self._entries[: len(self._context), 0] = self._context
        self._heads = np.zeros((MAX_ORDER, 1 << (3 * capacity // 2).bit_length()), np.int32)
        self._counts = np.zeros(self._flags.shape[1], np.float32)
        self._record["length"] = len(self._context)
        self._record["slot_count"] = self._heads.shape[1]
        self._record["last_name"] = 0
        self._update_addresses()
        self.extend(tokens)

    def _update_addresses(self) -> None:
        record, self.address = self._record, addressof(self._record)
        record["entries"], record["heads"] = addressof(self._entries), addressof(self._heads)
        record["counts"] = addressof(self._counts)


@functools.cache
def load_gate_weights() -> Floats:
    """Load the gates of recall and of instant voices, which voices/train_gates.py trains."""
    weights: Floats = np.load(GATES_PATH)
    return weights


@functools.lru_cache(32)
def _list_common_words(tokenizer: Tokenizer) -> Int64s:
    """Return the first two ids of each vocabulary word that splits when it is capitalised."""
    texts = tokenizer.spellings.texts
    words = [text for text in texts if re.fullmatch(" [a-z]{4,}", text)]
    ids = tokenizer.encode("".join(words[:_MAX_COMMON_WORDS]).title())
    # A prefix of fewer than four letters is ambiguous: "Noo" starts both "Noor" and "Noon".
    pairs = {a << 32 | b for a, b in itertools.pairwise(ids) if len(texts[a] + texts[b]) > 4}
    return np.array(sorted(pairs), np.int64)


@functools.lru_cache(32)
def compute_token_flags(tokenizer: Tokenizer) -> Floats:
    """Return the token flags [flag, token]. kernels/ngrams.py defines the rows."""
    texts, partial = tokenizer.spellings.texts, tokenizer.spellings.bytes
    words = {text.strip() for text in texts if len(text.strip()) > 1} | {"a", "o"}
    rows, continuations = [], list_word_continuations(tokenizer)
    for token_id, text in enumerate(texts):
        data = partial.get(token_id, b"")
        word = text.strip() or data.decode(errors="ignore")
        is_capital = word[:1].isupper() and not re.match(r"I\b", word)
        is_line_break = token_id in tokenizer.line_break_ids
        # Excludes the "a" of "Maya".
        whole_word = word.lower() if text != text.lower().strip() else ""
        starts_lower = text[:1] == " " and word[:1].islower()
        rows.append(
            (
                continuations[token_id],
                is_capital,
                is_capital and word.lower() not in words,
                is_line_break or bool(_SENTENCE_BOUNDARY.search(word)),
                *(whole_word in word_class for word_class in _WORD_CLASSES),
                text == " ",
                is_line_break,
                (starts_lower and not _MINOR_WORD.fullmatch(word)) or word in (",", ";"),
                text in ("t", "'t", "’t"),
                text in ("'", "’"),
                sum(map(str.isalnum, word)) if text else bool(data),
            )
        )
    return np.ascontiguousarray(pad(np.array(rows, np.float32).T, 1, PANEL))
