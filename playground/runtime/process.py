"""Process-wide settings, which only a server may change."""

import ctypes
import gc
import sys
import weakref
from contextlib import suppress
from typing import Any
lazy import resource  # Unix only.

_MAX_OPEN_FILES = 32768
_MALLOC_TRIM = None if sys.platform == "win32" else getattr(ctypes.CDLL(None), "malloc_trim", None)


def tune_for_serving() -> None:
    """Tune garbage collection, the GIL and the file limit. Call it after loading the models."""
    # Freeze Numba's many objects, since a full collection would stall every client for 0.1 s.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 5, 5)  # By default, a large request triggers thousands of collections.
    release_memory()
    # Each system call releases the GIL. At the default 5 ms, a busy engine starves the event loop.
    sys.setswitchinterval(0.0002)
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_OPEN_FILES)), hard)
            )


def collect_garbage(garbage: weakref.ref[Any]) -> None:
    """Free `garbage`, which is part of a reference cycle, even if `gc.freeze` covered it."""
    gc.collect()
    if garbage() is not None:
        gc.unfreeze()
        gc.collect()
        gc.freeze()
    release_memory()


def release_memory() -> None:
    """Return free heap pages to the system, which glibc does only on request."""
    if _MALLOC_TRIM:
        _MALLOC_TRIM(0)
