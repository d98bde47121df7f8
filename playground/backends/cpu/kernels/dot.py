"""The integer dot product instruction of each SIMD target. All give identical results.

The instruction adds to each 32-bit lane the dot product of that lane's four weights with four
inputs. Inputs are signed bytes within ±127. Weights are unsigned, stored with a zero point added.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from playground.backends.cpu.kernels.pointers import call_llvm

I8, I16, I32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)
MAX_PAIR_SUM = 128  # 255 × MAX_PAIR_SUM fits in int16.


def create_splat(element: Any, count: int, value: int) -> Any:
    return ir.VectorType(element, count)([value] * count)


@dataclass(frozen=True)
class SimdTarget:
    name: str
    feature: str  # LLVM's name of the required CPU feature.
    lanes: int
    accumulators: int  # The number of registers that a tile may use for sums.
    signed: bool  # Whether `dot` takes 8-bit weights with the zero point subtracted.
    dot: Callable[[Any, Any, Any, Any, int], Any]  # (builder, sums, weights, inputs, bits)


def _emit_vnni_dot(builder: Any, sums: Any, weights: Any, inputs: Any, bits: int) -> Any:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}"
    return call_llvm(builder, name, sums.type, sums, weights, inputs)


def _emit_avx2_dot(builder: Any, sums: Any, weights: Any, inputs: Any, bits: int) -> Any:
    """Emit AVX2's dot product, whose 16-bit sums of two byte products can saturate.

    With 4 bits, `sums` are int16, and must be widened after eight calls: 16 × 15 × 127 fits. With 8
    bits, each even input and the next must add up to at most `MAX_PAIR_SUM` in magnitude.
    """
    products = call_llvm(
        builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), weights, inputs
    )
    if bits == 8:
        ones = create_splat(I16, 16, 1)
        products = call_llvm(builder, "llvm.x86.avx2.pmadd.wd", sums.type, products, ones)
    total = builder.add(builder.bitcast(sums, products.type), products)
    return emit_barrier(builder, builder.bitcast(total, sums.type))


def emit_barrier(builder: Any, value: Any) -> Any:
    """Pass the x86 vector `value` through an empty `asm`, as an optimization barrier.

    LLVM would reassociate a chain of sums into a tree, which spills registers.
    """
    signature = ir.FunctionType(value.type, [value.type])
    return builder.asm(signature, "", "=x,0", [value], side_effect=True)


def _emit_arm_dot(builder: Any, sums: Any, weights: Any, inputs: Any, bits: int) -> Any:
    return call_llvm(
        builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, weights, inputs
    )


def _emit_portable_dot(builder: Any, sums: Any, weights: Any, inputs: Any, bits: int) -> Any:
    def extract_byte(vector: Any, index: int) -> Any:
        top = builder.shl(builder.bitcast(vector, sums.type), create_splat(I32, 4, 24 - 8 * index))
        return builder.ashr(top, create_splat(I32, 4, 24))

    for index in range(4):
        sums = builder.add(
            sums, builder.mul(extract_byte(weights, index), extract_byte(inputs, index))
        )
    return sums


AVX2 = SimdTarget("AVX2", "+avx2", lanes=8, accumulators=10, signed=False, dot=_emit_avx2_dot)
SIMD_TARGETS = (
    SimdTarget(
        "AVX-512 VNNI", "+avx512vnni", lanes=16, accumulators=24, signed=False, dot=_emit_vnni_dot
    ),
    SimdTarget("AVX-VNNI", "+avxvnni", lanes=8, accumulators=12, signed=False, dot=_emit_vnni_dot),
    AVX2,
    SimdTarget(
        "Arm dot product", "+dotprod", lanes=4, accumulators=24, signed=True, dot=_emit_arm_dot
    ),
    SimdTarget("portable", "", lanes=4, accumulators=8, signed=True, dot=_emit_portable_dot),
)


def select_simd_target(features: str) -> SimdTarget:
    return next(target for target in SIMD_TARGETS if target.feature in [*features.split(","), ""])
