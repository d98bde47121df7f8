"""Packs a transformer's weights for the kernels, with only one matrix at a time in memory."""

import functools
import itertools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from playground.architectures.transformer_config import Checkpoint, Module, TransformerConfig
from playground.backends.cpu.caches import PagedKvCache
from playground.backends.cpu.kernels.grouped_matrix import pack_groups
from playground.backends.cpu.kernels.matrix import pack_panels, pad, round_up
from playground.backends.cpu.kernels.native import Array, Floats, addressof
from playground.backends.cpu.kernels.thread_pool import ThreadPool, build_program
from playground.backends.cpu.kernels.tile import PANEL
from playground.backends.cpu.recorder import KernelRecorder, Workspace, get_block_bytes
from playground.backends.cpu.transformer_quantization import (
    compute_mean_input,
    quantize_to_8_bits,
    quantize_to_grouped_4_bits,
    split_padded_rows,
    split_rows,
)
from playground.backends.cpu.weights import (
    PackedWeights,
    QuantizedLinear,
    WeightsWriter,
    convert_floats,
)
from playground.backends.network import count_blocks
from playground.protocol.options import Precision
from playground.sampling.layout import MASKED_LOGIT

# Model-written, in several genres. Quantization is fitted to it, so it is not a test set.
CALIBRATION_TEXT = Path(__file__).with_name("calibration.txt")
_REPORT_SECONDS = 5
# Bytes per linear layer weight. The int4 value includes the rows that stay in 8 bits.
BYTES_PER_WEIGHT = {"float32": 4, "int8": 1, "int4": 0.56}
_BYTES_PER_KEPT_WEIGHT = 0.6

progress_log = logging.getLogger("playground.progress")  # Each record has the packed `fraction`.


class TransformerPacker:
    """Quantizes to `precision`, guided by the model's activations on `calibration_ids`.

    Checkpoints often have rows beyond the tokenizer's `vocab_size`, which are omitted.
    """

    def __init__(
        self,
        config: TransformerConfig,
        checkpoint: Checkpoint,
        vocab_size: int,
        precision: Precision,
        calibration_ids: Sequence[int],
    ) -> None:
        self.config, self.checkpoint, self.precision = config, checkpoint, precision
        self._vocab_size, self._calibration_ids = vocab_size, calibration_ids
        self._dtype = np.dtype(np.float32 if precision == "float32" else np.uint16)
        layers = config.list_attention_layers()
        self._block_bytes = sum(get_block_bytes(layer, self._dtype) for layer in layers)
        self._stacks: dict[str, list[Module]] = defaultdict(list)
        for module in config.list_modules():
            self._stacks[module.target].append(module)
        self.weight_counts = {
            name: self._count_rows(name) * round_up(module.shape[1])
            for name, (module, *_) in self._stacks.items()
            if module.is_linear
        }

    def estimate_file_bytes(self) -> int:
        has_table = not self._may_embed_from_decoder()
        table_bytes = has_table * self.weight_counts["decoder"] * self._dtype.itemsize
        return self._estimate_linear_bytes() + table_bytes

    def estimate_memory_bytes(self, window: int) -> int:
        """Return the size of the linear layers and one KV cache. The embedding is mostly unread."""
        return self._estimate_linear_bytes() + count_blocks(window) * self._block_bytes

    def write_weights(self, directory: Path) -> None:
        """Write `PackedWeights`. Resume from an interrupted call's output in `directory`."""
        with closing(WeightsWriter(directory)) as writer:
            weights = self._create_small_weights()
            for name, tensor in weights.tensors.items():
                writer.write_tensor(name, [tensor])
            chunks = map(self._pack_embedding, split_rows(self.read_stack("embedding")))
            if self._is_embedding_in_decoder():
                writer.write_tensor("embedding", [next(chunks)[:0]])
            else:
                writer.write_tensor("embedding", chunks)
            if self.precision == "float32":
                self._write_float_linears(writer, weights)
            else:
                self._write_quantized_linears(writer, weights)
            writer.write_index()

    def read_stack(self, name: str, part: str = "weight", start: int = 0) -> Array:
        """Concatenate one target's modules from the index `start`. A table is read lazily."""
        if name in ("embedding", "decoder"):
            table = _LazyTable(self.checkpoint, self._stacks[name][0], range(self._vocab_size))
            return cast("Array", table)
        arrays = [self.checkpoint.read(module, part) for module in self._stacks[name][start:]]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

    def list_kept_modules(self, name: str) -> list[Module]:
        """Return the first modules of `name` that keep the checkpoint's 4 bits, in whole panels."""
        stack, get_format = self._stacks[name], self.checkpoint.get_group_format
        group_format, run = next(itertools.groupby(stack, get_format))
        modules = list(run) if group_format and self.precision != "float32" else []
        is_aligned = modules == stack or sum(module.shape[0] for module in modules) % PANEL == 0
        return modules if is_aligned else []

    def _count_rows(self, name: str) -> int:
        row_count = sum(module.shape[0] for module in self._stacks[name])
        return self._vocab_size if name == "decoder" else row_count

    def _estimate_linear_bytes(self) -> int:
        kept = (module for name in self.weight_counts for module in self.list_kept_modules(name))
        kept_count = sum(math.prod(module.shape) for module in kept)
        other_count = sum(self.weight_counts.values()) - kept_count
        return int(
            kept_count * _BYTES_PER_KEPT_WEIGHT + other_count * BYTES_PER_WEIGHT[self.precision]
        )

    def _pack_embedding(self, rows: Array) -> Array:
        return pad(convert_floats(rows, self._dtype), 1, PANEL)

    def _is_embedding_in_decoder(self) -> bool:
        """Return whether the embedding can be read from the tied int8 decoder, to save memory."""
        tables = (split_rows(self.read_stack(name)) for name in ("embedding", "decoder"))
        return self._may_embed_from_decoder() and all(map(np.array_equal, *tables, strict=True))

    def _may_embed_from_decoder(self) -> bool:
        is_8_bit = self.precision == "int8" and not self.list_kept_modules("decoder")
        return self.config.tie_word_embeddings and is_8_bit

    def _create_small_weights(self) -> PackedWeights:
        """Return everything but the embedding, and the linear layers' scales and segments."""
        weights = PackedWeights({}, {})
        for name, (module, *others) in self._stacks.items():
            bias = pad(_to_float32(self.read_stack(name, "bias")), PANEL) if module.bias else None
            size = sum(member.shape[0] for member in (module, *others))
            if name == "decoder":
                bias = np.full(round_up(self._vocab_size), MASKED_LOGIT, np.float32)
                bias[: min(self._vocab_size, size)] = 0
            if module.is_linear:
                fraction = self.config.high_precision_fractions.get(name.split(".")[-1], 0)
                panel_count = (
                    math.ceil(fraction * (size / PANEL)) if self.precision == "int8" else 0
                )
                size, scales = self._count_rows(name), np.empty(0, np.float32)
                weights.linears[name] = QuantizedLinear(size, scales, [], bias, None, panel_count)
            elif name == "positions":
                weights.tensors[name] = pad(_to_float32(self.read_stack(name)), 1, PANEL)
            elif name != "embedding":
                weights.tensors[f"{name}.weight"] = pad(_to_float32(self.read_stack(name)), PANEL)
                weights.tensors |= {} if bias is None else {f"{name}.bias": bias}
        return weights

    def _write_float_linears(self, writer: WeightsWriter, weights: PackedWeights) -> None:
        progress = _Progress(self.weight_counts, writer)
        for name, linear in weights.linears.items():
            chunks = map(_to_float32, split_rows(self.read_stack(name)))
            linear.segments = [cast("Array", (pack_panels(chunk, 32) for chunk in chunks))]
            linear.scales = pad(np.ones(linear.output_size, np.float32), PANEL)
            writer.write_linear(name, linear)
            progress.report_packed(name)

    def _write_quantized_linears(self, writer: WeightsWriter, weights: PackedWeights) -> None:
        # The embedding has only the calibration text's rows, in the order of the text.
        table, length = self.read_stack("embedding"), len(self._calibration_ids)
        rows = [np.asarray(table[token_id : token_id + 1]) for token_id in self._calibration_ids]
        weights.tensors["embedding"] = self._pack_embedding(np.concatenate(rows))
        token_ids = np.arange(length, dtype=np.int32)
        workspace = Workspace(weights, length, window=length)
        cache = PagedKvCache(length, self._block_bytes, None)
        cache.reserve_capacity(length)
        workspace.token_addresses[0] = addressof(token_ids)
        workspace.cache_addresses[0] = cache.address
        with closing(ThreadPool()) as pool:
            _Calibrator(workspace, pool, self, writer).record(self.config, with_logits=True)


@dataclass
class _LazyTable:
    """Some `rows` of a module, which are read on conversion to an array. Missing rows are zero."""

    checkpoint: Checkpoint
    module: Module
    rows: range

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice) -> _LazyTable:
        return _LazyTable(self.checkpoint, self.module, self.rows[rows])

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        start, stop = self.rows.start, min(self.rows.stop, self.module.shape[0])
        rows = slice(start, stop, self.rows.step) if start < stop else slice(1)
        values = self.checkpoint.read(self.module, "weight", rows)[: max(stop - start, 0)]
        missing_count = len(self) - len(values)
        return np.pad(values, [(0, missing_count), (0, 0)]) if missing_count else values


class _Calibrator(KernelRecorder):
    """Executes while it records, and quantizes and writes each matrix once its inputs are known.

    It also executes the matrices that were already written, so resuming changes no later input.
    """

    def __init__(
        self,
        workspace: Workspace,
        pool: ThreadPool,
        packer: TransformerPacker,
        writer: WeightsWriter,
    ) -> None:
        super().__init__(workspace, 1, workspace.window)
        self._pool, self._packer, self._writer = pool, packer, writer
        self._progress = _Progress(packer.weight_counts, writer)

    def record_matmul(
        self, name: str, inputs: Floats, outputs: Floats, accumulate: bool, backwards: bool = False
    ) -> None:
        self._run_calls()
        linears, kept = self.workspace.weights.linears, self._packer.list_kept_modules(name)
        read_matrix = functools.cache(lambda: self._packer.read_stack(name, start=len(kept)))
        if not (linear := self._writer.map_linear(name)):
            linear = self._quantize_linear(name, kept, read_matrix, inputs)
            self._writer.write_linear(name, linear)
        if name != "decoder" and self._packer.precision == "int8" and not kept:
            centered, matrix = inputs - compute_mean_input(inputs), read_matrix()
            outputs[:] = outputs if accumulate else linear.bias
            products = [centered @ rows.T for rows in split_padded_rows(matrix)]
            outputs[:, : len(matrix)] += np.hstack(products)
        elif name != "decoder":  # The quantized product is four times as fast as float32.
            linears[name] = linear
            super().record_matmul(name, inputs, outputs, accumulate)
            self._run_calls()
        # Only the bias is read again. Copy it, since a view would retain the whole buffer.
        bias = None if linear.bias is None else linear.bias.copy()
        linears[name] = QuantizedLinear(linear.output_size, np.empty(0, np.float32), [], bias)
        self._progress.report_packed(name)

    def _quantize_linear(
        self, name: str, kept: list[Module], read_matrix: Callable[[], Array], inputs: Floats
    ) -> QuantizedLinear:
        """Copy the rows of the `kept` modules, and quantize the others, from `read_matrix`."""
        linear = self.workspace.weights.linears[name]
        kept_count = min(sum(module.shape[0] for module in kept), linear.output_size)
        if kept_count < linear.output_size:
            bias = linear.bias
            linear.bias, matrix = None if bias is None else bias[kept_count:], read_matrix()
            if self._packer.precision == "int8":
                quantize_to_8_bits(linear, matrix, inputs)
            else:
                quantize_to_grouped_4_bits(self._pool, name, linear, matrix, inputs)
            zeros = np.zeros(kept_count, np.float32)
            linear.scales = np.concatenate([zeros, linear.scales])
            linear.bias = np.concatenate(
                [zeros if bias is None else bias[:kept_count], linear.bias]
            )
        if kept:
            chunks = self._packer.checkpoint.read_groups(kept, kept_count)
            linear.segments.insert(0, np.concatenate([pack_groups(*rows) for rows in chunks]))
        return linear

    def _run_calls(self) -> None:
        if self.calls:
            self._pool.run(build_program(self.calls))
        self.calls.clear()


class _Progress:
    """Logs the fraction of the weights that are packed, and an estimate from this run's rate."""

    def __init__(self, weight_counts: dict[str, int], writer: WeightsWriter) -> None:
        self._total_count = sum(weight_counts.values())
        self._remaining = {n: c for n, c in weight_counts.items() if not writer.map_linear(n)}
        self._initial_count = sum(self._remaining.values())
        self._start_time = self._report_time = time.monotonic()
        if self._initial_count < self._total_count:
            fraction = 1 - self._initial_count / self._total_count
            message = "Resuming with %.0f%% of the weights packed."
            progress_log.info(message, 100 * fraction, extra={"fraction": fraction})

    def report_packed(self, name: str) -> None:
        now = time.monotonic()
        if not self._remaining.pop(name, 0):
            self._start_time = now
        elif self._remaining and now - self._report_time >= _REPORT_SECONDS:
            count, self._report_time = sum(self._remaining.values()), now
            seconds = (now - self._start_time) * count / (self._initial_count - count)
            message = "Packed %.0f%% of the weights. About %.0f seconds remain."
            fraction = 1 - count / self._total_count
            progress_log.info(message, 100 * fraction, seconds, extra={"fraction": fraction})


def _to_float32(values: Array) -> Floats:
    return values.astype(np.float32, copy=False)
