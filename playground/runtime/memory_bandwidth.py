"""Measures how fast this machine reads memory, which bounds a large model's decoding rate."""

import functools
import time

import numpy as np

from playground.runtime.threads import NativeQueue, start_native_thread

_BUFFER_BYTES = 256 << 20  # Larger than the last-level cache.
_TRIAL_COUNT = 5


@functools.cache
def measure_read_bandwidth(thread_count: int) -> float:
    """Return the bytes per second that `thread_count` threads read, in the fastest trial."""
    parts = np.array_split(np.ones(_BUFFER_BYTES, np.uint8), thread_count)
    finished: NativeQueue[object] = NativeQueue()

    def time_trial() -> float:
        start = time.perf_counter()
        for part in parts:  # `max` is vectorized, and releases the GIL.
            start_native_thread(lambda values: finished.put(values.max()), (part,))
        for _ in parts:
            finished.get()
        return time.perf_counter() - start

    return _BUFFER_BYTES / min(time_trial() for _ in range(_TRIAL_COUNT))
