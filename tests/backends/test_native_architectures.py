"""Compares the kernels with the torch modules, at sizes that no reference checkpoint has."""

import zlib

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from playground.architectures.lstm import LstmConfig
from playground.architectures.qrnn import QrnnConfig
from playground.architectures.transformer_xl import TransformerXlConfig
from playground.backends.cpu import mixed_precision
from playground.backends.cpu.mixed_precision import Errors, quantize_to_4_bits, round_to_4_bits
from playground.backends.cpu.network import CpuNetwork
from playground.backends.cpu.packing import compute_exact_logprobs, pack_tensors
from playground.models.packed_cache import LAYOUT_VERSION
from playground.training.modules import build_module

sizes = st.integers(1, 70)
lstms = st.builds(
    LstmConfig,
    vocab_size=st.integers(2, 200),
    hidden_size=sizes,
    layer_sizes=st.lists(sizes, min_size=1, max_size=3).map(tuple),
    tied=st.just(False),
)
qrnns = lstms.map(lambda config: QrnnConfig(**msgspec.structs.asdict(config)))
transformers = st.builds(
    TransformerXlConfig,
    vocab_size=st.integers(2, 200),
    hidden_size=st.integers(2, 35).map(lambda half: 2 * half),
    layer_count=st.integers(1, 3),
    head_count=st.integers(1, 4),
    head_size=sizes,
    intermediate_size=sizes,
    memory=st.integers(0, 70),
    activation=st.sampled_from(["relu", "gelu", "swish"]),
    tied=st.booleans(),
)


def create_random_tensors(config, gain=1.0):
    random = np.random.default_rng(0)
    return {
        name: (gain * random.standard_normal(size) / size[-1] ** 0.5).astype(np.float32)
        + ("norm.weight" in name)
        for name, size in config.get_tensor_shapes().items()
    }


@settings(max_examples=50)
@given(lstms | qrnns | transformers, st.integers(1, 9))
@example(LstmConfig(vocab_size=50, hidden_size=400, layer_sizes=(1150, 1152, 400)), 2)
def test_any_shape_matches_torch(pool, config, sequence_count):
    tensors = create_random_tensors(config)
    texts = np.random.default_rng(1).integers(
        config.vocab_size, size=(sequence_count, 91), dtype=np.int32
    )
    with torch.no_grad():
        logits = build_module(config, tensors)(torch.tensor(texts[:, :-1]).long())
    expected = logits.log_softmax(-1).transpose(0, 1).flatten(0, 1).numpy()
    exact = compute_exact_logprobs(config, tensors, texts)
    assert np.abs(exact - expected).max() < 0.001

    network = CpuNetwork(config, pack_tensors(config, tensors, 8))
    batched = network.compute_logprobs(pool, texts)
    assert np.abs(batched - expected).mean() < 0.03
    # In a batch of one, the text is split into other chunks and uses other tile sizes.
    np.testing.assert_array_equal(
        network.compute_logprobs(pool, texts[:1]), batched[::sequence_count]
    )


def test_gptq_has_less_output_error_than_round_to_nearest():
    random = np.random.default_rng(0)
    matrix = random.standard_normal((100, 200), np.float32)
    inputs = random.standard_normal((2000, 40), np.float32) @ matrix[:40]
    integers, scales = round_to_4_bits(matrix, inputs)
    nearest = np.clip(np.rint(matrix / scales[:, None]), -8, 7)
    gptq_error, nearest_error = (
        np.std(inputs @ (w * scales[:, None] - matrix).T) for w in (integers, nearest)
    )
    assert (integers.min(), integers.max()) == (-8, 7)
    assert gptq_error < nearest_error / 2


@pytest.mark.parametrize(("gain", "all_fit"), [(0.5, True), (2.2, False)])
def test_4_bit_quantization_stays_within_error_budget(pool, monkeypatch, gain, all_fit):
    monkeypatch.setattr(mixed_precision, "_MIN_MATRIX_SIZE", 10_000)
    config = LstmConfig(vocab_size=1000, hidden_size=64, layer_sizes=(96, 64))
    tensors = create_random_tensors(config, gain)
    weights = quantize_to_4_bits(config, tensors, pack_tensors(config, tensors, 8))
    assert (sum(m.segments[-1].dtype == np.int32 for m in weights.linears.values()) == 5) == all_fit

    texts = np.random.default_rng(1).integers(1000, size=(4, 300), dtype=np.int32)
    exact = compute_exact_logprobs(config, tensors, texts)
    quantized = CpuNetwork(config, weights).compute_logprobs(pool, texts)
    assert Errors.from_logprobs(exact, quantized, texts[:, 1:].T.ravel()).get_budget_ratio() < 1.25


@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_packed_layout_changes_only_with_its_version(tmp_path, precision):
    """After a change of layout, increment `LAYOUT_VERSION` and update the checksums."""
    sizes = {"layer_count": 1, "head_count": 2, "head_size": 5, "intermediate_size": 70}
    config = TransformerXlConfig(vocab_size=70, hidden_size=6, memory=0, **sizes)
    tensors = {  # Small integers, so that no sum depends on the CPU's rounding.
        name: (np.arange(np.prod(shape), dtype=np.float32) % 7 - 3).reshape(shape)
        for name, shape in config.get_tensor_shapes().items()
    }
    pack_tensors(config, tensors, 8 if precision == "int8" else 32).save(tmp_path)
    checksum = zlib.crc32(b"".join(path.read_bytes() for path in sorted(tmp_path.iterdir())))
    assert (LAYOUT_VERSION, checksum) == (3, {"int8": 518293129, "float32": 3667612023}[precision])
