"""Loads the weights of a natively implemented architecture onto a torch device."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from playground.architectures.native_config import Tensors
from playground.architectures.registry import ModelConfig
from playground.architectures.transformer_config import Module, TransformerConfig
from playground.backends.torch.base import has_bfloat16, open_device
from playground.backends.torch.network import DescribedNetwork
from playground.protocol.options import Precision


def load_native_network(
    config: ModelConfig, tensors: Tensors, device_name: str
) -> DescribedNetwork:
    """Load `tensors` in float32, since bfloat16 saves little time for such small networks."""
    device, tensors = open_device(device_name), config.prepare_tensors(tensors)
    weights = {name: _copy_to_device(array, device).float() for name, array in tensors.items()}
    return DescribedNetwork(config, weights, config.vocab_size)


def load_transformer_network(
    config: TransformerConfig,
    read_tensor: Callable[[Module, str], NDArray[Any]],
    vocab_size: int,
    window: int | None,
    device_name: str,
    precision: Precision,
) -> DescribedNetwork:
    device, stacks = open_device(device_name), defaultdict(list)
    dtype = torch.bfloat16 if precision != "float32" and has_bfloat16(device) else torch.float32
    for module in config.list_modules():
        is_table = module.target in ("embedding", "positions")
        for part in ("weight", "bias") if module.bias else ("weight",):
            stacks[module.target if is_table else f"{module.target}.{part}"].append((module, part))
    weights = {
        name: torch.cat([_copy_to_device(read_tensor(*part), device).to(dtype) for part in parts])
        for name, parts in stacks.items()
    }
    return DescribedNetwork(config, weights, vocab_size, window)


def _copy_to_device(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    array = np.ascontiguousarray(array)
    if array.dtype.name == "bfloat16":  # torch cannot convert the bfloat16 of ml_dtypes.
        return torch.tensor(array.view(np.int16), device=device).view(torch.bfloat16)
    return torch.tensor(array, device=device)
