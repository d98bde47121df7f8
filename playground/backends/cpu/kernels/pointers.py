"""Intrinsics that Numba lacks: pointer arithmetic, atomics and calls by address."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from playground.backends.cpu.kernels.native import intrinsic

ARGUMENTS = 12  # A kernel's maximum argument count, after its task index and scratch memory.
WORD = ir.IntType(64)


def call_llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    function_type = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


@intrinsic
def advance(typing_context: Any, pointer: Any, index: Any) -> Any:
    """Return `pointer + index`, in elements."""
    return pointer(pointer, types.int64), lambda _, builder, __, args: builder.gep(
        args[0], [args[1]]
    )


@intrinsic
def cast_pointer(typing_context: Any, address: Any, element: Any) -> Any:
    """Cast `address` to a pointer to `element`, which is a NumPy type or another pointer."""
    return types.CPointer(element.dtype)(address, element), _emit_cast


@intrinsic
def cast_record(typing_context: Any, address: Any, dtype: Any) -> Any:
    return dtype.dtype(types.int64, dtype), _emit_cast


def _emit_cast(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    convert = builder.inttoptr if args[0].type == WORD else builder.bitcast
    return convert(args[0], context.get_value_type(signature.return_type))


@intrinsic
def atomic_read(typing_context: Any, word: Any) -> Any:
    return types.int64(word), lambda _, builder, __, args: builder.load_atomic(
        args[0], "acquire", 8, typ=WORD
    )


@intrinsic
def atomic_write(typing_context: Any, word: Any, value: Any) -> Any:
    def emit_atomic_store(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store_atomic(args[1], args[0], "release", 8)

    return types.void(word, types.int64), emit_atomic_store


@intrinsic
def atomic_add(typing_context: Any, word: Any, amount: Any) -> Any:
    """Add `amount` to `word`, and return the previous value."""
    return types.int64(word, types.int64), lambda _, builder, __, args: builder.atomic_rmw(
        "add", *args, "acq_rel"
    )


def emit_prefetch(builder: Any, pointer: Any) -> None:
    read, second_level, data = (ir.IntType(32)(value) for value in (0, 2, 1))
    line = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, read, second_level, data)


@intrinsic
def prefetch_cache_line(typing_context: Any, pointer: Any) -> Any:
    """Prefetch the cache line at `pointer`, which need not be valid."""
    return types.void(pointer), lambda _, builder, __, args: emit_prefetch(builder, args[0])


@intrinsic
def pause(typing_context: Any) -> Any:
    """Emit the CPU's spin-wait hint."""

    def emit_spin_hint(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if builder.module.triple.startswith("x86"):
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif builder.module.triple.startswith(("aarch64", "arm64")):
            call_llvm(builder, "llvm.aarch64.isb", ir.VoidType(), ir.IntType(32)(15))

    return types.void(), emit_spin_hint


@intrinsic
def call_kernel(typing_context: Any, kernel: Any, task: Any, scratch: Any, arguments: Any) -> Any:
    """Call the address `kernel` with ARGUMENTS words. The C ABI lets it ignore extra arguments."""

    def emit_indirect_call(context: Any, builder: Any, signature: Any, args: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [WORD] * (2 + ARGUMENTS))
        words = [builder.load(builder.gep(args[3], [WORD(i)])) for i in range(ARGUMENTS)]
        builder.call(
            builder.inttoptr(args[0], function_type.as_pointer()), [args[1], args[2], *words]
        )

    return types.void(types.int64, types.int64, types.int64, arguments), emit_indirect_call
