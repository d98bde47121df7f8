"""The training loop: fastai's Learner, with a learning-rate schedule based on elapsed time."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from fastai.callback.core import Callback, CancelFitException
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from torch import Tensor, nn

from playground.training.batches import IGNORE_INDEX
from playground.training.hardware import create_autocast, get_device
from playground.training.optimizer import MuonWithAdam
from playground.training.trainable import TrainableModel

_WARM_UP_STEPS = 30
_DECAY_FRACTION = 0.7  # The learning rate decays to zero over this final fraction of the schedule.


class CrossEntropy(torch.autograd.Function):
    """Cross-entropy with an in-place gradient. torch's version takes 25% of a training step."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor) -> Tensor:
        context.loss_weights = (targets != IGNORE_INDEX)[..., None] / targets.numel()
        context.targets = targets.clamp(min=0)[..., None]
        context.probabilities = logits.softmax(-1)
        target_probabilities = context.probabilities.gather(-1, context.targets).float()
        loss: Tensor = -(target_probabilities.clamp(min=1e-30).log() * context.loss_weights).sum()
        return loss

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor, None]:
        gradient = context.probabilities
        gradient.scatter_(-1, context.targets, gradient.gather(-1, context.targets) - 1)
        return gradient.mul_((output_gradients[0] * context.loss_weights).to(gradient)), None


class _ScheduleCallback(Callback):  # type: ignore[misc]
    def __init__(self, learning_rate: float, schedule: Iterator[float]) -> None:
        self.learning_rate, self.schedule = learning_rate, schedule

    def before_fit(self) -> None:
        self.learn.training = True
        self.model.train()
        self.autocast = ExitStack()

    def before_batch(self) -> None:
        remaining = 1 - next(self.schedule, 1)
        if remaining <= 0:
            raise CancelFitException
        scale = min((self.iter + 1) / _WARM_UP_STEPS, remaining / _DECAY_FRACTION, 1)
        self.opt.set_learning_rate(self.learning_rate * scale)
        self.autocast.enter_context(create_autocast())

    def after_pred(self) -> None:
        self.autocast.close()

    def before_step(self) -> None:
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)


class _EndlessLoader:
    def __init__(self, batches: Iterator[tuple[Tensor, ...]]) -> None:
        self.batches = batches

    def to(self, device: torch.device) -> None:
        """`DataLoaders` requires this method. `Learner` moves each batch itself."""

    def __len__(self) -> int:
        return sys.maxsize  # fastai requires a length, but the schedule ends training.

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        return self.batches


def run_steps(
    model: TrainableModel,
    batches: Iterator[tuple[Tensor, ...]],
    learning_rate: float,
    schedule: Iterator[float],
) -> None:
    """Take one optimizer step for each item of `schedule`, which is the progress from 0 to 1."""
    loaders = DataLoaders(_EndlessLoader(batches), device=get_device())
    module, callback = model.module.to(get_device()), _ScheduleCallback(learning_rate, schedule)
    optimizer = MuonWithAdam(module, model.get_muon_parameters())
    Learner(loaders, module, CrossEntropy.apply, optimizer, cbs=callback, default_cbs=False).fit(1)
