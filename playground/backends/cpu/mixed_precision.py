"""Quantizes a model directory's largest matrices to 4 bits, within an error budget.

Decoding one sequence is memory-bandwidth bound. The model generates calibration text, the inputs of
each matrix guide its rounding, and the result is compared with float32 on held-out text. A matrix
that exceeds the error budget stays at 8 bits.
"""

import logging
from contextlib import closing
from typing import NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from playground.architectures.native_config import Tensors
from playground.architectures.registry import ModelConfig
from playground.backends.cpu.gptq import GptqQuantizer
from playground.backends.cpu.kernels import layers
from playground.backends.cpu.kernels.matrix import pack_panels, pad, round_up
from playground.backends.cpu.kernels.native import Array, Floats, Ids, addressof, allocate_aligned
from playground.backends.cpu.kernels.thread_pool import ThreadPool
from playground.backends.cpu.kernels.tile import PANEL
from playground.backends.cpu.network import CpuNetwork
from playground.backends.cpu.packing import compute_exact_logprobs, get_matrices
from playground.backends.cpu.recorder import KernelRecorder, Workspace
from playground.backends.cpu.weights import PackedWeights, QuantizedLinear

_MIN_MATRIX_SIZE = 2_000_000  # In weights. Smaller matrices save little, and are more sensitive.
_MAX_MATRIX_COUNT = 8
_CALIBRATION_SEQUENCES, _HELD_OUT_SEQUENCES, _STEP_COUNT = 32, 4, 256
_DECODER_8_BIT_DIVISOR = 8  # The decoder's first 1/8 of rows (frequent tokens) stay in 8 bits.
_DAMPING = 0.05


class Errors(NamedTuple):
    """Quantization errors in nats, averaged over the tokens of a text."""

    divergence: float
    perplexity: float  # The absolute change in log-perplexity.
    target: float  # The absolute error of the next token's logprob.
    top_20: float  # The absolute logprob error of the 20 most probable tokens.

    @classmethod
    def from_logprobs(cls, exact: Floats, quantized: Floats, targets: Ids) -> Self:
        difference = exact - quantized
        target = np.take_along_axis(difference, targets[:, None], 1)
        top_ids = np.argpartition(exact, -min(20, exact.shape[1]))[:, -20:]
        return cls(
            float((np.exp(exact) * difference).sum(axis=1).mean()),
            abs(float(target.mean())),
            float(np.abs(target).mean()),
            float(np.abs(np.take_along_axis(difference, top_ids, 1)).mean()),
        )

    def get_budget_ratio(self) -> float:
        return max(error / limit for error, limit in zip(self, _BUDGET, strict=True))


# `_BUDGET` is below the documented error limits, since users' text differs from sampled text.
_BUDGET = Errors(divergence=0.001, perplexity=0.003, target=0.024, top_20=0.024)


def quantize_to_4_bits(
    config: ModelConfig, tensors: Tensors, weights: PackedWeights
) -> PackedWeights:
    """Return `weights`, the 8-bit packing of `tensors`, with eligible matrices in 4 bits."""
    matrices = get_matrices(config.prepare_tensors(tensors))
    names = [name for name, matrix in matrices.items() if matrix.size >= _MIN_MATRIX_SIZE]
    names = sorted(names, key=lambda name: -matrices[name].size)[:_MAX_MATRIX_COUNT]
    if sum(matrices[name].size for name in names) < 4 * _MIN_MATRIX_SIZE:
        return weights  # The 8-bit weights already fit in the CPU cache.
    log = logging.getLogger("playground")
    log.info("Packing the weights for speed. This is done once for each model.")
    with closing(ThreadPool()) as pool:
        texts, inputs = _generate_texts(pool, CpuNetwork(config, weights), config.vocab_size, names)
        held_out = texts[-_HELD_OUT_SEQUENCES:]
        exact = compute_exact_logprobs(config, tensors, held_out)
        linears = {
            name: _quantize_linear(name, matrices[name], inputs.pop(name), weights.linears[name])
            for name in names
        }

        def select_weights(names: list[str]) -> PackedWeights:
            return replace(weights, linears=weights.linears | {n: linears[n] for n in names})

        def measure_error(names: list[str]) -> float:
            logprobs = CpuNetwork(config, select_weights(names)).compute_logprobs(pool, held_out)
            targets = held_out[:, 1:].T.ravel()
            return Errors.from_logprobs(exact, logprobs, targets).get_budget_ratio()

        if not measure_error(names) <= 1:
            names = sorted(names, key=lambda name: measure_error([name]))[:-1]
            while names and not measure_error(names) <= 1:
                names.pop()
    log.info("Matrices that are accurate enough in 4 bits: %s.", ", ".join(names) or "none")
    return select_weights(names)


class _InputRecorder(KernelRecorder):
    """A `KernelRecorder` that also copies each linear layer's inputs to `copies`."""

    def __init__(self, workspace: Workspace, sequence_count: int) -> None:
        super().__init__(workspace, sequence_count, 1)
        self.copies: dict[str, tuple[Array, Floats]] = {}

    def record_matmul(
        self, name: str, inputs: Floats, outputs: Floats, accumulate: bool, backwards: bool = False
    ) -> None:
        rows, copy = self.copies[name] = (
            np.array(list(map(addressof, inputs))),
            allocate_aligned(inputs.shape),
        )
        self.add_call(layers.gather_rows, len(rows), rows, 0, copy, inputs.shape[1])
        super().record_matmul(name, inputs, outputs, accumulate, backwards)


def _generate_texts(
    pool: ThreadPool, network: CpuNetwork, vocab_size: int, names: list[str]
) -> tuple[Ids, dict[str, Floats]]:
    """Return sampled token ids, and the inputs of the layers `names` on the calibration subset."""
    count, random = _CALIBRATION_SEQUENCES + _HELD_OUT_SEQUENCES, np.random.default_rng(0)
    recorder = _InputRecorder(network.workspace, count)
    program = recorder.record(network.architecture, with_logits=True)
    texts = np.zeros((count, _STEP_COUNT + 1), np.int32)
    caches = [network.create_cache() for _ in texts]
    inputs: dict[str, list[Floats]] = {name: [] for name in names}
    for step in range(_STEP_COUNT):
        network.executor.bind_caches(caches, [addressof(text[step:]) for text in texts], 1)
        pool.run(program)
        for name in names:
            inputs[name].append(recorder.copies[name][1][:_CALIBRATION_SEQUENCES].copy())
        logits = network.logits[:count, :vocab_size]
        cumulative = np.exp(logits - logits.max(axis=1, keepdims=True)).cumsum(axis=1)
        thresholds = random.random((count, 1), np.float32) * cumulative[:, -1:]
        texts[:, step + 1] = (cumulative < thresholds).sum(axis=1)
    return texts, {name: np.concatenate(rows) for name, rows in inputs.items()}


def _quantize_linear(
    name: str, matrix: Floats, inputs: Floats, linear: QuantizedLinear
) -> QuantizedLinear:
    start = round_up(len(matrix) // _DECODER_8_BIT_DIVISOR) if name == "decoder" else 0
    integers, scales = round_to_4_bits(matrix[start:], inputs[:, : matrix.shape[1]])
    segments = [linear.segments[0][: start // PANEL], pack_panels(integers, 4)]
    scales = pad(np.concatenate([linear.scales[:start], scales]), PANEL)
    return replace(linear, scales=scales, segments=[panels for panels in segments if len(panels)])


def round_to_4_bits(matrix: Floats, inputs: Floats) -> tuple[Array, Floats]:
    """Return `matrix` quantized to integers from -8 to 7, and a scale for each row."""
    candidates = np.outer(np.linspace(0.5, 1, 6), np.abs(matrix).max(axis=1) / 7.5 + 1e-30)
    candidates = candidates.astype(np.float32)
    errors = [
        np.square(np.clip(np.rint(matrix / scales), -8, 7) * scales - matrix).sum(axis=1)
        for scales in candidates[:, :, None]
    ]
    # The factor 1.1 leaves headroom for GPTQ's error corrections.
    scales = candidates[np.argmin(errors, axis=0), np.arange(len(matrix))] * np.float32(1.1)
    return GptqQuantizer(inputs, _DAMPING).quantize_matrix(matrix / scales[:, None], -8, 7), scales
