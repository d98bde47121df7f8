"""torch's Muon for the hidden layers' matrices, and its AdamW for the other weights."""

from collections.abc import Collection
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from playground.training.hardware import has_bfloat16

_WEIGHT_DECAY = 0.05
_MOMENTUM = 0.9
# AdamW's learning rate multiplier. The tied embedding's norm must grow fast to give large logits.
_ADAM_RATE_FACTOR = 4


class _Float32Mode(TorchFunctionMode):
    """Disables Muon's conversion to bfloat16, which is five times slower when emulated."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.to and kwargs and kwargs.get("dtype") is torch.bfloat16:
            return args[0].clone()
        return func(*args, **(kwargs or {}))


class MuonWithAdam(torch.optim.Optimizer):
    """Combines Muon and AdamW in one torch optimizer, which shares their parameter groups."""

    def __init__(self, module: nn.Module, muon_parameters: Collection[Tensor]) -> None:
        muon_set = set(muon_parameters)
        adam_parameters = [p for p in module.parameters() if p.requires_grad and p not in muon_set]
        # "match_rms_adamw" scales Muon's update to AdamW's RMS, so both use one learning rate.
        self._muon: torch.optim.Optimizer = torch.optim.Muon(
            list(muon_parameters),
            weight_decay=_WEIGHT_DECAY,
            momentum=_MOMENTUM,
            adjust_lr_fn="match_rms_adamw",
        )
        groups: list[dict[str, Any]] = [
            {"params": [p for p in adam_parameters if p.ndim == 2]},
            {"params": [p for p in adam_parameters if p.ndim != 2], "weight_decay": 0},
        ]
        weight_decay = _WEIGHT_DECAY / _ADAM_RATE_FACTOR
        self._adam = torch.optim.AdamW(
            groups, betas=(_MOMENTUM, 0.99), eps=1e-10, weight_decay=weight_decay
        )
        super().__init__([*self._muon.param_groups, *self._adam.param_groups], {})

    def set_learning_rate(self, learning_rate: float) -> None:
        for optimizer, factor in ((self._muon, 1), (self._adam, _ADAM_RATE_FACTOR)):
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * factor

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        with nullcontext() if has_bfloat16() else _Float32Mode():
            self._muon.step()
        self._adam.step()
