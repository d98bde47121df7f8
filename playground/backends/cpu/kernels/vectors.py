"""A Numba type for sixteen floats, for explicit SIMD arithmetic in kernels.

LLVM splits a vector to fit the CPU's registers, and does not reassociate its sums.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import models, overload, register_model

from playground.backends.cpu.kernels.native import inline, intrinsic
from playground.backends.cpu.kernels.pointers import call_llvm

LANES = 16
Vector = Any
_I32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(_I32, LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _VectorType("float32x16")
register_model(_VectorType)(
    lambda manager, value_type: models.PrimitiveModel(manager, value_type, _FLOATS)
)


def emit_broadcast(builder: Any, value: Any, lanes: int = LANES) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _I32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(_I32, lanes)(None))


def _build_elementwise_intrinsic(build: Callable[..., Any], *operands: Any) -> Any:
    """Return the signature and code generator of `build`. Scalar operands are broadcast."""
    value_types = [
        value_type if value_type == _VECTOR else types.float32 for value_type in operands
    ]

    def emit_elementwise_operation(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return build(
            builder, *(a if a.type == _FLOATS else emit_broadcast(builder, a) for a in args)
        )

    return _VECTOR(*value_types), emit_elementwise_operation


def _define_unary_intrinsic(build: Callable[..., Any]) -> Callable[..., Any]:
    return intrinsic(lambda typing_context, a: _build_elementwise_intrinsic(build, a))


def _define_binary_intrinsic(build: Callable[..., Any]) -> Callable[..., Any]:
    return intrinsic(lambda typing_context, a, b: _build_elementwise_intrinsic(build, a, b))


def _overload_operators(instruction: str, *operators: Callable[..., Any]) -> None:
    apply = _define_binary_intrinsic(
        lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])
    )
    for function in operators:
        overload(function)(lambda a, b: (lambda a, b: apply(a, b)) if _VECTOR in (a, b) else None)


_overload_operators("fadd", operator.add, operator.iadd)
_overload_operators("fsub", operator.sub)
_overload_operators("fmul", operator.mul)
_overload_operators("fdiv", operator.truediv)


def _emit_max(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


broadcast_scalar = _define_unary_intrinsic(lambda builder, a: a)
absolute = _define_unary_intrinsic(
    lambda builder, a: call_llvm(builder, "llvm.fabs.v16f32", _FLOATS, a)
)
round_nearest = _define_unary_intrinsic(
    lambda builder, a: call_llvm(builder, "llvm.rint.v16f32", _FLOATS, a)
)
maximum = _define_binary_intrinsic(_emit_max)
minimum = _define_binary_intrinsic(
    lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b)
)
get_lane_indexes = intrinsic(
    lambda typing_context: _build_elementwise_intrinsic(lambda _: _FLOATS(list(range(LANES))))
)
_cast_from_bits = _define_unary_intrinsic(
    lambda builder, a: builder.bitcast(builder.fptosi(a, _INTS), _FLOATS)
)
_cast_to_bits = _define_unary_intrinsic(
    lambda builder, a: builder.sitofp(builder.bitcast(a, _INTS), _FLOATS)
)


@_define_unary_intrinsic
def approximate_sqrt(builder: Any, a: Any) -> Any:
    """Return sqrt(`a`) within 4%, by halving the float's exponent bits. Zero gives about zero."""
    halved = builder.lshr(builder.bitcast(a, _INTS), _INTS([1] * LANES))
    return builder.bitcast(builder.add(halved, _INTS([0x1FBD1DF5] * LANES)), _FLOATS)


@intrinsic
def select_at_least(typing_context: Any, a: Any, b: Any, value: Any) -> Any:
    """Return `value` in the lanes where `a` >= `b`, and zero in the other lanes."""

    def emit_select(builder: Any, a: Any, b: Any, value: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">=", a, b), value, _FLOATS(None))

    return _build_elementwise_intrinsic(emit_select, a, b, value)


def _emit_lane_swap(builder: Any, value: Any, distance: int) -> Any:
    """Swap each lane with the one whose index differs in the bit `distance`."""
    return builder.shuffle_vector(value, value, _INTS([lane ^ distance for lane in range(LANES)]))


@_define_unary_intrinsic
def apply_lane_hadamard(builder: Any, value: Any) -> Any:
    """Apply the unnormalised Walsh-Hadamard transform across the lanes of `value`."""
    for distance in (1, 2, 4, 8):
        signs = _FLOATS([-1 if lane & distance else 1 for lane in range(LANES)])
        signed = builder.fmul(value, signs, flags=["contract"])
        value = builder.fadd(signed, _emit_lane_swap(builder, value, distance), flags=["contract"])
    return value


def _define_reduction(combine: Callable[..., Any]) -> Callable[..., Any]:
    def emit_reduction(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        for distance in (8, 4, 2, 1):
            value = combine(builder, value, _emit_lane_swap(builder, value, distance))
        return builder.extract_element(value, _I32(0))

    return intrinsic(lambda typing_context, a: (types.float32(_VECTOR), emit_reduction))


reduce_sum = _define_reduction(lambda builder, a, b: builder.fadd(a, b))
reduce_max = _define_reduction(_emit_max)


def _emit_vector_pointer(builder: Any, pointer: Any, index: Any) -> Any:
    value_type = ir.VectorType(pointer.type.pointee, LANES)
    return builder.bitcast(builder.gep(pointer, [index]), value_type.as_pointer())


@intrinsic
def load(typing_context: Any, pointer: Any, index: Any) -> Any:
    """Load LANES floats at `index`. `pointer` is to float32, int16, or uint16 (bfloat16)."""

    def emit_vector_load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(_emit_vector_pointer(builder, *args), align=1)
        if pointer.dtype == types.int16:
            return builder.sitofp(value, _FLOATS)
        if pointer.dtype == types.uint16:
            value = builder.shl(builder.zext(value, _INTS), _INTS([16] * LANES))
        return builder.bitcast(value, _FLOATS)

    return _VECTOR(pointer, types.int64), emit_vector_load


@intrinsic
def store(typing_context: Any, pointer: Any, index: Any, vector: Any) -> Any:
    """Store `vector` at `index`. `pointer` is to float32, uint16 (bfloat16) or uint8."""

    def emit_vector_store(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, value = _emit_vector_pointer(builder, args[0], args[1]), args[2]
        if pointer.dtype == types.uint16:
            nearest = builder.add(builder.bitcast(value, _INTS), _INTS([0x8000] * LANES))
            value = builder.trunc(builder.lshr(nearest, _INTS([16] * LANES)), target.type.pointee)
        elif pointer.dtype == types.uint8:
            value = builder.trunc(builder.fptosi(value, _INTS), target.type.pointee)
        builder.store(value, target, align=1)

    return types.void(pointer, types.int64, _VECTOR), emit_vector_store


@inline
def mask_tail(count: int, value: Vector) -> Vector:
    """Zero the lanes of `value` from index `count` on."""
    return select_at_least(count - 1, get_lane_indexes(), value)


_LN2 = math.log(2)
_LN2_HIGH = 355 / 512  # The high bits of ln 2, so that `power * _LN2_HIGH` is exact.


@inline
def exp(x: Vector) -> Vector:
    """Return e^`x` with a relative error below 2e-7, or exactly zero for `x` <= -88."""
    x = minimum(maximum(x, -88.0), 88.0)
    power = round_nearest(x * (1 / _LN2))
    r = x - power * _LN2_HIGH - power * (_LN2 - _LN2_HIGH)
    series = ((((r * (1 / 720) + 1 / 120) * r + 1 / 24) * r + 1 / 6) * r + 0.5) * r + 1.0
    return (series * r + 1.0) * _cast_from_bits(power * 2.0**23 + 127 * 2.0**23)


@inline
def log(x: Vector) -> Vector:
    """Return the natural log of `x`, which is clamped to at least 1e-37 for a finite result."""
    x = maximum(x, 1e-37)
    power = round_nearest(_cast_to_bits(x) * 2.0**-23 - 127.0)
    near_one = x * _cast_from_bits(127 * 2.0**23 - power * 2.0**23)
    s = (near_one - 1.0) / (near_one + 1.0)
    s2 = s * s
    return ((((s2 * (2 / 9) + 2 / 7) * s2 + 2 / 5) * s2 + 2 / 3) * s2 + 2.0) * s + power * _LN2


@inline
def sigmoid(x: Vector) -> Vector:
    # Clamp the exponent to 30, to avoid slow subnormal products of gates.
    return 1.0 / (1.0 + exp(minimum(0.0 - x, 30.0)))


@inline
def tanh(x: Vector) -> Vector:
    return 2.0 * sigmoid(x + x) - 1.0


@inline
def find_row_max(row: Any, size: int) -> np.float32:
    """Return the maximum of `row`. `size` must be a multiple of 4 × LANES (four accumulators)."""
    a = b = c = d = broadcast_scalar(-np.inf)
    for i in range(0, size, 4 * LANES):
        a, b = maximum(a, load(row, i)), maximum(b, load(row, i + LANES))
        c, d = maximum(c, load(row, i + 2 * LANES)), maximum(d, load(row, i + 3 * LANES))
    return np.float32(reduce_max(maximum(maximum(a, b), maximum(c, d))))
