"""Compiles Python functions into native kernels on first use, and caches them on disk."""

import functools
import hashlib
import inspect
import logging
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast, get_type_hints

import numba
import numpy as np
from numba import types
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic as numba_intrinsic
from numpy.typing import DTypeLike, NDArray

from playground.runtime import cpu_info, disk_cache
from playground.sampling import layout

# Inside a kernel, these array types are raw pointers, with no length and no bounds check.
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Ids = NDArray[np.int32]
Int64s = NDArray[np.int64]
Bytes = NDArray[np.uint8]
Array = NDArray[Any]
_ELEMENTS: dict[Any, str] = {Floats: "f4", Doubles: "f8", Ids: "i4", Int64s: "i8", Bytes: "u1"}

CACHE_LINE = 64
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}

# LLVM omits +dotprod from the host CPU features. Numba reads CPU_FEATURES only once, when the first
# function is decorated.
if numba.config.CPU_FEATURES is None and cpu_info.has_arm_dot_product():
    numba.config.CPU_FEATURES = f"{get_host_cpu_features()},+dotprod".lstrip(",")


def allocate_aligned(
    shape: int | tuple[int, ...], dtype: DTypeLike = np.float32, copy_of: Array | None = None
) -> Array:
    """Return zeros or a copy of `copy_of`, cache-line aligned to avoid slow split loads."""
    size = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
    memory = (np.zeros if copy_of is None else np.empty)(size + CACHE_LINE, np.uint8)
    start = -addressof(memory) % CACHE_LINE
    array = memory[start : start + size].view(dtype).reshape(shape)
    if copy_of is not None:
        array[...] = copy_of
    return array


def addressof(array: Array) -> int:
    return int(array.ctypes.data)


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for inlining into kernels. Python cannot call it."""
    compiler = numba.njit(
        forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS
    )
    return cast(Function, compiler(function))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Define a function that emits LLVM IR; see `numba.extending.intrinsic`."""
    return cast(Callable[..., Any], numba_intrinsic(definition))


@functools.cache
def compile_kernel(function: Callable[..., None], element: np.dtype[Any] | None) -> int:
    """Return the address of `function`, typed by its annotations. `Array` points at `element`."""
    return int(_load_kernel(numba.cfunc, function, _build_signature(function, element)).address)


@functools.cache
def compile_entry_point[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for calls from Python with integer arguments. It releases the GIL."""
    return cast(
        Function, _load_kernel(numba.njit, function, _build_signature(function, None), nogil=True)
    )


_loaded: list[object] = []  # References to compiled kernels, to prevent garbage collection.


def _build_signature(function: Callable[..., None], element: np.dtype[Any] | None) -> Any:
    def convert_to_numba_type(hint: Any) -> Any:
        if hint is int:
            return types.int64
        scalar = element if hint == Array else _ELEMENTS[hint]
        return types.CPointer(numba.from_dtype(np.dtype(scalar)))

    hints = get_type_hints(function)
    del hints["return"]
    return types.void(*map(convert_to_numba_type, hints.values()))


@functools.cache
def _get_compiler_key() -> tuple[object, ...]:
    # Numba's cache key covers a kernel's source file, but not the files of inlined functions.
    paths = [*sorted(Path(__file__).parent.glob("*.py")), Path(layout.__file__)]
    sources = b"".join(path.read_bytes() for path in paths)
    machine = cpu_target.target_context.codegen().magic_tuple()
    return hashlib.sha256(sources).digest(), machine, numba.__version__, sys.version


@functools.cache
def _log_compilation() -> None:
    logging.getLogger("playground").info("Compiling for this CPU. Later starts will be quick.")


def _load_kernel(
    compiler: Any, function: Callable[..., Any], signature: Any, **options: Any
) -> Any:
    """Load or compile `function` in a checksummed `disk_cache` entry. Numba validates no cache.

    The entry's key is a superset of Numba's cache key, so that Numba never rewrites a finished
    entry.
    """
    source, options = Path(inspect.getfile(function)), _OPTIONS | options
    identity = (
        str(source),
        disk_cache.compute_checksum(source),
        function.__qualname__,
        str(signature),
    )
    entry = disk_cache.get_entry_path("kernels", identity, _get_compiler_key())

    def load_or_compile_kernel(directory: Path) -> None:
        previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(directory)
        try:
            _loaded.append(compiler(signature, cache=True, **options)(function))
        finally:
            numba.config.CACHE_DIR = previous

    with global_compiler_lock:  # `numba.config.CACHE_DIR` is global to all threads.
        try:
            if disk_cache.is_intact(entry):
                load_or_compile_kernel(entry)
            else:
                _log_compilation()
                disk_cache.build_entry(entry, load_or_compile_kernel)
        except OSError:  # The disk is full, so compile without caching.
            _loaded.append(compiler(signature, **options)(function))
        return _loaded[-1]
