"""A network on the CPU kernels: its packed weights, its buffers and its kernel tables."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from playground.architectures.operations import Architecture
from playground.architectures.transformer_config import LowRank, Module, TransformerConfig
from playground.backends.cpu.caches import FixedSizeCache, PackedAdapter, PagedKvCache
from playground.backends.cpu.kernels import lora
from playground.backends.cpu.kernels.matrix import pad
from playground.backends.cpu.kernels.native import (
    Array,
    Floats,
    Ids,
    Int64s,
    addressof,
    allocate_aligned,
)
from playground.backends.cpu.kernels.paged_attention import MAX_WINDOW
from playground.backends.cpu.kernels.thread_pool import ThreadPool
from playground.backends.cpu.kernels.tile import PANEL
from playground.backends.cpu.kernels.vectors import LANES
from playground.backends.cpu.recorder import KernelRecorder, Workspace
from playground.backends.cpu.weights import PackedWeights, convert_floats
from playground.backends.network import MAX_ROWS, Network
from playground.protocol.errors import BadModel

CpuCache = FixedSizeCache | PagedKvCache
MAX_PAUSED_PASSES = 4  # Per network. A paused pass holds a workspace: 25 MB for 3 B parameters.


class Executor:
    """A workspace and its kernel tables, which hold one forward pass at a time."""

    def __init__(self, architecture: Architecture, workspace: Workspace) -> None:
        @functools.lru_cache(256)
        def get_program(sequence_count: int, step_count: int, with_logits: bool) -> Int64s:
            recorder = KernelRecorder(workspace, sequence_count, step_count)
            return recorder.record(architecture, with_logits)

        self.workspace, self.get_program, self.is_reserved = workspace, get_program, False

    def bind_caches(
        self, caches: Sequence[CpuCache], token_addresses: Sequence[int], token_count: int
    ) -> None:
        """Bind the batch's addresses, and reserve capacity for `token_count` more tokens."""
        for cache in caches:
            cache.reserve_capacity(token_count)
        self.workspace.token_addresses[: len(caches)] = token_addresses
        self.workspace.cache_addresses[: len(caches)] = [cache.address for cache in caches]

    def prepare_forward(
        self, caches: Sequence[CpuCache], token_ids: Ids, with_logits: bool
    ) -> Int64s:
        """Return the kernels that extend `caches` by contiguous `token_ids` [sequence, step]."""
        start, (sequence_count, step_count) = addressof(token_ids), token_ids.shape
        addresses = range(start, start + token_ids.nbytes, token_ids.nbytes // sequence_count)
        self.bind_caches(caches, addresses, step_count)
        return self.get_program(sequence_count, step_count, with_logits)


class CpuNetwork(Network):
    parts_per_row = 0.0  # Preemptible parts of a forward pass per input row.

    def __init__(
        self, architecture: Architecture, weights: PackedWeights, window: int | None = None
    ) -> None:
        """`window` is required if `architecture` has `attention` layers."""
        if window and window > MAX_WINDOW:
            raise BadModel(f"--max-length can be at most {MAX_WINDOW:,}.")
        self.architecture, self.window = architecture, window
        self.workspace = workspace = Workspace(weights, MAX_ROWS, window or 0)
        self.logits = workspace.logits
        self._adaptable_modules: list[Module] = []
        if isinstance(architecture, TransformerConfig):
            modules = architecture.list_modules()[:-1]
            self._adaptable_modules = [module for module in modules if module.is_linear]
        for index, module in enumerate(self._adaptable_modules):
            start = workspace.adapter_entries.get(module.target, range(index, 0)).start
            workspace.adapter_entries[module.target] = range(start, index + 1)

        self.executor = Executor(architecture, workspace)  # For passes that never pause.
        self._pausable_executors: list[Executor] = []
        recorder = KernelRecorder(workspace, 1, 1)
        recorder.record(architecture, with_logits=True)  # Compile the kernels at load time.
        self.state_bytes, self.block_bytes = recorder.state_bytes, recorder.block_bytes

    def create_cache(self) -> CpuCache:
        if self.window:
            return PagedKvCache(self.window, self.block_bytes, self.adapter)
        return FixedSizeCache(self.state_bytes)

    def prepare_decode(
        self, caches: Sequence[CpuCache], token_addresses: Sequence[int], max_steps: int
    ) -> Int64s:
        """Return the kernels of one decode step, which may be run up to `max_steps` times."""
        self.executor.bind_caches(caches, token_addresses, max_steps)
        return self.executor.get_program(len(caches), 1, True)

    def forward(
        self, pool: ThreadPool, caches: Sequence[CpuCache], token_ids: Ids, with_logits: bool
    ) -> None:
        """Extend `caches` in place by the contiguous `token_ids` [sequence, step]."""
        pool.run(self.executor.prepare_forward(caches, token_ids, with_logits))

    def count_parts(self, row_count: int) -> int:
        return math.ceil(row_count * self.parts_per_row)

    @contextmanager
    def reserve_executor(self) -> Iterator[Executor | None]:
        """Yield an unreserved executor, or None if `MAX_PAUSED_PASSES` are already reserved."""
        executors = self._pausable_executors
        executor = next((executor for executor in executors if not executor.is_reserved), None)
        if not executor:
            if len(executors) == MAX_PAUSED_PASSES:
                yield None
                return
            workspace = Workspace(self.workspace.weights, MAX_ROWS, self.workspace.window)
            workspace.adapter_entries = self.workspace.adapter_entries
            executors.append(executor := Executor(self.architecture, workspace))
        executor.is_reserved = True
        try:
            yield executor
        finally:
            executor.is_reserved = False

    def compute_logprobs(self, pool: ThreadPool, texts: Ids) -> Floats:
        """Return logprobs [step × sequence, vocab] for the inputs `texts[:, :-1]`."""
        caches, chunks = [self.create_cache() for _ in texts], []
        vocab_size = self.workspace.weights.linears["decoder"].output_size
        for steps in itertools.batched(texts.T[:-1], MAX_ROWS // len(texts), strict=False):
            token_ids = np.stack(steps, axis=1)
            self.forward(pool, caches, token_ids, with_logits=True)
            logits = self.logits[: token_ids.size, :vocab_size]
            logits = logits - logits.max(axis=1, keepdims=True)
            chunks.append(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))
        return np.concatenate(chunks)

    def load_adapter(self, updates: dict[str, LowRank]) -> PackedAdapter:
        assert isinstance(self.architecture, TransformerConfig)
        updates = self.architecture.match_updates(updates)
        modules, dtype = self._adaptable_modules, self.workspace.element.dtype
        table, matrices, offset = np.zeros(len(modules), lora.UPDATE), list[Array](), 0
        for index, module in enumerate(modules):
            if (update := updates.get(module.source)) is None:
                continue
            first_index = self.workspace.adapter_entries[module.target].start
            start = sum(earlier.shape[0] for earlier in modules[first_index:index])
            # Zero-pad `up` on both sides, so that the kernel's accesses are aligned to LANES.
            up = np.hstack([np.zeros((len(update.down), start % LANES), np.float32), update.up.T])
            down, up = pad(update.down, lora.RANK_STEP, PANEL), pad(up, lora.RANK_STEP, LANES)
            table[index] = len(down), offset, start - start % LANES, up.shape[1]
            matrices += [convert_floats(down, dtype).ravel(), convert_floats(up, dtype).ravel()]
            offset += (down.size + up.size) * dtype.itemsize
        # Store all matrices contiguously in execution order, so that the kernel can prefetch them.
        weights = allocate_aligned(
            offset // dtype.itemsize, dtype, copy_of=np.concatenate(matrices)
        )
        table["weights"] += addressof(weights)
        return PackedAdapter(table, weights)
