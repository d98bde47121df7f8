"""The architectures as torch modules, for training. Importing this needs the `train` extra."""

from collections.abc import Callable

import torch

from playground.architectures.native_config import Tensors
from playground.architectures.registry import ModelConfig
from playground.training.modules.base import LanguageModule
from playground.training.modules.lstm import AwdLstm
from playground.training.modules.qrnn import Qrnn
from playground.training.modules.transformer_xl import TransformerXl

__all__ = ["LanguageModule", "build_module", "export_tensors"]

_MODULES: dict[str, Callable[..., LanguageModule]] = {
    "awd-lstm": AwdLstm,
    "qrnn": Qrnn,
    "transformer-xl": TransformerXl,
}


def build_module(
    config: ModelConfig, tensors: Tensors | None = None, dropout: float = 0.0
) -> LanguageModule:
    """Return a module in evaluation mode with a copy of `tensors`, or else untrained weights."""
    module = _MODULES[config.architecture](config, dropout)
    if tensors is not None:
        stored = module.get_stored_parameters()
        with torch.no_grad():
            for name in config.get_tensor_shapes():
                stored[name].copy_(torch.tensor(tensors[name]))
    return module.eval()


def export_tensors(module: LanguageModule) -> Tensors:
    """Return a copy of the weights, with the names and shapes of `config.get_tensor_shapes`."""
    stored = module.get_stored_parameters()
    return {
        name: stored[name].detach().float().cpu().numpy().copy()
        for name in module.config.get_tensor_shapes()
    }
