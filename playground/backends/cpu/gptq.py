"""GPTQ (Frantar et al., 2022): rounding that minimizes the error of a layer's outputs."""

import numpy as np

from playground.backends.cpu.kernels.grouped_matrix import pack_groups, round_block
from playground.backends.cpu.kernels.grouped_tile import BLOCK, GROUP
from playground.backends.cpu.kernels.native import Array, Floats
from playground.backends.cpu.kernels.thread_pool import ThreadPool, build_program, create_call

_RANK, _LOW_RANK_DAMPING = 128, 1.5


class GptqQuantizer:
    """Quantizes one column at a time, and propagates its error to the later columns.

    `damping` regularizes the Hessian, to avoid overfitting to the calibration `inputs`.
    """

    def __init__(self, inputs: Floats, damping: float) -> None:
        hessian = (inputs.T @ inputs).astype(np.float64)
        self._order = order = np.argsort(-hessian.diagonal())
        hessian += np.eye(len(order)) * (damping * hessian.diagonal().mean() + 1e-12)
        factor = np.linalg.cholesky(np.linalg.inv(hessian[np.ix_(order, order)]))
        self._coefficients = (factor / factor.diagonal()).astype(np.float32)

    def quantize_matrix(self, matrix: Floats, low: int, high: int) -> Array:
        """Round `matrix` [output, input] to integers from `low` to `high`."""
        order, coefficients = self._order, self._coefficients
        columns = np.ascontiguousarray(matrix.T[order])
        integers, errors = np.empty(columns.shape, np.int8), np.empty_like(columns)
        for start in range(0, len(order), 32):
            block = range(start, min(start + 32, len(order)))
            columns[block] -= coefficients[block, :start] @ errors[:start]
            for index in block:
                column = columns[index] - coefficients[index, start:index] @ errors[start:index]
                integers[order[index]] = np.rint(column).clip(low, high)
                errors[index] = column - integers[order[index]]
        return integers.T


class GroupedGptqQuantizer:
    """Quantizes blocks of columns to grouped 4 bits, and propagates the error to later blocks.

    The Hessian is `_RANK` principal components plus a diagonal, so the cost for each weight does
    not grow with the number of inputs.
    """

    def __init__(self, inputs: Floats) -> None:
        variances, vectors = np.linalg.eigh(inputs @ inputs.T)
        self._components = inputs.T @ vectors[:, -_RANK:]  # [input, rank]
        damping = _LOW_RANK_DAMPING * variances.sum() / inputs.shape[1] + 1e-12
        gram = damping * np.eye(self._components.shape[1])
        # For each block, the least-squares correction for the error of the earlier blocks.
        self._corrections: dict[int, Floats] = {}
        for start in reversed(range(0, inputs.shape[1], BLOCK)):
            block = self._components[start : start + BLOCK]
            gram += block.T @ block
            self._corrections[start] = np.linalg.inv(gram).astype(np.float32) @ block.T

    def quantize_rows(self, pool: ThreadPool, rows: Floats) -> Array:
        """Quantize `rows` [output, input], and return them as packed panels."""
        errors, blocks = np.zeros((len(rows), self._components.shape[1]), np.float32), []
        for start in range(0, rows.shape[1], BLOCK):
            exact = rows[:, start : start + BLOCK]
            block = exact - errors @ self._corrections[start]
            scales = np.empty((len(rows), block.shape[1] // GROUP), np.int8)
            blocks.append((np.empty(block.shape, np.uint8), scales, np.empty_like(block[:, :1])))
            call = create_call(round_block, len(rows), block, block.shape[1], *blocks[-1])
            pool.run(build_program([call]))
            block -= exact
            errors += block @ self._components[start : start + BLOCK]
        values, scales, block_scales = map(np.hstack, zip(*blocks, strict=True))
        return pack_groups(values, [scales], [block_scales])
