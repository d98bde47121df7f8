"""Runs an `Architecture` on a torch device."""

import importlib.util
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from playground.architectures.operations import Architecture
from playground.architectures.transformer_config import LowRank, TransformerConfig
from playground.backends.torch.adapters import Adapter, StackedUpdate, stack_updates
from playground.backends.torch.base import TorchNetwork, has_bfloat16
from playground.backends.torch.caches import BlockCache, BlockPool, FixedSizeCache, PagedKvCache
from playground.backends.torch.cuda_graphs import GraphCache
from playground.backends.torch.operations import TOKENS, DeviceModel, TorchOperations
from playground.sampling.layout import MASKED_LOGIT

_MAX_BATCHED_TOKENS = 256  # For a transformer on a GPU. Each token needs a row of pinned logits.
_MAX_GRAPH_STEPS = 9  # Steps per captured pass with logits: 1 token plus up to 8 draft tokens.
# The adapter count above which the stack is reset to the current batch's adapters. Each row
# computes the updates of all stacked adapters.
_MAX_STACKED_ADAPTERS = 8


class DescribedNetwork(TorchNetwork):
    @torch.inference_mode()
    def __init__(
        self,
        architecture: Architecture,
        weights: dict[str, Tensor],
        vocab_size: int,
        window: int | None = None,
    ) -> None:
        """`window` is required if `architecture` has `attention` layers."""
        device, dtype = weights["embedding"].device, weights["embedding"].dtype
        self.has_flat_step_cost = device.type != "cpu"
        if window and device.type != "cpu":
            self.max_batched_tokens = _MAX_BATCHED_TOKENS
        super().__init__(vocab_size, device)
        _resize_vocabulary(weights, vocab_size, self.logits.shape[1])
        is_cuda, self.window = device.type == "cuda", window
        self._cuda_index = device.index if is_cuda else None
        uses_triton = has_bfloat16(device) and importlib.util.find_spec("triton") is not None
        self.model = DeviceModel(architecture, weights, window, uses_triton)
        self.graphs = GraphCache(device) if is_cuda else None
        self._adapter_indexes: dict[Adapter | None, int] = {None: 0}
        self._updates: dict[str, StackedUpdate] = {}

        inputs = torch.zeros(1, TOKENS + 2, dtype=torch.int64, device=device)
        operations = TorchOperations(self.model, inputs, 1, None, {})
        with torch.accelerator.device_index(self._cuda_index):
            operations.run_pass(with_logits=True)  # Compile the kernels at load time.
        self.pool = BlockPool(operations.block_size, dtype, device)
        sizes = (0, self.pool.block_bytes) if window else (self.pool.block_bytes, 0)
        self.state_bytes, self.block_bytes = sizes
        self._block_count = len(self.pool.storage)  # The pool size when `graphs` were captured.

    def load_adapter(self, updates: dict[str, LowRank]) -> Adapter:
        assert isinstance(self.model.architecture, TransformerConfig)
        return Adapter(self.model.architecture, updates)

    def create_cache(self) -> BlockCache:
        return (PagedKvCache if self.window else FixedSizeCache)(self.pool, self.adapter)

    def compute_logits(
        self, caches: Sequence[BlockCache], token_ids: NDArray[np.int32], with_logits: bool
    ) -> Tensor:
        sequence_count, step_count = token_ids.shape
        for cache in caches:
            # On CUDA, an out-of-bounds index would corrupt the context for every request.
            if self.window and (end := cache.length + step_count) > self.window:
                raise ValueError(f"{end} tokens do not fit a window of {self.window}.")
            cache.reserve_capacity(step_count)
        adapters = {cache.adapter: None for cache in caches}
        if not adapters.keys() <= self._adapter_indexes.keys():
            self._stack_adapters(adapters)
        if self.graphs and self._block_count != len(self.pool.storage):
            self._block_count = len(self.pool.storage)
            self.graphs.clear()

        # Recurrent steps cannot be padded, and a graph with many rows of logits retains much
        # memory.
        may_capture = step_count <= _MAX_GRAPH_STEPS or (self.window and not with_logits)
        graphs = self.graphs if may_capture else None
        row_count, table_size = sequence_count, max(len(cache.blocks) for cache in caches)
        padded_step_count = step_count
        if graphs:  # Pad the input shape, to limit the number of captured graphs.
            table_size = _pad_count(table_size)
            if step_count == 1:
                row_count = _pad_count(row_count)
            elif self.window:
                padded_step_count = _pad_count(step_count)
        inputs = np.zeros((row_count, TOKENS + padded_step_count + table_size), np.int64)
        inputs[:sequence_count] = [
            [cache.length, cache.length + step_count - 1, self._adapter_indexes[cache.adapter]]
            + (ids + ids[-1:] * (padded_step_count - step_count))
            + [block.index for block in cache.blocks]
            + [0] * (table_size - len(cache.blocks))
            for cache, ids in zip(caches, token_ids.tolist(), strict=True)
        ]
        updates = self._updates if any(adapters) else {}

        def run_pass(inputs: Tensor) -> Tensor:
            operations = TorchOperations(
                self.model, inputs, padded_step_count, self.pool.storage, updates
            )
            return operations.run_pass(with_logits)

        with torch.accelerator.device_index(self._cuda_index):
            if graphs:
                key = inputs.shape, padded_step_count, with_logits, bool(updates)
                outputs = graphs.run_graph(key, run_pass, torch.from_numpy(inputs))
            else:
                outputs = run_pass(torch.from_numpy(inputs).to(self.device))
        for cache in caches:
            cache.length += step_count
        return outputs[: token_ids.size]

    def _stack_adapters(self, required: dict[Adapter | None, None]) -> None:
        is_full = len(self._adapter_indexes) > _MAX_STACKED_ADAPTERS
        adapters = [*({None: 0} if is_full else self._adapter_indexes) | required]
        self._updates = stack_updates(adapters, self.model.weights)
        self._adapter_indexes = {adapter: index for index, adapter in enumerate(adapters)}
        if self.graphs:
            self.graphs.clear()


def _resize_vocabulary(weights: dict[str, Tensor], vocab_size: int, row_count: int) -> None:
    """Resize the embedding and the decoder to `row_count` rows, and tie them if they are equal."""
    embedding, decoder = weights["embedding"], weights["decoder.weight"]
    bias = weights.get("decoder.bias", decoder.new_zeros(len(decoder)))[:vocab_size].float()
    weights["decoder.bias"] = functional.pad(bias, (0, row_count - len(bias)), value=MASKED_LOGIT)
    padding = (0, 0, 0, row_count - len(embedding))
    weights["embedding"] = weights["decoder.weight"] = functional.pad(embedding, padding)
    if not torch.equal(embedding, decoder):
        weights["decoder.weight"] = functional.pad(decoder, padding)


def _pad_count(count: int) -> int:
    """Round up to a power of two, or above 32 to a multiple of 32."""
    return min(1 << (count - 1).bit_length(), count + -count % 32)
