"""Transformer-XL's attention over a ring buffer of the latest keys and values.

A token's slot in the ring buffer depends only on its position, so the summation order and the
result do not depend on how the text is chunked. Keys, values and position keys all have the layout
of `_multiply_vector`: [outputs / LANES, terms, LANES].

Keys, values and positions are all laid out for `_multiply_vector`: [outputs / LANES, terms, LANES].
"""

import math

import numpy as np

from playground.backends.cpu.kernels.native import CACHE_LINE, Array, Floats, Int64s, inline
from playground.backends.cpu.kernels.pointers import advance, cast_pointer
from playground.backends.cpu.kernels.vectors import (
    LANES,
    broadcast_scalar,
    exp,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    store,
)


def get_head_bytes(head_size: int, window: int, itemsize: int) -> int:
    """Return the bytes of one head's cache: a cache line for the token count, keys and values."""
    vectors = -(-window // LANES) * head_size + -(-head_size // LANES) * window
    return CACHE_LINE + -(-vectors * LANES * itemsize // CACHE_LINE) * CACHE_LINE


@inline
def _multiply_vector(
    factors: Floats, terms: int, matrix: Array, capacity: int, out: Floats, size: int
) -> None:
    """Compute out[:size] = factors[:terms] × matrix. `matrix` has a stride of `capacity` terms."""
    for start in range(0, size, LANES):
        block = advance(matrix, start * capacity)
        a = b = c = d = broadcast_scalar(0)
        for i in range(0, terms - 3, 4):
            a += factors[i] * load(block, i * LANES)
            b += factors[i + 1] * load(block, (i + 1) * LANES)
            c += factors[i + 2] * load(block, (i + 2) * LANES)
            d += factors[i + 3] * load(block, (i + 3) * LANES)
        for i in range(terms - terms % 4, terms):
            a += factors[i] * load(block, i * LANES)
        store(out, start, (a + b) + (c + d))


def compute_relative_attention(
    task: int,
    scratch: Floats,
    sizes: Int64s,
    sequences: int,
    steps: int,
    states: Int64s,
    offset: int,
    biases: Floats,
    positions: Array,
    qkv: Floats,
    qkv_stride: int,
    out: Floats,
    out_stride: int,
) -> None:
    """Attend for one head of one sequence. `positions` is in descending order of distance."""
    heads, size, window, bytes_per_head = sizes[0], sizes[1], sizes[2], sizes[3]
    head, sequence = divmod(task, sequences)
    slots, features = -(-window // LANES) * LANES, -(-size // LANES) * LANES
    token_count = cast_pointer(states[sequence] + offset + head * bytes_per_head, np.int64)
    keys = cast_pointer(advance(token_count, CACHE_LINE // 8), positions)
    values = advance(keys, slots * size)
    positions = advance(positions, head * slots * size)
    query, scores, by_distance = (
        scratch,
        advance(scratch, features),
        advance(scratch, features + slots),
    )
    key = cast_pointer(query, positions)
    scale = 1 / math.sqrt(size)

    for row in range(sequence, steps * sequences, sequences):
        features_row = advance(qkv, row * qkv_stride + head * size)
        slot, filled = token_count[0] % window, min(token_count[0] + 1, window)
        token_count[0] += 1
        for i in range(0, size, LANES):
            store(key, i, load(features_row, heads * size + i))
            store(values, i * window + slot * LANES, load(features_row, 2 * heads * size + i))
        column = advance(keys, slot // LANES * LANES * size + slot % LANES)
        for i in range(size):
            column[i * LANES] = key[i]

        for i in range(0, size, LANES):
            store(query, i, (load(features_row, i) + load(biases, 2 * head * features + i)) * scale)
        _multiply_vector(query, size, keys, size, scores, filled)
        for i in range(0, size, LANES):
            store(
                query,
                i,
                (load(features_row, i) + load(biases, (2 * head + 1) * features + i)) * scale,
            )
        _multiply_vector(query, size, positions, size, by_distance, window)
        # Duplicate `by_distance`, so that any rotation of the ring buffer is a contiguous slice.
        for i in range(0, window, LANES):
            store(by_distance, window + i, load(by_distance, i))
        maxima, sums = broadcast_scalar(-np.inf), broadcast_scalar(0)
        for i in range(filled, -(-filled // LANES) * LANES):
            scores[i] = -np.inf
        for i in range(0, filled, LANES):
            score = load(scores, i) + load(by_distance, window - 1 - slot + i)
            store(scores, i, score)
            maxima = maximum(maxima, score)
        max_score = reduce_max(maxima)
        for i in range(0, filled, LANES):
            weight = exp(load(scores, i) - max_score)
            store(scores, i, weight)
            sums += weight

        _multiply_vector(scores, filled, values, window, query, size)
        reciprocal = np.float32(1) / reduce_sum(sums)
        for i in range(size):
            out[row * out_stride + head * size + i] = query[i] * reciprocal
