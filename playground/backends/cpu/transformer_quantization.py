"""Quantizes one linear layer of a transformer, given its inputs on a calibration text.

A few input channels of a transformer's layers are outliers, which would dominate the int8 range. So
each input is centered and scaled by its statistics on a calibration text (as in SmoothQuant), and
each block of 64 inputs is rotated by a Hadamard transform (as in QuaRot). The weights and the bias
invert both transforms. The calibration text also guides the rounding of the weights (as in GPTQ).
"""

import functools
from collections.abc import Iterator

import numpy as np

from playground.backends.cpu.gptq import GptqQuantizer, GroupedGptqQuantizer
from playground.backends.cpu.kernels.grouped_matrix import smooth_rows
from playground.backends.cpu.kernels.matrix import pack_panels, pad, round_up
from playground.backends.cpu.kernels.native import Array, Floats
from playground.backends.cpu.kernels.thread_pool import ThreadPool, build_program, create_call
from playground.backends.cpu.kernels.tile import PANEL
from playground.backends.cpu.weights import QuantizedLinear

_HADAMARD = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 6)
_CHUNK_ROWS = 64 * PANEL  # Rows per float32 chunk, which bounds the memory for a large matrix.
_CACHED_ROWS = 8 * PANEL  # Rows per chunk that fits in the CPU cache between passes.
_CHUNK_COLUMNS = 1024  # Columns per GPTQ group. GPTQ's time is cubic in the column count.
_DAMPING = 0.5  # GPTQ damping; high because there are fewer calibration tokens than inputs.
# Row ranges that stay in 8 bits in a 4-bit model, as fractions of the row count: the frequent
# tokens of `decoder`, and the value and usually key rows of `qkv_proj`, the most sensitive ones.
_INT8_SPANS = {"decoder": (0, 1 / 8), "qkv_proj": (2 / 3, 1)}


def quantize_to_8_bits(linear: QuantizedLinear, matrix: Array, inputs: Floats) -> None:
    """Quantize `matrix` into `linear`, with one scale per output."""
    mean, centered, smoothing = _calibrate_inputs(linear, matrix, inputs)
    inputs = _apply_hadamard(centered * smoothing)
    groups = np.array_split(np.arange(len(smoothing)), -(-len(smoothing) // _CHUNK_COLUMNS))
    quantizers = [(group, GptqQuantizer(inputs[:, group], _DAMPING)) for group in groups]
    panels, scales, constants = [], [], []
    for chunk in split_padded_rows(matrix):
        constants.append(chunk @ mean)
        rows = _apply_hadamard(chunk / (smoothing * PANEL))
        row_scales = np.maximum(np.abs(rows).max(axis=1), 1e-30) / 127
        rows /= row_scales[:, None]
        integers = [gptq.quantize_matrix(rows[:, group], -127, 127) for group, gptq in quantizers]
        panels.append(pack_panels(np.hstack(integers), 8))
        scales.append(pad(row_scales, PANEL))
    linear.segments, linear.scales = [np.concatenate(panels)], np.concatenate(scales)
    _add_to_bias(linear, constants)


def quantize_to_grouped_4_bits(
    pool: ThreadPool, name: str, linear: QuantizedLinear, matrix: Array, inputs: Floats
) -> None:
    """Quantize `matrix` into `linear`. `name` selects the row range in `_INT8_SPANS`."""
    int8_span = _INT8_SPANS.get(name.split(".")[-1], (0, 0))

    def smooth_rows_in_place(rows: Floats, scales: Floats) -> Floats:
        operands = (rows, rows.shape[1], np.stack([scales, np.zeros_like(scales)]))
        pool.run(build_program([create_call(smooth_rows, len(rows), *operands)]))
        return rows

    sampled_rows = matrix[:: max(len(matrix) // _CACHED_ROWS, 1)]
    mean, centered, smoothing = _calibrate_inputs(linear, sampled_rows, inputs)
    gptq = GroupedGptqQuantizer(smooth_rows_in_place(centered[1:], smoothing))
    constants: list[Floats] = []

    def transform_rows(rows: Array, row_count: int) -> Iterator[Floats]:
        for chunk in split_padded_rows(rows, row_count):
            constants.append(chunk @ mean)
            yield smooth_rows_in_place(chunk, np.reciprocal(smoothing * np.float32(PANEL)))

    def add_grouped_segment(rows: Array) -> None:
        panels = [gptq.quantize_rows(pool, c) for c in transform_rows(rows, _CACHED_ROWS)]
        linear.segments += [np.concatenate(panels)] if panels else []

    start, stop = (
        min(round_up(int(fraction * len(matrix))), len(matrix)) for fraction in int8_span
    )
    add_grouped_segment(matrix[:start])
    for rows in transform_rows(matrix[start:stop], stop - start or 1):
        int8_rows = QuantizedLinear.from_matrix(rows, None, 8)
        linear.segments += int8_rows.segments
        linear.scales = np.pad(int8_rows.scales, (start, 0))
    add_grouped_segment(matrix[stop:])
    _add_to_bias(linear, constants)


def split_rows(matrix: Array, row_count: int = _CHUNK_ROWS) -> Iterator[Array]:
    """Yield chunks of up to `row_count` rows. A lazy table is read one chunk at a time."""
    for start in range(0, len(matrix), row_count):
        yield np.asarray(matrix[start : start + row_count])


def split_padded_rows(matrix: Array, row_count: int = _CHUNK_ROWS) -> Iterator[Floats]:
    """Like `split_rows`, but yield padded float32 copies."""
    for chunk in split_rows(matrix, row_count):
        rows = chunk.astype(np.float32, order="C")
        yield pad(rows, 1, PANEL) if rows.shape[1] % PANEL else rows


def compute_mean_input(inputs: Floats) -> Floats:
    mean: Floats = inputs[1:].mean(axis=0) if len(inputs) > 1 else inputs[0]
    return mean  # `mean` excludes the first token, which is an outlier.


def _calibrate_inputs(
    linear: QuantizedLinear, matrix: Array, inputs: Floats
) -> tuple[Floats, Floats, Floats]:
    """Set `linear.smoothing`. Return the mean input, the centered inputs and their scales."""
    mean = compute_mean_input(inputs)
    centered = inputs - mean
    input_rms = np.sqrt(np.square(centered).mean(axis=0))
    input_rms += 0.1 * input_rms.mean() + 1e-12  # Avoids dividing by zero for a constant input.
    squares = sum(np.square(chunk).sum(axis=0) for chunk in split_padded_rows(matrix))
    weight_rms = np.sqrt(squares / len(matrix))
    # `scales` equalizes the RMS of each input and of the weights that multiply it.
    scales = np.sqrt((weight_rms + 0.01 * weight_rms.mean() + 1e-12) / input_rms)
    linear.smoothing = np.stack([scales, -mean * scales])
    return mean, centered, scales


def _add_to_bias(linear: QuantizedLinear, constants: list[Floats]) -> None:
    """Add `constants`, the mean input times the unquantized weights, to `linear.bias`."""
    constant = pad(np.concatenate(constants), PANEL)
    linear.bias = constant if linear.bias is None else linear.bias + constant


def _apply_hadamard(rows: Floats) -> Floats:
    return (rows.reshape(-1, PANEL) @ _HADAMARD).reshape(rows.shape)
