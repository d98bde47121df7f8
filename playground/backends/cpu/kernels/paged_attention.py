"""Causal attention over a key-value cache that is kept in blocks of 64 tokens.

A cache is an int64 array of its length, its adapter, and the address of each block. For every layer
and key-value head, a block has a panel of keys [feature, token] and panels of values
[token, feature], so both of attention's products can use `multiply_tile`. A token's
slot follows from its position alone, which fixes the order of every sum.
"""

from typing import Any

import numpy as np

from playground.backends.cpu.kernels.native import Array, Floats, Int64s, inline
from playground.backends.cpu.kernels.pointers import (
    advance,
    cast_pointer,
    cast_record,
    prefetch_cache_line,
)
from playground.backends.cpu.kernels.tile import PANEL, TILE_ROWS, multiply_tile
from playground.backends.cpu.kernels.vectors import (
    LANES,
    broadcast_scalar,
    exp,
    find_row_max,
    load,
    reduce_sum,
    select_at_least,
    store,
)

BLOCK_TOKENS = PANEL
LENGTH, ADAPTER, BLOCKS = range(3)  # Indexes into a cache's int64 array.
MAX_WINDOW = 1 << 19  # A tile's scores must fit a thread's scratch memory.
LAYER = np.dtype(
    [
        ("heads", np.int64),
        ("kv_heads", np.int64),
        ("head_size", np.int64),
        ("offset", np.int64),  # The layer's offset in a block, in elements.
        ("head_elements", np.int64),  # Elements of one head's keys and values per block.
        ("sliding_window", np.int64),  # The attention span, including the current token.
        ("scale", np.float64),
        # The address of float32 [position, cosines and then sines], or 0 for no rotation.
        ("rotary", np.int64),
    ],
    align=True,
)


@inline
def _locate_keys(layer: Any, state: Int64s, block: int, kv_head: int, element: Array) -> Any:
    """Return a pointer to the keys of `kv_head` in `block`. Its values follow them."""
    start = cast_pointer(state[BLOCKS + block], element)
    return advance(start, layer.offset + kv_head * layer.head_elements)


@inline
def _apply_rope(layer: Any, position: int, head: Floats, out: Floats) -> None:
    """Write `head` to `out` with RoPE applied. RoPE pairs the two halves of `head`."""
    half = layer.head_size // 2
    if not layer.rotary:
        for i in range(layer.head_size):
            out[i] = head[i]
        return
    cosines = advance(cast_pointer(layer.rotary, np.float32), position * layer.head_size)
    sines, second = advance(cosines, half), advance(head, half)
    for i in range(half):
        out[i] = head[i] * cosines[i] - second[i] * sines[i]
    out = advance(out, half)
    for i in range(half):
        out[i] = second[i] * cosines[i] + head[i] * sines[i]


def append_to_cache(
    task: int,
    scratch: Floats,
    layer_address: int,
    sequences: int,
    steps: int,
    states: Int64s,
    qkv: Floats,
    stride: int,
    element: Array,
) -> None:
    """Cache one head's new keys and values for one sequence. `element` sets the cache dtype."""
    layer = cast_record(layer_address, LAYER)
    sequence, kv_head = divmod(task, layer.kv_heads)
    state, size = cast_pointer(states[sequence], np.int64), layer.head_size
    converted = cast_pointer(advance(scratch, size + LANES), element)
    # Prefetch the last block: a key spans many cache lines, and `compute_attention` reads the
    # values next.
    latest = _locate_keys(layer, state, state[LENGTH] // BLOCK_TOKENS, kv_head, element)
    for i in range(0, size * BLOCK_TOKENS + state[LENGTH] % BLOCK_TOKENS * PANEL, 2 * LANES):
        prefetch_cache_line(advance(latest, i))
    for step in range(steps):
        key = advance(qkv, (step * sequences + sequence) * stride + (layer.heads + kv_head) * size)
        value, position = advance(key, layer.kv_heads * size), state[LENGTH] + step
        block, slot = divmod(position, BLOCK_TOKENS)
        keys = _locate_keys(layer, state, block, kv_head, element)
        values = advance(keys, size * BLOCK_TOKENS + slot * PANEL)
        _apply_rope(layer, position, key, scratch)
        for i in range(0, size, LANES):
            store(converted, i, load(scratch, i))
            store(values, i // PANEL * PANEL * BLOCK_TOKENS + i % PANEL, load(value, i))
        for i in range(size):
            keys[i * BLOCK_TOKENS + slot] = converted[i]


@inline
def _exponentiate_scores(scores: Floats, size: int, start: int, end: int) -> np.float32:
    """Exponentiate `scores` in [start, end), zero the others, and return their sum."""
    for i in range(start):
        scores[i] = -np.inf
    for i in range(end, size):
        scores[i] = -np.inf
    max_score, sums = find_row_max(scores, size), broadcast_scalar(0)
    for i in range(0, size, LANES):
        exponent = load(scores, i) - max_score
        # Flush weights below exp(-60) to zero, since subnormal products are slow.
        weight = select_at_least(exponent, -60, exp(exponent))
        store(scores, i, weight)
        sums += weight
    return np.float32(reduce_sum(sums))


@inline
def _multiply_panel(
    rows: int,
    panel: Array,
    terms: int,
    inputs: Floats,
    input_stride: int,
    out: Floats,
    out_stride: int,
    accumulate: bool,
    zeros: Floats,
    prefetched: Array,
) -> None:
    """Compute out = inputs × panel, or add to `out` if `accumulate`. Strides are in floats."""
    addends, addend_stride = (out, 4 * out_stride) if accumulate else (zeros, 0)
    operands = (panel, zeros, terms, inputs, 4 * input_stride, addends, addend_stride)
    multiply_tile(rows, operands + (out, 4 * out_stride, prefetched, 2 * PANEL))  # noqa: RUF005 (Numba cannot unpack)


def compute_attention(
    task: int,
    scratch: Floats,
    layer_address: int,
    sequences: int,
    steps: int,
    states: Int64s,
    qkv: Floats,
    stride: int,
    element: Array,
    out: Floats,
    out_stride: int,
) -> None:
    """Attend for one tile of the queries that share a sequence and a key-value head."""
    layer = cast_record(layer_address, LAYER)
    size, group = layer.head_size, layer.heads // layer.kv_heads
    cache, tile_number = divmod(task, -(-steps * group // TILE_ROWS))
    sequence, kv_head = divmod(cache, layer.kv_heads)
    state = cast_pointer(states[sequence], np.int64)
    # Queries are numbered by step, and then by head within the group.
    first_query = tile_number * TILE_ROWS
    rows = min(TILE_ROWS, steps * group - first_query)
    end = state[LENGTH] + (first_query + rows - 1) // group + 1
    start = max(0, state[LENGTH] + first_query // group + 1 - layer.sliding_window)
    first_block, end_block = start // BLOCK_TOKENS, -(-end // BLOCK_TOKENS)
    start, span = first_block * BLOCK_TOKENS, (end_block - first_block) * BLOCK_TOKENS

    features, score_stride = -(-size // PANEL) * PANEL, span + LANES
    zeros, sums, queries = scratch, advance(scratch, PANEL), advance(scratch, 2 * PANEL)
    attended = advance(queries, TILE_ROWS * features)
    scores = advance(attended, TILE_ROWS * features)
    for i in range(PANEL):
        zeros[i] = 0
    for row in range(rows):
        step, head = divmod(first_query + row, group)
        source = advance(
            qkv, (step * sequences + sequence) * stride + (kv_head * group + head) * size
        )
        query = advance(queries, row * features)
        _apply_rope(layer, state[LENGTH] + step, source, query)
        for i in range(0, size, LANES):
            store(query, i, load(query, i) * layer.scale)

    for block in range(first_block, end_block):
        keys = _locate_keys(layer, state, block, kv_head, element)
        prefetched = _locate_keys(layer, state, min(block + 1, end_block - 1), kv_head, element)
        part = advance(scores, block * BLOCK_TOKENS - start)
        _multiply_panel(
            rows, keys, size, queries, features, part, score_stride, False, zeros, prefetched
        )

    for row in range(rows):
        visible_end = state[LENGTH] + (first_query + row) // group + 1 - start
        visible_start = max(0, visible_end - layer.sliding_window)
        sums[row] = _exponentiate_scores(
            advance(scores, row * score_stride), span, visible_start, visible_end
        )

    for block in range(first_block, end_block):
        tokens = min(BLOCK_TOKENS, end - block * BLOCK_TOKENS)
        weights, accumulate = advance(scores, block * BLOCK_TOKENS - start), block > first_block
        keys = _locate_keys(layer, state, block, kv_head, element)
        next_keys = _locate_keys(layer, state, min(block + 1, end_block - 1), kv_head, element)
        for feature in range(0, size, PANEL):
            offset, part = (size + feature) * BLOCK_TOKENS, advance(attended, feature)
            values, prefetched = advance(keys, offset), advance(next_keys, offset)
            _multiply_panel(
                rows,
                values,
                tokens,
                weights,
                score_stride,
                part,
                features,
                accumulate,
                zeros,
                prefetched,
            )

    for row in range(rows):
        step, head = divmod(first_query + row, group)
        target = advance(
            out, (step * sequences + sequence) * out_stride + (kv_head * group + head) * size
        )
        source, reciprocal = advance(attended, row * features), np.float32(1) / sums[row]
        for i in range(size):
            target[i] = source[i] * reciprocal


def add_positions(
    row: int,
    scratch: Floats,
    table: Floats,
    sequences: int,
    states: Int64s,
    out: Floats,
    stride: int,
) -> None:
    """Add each token's learned position embedding."""
    step, sequence = divmod(row, sequences)
    position = cast_pointer(states[sequence], np.int64)[LENGTH] + step
    for i in range(0, stride, LANES):
        embedding = load(table, position * stride + i)
        store(out, row * stride + i, load(out, row * stride + i) + embedding)


def advance_lengths(task: int, scratch: Floats, sequences: int, steps: int, states: Int64s) -> None:
    """Add `steps` to the length of each cache."""
    for sequence in range(sequences):
        cast_pointer(states[sequence], np.int64)[LENGTH] += steps
