"""The interfaces of a loaded network and of its caches, which every back end implements."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
lazy import psutil

from playground.architectures.transformer_config import LowRank
from playground.runtime.cpu_info import get_memory_limit

MAX_ROWS = 128  # The maximum token count of one forward pass, summed over its sequences.
BLOCK_TOKENS = 64  # The tokens in one block of a paged KV cache. It equals the CPU kernels' PANEL.


def count_blocks(token_count: int) -> int:
    return -(-token_count // BLOCK_TOKENS)


class Cache(ABC):
    """The layers' caches of one sequence: recurrent states, or attention keys and values."""

    @abstractmethod
    def fork(self) -> Self:
        """Return a copy of this cache that can be extended independently."""

    @abstractmethod
    def get_allocations(self) -> dict[int, int]:
        """Return each allocation's size in bytes, by an id that is equal across sharing forks."""


class TruncatableCache(Cache):
    @abstractmethod
    def truncate(self, token_count: int) -> None:
        """Discard all but the first `token_count` tokens."""


class Network(ABC):
    """Weights and work buffers, with no sequence state. Only a `ModelRunner` executes it."""

    # The latest pass's logits, in row `step * sequence_count + sequence`.
    logits: NDArray[np.float32]
    window: int | None = None  # The maximum number of tokens in a cache.
    is_seq2seq = False
    has_flat_step_cost = False  # Whether a decode step takes about as long for any batch size.
    max_batched_tokens = MAX_ROWS  # Limits the latency of a forward pass that cannot pause.
    # A cache has `state_bytes`, plus `block_bytes` for each block. Forks share whole blocks.
    state_bytes = block_bytes = 0
    adapter: Any = None
    _base: Self | None = None

    @property
    def base(self) -> Self:
        """The base network that runs this network's batches: `self`, unless `adapter` is set."""
        return self._base or self

    def copy_with_adapter(self, updates: dict[str, LowRank]) -> Self:
        """Return a copy with the LoRA `updates`, which shares the weights and buffers."""
        network = copy.copy(self)
        network._base, network.adapter = self, self.load_adapter(updates)
        return network

    @abstractmethod
    def load_adapter(self, updates: dict[str, LowRank]) -> Any:
        """Convert `updates`, keyed by transformers' module names, or raise `BadModel`."""

    @abstractmethod
    def create_cache(self) -> Cache:
        """Return an empty cache that is bound to `adapter`."""

    def estimate_cache_bytes(self, token_count: int) -> int:
        """Return the maximum size in bytes of a cache of `token_count` tokens."""
        block_count = count_blocks(min(token_count, self.window or 0))
        return self.state_bytes + block_count * self.block_bytes

    def measure_free_bytes(self) -> int:
        """Return the free memory of this network's device, in bytes."""
        resident_bytes: int = psutil.Process().memory_info().rss
        return max(get_memory_limit() - resident_bytes, 0)

    def estimate_fork_bytes(self, token_count: int, new_token_count: int) -> int:
        """Return the bytes added by forking `token_count` tokens and adding `new_token_count`."""
        length = token_count + new_token_count
        # Beyond `window`, the text is prefilled into a new cache with no shared blocks.
        shared_block_count = token_count // BLOCK_TOKENS if length <= (self.window or 0) else 0
        return self.estimate_cache_bytes(length) - shared_block_count * self.block_bytes


class EagerNetwork(Network):
    """A network that computes in Python, and copies its logits to the host for the sampler."""

    @abstractmethod
    def forward(
        self, caches: Sequence[Any], token_ids: NDArray[np.int32], with_logits: bool
    ) -> None:
        """Extend `caches` in place by `token_ids` [sequence, step], and fill `logits`."""
