"""The torch back end's caches, which are blocks of one tensor on the device."""

import copy
import gc
from typing import Self

import torch

from playground.backends.network import BLOCK_TOKENS, Cache, TruncatableCache, count_blocks
from playground.backends.torch.adapters import Adapter

_INITIAL_BYTES, _MAX_INITIAL_BLOCKS = 128 << 20, 256


class BlockPool:
    """A block allocator. `storage` is [block, element], and is reallocated when it grows.

    Block 0 is never allocated: the padding of a batch reads and writes it.
    """

    def __init__(self, block_size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.block_bytes = block_size * dtype.itemsize
        self.storage = torch.zeros(1, block_size, dtype=dtype, device=device)
        self.free_indexes: list[int] = []
        if device.type != "cpu":  # Preallocate, since growing `storage` invalidates CUDA graphs.
            self._grow_storage(
                min(_MAX_INITIAL_BLOCKS, 1 + _INITIAL_BYTES // (1 + self.block_bytes))
            )

    def allocate_block(self, source: Block | None = None) -> Block:
        """Allocate a block with a copy of `source`, or with zeros if `source` is None."""
        extra_count = len(self.storage)
        while not self.free_indexes:
            try:
                self._grow_storage(extra_count)
            except torch.OutOfMemoryError:
                if extra_count := extra_count // 2:
                    continue
                gc.collect()  # A failed request's traceback keeps its caches in a reference cycle.
                if not self.free_indexes:
                    raise
        block = Block(self, self.free_indexes.pop())
        self.storage[block.index] = self.storage[source.index] if source else 0
        return block

    def _grow_storage(self, extra_count: int) -> None:
        old_count, block_size = self.storage.shape
        storage = self.storage.new_empty(old_count + extra_count, block_size)
        storage[:old_count] = self.storage
        self.storage = storage
        self.free_indexes.extend(range(old_count, len(storage)))


class Block:
    """One row of `BlockPool.storage`, which is freed when its reference count reaches zero."""

    def __init__(self, pool: BlockPool, index: int) -> None:
        self._pool, self.index = pool, index
        # The length of the cache that last wrote this block. Only a cache of that length may append
        # in place.
        self.length = 0

    def __del__(self) -> None:
        self._pool.free_indexes.append(self.index)


class BlockCache(Cache):
    """A cache whose forks share its blocks, with copy-on-write."""

    def __init__(self, pool: BlockPool, adapter: Adapter | None) -> None:
        self.pool, self.adapter, self.length = pool, adapter, 0
        self.blocks: list[Block] = []

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork.blocks = [*self.blocks]
        return fork

    def get_allocations(self) -> dict[int, int]:
        return {id(block): self.pool.block_bytes for block in self.blocks}

    def reserve_capacity(self, token_count: int) -> None:
        """Make the blocks for `token_count` more tokens writable."""
        raise NotImplementedError


class FixedSizeCache(BlockCache):
    """Recurrent states or Transformer-XL's memory, in one block. Zeros are the empty cache."""

    _is_shared = True

    def fork(self) -> Self:
        self._is_shared = True
        return super().fork()

    def reserve_capacity(self, token_count: int) -> None:
        if self._is_shared:
            self.blocks, self._is_shared = [self.pool.allocate_block(*self.blocks)], False


class PagedKvCache(BlockCache, TruncatableCache):
    """Keys and values, for `BLOCK_TOKENS` tokens in each block."""

    def truncate(self, token_count: int) -> None:
        self.length = min(token_count, self.length)
        del self.blocks[count_blocks(self.length) :]

    def reserve_capacity(self, token_count: int) -> None:
        blocks, first, end = self.blocks, self.length // BLOCK_TOKENS, self.length + token_count
        del blocks[count_blocks(self.length) :]  # Free blocks reserved by a failed pass.
        if first < len(blocks) and blocks[first].length != self.length:
            blocks[first] = self.pool.allocate_block(blocks[first])
        blocks += [self.pool.allocate_block() for _ in range(len(blocks), count_blocks(end))]
        for block in blocks[first:]:
            block.length = end
