"""Runs a program of kernels on several threads, with no Python between one kernel and the next.

A call is a kernel and a number of independent tasks. Each thread gets the same range of them every
time, so its weights stay in its CPU cache, and then steals tasks from the other threads. A
descheduled thread therefore delays a call only while it holds a task.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from playground.backends.cpu.kernels.native import (
    Array,
    Int64s,
    addressof,
    allocate_aligned,
    compile_entry_point,
    compile_kernel,
    inline,
)
from playground.backends.cpu.kernels.pointers import (
    ARGUMENTS,
    advance,
    atomic_add,
    atomic_read,
    atomic_write,
    call_kernel,
    cast_pointer,
    pause,
)
from playground.runtime import cpu_info
from playground.runtime.threads import NativeQueue, start_native_thread

MAX_THREADS = 8  # Beyond this, memory bandwidth is the limit and extra threads only spin.
SCRATCH_FLOATS = 10 << 20  # Two rows of logits for each member. Untouched pages cost nothing.

# A call is these words, then the kernel's arguments.
_KERNEL, _TASKS, _BACKWARDS, _HEADER = range(4)
_CALL_WORDS = _HEADER + ARGUMENTS
# Each thread has a queue: a few words on cache lines of their own, since a line transfer
# between cores costs as much as a small task. `_RANGE` has the end index and, in the low half, the
# next task index. `_COUNT` is the total number of tasks that the thread has completed.
_RANGE, _CURRENT, _COUNT, _QUEUE = 0, 1, 2, 16
MAX_SPIN_COUNT = 20_000  # About half a millisecond, after which an idle worker sleeps.

if sys.platform == "win32":
    _YIELD = ctypes.windll.kernel32.SwitchToThread
else:
    _YIELD = ctypes.CDLL(None).sched_yield
_YIELD_ADDRESS = ctypes.cast(_YIELD, ctypes.c_void_p).value

KernelCall = list[int]


def create_call(
    kernel: Callable[..., None],
    tasks: int,
    *arguments: int | Array,
    element: np.dtype[Any] | None = None,
    backwards: bool = False,
) -> KernelCall:
    """Call `kernel(task, scratch, *arguments)` for each task. The arrays must outlive the call."""
    words = [value if isinstance(value, int) else addressof(value) for value in arguments]
    unused = [0] * (ARGUMENTS - len(words))
    return [compile_kernel(kernel, element), tasks, backwards, *words, *unused]


def build_program(calls: list[KernelCall]) -> Int64s:
    return np.array(calls, np.int64).reshape(-1, _CALL_WORDS)


def get_thread_count() -> int:
    cores = numba.config.NUMBA_NUM_THREADS  # From the process's CPU affinity.
    default = min(cores, cpu_info.get_cpu_quota() or cores, MAX_THREADS)
    return max(1, int(os.environ.get("PLAYGROUND_THREADS") or default))


class ThreadPool:
    """The calling thread as coordinator, and its workers. Use it from one thread at a time."""

    def __init__(self) -> None:
        self.size = get_thread_count()
        self._queues = allocate_aligned((self.size + 1) * _QUEUE, np.int64)  # Last: preemption.
        self._scratch = allocate_aligned((self.size, SCRATCH_FLOATS))
        self._coordinator, self._worker = (
            compile_entry_point(run_coordinator),
            compile_entry_point(run_worker),
        )
        self._arguments = (addressof(self._queues), self.size, addressof(self._scratch))
        self._wake_queues: list[Any] = [NativeQueue() for _ in range(1, self.size)]
        for worker, wake_queue in enumerate(self._wake_queues, 1):
            start_native_thread(self._serve_worker, (worker, wake_queue))

    def run(self, calls: Int64s, repeat_count: int = 1) -> None:
        # Signal spinning workers too: one may be about to sleep, and would miss this run.
        for wake_queue in self._wake_queues:
            if wake_queue.empty():
                wake_queue.put(True)
        self._coordinator(*self._arguments, addressof(calls), len(calls), repeat_count)

    def set_preemption(self, is_requested: bool) -> None:
        """From any thread, make `run` return after the current repetition."""
        self._queues[-1] = is_requested

    def close(self) -> None:
        for wake_queue in self._wake_queues:
            wake_queue.put(False)

    def _serve_worker(self, worker: int, wake_queue: Any) -> None:
        queues, size, _ = self._arguments
        while wake_queue.get():
            self._worker(queues, size, addressof(self._scratch[worker]), worker, _YIELD_ADDRESS)


@inline
def _has_tasks(task_range: int) -> bool:
    return task_range & 0xFFFFFFFF < task_range >> 32


@inline
def _drain_queue(queues: Int64s, size: int, scratch: int, owner: int) -> int:
    """Run tasks from the queue of `owner` until it is empty, and return their number."""
    queue, completed_count = advance(queues, owner * _QUEUE), 0
    task_range = atomic_read(advance(queue, _RANGE))
    while _has_tasks(task_range):
        task_range = atomic_add(advance(queue, _RANGE), 1)
        if not _has_tasks(task_range):
            break
        # The coordinator waits for this task, so `_CURRENT` is still its call.
        current, task = cast_pointer(queue[_CURRENT], np.int64), task_range & 0xFFFFFFFF
        if current[_BACKWARDS]:
            task = current[_TASKS] * owner // size + (task_range >> 32) - 1 - task
        call_kernel(current[_KERNEL], task, scratch, advance(current, _HEADER))
        completed_count += 1
        task_range += 1
    return completed_count


@inline
def _count_worker_tasks(queues: Int64s, size: int) -> int:
    count = 0
    for worker in range(1, size):
        count += atomic_read(advance(queues, worker * _QUEUE + _COUNT))
    return count


def run_coordinator(
    queues_address: int, size: int, scratch: int, calls: int, count: int, repeat_count: int
) -> None:
    queues = cast_pointer(queues_address, np.int64)
    expected = _count_worker_tasks(queues, size)
    for index in range(count * repeat_count):
        if index and index % count == 0 and atomic_read(advance(queues, (size + 1) * _QUEUE - 1)):
            break
        call_address = calls + 8 * _CALL_WORDS * (index % count)
        current = cast_pointer(call_address, np.int64)
        tasks = current[_TASKS]
        if tasks == 1:
            call_kernel(current[_KERNEL], 0, scratch, advance(current, _HEADER))
            continue
        for owner in range(size - 1, -1, -1):
            queue = advance(queues, owner * _QUEUE)
            queue[_CURRENT] = call_address
            atomic_write(
                advance(queue, _RANGE), tasks * (owner + 1) // size << 32 | tasks * owner // size
            )
        expected += tasks
        for owner in range(size):
            expected -= _drain_queue(queues, size, scratch, owner)
        while _count_worker_tasks(queues, size) < expected:
            pause()


def run_worker(
    queues_address: int, size: int, scratch: int, worker: int, yield_address: int
) -> None:
    queues = cast_pointer(queues_address, np.int64)
    queue, spin_count = advance(queues, worker * _QUEUE), 0
    while spin_count < MAX_SPIN_COUNT:
        if not _has_tasks(atomic_read(advance(queue, _RANGE))):
            spin_count += 1
            if spin_count % 128:
                pause()
            else:  # The server's thread may be waiting for this core.
                call_kernel(yield_address, 0, 0, queue)
            continue
        for offset in range(size):
            completed_count = _drain_queue(queues, size, scratch, (worker + offset) % size)
            if completed_count:
                atomic_write(advance(queue, _COUNT), queue[_COUNT] + completed_count)
        spin_count = 0
