"""Schedules the expensive preparation of requests fairly on a small pool of worker threads."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from gevent.event import Event

from playground.server.bridge import run_in_thread
from playground.server.request_context import RequestContext

# The worker counts are low, since each worker contends with the event loop and engine for the GIL.
MAX_WORKERS, MAX_WORKERS_PER_ADDRESS = 4, 2
# The deadline delay per request byte: about ten times the tokenization time.
_DELAY_SECONDS_PER_BYTE = 1e-5


@dataclass(eq=False)
class _Step:
    address: str
    deadline: float
    granted: Event = field(default_factory=Event)


class PreparationScheduler:
    """Assigns a free worker to the address with the fewest workers, then by earliest deadline.

    A step's deadline is its arrival time plus a delay that grows with its request's `size` and
    `preparation_seconds`. Cheap requests thus run before expensive ones, without starvation.
    """

    def __init__(self) -> None:
        self._waiting: list[_Step] = []
        self._worker_counts: Counter[str] = Counter()

    def run_step[Value](self, context: RequestContext, function: Callable[[], Value]) -> Value:
        """Wait for a worker and call `function` on it, unless the client has disconnected."""
        delay = context.size * _DELAY_SECONDS_PER_BYTE + context.preparation_seconds
        step = _Step(context.address, time.monotonic() + delay)
        self._waiting.append(step)
        self._grant_workers()
        try:
            step.granted.wait()
            context.check_connected()
            start = time.monotonic()
            value = run_in_thread(function)
            context.preparation_seconds += time.monotonic() - start
            return value
        finally:
            if step.granted.is_set():
                self._worker_counts -= Counter([step.address])
                self._grant_workers()
            else:
                self._waiting.remove(step)

    def _grant_workers(self) -> None:
        counts = self._worker_counts
        while self._waiting and counts.total() < MAX_WORKERS:
            step = min(self._waiting, key=lambda step: (counts[step.address], step.deadline))
            if counts[step.address] == MAX_WORKERS_PER_ADDRESS:
                return
            self._waiting.remove(step)
            counts[step.address] += 1
            step.granted.set()
