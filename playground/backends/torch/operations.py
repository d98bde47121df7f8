"""The torch implementation of `Operations`. Row `step * sequence_count + sequence` is one token.

No operation reads a tensor's values on the host, so a CUDA graph can capture a whole pass.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from playground.architectures.operations import (
    Activation,
    Architecture,
    AttentionLayer,
    RelativeAttentionLayer,
)
from playground.architectures.rope import build_rotary_table
from playground.backends.network import BLOCK_TOKENS
from playground.backends.torch.adapters import StackedUpdate
lazy from playground.backends.torch import triton_attention

# The columns of a pass's inputs. The block table follows the tokens. Steps after `LAST_POSITION`
# are padding that repeats the last token, so they write the same keys and values again.
LENGTH, LAST_POSITION, ADAPTER, TOKENS = range(4)
# Excludes cuDNN's back end, which compiles a plan for each new shape.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functools.partial(functional.gelu, approximate="tanh"),
    "swish": functional.silu,
}


@dataclass
class DeviceModel:
    """The weights and settings that all forward passes of one network share."""

    architecture: Architecture
    weights: dict[str, Tensor]
    window: int | None
    uses_triton: bool
    rotary_tables: dict[tuple[float, ...], Tensor] = field(default_factory=dict)

    def get_rotary_table(self, frequencies: tuple[float, ...]) -> Tensor:
        """Return RoPE factors [position, 2, feature] for a head and for its swapped halves."""
        if (table := self.rotary_tables.get(frequencies)) is None:
            cos, sin = torch.tensor(build_rotary_table(frequencies, self.window or 0)).chunk(2, 1)
            table = torch.cat([cos, cos, -sin, sin], 1).view(len(cos), 2, -1)
            table = self.rotary_tables[frequencies] = table.to(self.weights["embedding"].device)
        return table


class TorchOperations:
    def __init__(
        self,
        model: DeviceModel,
        inputs: Tensor,
        step_count: int,
        storage: Tensor | None,
        updates: dict[str, StackedUpdate],
    ) -> None:
        """`inputs` has a row per sequence. If `storage` is None, a pass only sets `block_size`."""
        self._model, self._weights, self._updates = model, model.weights, updates
        self._inputs, self._storage, self._step_count = inputs, storage, step_count
        self._lengths, self._block_table = inputs[:, LENGTH], inputs[:, TOKENS + step_count :]
        self._masks: dict[int | None, Tensor] = {}  # Attention masks by window size.
        self.block_size = 0  # Elements per block, summed over the layers run so far.

    def run_pass(self, with_logits: bool) -> Tensor:
        storage, is_paged = self._storage, self._model.window is not None
        if storage is not None and not is_paged:
            self._storage = storage[self._block_table[:, 0]]
        with sdpa_kernel(_SDPA_BACKENDS):
            x = self._model.architecture.forward(self)
        if storage is not None and self._storage is not None and not is_paged:
            storage[self._block_table[:, 0]] = self._storage
        if not with_logits:
            return x
        weight, bias = self._weights["decoder.weight"].T, self._weights["decoder.bias"]
        if x.is_cuda and x.dtype != torch.float32:  # bfloat16 rounds a logit of 20 by up to 0.06.
            return torch.mm(x, weight, out_dtype=torch.float32).add_(bias)
        return (x @ weight).float().add_(bias)

    def embed_tokens(self) -> Tensor:
        token_ids = self._inputs[:, TOKENS : TOKENS + self._step_count]
        return self._weights["embedding"][token_ids.T.flatten()]

    def add_position_embeddings(self, x: Tensor) -> Tensor:
        return x.add_(self._weights["positions"][self._positions.flatten()])

    def linear(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias")
        return self._add_adapter_update(name, x, functional.linear(x, weight, bias))

    def add_linear(self, name: str, x: Tensor, residual: Tensor) -> Tensor:
        residual.addmm_(x, self._weights[f"{name}.weight"].T)
        if (bias := self._weights.get(f"{name}.bias")) is not None:
            residual += bias
        return self._add_adapter_update(name, x, residual)

    def add(self, x: Tensor, residual: Tensor) -> Tensor:
        return residual.add_(x)

    def layer_norm(self, name: str, x: Tensor, epsilon: float) -> Tensor:
        weight, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        return functional.layer_norm(x, weight.shape, weight, bias, epsilon)

    def rms_norm(self, name: str, x: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self._weights[f"{name}.weight"], epsilon)

    def rms_norm_heads(
        self, name: str, x: Tensor, heads: range, size: int, epsilon: float
    ) -> Tensor:
        values = torch.unflatten(x, 1, (-1, size))[:, heads.start : heads.stop]
        values.copy_(self.rms_norm(name, values, epsilon))
        return x

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return ACTIVATIONS[activation](x)

    def gated_activate(self, x: Tensor, activation: Activation) -> Tensor:
        gates, values = x.chunk(2, 1)
        return ACTIVATIONS[activation](gates).mul_(values)

    def attention(self, qkv: Tensor, layer: AttentionLayer) -> Tensor:
        head_count, kv_head_count, size = layer.head_count, layer.kv_head_count, layer.head_size
        cache, rotary = self._get_next_layer_cache(BLOCK_TOKENS, 2 * kv_head_count, size), None
        if layer.rope_frequencies:
            rotary = self._model.get_rotary_table(layer.rope_frequencies)
        if self._model.uses_triton and self._step_count == 1:
            batch = (self._lengths, self._block_table)
            return triton_attention.attend_one_step(qkv, cache, *batch, rotary, layer)

        heads = qkv.view(self._step_count, len(self._inputs), -1, size)
        if rotary is not None:
            cos, sin = rotary[self._positions][:, :, None].unbind(3)
            rotated = heads[:, :, : head_count + kv_head_count]
            rotated.copy_(torch.addcmul(rotated * cos, rotated.roll(size // 2, 3), sin))
        cache[self._slots] = heads[:, :, head_count:]
        keys, values = cache[self._block_table].flatten(1, 2).transpose(1, 2).chunk(2, 1)
        # Fold each group of query heads that share a KV head into the query dimension.
        group_size = head_count // kv_head_count
        queries = torch.unflatten(heads[:, :, :head_count], 2, (-1, group_size))
        queries = queries.permute(1, 2, 0, 3, 4).flatten(2, 3)
        if (mask := self._masks.get(window := layer.sliding_window)) is None:
            distances = self._positions.T[:, None, :, None] - self._create_range(keys.shape[2])
            is_masked = (distances < 0) | (distances >= (window or keys.shape[2]))
            mask = qkv.new_zeros(is_masked.shape).masked_fill_(is_masked, -math.inf)[:, :, :, None]
            mask = self._masks[window] = mask.expand(-1, -1, -1, group_size, -1).flatten(2, 3)
        outputs = functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=layer.scale
        )
        outputs = torch.unflatten(outputs, 2, (-1, group_size))
        return outputs.permute(2, 0, 1, 3, 4).reshape(len(qkv), -1)

    def relative_attention(self, name: str, qkv: Tensor, layer: RelativeAttentionLayer) -> Tensor:
        head_count, size, memory = layer.head_count, layer.head_size, layer.window - 1
        # `cache` is ordered from the oldest token to the newest.
        cache = self._get_next_layer_cache(2 * head_count, memory, size)
        heads = qkv.view(self._step_count, -1, 3 * head_count, size).permute(1, 2, 0, 3)
        extended = torch.cat([cache, heads[:, head_count:]], 2)
        cache.copy_(extended[:, :, self._step_count :])
        keys, values = extended.chunk(2, 1)
        if (mask := self._masks.get(memory)) is None:
            key_indexes = self._create_range(keys.shape[2])
            offsets = key_indexes - self._create_range(self._step_count)[:, None]
            self._distance_indexes = offsets.clamp(0, memory).expand(*keys.shape[:2], -1, -1)
            is_empty = key_indexes < memory - self._lengths[:, None, None, None]
            mask = self._masks[memory] = is_empty | (offsets < 0) | (offsets > memory)
        biases = self._weights["query_biases"].transpose(0, 1)[:, None, :, None]
        content_queries, position_queries = (heads[:, :head_count] + biases) * size**-0.5
        by_distance = torch.einsum(
            "bhtf,dhf->bhtd", position_queries, self._weights[f"{name}.keys"]
        )
        scores = content_queries @ keys.mT + by_distance.gather(3, self._distance_indexes)
        outputs: Tensor = scores.masked_fill_(mask, -math.inf).softmax(3) @ values
        return outputs.permute(2, 0, 1, 3).reshape(len(qkv), -1)

    def lstm(self, name: str, gates: Tensor) -> Tensor:
        weight, outputs = (
            self._weights[f"{name}.weight"].T,
            gates.new_empty(len(gates), gates.shape[1] // 4),
        )
        state, cell = self._get_next_layer_cache(2, len(weight)).unbind(1)
        hidden = state
        for step_gates, output in zip(*map(self._split_steps, (gates, outputs)), strict=True):
            candidate = step_gates.addmm_(hidden, weight).chunk(4, 1)[2].tanh()
            input_gate, forget_gate, _, output_gate = step_gates.sigmoid().chunk(4, 1)
            cell.mul_(forget_gate).addcmul_(input_gate, candidate)
            hidden = torch.mul(output_gate, cell.tanh(), out=output)
        state.copy_(hidden)
        return outputs

    def concatenate_previous(self, x: Tensor) -> Tensor:
        last = self._get_next_layer_cache(x.shape[1])
        outputs = torch.cat([x, torch.cat([last, x[: -len(last)]])], 1)
        last.copy_(x[-len(last) :])
        return outputs

    def forget_pool(self, gates: Tensor) -> Tensor:
        candidates, forget_gates, output_gates = gates.chunk(3, 1)
        cell = state = self._get_next_layer_cache(candidates.shape[1])
        cells, weights = candidates.tanh(), forget_gates.sigmoid()
        for candidate, weight in zip(*map(self._split_steps, (cells, weights)), strict=True):
            cell = torch.lerp(cell, candidate, weight, out=candidate)
        state.copy_(cell)
        return output_gates.sigmoid() * cells

    @functools.cached_property
    def _positions(self) -> Tensor:
        """The position of each input token, as [step, sequence]."""
        positions = self._lengths + self._create_range(self._step_count)[:, None]
        return positions.minimum(self._inputs[:, LAST_POSITION])

    @functools.cached_property
    def _slots(self) -> tuple[Tensor, Tensor]:
        """The block index and the offset within the block of each of `_positions`."""
        blocks = self._block_table.T.gather(0, self._positions // BLOCK_TOKENS)
        return blocks, self._positions % BLOCK_TOKENS

    def _create_range(self, count: int) -> Tensor:
        return torch.arange(count, device=self._inputs.device)

    def _split_steps(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.chunk(self._step_count)

    def _get_next_layer_cache(self, *shape: int) -> Tensor:
        """Return the next layer's cache as [block, *shape], or [sequence, *shape] if unpaged."""
        start, self.block_size = self.block_size, self.block_size + math.prod(shape)
        if self._storage is None:
            return self._weights["embedding"].new_zeros(1, *shape)
        return torch.unflatten(self._storage[:, start : self.block_size], 1, shape)

    def _add_adapter_update(self, name: str, x: Tensor, outputs: Tensor) -> Tensor:
        if (update := self._updates.get(name)) is None:
            return outputs
        reduced = x @ update.down
        is_foreign = self._inputs[:, ADAPTER, None] != update.adapter_indexes
        reduced.view(self._step_count, *is_foreign.shape).masked_fill_(is_foreign, 0)
        return outputs.addmm_(reduced, update.up)
