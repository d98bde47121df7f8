"""Threading primitives that stay native in a process that gevent has monkey-patched."""

import _thread
import functools
import os
import queue
import runpy
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from gevent.monkey import get_original

start_native_thread: Callable[..., int] = get_original("_thread", "start_new_thread")
create_native_lock: Callable[[], _thread.LockType] = get_original("_thread", "allocate_lock")

if TYPE_CHECKING:
    NativeQueue = queue.SimpleQueue
else:
    NativeQueue = get_original("queue", "SimpleQueue")


def restore_native_close() -> None:
    """Undo gevent's patch of `os.close`, which waits for the calling thread's event loop.

    A worker thread never runs its loop, so its directories and pipes would stay open.
    """
    os.close = get_original("os", "close")


def start_native_process(command: Sequence[str | Path]) -> subprocess.Popen[bytes]:
    """Start `command` with blocking pipes for stdin and stdout. Any thread may call this.

    gevent's Popen and posix_spawn work on the main thread only, and its patch disables the original
    Popen. This function therefore uses an unpatched copy of `subprocess`, and `start_new_session`
    prevents the copy from using posix_spawn.
    """
    popen: type[subprocess.Popen[bytes]] = _load_unpatched_subprocess()["Popen"]
    pipe, discard = subprocess.PIPE, subprocess.DEVNULL
    return popen(command, stdin=pipe, stdout=pipe, stderr=discard, start_new_session=True)


@functools.cache
def _load_unpatched_subprocess() -> dict[str, Any]:
    namespace = runpy.run_module("subprocess")
    originals = {name: get_original("os", name) for name in ("close", "waitpid")}
    namespace["os"] = SimpleNamespace(**vars(os) | originals)
    return namespace
