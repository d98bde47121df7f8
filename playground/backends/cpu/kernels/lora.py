"""Adds a LoRA's low-rank update to a linear layer's outputs, with each row's own adapter."""

import numpy as np

from playground.backends.cpu.kernels.native import Array, Floats, Int64s, inline
from playground.backends.cpu.kernels.paged_attention import ADAPTER
from playground.backends.cpu.kernels.pointers import (
    advance,
    cast_pointer,
    cast_record,
    prefetch_cache_line,
)
from playground.backends.cpu.kernels.vectors import LANES, broadcast_scalar, load, reduce_sum, store

RANK_STEP = 4  # Ranks are padded to a multiple of RANK_STEP, for four independent accumulators.
# A cache's ADAPTER word is the address of an array with one UPDATE per adaptable module.
UPDATE = np.dtype(
    [
        ("rank", np.int64),  # 0 if the adapter does not update this module.
        # The address of LoRA's A [rank, inputs], followed by the scaled B [rank, outputs].
        ("weights", np.int64),
        ("start", np.int64),  # The module's first column among the layer's outputs.
        ("outputs", np.int64),
    ]
)
_UPDATE_BYTES = UPDATE.itemsize


@inline
def _prefetch_next_rows(rows: Array, size: int, column: int) -> None:
    """Prefetch the next four rows as one sequential stream, which is faster than four streams."""
    next_rows = advance(rows, RANK_STEP * (size + column))
    prefetch_cache_line(next_rows)
    prefetch_cache_line(advance(next_rows, 2 * LANES))


def add_lora(
    row: int,
    scratch: Floats,
    sequences: int,
    states: Int64s,
    first_module: int,
    modules: int,
    inputs: Floats,
    input_size: int,
    out: Floats,
    out_stride: int,
    element: Array,
) -> None:
    """Add the updates of `modules` stacked modules to `out`. `element` sets the weight dtype."""
    adapter = cast_pointer(states[row % sequences], np.int64)[ADAPTER]
    if not adapter:
        return
    inputs = advance(inputs, row * input_size)
    for module in range(first_module, first_module + modules):
        update = cast_record(adapter + module * _UPDATE_BYTES, UPDATE)
        if not update.rank:
            continue
        weights = cast_pointer(update.weights, element)
        for rank in range(0, update.rank, RANK_STEP):
            down = advance(weights, rank * input_size)
            a = b = c = d = broadcast_scalar(0)
            for i in range(0, input_size, LANES):
                _prefetch_next_rows(down, input_size, i)
                x = load(inputs, i)
                a += x * load(down, i)
                b += x * load(down, input_size + i)
                c += x * load(down, 2 * input_size + i)
                d += x * load(down, 3 * input_size + i)
            scratch[rank], scratch[rank + 1] = reduce_sum(a), reduce_sum(b)
            scratch[rank + 2], scratch[rank + 3] = reduce_sum(c), reduce_sum(d)

        target, size = advance(out, row * out_stride + update.start), update.outputs
        for rank in range(0, update.rank, RANK_STEP):
            up = advance(weights, update.rank * input_size + rank * size)
            a, b = broadcast_scalar(scratch[rank]), broadcast_scalar(scratch[rank + 1])
            c, d = broadcast_scalar(scratch[rank + 2]), broadcast_scalar(scratch[rank + 3])
            for i in range(0, size, LANES):
                _prefetch_next_rows(up, size, i)
                sums = load(target, i) + a * load(up, i) + b * load(up, size + i)
                store(target, i, sums + c * load(up, 2 * size + i) + d * load(up, 3 * size + i))
