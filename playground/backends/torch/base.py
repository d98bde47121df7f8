"""The base class of the networks that run through torch."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from playground.backends.network import EagerNetwork
from playground.protocol.errors import BadRequest, Busy, get_first_line
from playground.sampling.layout import MASKED_LOGIT, pad_vocab_size


def open_device(name: str) -> torch.device:
    """Return the device `name` with an explicit index, or raise `BadRequest`."""
    try:
        return torch.zeros(1, device=name).device
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError, ImportError) as error:
        raise BadRequest(f"Cannot use --device {name}: {get_first_line(error)}") from None


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` is an Ampere or later GPU, which Triton requires too."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


class TorchNetwork(EagerNetwork):
    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.vocab_size, self.device = vocab_size, device
        shape = (self.max_batched_tokens, pad_vocab_size(vocab_size))
        self._host_logits = torch.full(shape, MASKED_LOGIT, pin_memory=device.type == "cuda")
        self.logits = self._host_logits.numpy()

    def measure_free_bytes(self) -> int:
        if self.device.type != "cuda":
            return super().measure_free_bytes()
        return torch.cuda.mem_get_info(self.device)[0]

    @abstractmethod
    def compute_logits(
        self, caches: Sequence[Any], token_ids: NDArray[np.int32], with_logits: bool
    ) -> torch.Tensor:
        """Extend `caches`. If `with_logits`, return device logits [step × sequence, vocab]."""

    @torch.inference_mode()
    def forward(
        self, caches: Sequence[Any], token_ids: NDArray[np.int32], with_logits: bool
    ) -> None:
        try:
            logits = self.compute_logits(caches, token_ids, with_logits)
            if with_logits:
                self._host_logits[: len(logits), : logits.shape[1]] = logits
        except torch.OutOfMemoryError:
            message = f"The device {self.device} is out of memory. Retry later, or ask for less."
            raise Busy(message) from None
