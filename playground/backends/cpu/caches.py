"""The CPU back end's caches. All layers share one allocation, at different offsets.

With one allocation per layer, the Python overhead of `fork` and `reserve_capacity` would grow with
the layer count.
"""

from typing import NamedTuple, Self

import numpy as np

from playground.backends.cpu.kernels.native import Array, Bytes, addressof, allocate_aligned
from playground.backends.cpu.kernels.paged_attention import ADAPTER, BLOCK_TOKENS, BLOCKS, LENGTH
from playground.backends.network import Cache, TruncatableCache, count_blocks


class PackedAdapter(NamedTuple):
    """A LoRA in the layout of `kernels.lora`."""

    table: Array
    weights: Array  # `table` holds addresses in this array.


class FixedSizeCache(Cache):
    """Recurrent states, or Transformer-XL's ring buffers. All zeros is the empty cache."""

    def __init__(self, byte_count: int, copy_of: Bytes | None = None) -> None:
        self._memory = allocate_aligned(byte_count, np.uint8, copy_of)
        self.address = addressof(self._memory)

    def fork(self) -> Self:
        return type(self)(len(self._memory), self._memory)

    def get_allocations(self) -> dict[int, int]:
        return {self.address: len(self._memory)}

    def reserve_capacity(self, token_count: int) -> None:
        """Do nothing, since the size is fixed."""


class _Block(FixedSizeCache):
    # The end position of the latest reservation in this block. Only a cache with the same reserved
    # length may append in place.
    reserved_length = 0


class PagedKvCache(TruncatableCache):
    """Keys and values in copy-on-write blocks.

    Tokens are only appended, so the part of a shared block that a fork reads never changes. The
    first cache to extend a shared block appends in place, and the others copy that one block.
    """

    def __init__(self, window: int, block_bytes: int, adapter: PackedAdapter | None) -> None:
        self._window, self._block_bytes, self._adapter = window, block_bytes, adapter
        self._blocks: list[_Block] = []
        self._reserved_length = 0
        self._block_table = np.zeros(BLOCKS + count_blocks(window), np.int64)
        self._block_table[ADAPTER] = addressof(adapter.table) if adapter else 0
        self.address = addressof(self._block_table)

    @property
    def length(self) -> int:
        return int(self._block_table[LENGTH])

    def fork(self) -> Self:
        fork = type(self)(self._window, self._block_bytes, self._adapter)
        fork._block_table[:], fork._blocks = self._block_table, self._blocks
        fork.truncate(self.length)
        return fork

    def truncate(self, token_count: int) -> None:
        self._block_table[LENGTH] = self._reserved_length = min(token_count, self.length)
        self._blocks = self._blocks[: count_blocks(self.length)]

    def get_allocations(self) -> dict[int, int]:
        return {block.address: self._block_bytes for block in self._blocks}

    def reserve_capacity(self, token_count: int) -> None:
        """Ensure capacity for `token_count` more tokens."""
        end, blocks = self.length + token_count, self._blocks
        if end <= self._reserved_length:
            return
        if end > self._window:  # The kernels do no bounds checking.
            raise ValueError(f"{end} tokens do not fit a window of {self._window}.")
        first = self._reserved_length // BLOCK_TOKENS
        if first < len(blocks) and blocks[first].reserved_length != self._reserved_length:
            blocks[first] = blocks[first].fork()
        while len(blocks) < count_blocks(end):
            blocks.append(_Block(self._block_bytes))
        for index, block in enumerate(blocks[first:], first):
            self._block_table[BLOCKS + index] = block.address
            block.reserved_length = min(end, (index + 1) * BLOCK_TOKENS)
        self._reserved_length = end
