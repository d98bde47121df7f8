"""Matmul checks. As a script, this module runs the checks for the target in NUMBA_CPU_FEATURES."""

import functools

import numpy as np
from numba.core.registry import cpu_target

from playground.backends.cpu.kernels.dot import select_simd_target
from playground.backends.cpu.kernels.grouped_matrix import pack_groups
from playground.backends.cpu.kernels.matrix import pack_panels, pad, round_up
from playground.backends.cpu.kernels.thread_pool import ThreadPool, build_program
from playground.backends.cpu.recorder import KernelRecorder, Workspace
from playground.backends.cpu.weights import PackedWeights, QuantizedLinear


def run_matmul(pool, linear, inputs):
    weights = PackedWeights({"decoder": linear}, {"embedding": np.zeros((0, 0), np.float32)})
    recorder = KernelRecorder(workspace := Workspace(weights, len(inputs), 0), len(inputs), 1)
    inputs = pad(inputs.astype(np.float32), 1, 64)
    recorder.record_matmul("decoder", inputs, workspace.logits, accumulate=False)
    pool.run(build_program(recorder.calls))
    return workspace.logits[:, : linear.output_size]


def check_integer_matmul(pool, bits, rows, inputs, outputs, seed):
    """Assert equality with the integer product, which is exact in float32 at unit scales."""
    random, max_weight = np.random.default_rng(seed), 127 if bits == 8 else 7
    weights = random.integers(-max_weight - (bits == 4), max_weight + 1, (outputs, inputs)).astype(
        np.int8
    )
    x = random.integers(-127, 128, (rows, inputs))
    weights[0], x[0], x[:, 0] = max_weight, 127, -127  # Extreme values test saturation.
    linear = QuantizedLinear(
        outputs, np.ones(round_up(outputs), "f4"), [pack_panels(weights, bits)]
    )
    np.testing.assert_array_equal(run_matmul(pool, linear, x), x @ weights.T.astype(int))


def check_smoothed_matmul(pool, two_part_panels, rows):
    """Assert that two-byte activations remove almost all input quantization error."""
    random, signs = np.random.default_rng(rows), np.array([[1, 1], [1, -1]])
    weights, x = random.integers(-127, 128, (128, 128)), random.normal(size=(rows, 128))
    smoothing = random.uniform(-2, 2, (2, 128)).astype(np.float32)
    panels = [pack_panels(weights.astype(np.int8), 8)]
    linear = QuantizedLinear(128, np.ones(128, "f4"), panels, None, smoothing, two_part_panels)
    out = run_matmul(pool, linear, x)
    hadamard = functools.reduce(np.kron, [np.eye(2), *[signs] * 6])
    expected = (x * smoothing[0] + smoothing[1]) @ hadamard @ weights.T
    errors = np.abs(out - expected).reshape(rows, 2, 64).mean(axis=(0, 2)) / expected.std()
    assert (errors[:two_part_panels] < 0.0001).all()
    assert (errors < 0.01).all()


def check_grouped_matmul(pool, dtype, rows, inputs, outputs):
    """Assert that the grouped 4-bit matmul matches float64 and is batch-invariant."""
    random, has_mins = np.random.default_rng(inputs), dtype == np.uint8
    limit, group_count = 4095 if dtype == np.int16 else 127, -(-inputs // 32)
    values = random.integers(0, 16, (outputs, inputs), np.uint8)
    scales = random.integers(0 if has_mins else -limit, limit + 1, (2, outputs, group_count))
    block_scales = random.uniform(0.5, 1, (2, outputs, -(-inputs // 256))).astype(np.float32)
    x = random.integers(-127, 128, (rows, inputs))
    values[0], scales[:, 0], x[0], x[:, ::256] = 15, limit, 127, -127  # Tests for overflow.
    scale, minimum = (
        (scales.repeat(32, 2)[..., :inputs]) * block_scales.repeat(256, 2)[..., :inputs]
    )
    expected = x @ (scale * values - (minimum if has_mins else 8 * scale)).T
    parts = slice(1 + has_mins)
    panels = pack_groups(values, list(scales.astype(dtype)[parts]), list(block_scales[parts]))
    linear = QuantizedLinear(outputs, np.empty(0, "f4"), [panels])
    out = run_matmul(pool, linear, x)
    np.testing.assert_allclose(out, expected, atol=1e-6 * 15 * 127 * limit * 256)
    np.testing.assert_array_equal(run_matmul(pool, linear, x[-1:]), out[-1:])


if __name__ == "__main__":
    pool = ThreadPool()
    for bits in (8, 4):
        for rows in range(1, 8):
            check_integer_matmul(pool, bits, rows, 1001, 130, rows)
    for rows in range(1, 8):
        for two_part_panels in range(3):
            check_smoothed_matmul(pool, two_part_panels, rows)
    for rows in range(1, 8):
        check_grouped_matmul(pool, np.int8, rows, 600, 130)
    print(select_simd_target(cpu_target.target_context.codegen().magic_tuple()[2]).name)
