"""Packs a model directory's tensors for the kernels."""

from contextlib import closing

import numpy as np

from playground.architectures.native_config import Tensors
from playground.architectures.registry import ModelConfig
from playground.backends.cpu.kernels.matrix import pad
from playground.backends.cpu.kernels.native import Array, Floats, Ids
from playground.backends.cpu.kernels.thread_pool import ThreadPool
from playground.backends.cpu.kernels.tile import PANEL
from playground.backends.cpu.kernels.vectors import LANES
from playground.backends.cpu.network import CpuNetwork
from playground.backends.cpu.weights import PackedWeights, QuantizedLinear
from playground.sampling.layout import MASKED_LOGIT


def get_matrices(tensors: Tensors) -> Tensors:
    """Return the weight of each linear layer in `tensors`, by the layer's name."""
    weights = (name for name in tensors if name.endswith(".weight") and tensors[name].ndim == 2)
    return {name.removesuffix(".weight"): tensors[name] for name in weights}


def pack_tensors(config: ModelConfig, tensors: Tensors, bit_count: int) -> PackedWeights:
    """Pack the stored `tensors`, with linear layers in `bit_count` bits (32 or 8)."""
    tensors, linears = config.prepare_tensors(tensors), {}
    for name, matrix in get_matrices(tensors).items():
        del tensors[f"{name}.weight"]
        if (bias := tensors.pop(f"{name}.bias", None)) is not None:
            bias = pad(bias, PANEL, value=MASKED_LOGIT if name == "decoder" else 0)
        linears[name] = QuantizedLinear.from_matrix(matrix, bias, bit_count)
    return PackedWeights(linears, {n: _pack_tensor(n, t, bit_count) for n, t in tensors.items()})


def _pack_tensor(name: str, tensor: Floats, bit_count: int) -> Array:
    if name == "query_biases":
        return pad(tensor, 1, 1, LANES)
    if not name.endswith(".keys"):
        return pad(tensor, *[1] * (tensor.ndim - 1), PANEL)
    blocks = pad(tensor, LANES, 1, 1).reshape(-1, LANES, *tensor.shape[1:]).transpose(2, 0, 3, 1)
    if bit_count < 32:  # Use bfloat16, here and in the KV cache, to halve memory traffic.
        blocks = (blocks.view(np.uint32) + 0x8000 >> 16).astype(np.uint16)
    return np.ascontiguousarray(blocks)


def compute_exact_logprobs(config: ModelConfig, tensors: Tensors, texts: Ids) -> Floats:
    """Run `CpuNetwork.compute_logprobs` in float32, without an engine."""
    with closing(ThreadPool()) as pool:
        return CpuNetwork(config, pack_tensors(config, tensors, 32)).compute_logprobs(pool, texts)
