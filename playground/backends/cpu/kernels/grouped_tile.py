"""Emits the inner loop of the matrix product for 4-bit weights with a scale for each 32 inputs.

A weight is `block_scale * scale * value - block_min * min`. `value` has 4 bits, `scale` and `min`
are integers per group of 32 inputs, and `block_scale` and `block_min` are floats per block of 256
inputs. The sums over a block are exact integers, and blocks are added in order, so no result
depends on its batch.

For one panel, a block stores `block_scale` and `block_min` [output], `scale` and `min` [group pair,
output, 2], and then the values in the 4-bit layout of `tile.py`. A block of one row of inputs is
256 signed bytes, 8 times the sum of each group as int16, and a float32 scale.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from playground.backends.cpu.kernels.dot import (
    AVX2,
    I8,
    I32,
    SimdTarget,
    create_splat,
    select_simd_target,
)
from playground.backends.cpu.kernels.native import CACHE_LINE, intrinsic
from playground.backends.cpu.kernels.pointers import WORD, emit_prefetch
from playground.backends.cpu.kernels.tile import PANEL, SLICE_BYTES, TILE_ROWS, VectorEmitter

GROUP, BLOCK = 32, 256
INPUT_SUMS, INPUT_SCALE, INPUT_BLOCK_BYTES = BLOCK, BLOCK + 16, BLOCK + CACHE_LINE
_PAIRS, _GROUP_SLICES = BLOCK // GROUP // 2, GROUP // 8


class BlockFormat(NamedTuple):
    scale_bytes: int
    has_mins: bool  # If false, `min` is 8 * `scale`, and `block_min` is `block_scale`.

    @property
    def header_bytes(self) -> int:
        return (1 + self.has_mins) * (SLICE_BYTES + 2 * _PAIRS * PANEL * self.scale_bytes)


# The element type of the block pointer selects the format.
BLOCK_FORMATS = {
    types.int8: BlockFormat(1, has_mins=False),
    types.int16: BlockFormat(2, has_mins=False),  # For GGUF's Q4_0. A scale is within ±4095.
    types.uint8: BlockFormat(1, has_mins=True),  # For GGUF's Q4_K. `scale` and `min` are below 128.
}


class Operands(NamedTuple):
    """LLVM values. Pointers are to bytes, and strides are in bytes."""

    block: Any
    pair_count: Any  # The number of group pairs: 4, or fewer in a row's last block.
    inputs: Any
    outputs: Any  # [row, output]
    prefetched: Any
    prefetch_stride: Any  # The bytes to prefetch for each slice of the whole panel.


class _GroupedEmitter(VectorEmitter):
    def __init__(
        self, builder: Any, target: SimdTarget, block_format: BlockFormat, operands: Operands
    ) -> None:
        super().__init__(builder, target)
        self.format, self.operands = block_format, operands

    def emit_strips(self, row_count: int) -> None:
        """Iterate over the panel in column strips, each as wide as the registers allow."""
        builder, lanes = self.builder, self.target.lanes
        vector_count = PANEL // lanes
        while vector_count * row_count > self.target.accumulators:
            vector_count //= 2
        self.rows, self.columns = range(row_count), range(0, vector_count * lanes, lanes)
        self.cells = [(row, column) for row in self.rows for column in self.columns]
        self.group_sums = {cell: cgutils.alloca_once(builder, self.words) for cell in self.cells}
        self.block_sums = {cell: cgutils.alloca_once(builder, self.words) for cell in self.cells}
        self.prefetched = cgutils.alloca_once(builder, self.operands.prefetched.type)
        builder.store(self.operands.prefetched, self.prefetched)
        with cgutils.for_range(builder, WORD(PANEL // self.columns.stop)) as strips:
            self.strip = self.scale_offset(strips.index, self.columns.stop)
            for variable in self.block_sums.values():
                builder.store(self.words(None), variable)
            with cgutils.for_range(builder, self.operands.pair_count) as pairs:
                for member in range(2):
                    self.add_group(pairs.index, member)
            for column in self.columns:
                self.store_results(column)

    def add_group(self, pair: Any, member: int) -> None:
        builder, first_slice = self.builder, self.scale_offset(pair, 2 * _GROUP_SLICES)
        for variable in self.group_sums.values():
            builder.store(self.words(None), variable)
        for index in range(member * _GROUP_SLICES, (member + 1) * _GROUP_SLICES):
            self.add_slice(builder.add(first_slice, WORD(index)))
        for column in self.columns:
            pairs = self.load_pairs(False, pair, column)
            indexes = [lane // 2 * 2 + member for lane in range(2 * self.target.lanes)]
            if self.target is not AVX2:
                indexes = indexes[::2]
            scales = builder.shuffle_vector(pairs, pairs, ir.VectorType(I32, len(indexes))(indexes))
            for row in self.rows:
                sums = builder.load(self.group_sums[row, column])
                if self.target is AVX2:  # AVX2's group sums are int16.
                    scaled = self.multiply_pairs(sums, scales)
                else:
                    scaled = builder.mul(sums, builder.sext(scales, self.words))
                variable = self.block_sums[row, column]
                builder.store(builder.add(builder.load(variable), scaled), variable)

    def add_slice(self, index: Any) -> None:
        builder, lanes, operands = self.builder, self.target.lanes, self.operands
        self.prefetch_weights()
        start = (self.format.header_bytes, self.scale_offset(index, SLICE_BYTES))
        for half in range(2):
            weights = {}
            for column in self.columns:
                offset = self.scale_offset(self.strip, 4), 4 * column
                words = self.load_value(operands.block, self.words, *start, *offset)
                words = builder.lshr(words, create_splat(I32, lanes, 4 * half))
                weights[column] = builder.and_(words, create_splat(I32, lanes, 0x0F0F0F0F))
            for row in self.rows:
                offset = self.scale_offset(index, 8), row * INPUT_BLOCK_BYTES + 4 * half
                inputs = self.load_broadcast(operands.inputs, I32, *offset)
                for column in self.columns:
                    self.emit_dot(self.group_sums[row, column], weights[column], inputs, 4)

    def prefetch_weights(self) -> None:
        """Prefetch this strip's fraction of one slice, so that memory is read sequentially."""
        builder, pointer = self.builder, self.builder.load(self.prefetched)
        for offset in range(0, 4 * self.columns.stop + 1, CACHE_LINE):
            emit_prefetch(builder, self.offset_pointer(pointer, I8, offset))
        stride = builder.udiv(self.operands.prefetch_stride, WORD(PANEL // self.columns.stop))
        builder.store(self.offset_pointer(pointer, I8, stride), self.prefetched)

    def store_results(self, column: int) -> None:
        builder, operands, has_mins = self.builder, self.operands, self.format.has_mins
        offset = self.scale_offset(self.strip, 4), 4 * column
        block_scale = self.load_value(operands.block, self.floats, *offset)
        mins = [self.load_pairs(has_mins, WORD(pair), column) for pair in range(_PAIRS)]
        for row in self.rows:
            inputs = self.offset_pointer(operands.inputs, I8, row * INPUT_BLOCK_BYTES)
            sums = builder.load(self.block_sums[row, column])
            corrections = self.words(None) if has_mins else sums
            for pair, pair_mins in enumerate(mins):
                input_sums = self.load_broadcast(inputs, I32, INPUT_SUMS + 4 * pair)
                products = self.multiply_pairs(pair_mins, input_sums)
                corrections = builder.sub(corrections, products)
            result = builder.sitofp(corrections, self.floats)
            if has_mins:
                block_min = self.load_value(operands.block, self.floats, SLICE_BYTES, *offset)
                result = builder.fmul(
                    result, builder.fmul(block_min, self.floats([1 / 8] * self.target.lanes))
                )
                result = self.emit_fma(builder.sitofp(sums, self.floats), block_scale, result)
            else:
                result = builder.fmul(result, block_scale)
            target = self.offset_pointer(operands.outputs, self.floats, row * SLICE_BYTES, *offset)
            scale = self.load_broadcast(inputs, self.floats.element, INPUT_SCALE)
            result = self.emit_fma(result, scale, builder.load(target, align=4))
            builder.store(result, target, align=4)

    def load_pairs(self, are_mins: bool, pair: Any, column: int) -> Any:
        """Return int16 [output, 2]: the scales or the mins of two groups."""
        size = 2 * self.format.scale_bytes
        start = SLICE_BYTES * (1 + self.format.has_mins) + are_mins * _PAIRS * PANEL * size
        offsets = self.scale_offset(pair, PANEL * size), self.scale_offset(self.strip, size)
        stored = ir.VectorType(ir.IntType(4 * size), 2 * self.target.lanes)
        pairs = self.load_value(self.operands.block, stored, start + column * size, *offsets)
        return self.builder.sext(pairs, self.halves)


def emit_grouped_tile(
    builder: Any, target: SimdTarget, block_format: BlockFormat, rows: Any, operands: Operands
) -> None:
    """Emit outputs += inputs × block, with a separate loop for each number of rows."""
    for count in range(1, TILE_ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", rows, WORD(count))):
            _GroupedEmitter(builder, target, block_format, operands).emit_strips(count)


@intrinsic
def multiply_grouped_tile(typing_context: Any, rows: Any, operands: Any) -> Any:
    """Multiply `rows` input rows by one block. `operands` is a tuple in `Operands` order."""

    def emit_tile_call(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = [
            builder.bitcast(value, I8.as_pointer()) if value.type != WORD else value
            for value in cgutils.unpack_tuple(builder, args[1])
        ]
        target = select_simd_target(context.codegen().magic_tuple()[2])
        emit_grouped_tile(
            builder, target, BLOCK_FORMATS[operands[0].dtype], args[0], Operands(*values)
        )

    return types.void(types.int64, operands), emit_tile_call
