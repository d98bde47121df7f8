"""A request in the engine: its generator, and methods to cancel, steer and pause it."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Hashable
from typing import Any, Protocol

from playground.backends.runner import ModelRunner
from playground.engine.decode import DecodeRequest
from playground.engine.prefix_cache import PrefixCache
from playground.protocol.errors import PlaygroundError
from playground.protocol.events import Event

# The longest text tokenized on the engine's thread, where it takes a few milliseconds.
_MAX_INLINE_CHARACTERS = 20_000

# A `Work` generator runs on the engine's thread. It yields None before each chunk of prefill or
# scoring, to let other jobs run, and a `DecodeRequest` when it needs decode steps.
type Work[Result] = Generator[DecodeRequest | None, None, Result]


class Interrupted(PlaygroundError):
    """Thrown into `Job.work`, with `finish` set to "cancelled" or "timeout"."""

    code, status = "interrupted", 503

    def __init__(self, finish: str) -> None:
        super().__init__(f"The request ended early: {finish}.")
        self.finish = finish


class JobHost(Protocol):
    """The part of the engine that a job uses."""

    runner: ModelRunner
    prefix_cache: PrefixCache
    tokenizer_queue: Any

    def submit_job(self, job: Job) -> None: ...

    def wake_loop(self) -> None: ...


class Job:
    """A running request. `send` runs on the engine's thread; the methods are thread-safe."""

    def __init__(
        self,
        engine: JobHost,
        work: Callable[[Job], Work[Any]],
        send: Callable[[Event], None],
        streaming: bool = False,
        # Identifies the client hierarchically, such as (address, connection).
        fairness_key: tuple[Hashable, ...] = (None,),
    ) -> None:
        self.engine, self.send, self.streaming = engine, send, streaming
        self.fairness_key = fairness_key
        # Holds only the latest `steer` settings.
        self.pending_settings: deque[Any] = deque(maxlen=1)
        self.deadline = math.inf
        self.cancelled = self.paused = self._is_tokenizing = False
        self.work = work(self)
        self.decode_request: DecodeRequest | None = None  # The last value that `work` yielded.
        self.last_run_time = 0.0
        self.generated = 0  # The token count over all samples.

    def start(self) -> None:
        self.engine.submit_job(self)

    def cancel(self) -> None:
        self.cancelled = True
        self.engine.wake_loop()

    def steer(self, settings: Any) -> None:
        self.pending_settings.append(settings)
        self.engine.wake_loop()

    def pause(self, paused: bool) -> None:
        """Apply backpressure: a paused job is not scheduled."""
        self.paused = paused
        self.engine.wake_loop()

    def set_timeout(self, seconds: float | None) -> None:
        self.deadline = time.monotonic() + seconds if seconds else math.inf

    def get_ready_time(self) -> float:
        if self.paused or self._is_tokenizing:
            return math.inf
        return self.decode_request.not_before if self.decode_request else 0

    def tokenize[Result](self, text_length: int, function: Callable[[], Result]) -> Work[Result]:
        """Return `function()`, which runs on the tokenizer thread if `text_length` is large."""
        if text_length <= _MAX_INLINE_CHARACTERS:
            return function()
        results: list[Result] = []
        errors: list[Exception] = []

        def run_function() -> None:
            try:
                if not self.cancelled:
                    results.append(function())
            except Exception as error:
                errors.append(error)
            self._is_tokenizing = False
            self.engine.wake_loop()

        self._is_tokenizing = True
        self.engine.tokenizer_queue.put(run_function)
        while not results:
            if errors:
                raise errors[0]
            yield None
        return results[0]


def run_batched(works: list[Work[None]]) -> Work[None]:
    """Interleave `works`, so that their sequences are decoded in one batch."""
    while works:
        requests: dict[Work[None], DecodeRequest] = {}
        for work in works:
            for request in work:
                if request:
                    requests[work] = request
                    break
                yield None
        if requests:
            sequences = [sequence for r in requests.values() for sequence in r.sequences]
            yield DecodeRequest(sequences, min(r.max_steps for r in requests.values()))
        works = list(requests)
