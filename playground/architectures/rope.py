"""Rotary position embeddings, which pair the first half of a head with its second half."""

import math
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from playground.architectures.native_config import Size
from playground.architectures.transformer_config import Positive

RopeType = Literal["default", "linear", "llama3"]


class RopeConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    rope_type: RopeType | None = None
    type: RopeType = "default"  # The older name of `rope_type`.
    rope_theta: Positive | None = None
    partial_rotary_factor: float = 1
    factor: Positive = 1
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 4
    original_max_position_embeddings: Size | None = None
    divisors: tuple[Positive, ...] = ()  # Per-frequency divisors: GGUF's form of `llama3`.

    def __post_init__(self) -> None:
        if self.partial_rotary_factor != 1:
            raise ValueError("partial_rotary_factor is not 1")

    def compute_frequencies(self, head_size: int, theta: float, length: int) -> tuple[float, ...]:
        """Return RoPE frequencies, rounded as in transformers.

        `theta` and `length` are the defaults of `rope_theta` and
        `original_max_position_embeddings`.
        """
        exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
        theta = self.rope_theta or theta
        frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
        match self.rope_type or self.type:
            case "linear":
                frequencies /= self.factor
            case "llama3":  # Low frequencies are divided by `factor`, and high ones are unchanged.
                length = self.original_max_position_embeddings or length
                periods = length * frequencies / (2 * math.pi)
                ratio = np.interp(periods, [self.low_freq_factor, self.high_freq_factor], [0, 1])
                frequencies = (frequencies * (ratio + (1 - ratio) / self.factor)).astype(np.float32)
        return tuple((frequencies / np.array(self.divisors or 1, np.float32)).tolist())


def build_rotary_table(frequencies: tuple[float, ...], length: int) -> NDArray[np.float32]:
    """Return the RoPE table for `length` positions. Each row is the cosines, then the sines."""
    angles = np.outer(np.arange(length, dtype=np.float32), np.array(frequencies, np.float32))
    return np.hstack([np.cos(angles), np.sin(angles)])
