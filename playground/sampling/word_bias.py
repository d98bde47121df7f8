"""Compile a bias on words and phrases into a token trie for the sampler.

A positive bias applies to a word's first token. That alone would boost every word with the same
prefix, so the later tokens get a minimum score (`edge_margins`) that completes this word. A
negative bias applies to the last token, which leaves other words unchanged. In a vocabulary of
single bytes, a short word is a prefix of many others, so a negative bias applies to the word
boundary after it.
"""

import functools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from playground.protocol.errors import BadRequest
from playground.sampling.bans import is_letter
from playground.tokenization.detokenizer import decode_tokens
from playground.tokenization.tokenizer import Tokenizer

# The indexes of the two root nodes. IN_WORD applies if the preceding text ends with a letter.
BETWEEN_WORDS, IN_WORD = 0, 1
_MAX_SHORT_WORD_BYTES = 3


class WordTrie(NamedTuple):
    """A trie in compressed sparse row form.

    A new word may start at any node, so each node inherits the edges of its root. Inherited edges
    are not copied, which keeps the size linear in the total length of the words.
    """

    edge_offsets: NDArray[np.int32]  # The edges of node i are [offsets[i], offsets[i + 1]).
    roots: NDArray[np.uint8]  # The root index of each node: BETWEEN_WORDS or IN_WORD.
    # Per node, the nats subtracted from every token that starts with a letter.
    suffix_penalties: NDArray[np.float32]
    edge_tokens: NDArray[np.int32]
    edge_targets: NDArray[np.int32]
    edge_biases: NDArray[np.float32]  # Per edge, the nats added to its token's score.
    # Per edge, its token's minimum score, in nats relative to the maximum score.
    edge_margins: NDArray[np.float32]
    # A flag per token id. All tries of a tokenizer share this array and `ends_with_letter`.
    starts_with_letter: NDArray[np.uint8]
    ends_with_letter: NDArray[np.uint8]

    @property
    def nbytes(self) -> int:
        """The total bytes of the arrays, excluding the two shared letter flag arrays."""
        return sum(array.nbytes for array in self[:-2])

    def follow_tokens(self, node: int, token_ids: Iterable[int]) -> int:
        """Return the node that is reached from `node` after `token_ids`."""
        for token_id in token_ids:
            targets = self._get_targets(self.roots.item(node)) | self._get_targets(node)
            node = targets.get(token_id, self.ends_with_letter.item(token_id))
        return node

    def _get_targets(self, node: int) -> dict[int, int]:
        edges = slice(*self.edge_offsets[node : node + 2])
        tokens, targets = self.edge_tokens[edges].tolist(), self.edge_targets[edges].tolist()
        return dict(zip(tokens, targets, strict=True))


@dataclass
class _Node:
    """The trie node for a prefix of a word's tokens. Its biases apply to the last token."""

    index: int
    in_word: bool
    children: dict[int, _Node] = field(default_factory=dict)
    first_token_bias: float = 0
    last_token_bias: float = 0
    margin: float = -math.inf
    suffix_penalty: float = 0


@functools.lru_cache(16)
def build_word_trie(tokenizer: Tokenizer, biases: tuple[tuple[str, float], ...]) -> WordTrie:
    nodes = [_Node(BETWEEN_WORDS, False), _Node(IN_WORD, True)]
    for word, bias in biases:
        word = word.strip()
        variants = {word, word.lower(), word.upper(), word[:1].upper() + word[1:]}
        variants = {re.sub("['’]", mark, variant) for variant in variants for mark in "'’"}
        paths = [
            path
            for variant in (variants if bias < 0 else [word])
            for path in _tokenize_word(tokenizer, variant)
        ]
        if not paths:
            raise BadRequest.for_option("bias", f"the vocabulary cannot spell {word!r}.")
        for root, token_ids in paths if bias else ():
            _insert_path(tokenizer, nodes, root, token_ids, bias)
    children = [child for node in nodes for child in node.children.values()]
    return WordTrie(
        np.cumsum([0, *(len(node.children) for node in nodes)], dtype=np.int32),
        np.array([node.in_word for node in nodes], np.uint8),
        np.array([node.suffix_penalty for node in nodes], np.float32),
        np.array([token_id for node in nodes for token_id in node.children], np.int32),
        np.array([child.index for child in children], np.int32),
        np.array([child.first_token_bias + child.last_token_bias for child in children], "f4"),
        np.array([child.margin for child in children], np.float32),
        *_compute_letter_flags(tokenizer),
    )


def _tokenize_word(tokenizer: Tokenizer, word: str) -> list[tuple[int, list[int]]]:
    """Return (root, token ids) pairs for `word`, with and without a leading space."""

    def decode_stripped_text(token_ids: list[int]) -> str:
        return "".join(decode_tokens(tokenizer, token_ids)).strip()

    spaced_ids = _encode_after_anchor(tokenizer, "a", " " + word) if word else []
    if not spaced_ids:
        return []
    paths = [(BETWEEN_WORDS, spaced_ids), (IN_WORD, spaced_ids)]
    for anchor in "\n-":
        token_ids = _encode_after_anchor(tokenizer, anchor, word)
        # fastai's rules may drop the case marker of a word that has no leading space.
        if decode_stripped_text(token_ids) == decode_stripped_text(spaced_ids):
            paths.append((BETWEEN_WORDS, token_ids))
            # A character such as "é", or a script without spaces, may also follow a letter.
            if (len(word) == 1 and not word.isascii()) or not is_letter(word[0]):
                paths.append((IN_WORD, token_ids))
    return paths


def _encode_after_anchor(tokenizer: Tokenizer, anchor: str, text: str) -> list[int]:
    """Return the ids of `text` after `anchor`, or [] if they merge or include a suppressed id."""
    anchor_ids, all_ids = tokenizer.encode(anchor), tokenizer.encode(anchor + text)
    token_ids = all_ids[len(anchor_ids) :]
    is_separate = all_ids[: len(anchor_ids)] == anchor_ids
    return token_ids if is_separate and tokenizer.suppressed_ids.isdisjoint(token_ids) else []


def _insert_path(
    tokenizer: Tokenizer, nodes: list[_Node], root: int, token_ids: list[int], bias: float
) -> None:
    node, ends_with_letter = nodes[root], _compute_letter_flags(tokenizer)[1]
    visible_count = 0  # The word's token count, excluding a leading space or case marker.
    for token_id in token_ids:
        if token_id not in node.children:
            nodes.append(_Node(len(nodes), bool(ends_with_letter[token_id])))
            node.children[token_id] = nodes[-1]
        node = node.children[token_id]
        if bias > 0 and visible_count:
            # The log-odds that the preceding tokens were sampled because of `bias`.
            log_odds = visible_count * bias + math.log(-math.expm1(-visible_count * bias))
            node.margin = max(node.margin, log_odds)
        if visible_count or tokenizer.spellings.token_bytes[token_id].strip():
            if not visible_count:
                node.first_token_bias = max(node.first_token_bias, bias)
            visible_count += 1
    can_extend = node.in_word and is_letter(tokenizer.piece_names[token_ids[-1]][-1])
    is_byte_level = _is_byte_level(tokenizer)
    if bias < 0 and can_extend and is_byte_level and visible_count <= _MAX_SHORT_WORD_BYTES:
        node.suffix_penalty = bias
    elif bias < 0:
        node.last_token_bias = min(node.last_token_bias, bias)
    elif can_extend and (visible_count > 1 or is_byte_level):
        node.suffix_penalty = max(node.suffix_penalty, visible_count * bias)


def _is_byte_level(tokenizer: Tokenizer) -> bool:
    return all(len(data) <= 1 for data in reversed(tokenizer.spellings.token_bytes))


@functools.lru_cache(16)
def _compute_letter_flags(tokenizer: Tokenizer) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Flag the tokens that start, and that end, with a letter. Partial characters end with one."""
    texts, token_bytes = tokenizer.spellings.texts, tokenizer.spellings.token_bytes
    starts = [is_letter(text[:1]) for text in texts]
    ends = [
        is_letter(text[-1:]) or bool(data and not text)
        for text, data in zip(texts, token_bytes, strict=True)
    ]
    return np.array(starts, np.uint8), np.array(ends, np.uint8)
