"""The CPU implementation of `Operations`, which records a forward pass as a table of kernels."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from playground.architectures.operations import (
    Activation,
    Architecture,
    AttentionLayer,
    RelativeAttentionLayer,
)
from playground.architectures.rope import build_rotary_table
from playground.backends.cpu.kernels import (
    attention,
    grouped_matrix,
    layers,
    lora,
    matrix,
    paged_attention,
    qrnn,
)
from playground.backends.cpu.kernels.grouped_tile import BLOCK, INPUT_BLOCK_BYTES
from playground.backends.cpu.kernels.matrix import round_up
from playground.backends.cpu.kernels.native import (
    Array,
    Floats,
    Int64s,
    addressof,
    allocate_aligned,
)
from playground.backends.cpu.kernels.thread_pool import KernelCall, build_program, create_call
from playground.backends.cpu.kernels.tile import PANEL, ROW_BYTES_PER_INPUT, ROW_HEADER, TILE_ROWS
from playground.backends.cpu.weights import PackedWeights, QuantizedLinear, is_grouped

_ACTIVATIONS = {"relu": layers.RELU, "gelu": layers.GELU, "swish": layers.SWISH}


@dataclass(eq=False)
class Rows:
    """An activation buffer. Row `step * sequence_count + sequence` is `size` zero-padded floats."""

    array: Floats
    size: int

    @property
    def operands(self) -> tuple[Floats, int]:
        """The array and its stride, as kernels take them."""
        return self.array, self.array.shape[1]


class Workspace:
    """The weights and buffers that a network's kernel tables point to."""

    def __init__(self, weights: PackedWeights, max_row_count: int, window: int) -> None:
        self.weights, self.window, self._max_row_count = weights, window, max_row_count
        self.token_addresses = np.zeros(max_row_count, np.int64)  # Pointers to int32 token ids.
        self.cache_addresses = np.zeros(max_row_count, np.int64)
        # KV caches and adapters have the embedding's dtype: float32, or bfloat16 as uint16.
        self.element = weights.tensors["embedding"][:0]
        # For each linear layer, the entries of an adapter's table that update it.
        self.adapter_entries: dict[str, range] = {}
        self._buffers: dict[Hashable, list[Floats]] = defaultdict(list)
        self._live_rows = weakref.WeakValueDictionary[int, Rows]()
        self._arrays: dict[Hashable, Array] = {}
        self.logits = self._allocate_rows(weights.linears["decoder"].output_size)

    def acquire_rows(self, producer: Hashable, size: int, row_count: int) -> Rows:
        """Return an unused buffer. Buffers are pooled by `producer`, so padding stays zero."""
        buffers = self._buffers[producer, size]
        if not (free := [buffer for buffer in buffers if id(buffer) not in self._live_rows]):
            buffers += (free := [self._allocate_rows(size)])
        rows = self._live_rows[id(free[0])] = Rows(free[0][:row_count], size)
        return rows

    def get_array(self, create: Callable[..., Array], *arguments: Hashable) -> Array:
        """Return `create(*arguments)`, which is called once and lives as long as the workspace."""
        if (create, arguments) not in self._arrays:
            self._arrays[create, arguments] = create(*arguments)
        return self._arrays[create, arguments]

    def get_quantized_buffer(self, stride: int) -> Array:
        return self.get_array(allocate_aligned, self._max_row_count * stride, np.uint8)

    def _allocate_rows(self, size: int) -> Floats:
        # Allocate one extra row, so that a vector load at the end of the last row stays in bounds.
        return allocate_aligned((self._max_row_count + 1, round_up(size)))[:-1]


class KernelRecorder:
    def __init__(self, workspace: Workspace, sequence_count: int, step_count: int) -> None:
        self.workspace, self.calls = workspace, list[KernelCall]()
        # Bytes reserved so far in a `FixedSizeCache`, and in a KV block.
        self.state_bytes = self.block_bytes = 0
        self._sequence_count, self._step_count = sequence_count, step_count
        self._row_count, self._tensors = sequence_count * step_count, workspace.weights.tensors
        self._caches = workspace.cache_addresses
        self._batch = (sequence_count, step_count, self._caches)
        self._last_cache_write = 0

    def record(self, architecture: Architecture, with_logits: bool) -> Int64s:
        self._hidden_size = architecture.hidden_size
        hidden = architecture.forward(self)
        if with_logits:
            self.record_matmul("decoder", hidden.array, self.workspace.logits, accumulate=False)
        else:
            del self.calls[self._last_cache_write :]
        if self.block_bytes:
            self.add_call(paged_attention.advance_lengths, 1, *self._batch)
        return build_program(self.calls)

    def add_call(self, kernel: Callable[..., None], *arguments: Any, **options: Any) -> None:
        self.calls.append(create_call(kernel, *arguments, **options))

    def record_matmul(
        self, name: str, inputs: Floats, outputs: Floats, accumulate: bool, backwards: bool = False
    ) -> None:
        """Record `outputs` = `inputs` × weight + (`outputs` if `accumulate`, else the bias)."""
        linear, start = self.workspace.weights.linears[name], 0
        if (bias := linear.bias) is None:
            bias = self.workspace.get_array(allocate_aligned, round_up(linear.output_size))
        for index, panels in enumerate(linear.segments):
            if is_grouped(panels):
                smoothing = linear.smoothing if panels.dtype == np.int8 else None
                kernel: Callable[..., None] = grouped_matrix.multiply_groups
                operands = (panels.strides[0], *self._quantize_blocks(smoothing, inputs))
            else:
                if not index or is_grouped(linear.segments[index - 1]):
                    rows = self._quantize_rows(linear, inputs)
                kernel, operands = (
                    matrix.multiply_panel,
                    (linear.scales[start:], panels.shape[1], *rows),
                )
            target = (outputs[:, start:], outputs.strides[0])
            operands += (*(target if accumulate else (bias[start:], 0)), *target)
            options = {"element": panels.dtype, "backwards": backwards}
            self.add_call(kernel, len(panels), panels, *operands, **options)
            start += len(panels) * PANEL

    def _quantize_rows(self, linear: QuantizedLinear, inputs: Floats) -> tuple[Any, ...]:
        """Record the quantization of `inputs`. Return operands for `matrix.multiply_panel`."""
        (row_count, size), source, stride = inputs.shape, inputs, inputs.strides[0]
        if not linear.is_float:
            part_count = 2 if linear.two_part_panel_count else 1
            stride = part_count * (ROW_HEADER + ROW_BYTES_PER_INPUT * size)
            source = self.workspace.get_quantized_buffer(stride)
            operands = (row_count, inputs, size, source)
            if linear.smoothing is None:
                self.add_call(matrix.quantize_inputs, *operands)
            else:
                self.add_call(
                    matrix.smooth_and_quantize_inputs, *operands, linear.smoothing, part_count
                )
        return row_count, linear.two_part_panel_count, source, stride

    def _quantize_blocks(self, smoothing: Floats | None, inputs: Floats) -> tuple[Any, ...]:
        """Record the block quantization of `inputs`. Return operands for `multiply_groups`."""
        row_count, size = inputs.shape
        blocks = self.workspace.get_quantized_buffer(-(-size // BLOCK) * INPUT_BLOCK_BYTES)
        operands = (inputs, size, blocks, row_count, 0 if smoothing is None else smoothing)
        self.add_call(grouped_matrix.quantize_blocks, row_count, *operands)
        return size, row_count, blocks

    def embed_tokens(self) -> Rows:
        x, table = self._acquire_rows("embed", self._hidden_size), self._tensors["embedding"]
        operands = (self.workspace.token_addresses, self._sequence_count, *x.operands)
        if len(table):
            self._add_rowwise_call(layers.embed_token, table, *operands, element=table.dtype)
        else:
            decoder = self.workspace.weights.linears["decoder"]
            weights = (decoder.segments[0], decoder.scales, decoder.smoothing)
            self._add_rowwise_call(matrix.embed_from_decoder, *weights, *operands)
        return x

    def add_position_embeddings(self, x: Rows) -> Rows:
        operands = (self._tensors["positions"], self._sequence_count, self._caches)
        self._add_rowwise_call(paged_attention.add_positions, *operands, *x.operands)
        return x

    def linear(self, name: str, x: Rows) -> Rows:
        outputs = self._acquire_rows("linear", self.workspace.weights.linears[name].output_size)
        self.record_matmul(name, x.array, outputs.array, accumulate=False)
        self._add_adapter_update(name, x, outputs)
        return outputs

    def add_linear(self, name: str, x: Rows, residual: Rows) -> Rows:
        self.record_matmul(name, x.array, residual.array, accumulate=True)
        self._add_adapter_update(name, x, residual)
        if (bias := self.workspace.weights.linears[name].bias) is not None:
            self._add_rowwise_call(layers.add_rows, *residual.operands, bias, 0)
        return residual

    def add(self, x: Rows, residual: Rows) -> Rows:
        self._add_rowwise_call(layers.add_rows, *residual.operands, *x.operands)
        return residual

    def layer_norm(self, name: str, x: Rows, epsilon: float) -> Rows:
        outputs, bias = self._acquire_rows("norm", x.size), self._tensors[f"{name}.bias"]
        operands = (x.array, *outputs.operands, x.size, *self._get_norm_operands(name, epsilon))
        self._add_rowwise_call(layers.apply_layer_norm, *operands, bias)
        return outputs

    def rms_norm(self, name: str, x: Rows, epsilon: float) -> Rows:
        outputs = self._acquire_rows("norm", x.size)
        operands = (x.array, *outputs.operands, x.size, *self._get_norm_operands(name, epsilon))
        self._add_rowwise_call(layers.apply_rms_norm, *operands, 1)
        return outputs

    def rms_norm_heads(self, name: str, x: Rows, heads: range, size: int, epsilon: float) -> Rows:
        values, norm = x.array[:, heads.start * size :], self._get_norm_operands(name, epsilon)
        operands = (values, values, x.array.shape[1], size, *norm)
        self._add_rowwise_call(layers.apply_rms_norm, *operands, len(heads))
        return x

    def activate(self, x: Rows, activation: Activation) -> Rows:
        self._add_rowwise_call(layers.activate_row, *x.operands, _ACTIVATIONS[activation])
        return x

    def gated_activate(self, x: Rows, activation: Activation) -> Rows:
        outputs = self._acquire_rows("gated_activate", x.size // 2)
        operands = (*x.operands, outputs.size, _ACTIVATIONS[activation], *outputs.operands)
        self._add_rowwise_call(layers.apply_gated_activation, *operands)
        return outputs

    def attention(self, qkv: Rows, layer: AttentionLayer) -> Rows:
        workspace, element = self.workspace, self.workspace.element
        rotary = workspace.get_array(build_rotary_table, layer.rope_frequencies, workspace.window)
        offset, rotary_address = (
            self.block_bytes // element.itemsize,
            rotary.size and addressof(rotary),
        )
        record = workspace.get_array(_create_layer, layer, offset, workspace.window, rotary_address)
        self.block_bytes += get_block_bytes(layer, element.dtype)

        outputs = self._acquire_rows("attention", layer.head_count * layer.head_size)
        operands, dtype = (record, *self._batch, *qkv.operands, element), element.dtype
        task_count = self._sequence_count * layer.kv_head_count
        self._add_cache_write(paged_attention.append_to_cache, task_count, *operands, element=dtype)
        task_count *= -(-self._step_count * layer.head_count // layer.kv_head_count // TILE_ROWS)
        self.add_call(
            paged_attention.compute_attention,
            task_count,
            *operands,
            *outputs.operands,
            element=dtype,
        )
        return outputs

    def relative_attention(self, name: str, qkv: Rows, layer: RelativeAttentionLayer) -> Rows:
        keys, biases = self._tensors[f"{name}.keys"], self._tensors["query_biases"]
        head_bytes = attention.get_head_bytes(layer.head_size, layer.window, keys.itemsize)
        outputs = self._acquire_rows("attention", layer.head_count * layer.head_size)
        self._add_cache_write(
            attention.compute_relative_attention,
            self._sequence_count * layer.head_count,
            self.workspace.get_array(np.array, (*layer, head_bytes), np.int64),
            *(*self._batch, self._reserve_state(layer.head_count * head_bytes), biases, keys),
            *(*qkv.operands, *outputs.operands),
            element=keys.dtype,
        )
        return outputs

    def lstm(self, name: str, gates: Rows) -> Rows:
        outputs, count = self._acquire_rows("lstm", gates.size // 4), self._sequence_count
        hidden, stride = outputs.array[:count], outputs.array.shape[1]
        state = (self._caches, self._reserve_state(2 * outputs.array.strides[0]))
        self.add_call(layers.gather_rows, count, *state, hidden, stride)
        for step in range(self._step_count):
            step_gates = gates.array[step * count :][:count]
            # Alternate the panel order, so that each step starts with weights in the CPU cache.
            self.record_matmul(name, hidden, step_gates, accumulate=True, backwards=step % 2 == 1)
            hidden = outputs.array[step * count :][:count]
            operands = (step_gates, step_gates.shape[1], outputs.size, *state, hidden, stride)
            self._add_cache_write(layers.update_lstm_cell, count, *operands)
        return outputs

    def concatenate_previous(self, x: Rows) -> Rows:
        outputs = self._acquire_rows("concatenate_previous", 2 * x.size)
        return self._add_scan(qrnn.concatenate_previous, x, x.size, outputs)

    def forget_pool(self, gates: Rows) -> Rows:
        outputs = self._acquire_rows("forget_pool", gates.size // 3)
        return self._add_scan(qrnn.pool_cells, gates, outputs.size, outputs)

    def _add_scan(self, kernel: Callable[..., None], x: Rows, size: int, outputs: Rows) -> Rows:
        """Run `kernel` over the steps of each sequence, with a state of `size` floats."""
        count, state = self._sequence_count, (self._caches, self._reserve_state(4 * round_up(size)))
        operands = (count, self._step_count, *x.operands, size, *state, *outputs.operands)
        self._add_cache_write(kernel, count, *operands)
        return outputs

    def _add_adapter_update(self, name: str, inputs: Rows, outputs: Rows) -> None:
        if entries := self.workspace.adapter_entries.get(name):
            element = self.workspace.element
            adapters = (self._sequence_count, self._caches, entries.start, len(entries))
            operands = (*adapters, *inputs.operands, *outputs.operands, element)
            self._add_rowwise_call(lora.add_lora, *operands, element=element.dtype)

    def _add_rowwise_call(
        self, kernel: Callable[..., None], *arguments: Any, **options: Any
    ) -> None:
        self.add_call(kernel, self._row_count, *arguments, **options)

    def _add_cache_write(
        self, kernel: Callable[..., None], *arguments: Any, **options: Any
    ) -> None:
        self.add_call(kernel, *arguments, **options)
        self._last_cache_write = len(self.calls)

    def _acquire_rows(self, producer: str, size: int) -> Rows:
        return self.workspace.acquire_rows(producer, size, self._row_count)

    def _reserve_state(self, byte_count: int) -> int:
        """Return the offset of `byte_count` new bytes in each `FixedSizeCache`."""
        self.state_bytes += byte_count
        return self.state_bytes - byte_count

    def _get_norm_operands(self, name: str, epsilon: float) -> tuple[Array, Array]:
        constant = self.workspace.get_array(np.array, epsilon, np.float32)
        return constant, self._tensors[f"{name}.weight"]


def get_block_bytes(layer: AttentionLayer, dtype: np.dtype[Any]) -> int:
    """Return the bytes that `layer` occupies in one KV block."""
    return layer.kv_head_count * _count_head_elements(layer) * dtype.itemsize


def _count_head_elements(layer: AttentionLayer) -> int:
    return paged_attention.BLOCK_TOKENS * (layer.head_size + round_up(layer.head_size))


def _create_layer(layer: AttentionLayer, offset: int, window: int, rotary_address: int) -> Array:
    head_elements = _count_head_elements(layer)
    sizes = (layer.head_count, layer.kv_head_count, layer.head_size, offset, head_elements)
    fields = (*sizes, layer.sliding_window or window, layer.scale, rotary_address)
    return np.array(fields, paged_attention.LAYER)
