"""QRNN kernels. Rows have the layout of `layers`, and one task runs all steps of a sequence."""

import numpy as np

from playground.backends.cpu.kernels.native import Floats, Int64s
from playground.backends.cpu.kernels.pointers import advance, cast_pointer
from playground.backends.cpu.kernels.vectors import LANES, load, mask_tail, sigmoid, store, tanh


def concatenate_previous(
    sequence: int,
    scratch: Floats,
    sequences: int,
    steps: int,
    inputs: Floats,
    input_stride: int,
    size: int,
    states: Int64s,
    offset: int,
    out: Floats,
    stride: int,
) -> None:
    """Write each token's input and the previous token's to `out`. The state holds the last one."""
    previous = cast_pointer(states[sequence] + offset, np.float32)
    for row in range(sequence, steps * sequences, sequences):
        current, concatenated = advance(inputs, row * input_stride), advance(out, row * stride)
        # Use two loops, since the first half's last vector store may overrun the second half.
        for i in range(0, size, LANES):
            store(concatenated, i, load(current, i))
        for i in range(0, size, LANES):
            store(concatenated, size + i, load(previous, i))
            store(previous, i, load(current, i))


def pool_cells(
    sequence: int,
    scratch: Floats,
    sequences: int,
    steps: int,
    gates: Floats,
    gate_stride: int,
    size: int,
    states: Int64s,
    offset: int,
    out: Floats,
    stride: int,
) -> None:
    """Apply QRNN fo-pooling. As in fastai, the forget gate is the weight of the new value."""
    cells = cast_pointer(states[sequence] + offset, np.float32)
    for row in range(sequence, steps * sequences, sequences):
        gate = advance(gates, row * gate_stride)
        for i in range(0, size, LANES):
            cell = load(cells, i)
            cell += sigmoid(load(gate, size + i)) * (tanh(load(gate, i)) - cell)
            store(cells, i, mask_tail(size - i, cell))
        for i in range(0, size, LANES):
            store(out, row * stride + i, sigmoid(load(gate, 2 * size + i)) * load(cells, i))
