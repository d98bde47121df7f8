"""Embedding, activation, normalization and LSTM kernels. Rows are zero-padded to `stride` floats.

A batch holds `steps` tokens of each sequence, in row `step * sequences + sequence`.
"""

import math

import numpy as np

from playground.backends.cpu.kernels.native import Array, Floats, Int64s, inline
from playground.backends.cpu.kernels.pointers import advance, cast_pointer
from playground.backends.cpu.kernels.vectors import (
    LANES,
    Vector,
    broadcast_scalar,
    load,
    mask_tail,
    maximum,
    reduce_sum,
    sigmoid,
    store,
    tanh,
)

RELU, GELU, SWISH = range(3)  # GELU is the tanh approximation.
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def embed_token(
    row: int,
    scratch: Floats,
    table: Array,
    tokens: Int64s,
    sequences: int,
    out: Floats,
    stride: int,
) -> None:
    """Copy a token's row of `table` to `out`. `tokens` holds each sequence's address of ids."""
    token = cast_pointer(tokens[row % sequences], np.int32)[row // sequences]
    for i in range(0, stride, LANES):
        store(out, row * stride + i, load(table, token * stride + i))


def gather_rows(
    sequence: int, scratch: Floats, states: Int64s, offset: int, out: Floats, stride: int
) -> None:
    """Copy the `stride` floats at byte `offset` of each sequence's state to `out`."""
    state = cast_pointer(states[sequence] + offset, np.float32)
    for i in range(0, stride, LANES):
        store(out, sequence * stride + i, load(state, i))


def update_lstm_cell(
    sequence: int,
    scratch: Floats,
    gates: Floats,
    gate_stride: int,
    size: int,
    states: Int64s,
    offset: int,
    out: Floats,
    stride: int,
) -> None:
    """Run one LSTM step. The state at `offset` is the hidden state row, then the cell state row."""
    gates = advance(gates, sequence * gate_stride)
    state = cast_pointer(states[sequence] + offset, np.float32)
    # Use two short loops, so that the CPU can overlap more of their dependency chains.
    for i in range(0, size, LANES):
        retained = sigmoid(load(gates, size + i)) * load(state, stride + i)
        added = sigmoid(load(gates, i)) * tanh(load(gates, 2 * size + i))
        store(state, stride + i, mask_tail(size - i, retained + added))
    for i in range(0, size, LANES):
        hidden = mask_tail(
            size - i, sigmoid(load(gates, 3 * size + i)) * tanh(load(state, stride + i))
        )
        store(state, i, hidden)
        store(out, sequence * stride + i, hidden)


@inline
def _apply_activation(x: Vector, activation: int) -> Vector:
    if activation == RELU:
        return maximum(x, 0)
    return x * sigmoid(x * _GELU_SLOPE * (1 + 0.044715 * x * x) if activation == GELU else x)


def activate_row(row: int, scratch: Floats, values: Floats, stride: int, activation: int) -> None:
    for i in range(row * stride, (row + 1) * stride, LANES):
        store(values, i, _apply_activation(load(values, i), activation))


def apply_gated_activation(
    row: int,
    scratch: Floats,
    values: Floats,
    stride: int,
    size: int,
    activation: int,
    out: Floats,
    out_stride: int,
) -> None:
    """Write activation(gates) × inputs to `out`. A row of `values` is `size` gates, then inputs."""
    values, out = advance(values, row * stride), advance(out, row * out_stride)
    for i in range(0, size, LANES):
        store(
            out,
            i,
            mask_tail(
                size - i, _apply_activation(load(values, i), activation) * load(values, size + i)
            ),
        )


def add_rows(
    row: int, scratch: Floats, values: Floats, stride: int, addends: Floats, addend_stride: int
) -> None:
    values, addends = advance(values, row * stride), advance(addends, row * addend_stride)
    for i in range(0, stride, LANES):
        store(values, i, load(values, i) + load(addends, i))


def apply_layer_norm(
    row: int,
    scratch: Floats,
    values: Floats,
    out: Floats,
    stride: int,
    size: int,
    epsilon: Floats,
    weight: Floats,
    bias: Floats,
) -> None:
    values, out = advance(values, row * stride), advance(out, row * stride)
    sums = squares = broadcast_scalar(0)
    for i in range(0, size, LANES):
        sums += load(values, i)
    mean = reduce_sum(sums) / size
    for i in range(0, size, LANES):
        x = mask_tail(size - i, load(values, i) - mean)
        squares += x * x
    factor = 1 / math.sqrt(reduce_sum(squares) / size + epsilon[0])
    for i in range(0, size, LANES):
        store(out, i, (load(values, i) - mean) * factor * load(weight, i) + load(bias, i))


def apply_rms_norm(
    row: int,
    scratch: Floats,
    values: Floats,
    out: Floats,
    stride: int,
    size: int,
    epsilon: Floats,
    weight: Floats,
    groups: int,
) -> None:
    """Normalize `groups` consecutive slices of `size` values in one row, each separately."""
    for start in range(row * stride, row * stride + groups * size, size):
        source, target, squares = advance(values, start), advance(out, start), broadcast_scalar(0)
        for i in range(0, size, LANES):
            x = mask_tail(size - i, load(source, i))
            squares += x * x
        factor = np.float32(1 / math.sqrt(reduce_sum(squares) / size + epsilon[0]))
        for i in range(size):
            target[i] = source[i] * factor * weight[i]
