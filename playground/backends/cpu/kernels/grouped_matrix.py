"""Matrix multiplication, quantization and packing of grouped 4-bit weights."""

import numpy as np

from playground.backends.cpu.kernels.grouped_tile import (
    BLOCK,
    GROUP,
    INPUT_BLOCK_BYTES,
    INPUT_SCALE,
    INPUT_SUMS,
    multiply_grouped_tile,
)
from playground.backends.cpu.kernels.matrix import apply_smoothing, find_absmax, pad
from playground.backends.cpu.kernels.native import Array, Bytes, Floats, inline
from playground.backends.cpu.kernels.pointers import advance, cast_pointer
from playground.backends.cpu.kernels.tile import PANEL, SLICE_BYTES, TILE_ROWS
from playground.backends.cpu.kernels.vectors import (
    LANES,
    Vector,
    broadcast_scalar,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    round_nearest,
    store,
)


def pack_groups(values: Bytes, scales: list[Array], block_scales: list[Floats]) -> Array:
    """Return [panel, element] from `values` [output, input], which are from 0 to 15.

    `scales` [output, group] and `block_scales` [output, block] each list the array of scales,
    optionally followed by the array of minimums. The dtype of `scales` selects one of
    `BLOCK_FORMATS`.
    """
    words = pad(values, PANEL, 2 * GROUP).view(np.uint32)
    pairs = [pad(part, PANEL, BLOCK // GROUP).view(f"i{2 * part.itemsize}") for part in scales]
    arrays = [  # Pairs of an array and its column count per block.
        *((pad(part, PANEL, 1), 1) for part in block_scales),
        *((part, BLOCK // GROUP // 2) for part in pairs),
        (words[:, 0::2] | words[:, 1::2] << 4, BLOCK // 8),
    ]
    parts = [
        array[:, block * count :][:, :count].reshape(len(array) // PANEL, PANEL, -1).swapaxes(1, 2)
        for block in range(block_scales[0].shape[1])
        for array, count in arrays
    ]
    rows = [np.ascontiguousarray(part).reshape(len(part), -1).view(np.uint8) for part in parts]
    return np.hstack(rows).view(scales[0].dtype)


def quantize_blocks(
    row: int,
    scratch: Floats,
    values: Floats,
    size: int,
    quantized: Bytes,
    row_count: int,
    smoothing: int,
) -> None:
    """Write `quantized` [block, row]. `smoothing` is an address for `apply_smoothing`, or null."""
    values = advance(values, row * size)
    if smoothing:
        apply_smoothing(values, size, cast_pointer(smoothing, np.float32), scratch)
        values = scratch
    for start in range(0, size, BLOCK):
        block, length = advance(values, start), min(BLOCK, size - start)
        target = advance(quantized, (start // BLOCK * row_count + row) * INPUT_BLOCK_BYTES)
        absmax = find_absmax(block, length)
        factor, sums = (
            broadcast_scalar(127 / absmax),
            cast_pointer(advance(target, INPUT_SUMS), np.int16),
        )
        for i in range(0, BLOCK, GROUP):
            sums[i // GROUP] = 0
            if i < length:
                first = round_nearest(load(block, i) * factor)
                second = round_nearest(load(block, i + LANES) * factor)
                store(target, i, first)
                store(target, i + LANES, second)
                sums[i // GROUP] = 8 * reduce_sum(first + second)
        cast_pointer(advance(target, INPUT_SCALE), np.float32)[0] = absmax / 127


def multiply_groups(
    panel: int,
    scratch: Floats,
    panels: Array,
    panel_bytes: int,
    size: int,
    rows: int,
    inputs: Bytes,
    addends: Bytes,
    addend_stride: int,
    outputs: Bytes,
    output_stride: int,
) -> None:
    """Compute outputs = inputs × weights + addends for one panel. Strides are in bytes."""
    block = advance(cast_pointer(panels, np.uint8), panel * panel_bytes)
    addends, outputs = advance(addends, panel * SLICE_BYTES), advance(outputs, panel * SLICE_BYTES)
    # Accumulate in `scratch`, since rows of `outputs` often map to the same L1 cache set.
    for row in range(rows):
        source = cast_pointer(advance(addends, row * addend_stride), np.float32)
        for i in range(0, PANEL, LANES):
            store(scratch, row * PANEL + i, load(source, i))
    block_count, tile_count = -(-size // BLOCK), -(-rows // TILE_ROWS)
    block_bytes = (panel_bytes - size * PANEL // 2) // block_count + BLOCK * PANEL // 2
    prefetch_bytes = -(-block_bytes // tile_count)  # Bytes of the next block, per tile.
    for start in range(0, size, BLOCK):
        row = 0
        for index in range(tile_count):
            count = -(-(rows - row) // (tile_count - index))
            operands = (
                cast_pointer(block, panels),
                min(BLOCK, size - start) // (2 * GROUP),
                advance(inputs, (start // BLOCK * rows + row) * INPUT_BLOCK_BYTES),
                advance(scratch, row * PANEL),
                advance(block, block_bytes + index * prefetch_bytes),
                -(-prefetch_bytes // (BLOCK // 8)),
            )
            multiply_grouped_tile(count, operands)
            row += count
        block = advance(block, block_bytes)
    for row in range(rows):
        target = cast_pointer(advance(outputs, row * output_stride), np.float32)
        for i in range(0, PANEL, LANES):
            store(target, i, load(scratch, row * PANEL + i))


@inline
def _round_to_4_bits(values: Vector, factor: float) -> Vector:
    return minimum(maximum(round_nearest(values * factor), -8.0), 7.0)


@inline
def _find_group_scale(first: Vector, second: Vector) -> float:
    """Return the signed scale with the least squared error. The extreme value maps to about -8."""
    high, low = reduce_max(maximum(first, second)), -reduce_max(0.0 - minimum(first, second))
    inverse = np.float32(-1) / ((high if high > -low else low) + np.float32(1e-30))
    best_scale = best_score = np.float32(0)
    for candidate in range(8):
        factor = inverse * np.float32(6.8 + 0.3 * candidate)
        a, b = _round_to_4_bits(first, factor), _round_to_4_bits(second, factor)
        product = reduce_sum(a * first + b * second)
        scale = product / (reduce_sum(a * a + b * b) + np.float32(1e-30))
        if scale * product > best_score:
            best_scale, best_score = scale, scale * product
    return float(best_scale)


def round_block(
    row: int,
    scratch: Floats,
    weights: Floats,
    size: int,
    values: Bytes,
    scales: Bytes,
    block_scales: Floats,
) -> None:
    """Quantize one block, `weights` [row, size], and replace it with its rounded values."""
    weights, values, group_count = (
        advance(weights, row * size),
        advance(values, row * size),
        size // GROUP,
    )
    absmax = np.float32(1e-30)
    for group in range(group_count):
        i = group * GROUP
        scratch[group] = _find_group_scale(load(weights, i), load(weights, i + LANES))
        absmax = max(absmax, abs(scratch[group]))
    block_scales[row] = block_scale = absmax / np.float32(127)
    for group in range(group_count):
        integer = np.rint(scratch[group] / block_scale)
        cast_pointer(scales, np.int8)[row * group_count + group] = integer
        scale = integer * block_scale
        for i in range(group * GROUP, (group + 1) * GROUP, LANES):
            rounded = _round_to_4_bits(load(weights, i), 1 / scale if integer else 0)
            store(values, i, rounded + 8.0)
            store(weights, i, rounded * scale)


def smooth_rows(row: int, scratch: Floats, values: Floats, size: int, smoothing: Floats) -> None:
    """Run `apply_smoothing` in place."""
    values = advance(values, row * size)
    apply_smoothing(values, size, smoothing, values)
