"""Emits the inner loop of the matrix product: a few rows of inputs times one panel of weights.

A panel is the weights of 64 outputs. Each slice of a panel has a 32-bit word per output, which
holds one float32, one bfloat16, four 8-bit weights, or eight 4-bit ones (the last four in the high
nibbles). A quantised row of inputs is a header, with its scale and the sum of its values, and then
those values. For more precision, a row may have a second such part, which holds the rounding
residual of the first.

On AVX2, the values are followed by a copy in which no pair can saturate, and then by the remainder
as a sparse list of (byte offset of a slice, four inputs). This layout saves a quarter of the
instructions.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from playground.backends.cpu.kernels.dot import (
    AVX2,
    I8,
    I16,
    I32,
    SimdTarget,
    create_splat,
    emit_barrier,
    select_simd_target,
)
from playground.backends.cpu.kernels.native import CACHE_LINE, intrinsic
from playground.backends.cpu.kernels.pointers import WORD, call_llvm, emit_prefetch
from playground.backends.cpu.kernels.vectors import emit_broadcast

PANEL = 64
SLICE_BYTES = 4 * PANEL
ROW_HEADER = CACHE_LINE
ROW_SCALE, ROW_SUM, ROW_SIZE, ROW_REMAINDERS = range(4)  # Indexes of 32-bit header words.
ROW_BYTES_PER_INPUT = 4
TILE_ROWS = 5  # With 6 rows, 4-bit weights and accumulators would not fit in the registers.
TWO_PART_TILE_ROWS = 3
_F32 = ir.FloatType()
# Bits per weight, by the element type of the panel pointer.
_BITS = {types.float32: 32, types.uint16: 16, types.uint32: 8, types.int32: 4}


class Operands(NamedTuple):
    """LLVM values. Pointers are to bytes, and strides are in bytes."""

    panel: Any
    scales: Any
    slices: Any
    inputs: Any
    input_stride: Any  # Bytes between consecutive parts of the input rows.
    addends: Any
    addend_stride: Any
    outputs: Any
    output_stride: Any
    prefetched: Any  # The weights to prefetch during this tile.
    prefetch_stride: Any  # The bytes to prefetch for each slice.


class VectorEmitter:
    """Emits LLVM instructions on the vectors of one SIMD target."""

    def __init__(self, builder: Any, target: SimdTarget) -> None:
        self.builder, self.target = builder, target
        self.floats = ir.VectorType(_F32, target.lanes)
        self.words = ir.VectorType(I32, target.lanes)
        self.halves = ir.VectorType(I16, 2 * target.lanes)
        self.bytes = ir.VectorType(I8, 4 * target.lanes)

    def offset_pointer(self, pointer: Any, value_type: Any, *offsets: Any) -> Any:
        for offset in offsets:
            pointer = self.builder.gep(pointer, [WORD(offset) if type(offset) is int else offset])
        return self.builder.bitcast(pointer, value_type.as_pointer())

    def load_value(self, pointer: Any, value_type: Any, *offsets: Any) -> Any:
        return self.builder.load(self.offset_pointer(pointer, value_type, *offsets), align=4)

    def load_broadcast(self, pointer: Any, value_type: Any, *offsets: Any) -> Any:
        if self.target is not AVX2:
            value = self.load_value(pointer, value_type, *offsets)
            return emit_broadcast(self.builder, value, self.target.lanes)
        # On Zen, a broadcast of floats is only a load, and one of integers takes an ALU slot too.
        floats = emit_broadcast(self.builder, self.load_value(pointer, _F32, *offsets), AVX2.lanes)
        vector_type = ir.VectorType(value_type, AVX2.lanes)
        return self.builder.bitcast(emit_barrier(self.builder, floats), vector_type)

    def scale_offset(self, value: Any, factor: int) -> Any:
        return self.builder.mul(value, WORD(factor))

    def emit_fma(self, a: Any, b: Any, c: Any) -> Any:
        return call_llvm(
            self.builder, f"llvm.fmuladd.v{self.target.lanes}f32", self.floats, a, b, c
        )

    def multiply_pairs(self, first: Any, second: Any) -> Any:
        """Multiply two vectors as int16, and add adjacent products in 32 bits."""
        builder, lanes = self.builder, self.target.lanes
        first, second = (builder.bitcast(value, self.halves) for value in (first, second))
        if self.target is AVX2:
            return call_llvm(builder, "llvm.x86.avx2.pmadd.wd", self.words, first, second)
        wide = ir.VectorType(I32, 2 * lanes)
        products = builder.mul(builder.sext(first, wide), builder.sext(second, wide))
        masks = (self.words(list(range(parity, 2 * lanes, 2))) for parity in range(2))
        return builder.add(*(builder.shuffle_vector(products, products, mask) for mask in masks))

    def emit_dot(self, variable: Any, weights: Any, inputs: Any, bits: int) -> None:
        builder = self.builder
        weights, inputs = (builder.bitcast(value, self.bytes) for value in (weights, inputs))
        builder.store(
            self.target.dot(builder, builder.load(variable), weights, inputs, bits), variable
        )


class _TileEmitter(VectorEmitter):
    def __init__(
        self, builder: Any, target: SimdTarget, bits: int, parts: int, operands: Operands
    ) -> None:
        super().__init__(builder, target)
        self.parts, self.bits, self.operands, self.quantized = parts, bits, operands, bits <= 8
        self.sums = self.words if self.quantized else self.floats
        self.splits_inputs = target is AVX2 and bits == 8
        self.widens_sums = target is AVX2 and bits == 4

    def emit_strips(self, rows: int) -> None:
        """Iterate over the panel in column strips, each as wide as the registers allow."""
        builder, vectors = self.builder, PANEL // self.target.lanes
        rows *= self.parts  # Each part is a separate row until `store_result`.
        while vectors * rows > self.target.accumulators:
            vectors //= 2
        columns = [4 * self.target.lanes * vector for vector in range(vectors)]
        inputs = [
            self.offset_pointer(
                self.operands.inputs, I8, self.scale_offset(self.operands.input_stride, row)
            )
            for row in range(rows)
        ]
        sources = inputs
        if self.splits_inputs:
            size = builder.zext(self.load_value(inputs[0], I32, 4 * ROW_SIZE), WORD)
            sources = [self.offset_pointer(pointer, I8, size) for pointer in inputs]
        # With few accumulators, a second set for the high nibbles hides the instruction latency.
        has_few_sums = 3 * vectors * rows <= self.target.accumulators
        sets = 2 if self.bits == 4 and has_few_sums and not self.widens_sums else 1
        sums = {
            (row, column): [cgutils.alloca_once(builder, self.sums) for _ in range(sets)]
            for row in range(rows)
            for column in columns
        }
        strip_count = PANEL // self.target.lanes // vectors
        with cgutils.for_range(builder, WORD(strip_count)) as strips:
            strip = self.scale_offset(strips.index, 4 * self.target.lanes * vectors)
            for variables in sums.values():
                for variable in variables:
                    builder.store(self.sums(None), variable)
            run_length = 4 if self.widens_sums else 1
            run_count = builder.udiv(self.operands.slices, WORD(run_length))
            with cgutils.for_range(builder, run_count) as runs:
                run_sums = self.create_variables(sums) if self.widens_sums else sums
                for offset in range(run_length):
                    index = builder.add(self.scale_offset(runs.index, run_length), WORD(offset))
                    if rows > 2 or strip_count > 1:  # Smaller tiles need no software prefetch.
                        self.prefetch_weights(index, strips.index, strip_count)
                    self.add_slice(index, strip, columns, sources, run_sums)
                for cell, (variable, *_) in sums.items() if self.widens_sums else ():
                    ones = create_splat(I16, 2 * self.target.lanes, 1)
                    wide = self.multiply_pairs(builder.load(run_sums[cell][0]), ones)
                    builder.store(builder.add(builder.load(variable), wide), variable)
            for row in range(rows) if self.splits_inputs else ():
                self.add_remainders(inputs[row], size, strip, {c: sums[row, c][0] for c in columns})
            for first in range(0, rows, self.parts):
                for column in columns:
                    parts = [(inputs[r], sums[r, column]) for r in range(first, first + self.parts)]
                    self.store_result(first // self.parts, (strip, column), parts)

    def create_variables(self, cells: Any) -> dict[Any, list[Any]]:
        """Return a zero-initialized accumulator for each of `cells`."""
        variables = {cell: [cgutils.alloca_once(self.builder, self.sums)] for cell in cells}
        for (variable,) in variables.values():
            self.builder.store(self.sums(None), variable)
        return variables

    def add_remainders(self, inputs: Any, size: Any, strip: Any, sums: dict[int, Any]) -> None:
        """Add the products of the few inputs that `_split_pairs` removed from one row."""
        builder, start = self.builder, (self.scale_offset(size, 2), ROW_HEADER)
        count = builder.zext(self.load_value(inputs, I32, 4 * ROW_REMAINDERS), WORD)
        with cgutils.for_range(builder, count) as loop:
            entry = self.offset_pointer(inputs, I8, *start, self.scale_offset(loop.index, 8))
            offset = builder.add(builder.zext(self.load_value(entry, I32), WORD), strip)
            value = self.load_broadcast(entry, I32, 4)
            for column, variable in sums.items():
                weights = self.load_weights(builder.add(offset, WORD(column)))
                self.emit_dot(variable, weights, value, self.bits)

    def prefetch_weights(self, index: Any, strip_index: Any, strip_count: int) -> None:
        """Prefetch this strip's fraction of one slice, one tile ahead if `strip_count` > 1."""
        builder, operands = self.builder, self.operands
        strip_index = builder.add(strip_index, WORD(strip_count if strip_count > 1 else 0))
        step = builder.add(builder.mul(strip_index, operands.slices), index)
        offset = builder.udiv(builder.mul(step, operands.prefetch_stride), WORD(strip_count))
        slice_bytes = SLICE_BYTES // 2 if self.bits == 16 else SLICE_BYTES
        for line in range(0, slice_bytes // strip_count, CACHE_LINE):
            emit_prefetch(builder, self.offset_pointer(operands.prefetched, I8, offset, line))

    def add_slice(self, index: Any, strip: Any, columns: list[int], inputs: Any, sums: Any) -> None:
        builder, start = (
            self.builder,
            self.builder.add(self.scale_offset(index, SLICE_BYTES), strip),
        )
        halves = 2 if self.bits == 4 else 1
        for half in range(halves):
            stored = (self.load_weights(builder.add(start, WORD(column))) for column in columns)
            weights = [self.unpack_weights(words, half) for words in stored]
            for row, pointer in enumerate(inputs):
                offsets = (
                    self.scale_offset(index, 4 * halves),
                    4 * half + ROW_HEADER * self.quantized,
                )
                value = self.load_broadcast(pointer, self.sums.element, *offsets)
                for column, weight in zip(columns, weights, strict=True):
                    variable = sums[row, column][-half % len(sums[row, column])]
                    if self.quantized:
                        self.emit_dot(variable, weight, value, self.bits)
                    else:
                        builder.store(
                            self.emit_fma(weight, value, builder.load(variable)), variable
                        )

    def load_weights(self, offset: Any) -> Any:
        """Load the weights at byte `offset`, which assumes 32-bit words even for bfloat16."""
        builder, lanes = self.builder, self.target.lanes
        if self.bits != 16:
            return self.load_value(self.operands.panel, self.sums, offset)
        offset = builder.udiv(offset, WORD(2), flags=["exact"])
        upper_halves = self.load_value(self.operands.panel, ir.VectorType(I16, lanes), offset)
        words = builder.shl(builder.zext(upper_halves, self.words), create_splat(I32, lanes, 16))
        return builder.bitcast(words, self.floats)

    def unpack_weights(self, words: Any, half: int) -> Any:
        builder, lanes = self.builder, self.target.lanes
        if self.bits == 4:
            shifted = builder.lshr(words, create_splat(I32, lanes, 4 * half))
            return builder.and_(shifted, create_splat(I32, lanes, 0x0F0F0F0F))
        if self.bits == 8 and self.target.signed:
            return builder.xor(words, create_splat(I32, lanes, 0x80808080))
        return words

    def store_result(self, row: int, column: tuple[Any, int], parts: list[tuple[Any, Any]]) -> None:
        """Emit the store of one output vector. `parts` holds each part's inputs and sums."""
        builder, operands = self.builder, self.operands
        offset = self.scale_offset(operands.addend_stride, row)
        result = self.load_value(operands.addends, self.floats, offset, *column)
        for inputs, variables in parts:
            sums = builder.load(variables[0])
            if not self.quantized:
                result = builder.fadd(sums, result)
                continue
            for variable in variables[1:]:
                sums = builder.add(sums, builder.load(variable))
            if self.bits == 4 or not self.target.signed:
                zero_point = create_splat(I32, self.target.lanes, 1 << self.bits - 1)
                sums = builder.sub(
                    sums, builder.mul(self.load_broadcast(inputs, I32, 4 * ROW_SUM), zero_point)
                )
            scales = self.load_value(operands.scales, self.floats, *column)
            scales = builder.fmul(scales, self.load_broadcast(inputs, _F32))
            result = self.emit_fma(builder.sitofp(sums, self.floats), scales, result)
        offset = self.scale_offset(operands.output_stride, row)
        builder.store(
            result, self.offset_pointer(operands.outputs, self.floats, offset, *column), align=4
        )


def emit_tile(
    builder: Any, target: SimdTarget, bits: int, rows: Any, operands: Operands, parts: int = 1
) -> None:
    """Emit outputs = inputs × panel + addends, with a separate loop for each row count."""
    for count in range(1, (TILE_ROWS if parts == 1 else TWO_PART_TILE_ROWS) + 1):
        with builder.if_then(builder.icmp_signed("==", rows, WORD(count))):
            _TileEmitter(builder, target, bits, parts, operands).emit_strips(count)


@intrinsic
def is_avx2_target(typing_context: Any) -> Any:
    def emit_target_check(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return ir.IntType(1)(select_simd_target(context.codegen().magic_tuple()[2]) is AVX2)

    return types.boolean(), emit_target_check


def _define_tile(parts: int) -> Callable[..., Any]:
    def infer_tile_signature(typing_context: Any, rows: Any, operands: Any) -> Any:
        def emit_tile_call(context: Any, builder: Any, signature: Any, args: Any) -> None:
            values = [
                builder.bitcast(value, I8.as_pointer()) if value.type != WORD else value
                for value in cgutils.unpack_tuple(builder, args[1])
            ]
            _, _, features = context.codegen().magic_tuple()
            bits = _BITS[operands[0].dtype]
            emit_tile(
                builder, select_simd_target(features), bits, args[0], Operands(*values), parts
            )

        return types.void(types.int64, operands), emit_tile_call

    return intrinsic(infer_tile_signature)


# Both intrinsics take the row count and a tuple in `Operands` order.
multiply_tile, multiply_two_part_tile = _define_tile(1), _define_tile(2)
