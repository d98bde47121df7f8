"""Apply a word bias by following the token trie of `playground.sampling.word_bias`."""

from typing import Any

import numpy as np

from playground.backends.cpu.kernels.native import Floats, inline
from playground.backends.cpu.kernels.pointers import cast_pointer, cast_record
from playground.backends.cpu.kernels.vectors import find_row_max
from playground.sampling.word_bias import WordTrie

TRIE = np.dtype([(name, np.int64) for name in WordTrie._fields])  # The address of each array.


@inline
def _find_edge(trie: Any, node: int, token: int) -> int:
    """Return the index of the edge from `node` that is labelled `token`, or -1."""
    offsets = cast_pointer(trie.edge_offsets, np.int32)
    for edge in range(offsets[node], offsets[node + 1]):
        if cast_pointer(trie.edge_tokens, np.int32)[edge] == token:
            return edge
    return -1


@inline
def apply_word_bias(
    trie_address: int, node: int, scores: Floats, vocab_size: int, padded_vocab_size: int
) -> None:
    """Add the biases of the edges of `node` to `scores`, and those of its root's other edges."""
    trie = cast_record(trie_address, TRIE)
    suffix_penalty = cast_pointer(trie.suffix_penalties, np.float32)[node]
    if suffix_penalty:
        starts_with_letter = cast_pointer(trie.starts_with_letter, np.uint8)
        for token in range(vocab_size):
            scores[token] -= suffix_penalty * starts_with_letter[token]
    max_score = find_row_max(scores, padded_vocab_size)
    offsets, root = (
        cast_pointer(trie.edge_offsets, np.int32),
        cast_pointer(trie.roots, np.uint8)[node],
    )
    for is_fallback in range(1 if root == node else 2):
        source = np.int64(root) if is_fallback else node
        for edge in range(offsets[source], offsets[source + 1]):
            token = cast_pointer(trie.edge_tokens, np.int32)[edge]
            if scores[token] > -np.inf and not (is_fallback and _find_edge(trie, node, token) >= 0):
                min_score = max_score + cast_pointer(trie.edge_margins, np.float32)[edge]
                bias = cast_pointer(trie.edge_biases, np.float32)[edge]
                scores[token] = max(scores[token], min_score) + bias


@inline
def get_next_node(trie_address: int, node: int, token: int) -> int:
    trie = cast_record(trie_address, TRIE)
    edge = _find_edge(trie, node, token)
    if edge < 0:
        root: Any = np.int64(cast_pointer(trie.roots, np.uint8)[node])
        edge = _find_edge(trie, root, token)
    if edge < 0:
        return int(cast_pointer(trie.ends_with_letter, np.uint8)[token])
    return int(cast_pointer(trie.edge_targets, np.int32)[edge])
