"""Matrix multiplication and weight packing in float32, 8 bits and 4 bits."""

import numpy as np

from playground.backends.cpu.kernels.dot import MAX_PAIR_SUM
from playground.backends.cpu.kernels.native import Array, Bytes, Floats, Int64s, inline
from playground.backends.cpu.kernels.pointers import advance, cast_pointer
from playground.backends.cpu.kernels.tile import (
    PANEL,
    ROW_BYTES_PER_INPUT,
    ROW_HEADER,
    ROW_REMAINDERS,
    ROW_SCALE,
    ROW_SIZE,
    ROW_SUM,
    SLICE_BYTES,
    TILE_ROWS,
    TWO_PART_TILE_ROWS,
    is_avx2_target,
    multiply_tile,
    multiply_two_part_tile,
)
from playground.backends.cpu.kernels.vectors import (
    LANES,
    absolute,
    apply_lane_hadamard,
    broadcast_scalar,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    round_nearest,
    store,
)

_PREFETCH_WORDS = 512  # The minimum prefetch distance, in 32-bit words.


def round_up(size: int, multiple: int = PANEL) -> int:
    return -(-size // multiple) * multiple


def pad(array: Array, *multiples: int, value: float = 0) -> Array:
    shape = [
        round_up(size, multiple) for size, multiple in zip(array.shape, multiples, strict=True)
    ]
    result = np.full(shape, value, array.dtype)
    result[tuple(map(slice, array.shape))] = array
    return result


def pack_panels(weights: Array, bits: int) -> Array:
    """Pack `weights` [output, input], integers if `bits` < 32, as [panel, slice, PANEL]."""
    words = pad(weights, PANEL, 32 if bits == 4 else 32 // bits)
    if bits < 32:
        unsigned = (words + np.int16(1 << bits - 1)).astype(np.uint8, order="C")
        if bits == 4:
            halves = unsigned.view(np.uint32)
            words = (halves[:, 0::2] | halves[:, 1::2] << 4).view(np.int32)
        else:
            words = unsigned.view(np.uint32)
    return np.ascontiguousarray(words.reshape(-1, PANEL, words.shape[1]).transpose(0, 2, 1))


@inline
def find_absmax(values: Floats, size: int) -> float:
    even = odd = broadcast_scalar(1e-30)
    for i in range(0, size, 2 * LANES):
        even = maximum(even, absolute(load(values, i)))
        odd = maximum(odd, absolute(load(values, i + LANES)))
    return float(reduce_max(maximum(even, odd)))


@inline
def _split_pairs(quantized: Bytes, size: int) -> None:
    """Move the second input of each pair that could saturate to the row's sparse remainder."""
    pairs = cast_pointer(advance(quantized, ROW_HEADER), np.int16)
    safe_pairs = advance(pairs, size // 2)
    for i in range(size // 2):
        pair = pairs[i]
        is_safe = abs(np.int16(np.int8(pair) + (pair >> 8))) <= MAX_PAIR_SUM
        safe_pairs[i] = pair if is_safe else np.int16(pair & 0xFF)
    words, count = cast_pointer(pairs, np.int32), 0
    entries = advance(words, size // 2)
    for i in range(size // 4):
        entries[2 * count + 1] = remainder = words[i] ^ words[size // 4 + i]
        entries[2 * count] = i * SLICE_BYTES
        count += remainder != 0
    header = cast_pointer(quantized, np.int32)
    header[ROW_SIZE], header[ROW_REMAINDERS] = size, count


@inline
def _quantize_row(values: Floats, size: int, absmax: float, quantized: Bytes) -> None:
    """Quantize one row to int8 with a per-row scale, so that the result is batch-invariant."""
    factor, sums = broadcast_scalar(127 / absmax), broadcast_scalar(0)
    for i in range(0, size, LANES):
        integers = round_nearest(load(values, i) * factor)
        store(quantized, ROW_HEADER + i, integers)
        sums += integers
    cast_pointer(quantized, np.float32)[ROW_SCALE] = absmax / 127
    cast_pointer(quantized, np.int32)[ROW_SUM] = reduce_sum(sums)
    if is_avx2_target():
        _split_pairs(quantized, size)


def quantize_inputs(row: int, scratch: Floats, values: Floats, size: int, quantized: Bytes) -> None:
    values, quantized = (
        advance(values, row * size),
        advance(quantized, row * (ROW_HEADER + ROW_BYTES_PER_INPUT * size)),
    )
    _quantize_row(values, size, find_absmax(values, size), quantized)


@inline
def _apply_hadamard(values: Floats, size: int) -> None:
    """Apply the unnormalized Hadamard transform in place to each block of 64 `values`."""
    for i in range(0, size, 4 * LANES):
        a, b = apply_lane_hadamard(load(values, i)), apply_lane_hadamard(load(values, i + LANES))
        c, d = (
            apply_lane_hadamard(load(values, i + 2 * LANES)),
            apply_lane_hadamard(load(values, i + 3 * LANES)),
        )
        store(values, i, (a + b) + (c + d))
        store(values, i + LANES, (a - b) + (c - d))
        store(values, i + 2 * LANES, (a + b) - (c + d))
        store(values, i + 3 * LANES, (a - b) - (c - d))


@inline
def apply_smoothing(values: Floats, size: int, smoothing: Floats, out: Floats) -> None:
    """Scale and shift each input, then apply the Hadamard transform to each block of 64.

    `smoothing` holds `size` scales and then `size` shifts. The layer's weights and bias include the
    inverse transform.
    """
    for i in range(0, size, LANES):
        store(out, i, load(values, i) * load(smoothing, i) + load(smoothing, size + i))
    _apply_hadamard(out, size)


def smooth_and_quantize_inputs(
    row: int,
    scratch: Floats,
    values: Floats,
    size: int,
    quantized: Bytes,
    smoothing: Floats,
    parts: int,
) -> None:
    values, quantized = (
        advance(values, row * size),
        advance(quantized, parts * row * (ROW_HEADER + ROW_BYTES_PER_INPUT * size)),
    )
    apply_smoothing(values, size, smoothing, scratch)
    absmax = find_absmax(scratch, size)
    _quantize_row(scratch, size, absmax, quantized)
    if parts == 2:
        for i in range(0, size, LANES):
            value = load(scratch, i)
            store(scratch, i, value - round_nearest(value * (127 / absmax)) * (absmax / 127))
        # The residual is at most `absmax` / 254. Dividing by 250 allows for float32 error.
        _quantize_row(
            scratch, size, absmax / 250, advance(quantized, ROW_HEADER + ROW_BYTES_PER_INPUT * size)
        )


def embed_from_decoder(
    row: int,
    scratch: Floats,
    panels: Bytes,
    scales: Floats,
    smoothing: Floats,
    tokens: Int64s,
    sequences: int,
    out: Floats,
    size: int,
) -> None:
    """Like `layers.embed_token`, but dequantize the embedding from the smoothed 8-bit decoder."""
    token = cast_pointer(tokens[row % sequences], np.int32)[row // sequences]
    weights = advance(panels, token // PANEL * PANEL * size + 4 * (token % PANEL))
    out = advance(out, row * size)
    for i in range(size):
        out[i] = np.float32(weights[i // 4 * SLICE_BYTES + i % 4]) - 128
    _apply_hadamard(out, size)
    for i in range(0, size, LANES):
        store(out, i, load(out, i) * load(smoothing, i) * scales[token])


def multiply_panel(
    panel: int,
    scratch: Floats,
    panels: Array,
    scales: Floats,
    slices: int,
    rows: int,
    two_part_panels: int,
    inputs: Bytes,
    input_stride: int,
    addends: Bytes,
    addend_stride: int,
    outputs: Bytes,
    output_stride: int,
) -> None:
    """Compute outputs = inputs × weights + addends for one panel. Strides are in bytes.

    If `two_part_panels` is nonzero, each input row has a second, residual part, which only the
    first `two_part_panels` panels read.
    """
    parts = 2 if panel < two_part_panels else 1
    weights = advance(panels, panel * slices * PANEL)
    row, column = 0, panel * SLICE_BYTES
    tiles = -(-rows // (TILE_ROWS if parts == 1 else TWO_PART_TILE_ROWS))
    # The first tile reads the whole panel, but prefetching is spread evenly over all tiles.
    prefetch_words = -(-PANEL // tiles)
    for index in range(tiles):
        count = -(-(rows - row) // (tiles - index))
        prefetched = advance(
            weights, slices * (PANEL + (index - 1) * prefetch_words) + _PREFETCH_WORDS
        )
        operands = (
            weights,
            advance(scales, panel * PANEL),
            slices,
            advance(inputs, row * input_stride),
            input_stride // parts,
            advance(addends, row * addend_stride + column),
            addend_stride,
            advance(outputs, row * output_stride + column),
            output_stride,
            prefetched,
            4 * prefetch_words,
        )
        if parts == 1:
            multiply_tile(count, operands)
        else:
            multiply_two_part_tile(count, operands)
        row += count
