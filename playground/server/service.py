"""The state that a server's clients share: the models, the quotas and the monitoring."""

import functools
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import gevent
import gevent.lock
from flask import current_app
from msgspec.structs import asdict

from playground import __version__
from playground.engine.job import Job
from playground.models.bases import is_offered_as_base
from playground.models.registry import ModelLoading
from playground.protocol.errors import PlaygroundError, Stopping, UnknownModel
from playground.protocol.events import Event, Failed, Tokens
from playground.protocol.options import FillOptions, Trait, get_option_names
from playground.protocol.replies import Listing
from playground.runtime.process import release_memory
from playground.sdk.local import Playground
from playground.server.bridge import run_in_thread, wrap_for_event_loop
from playground.server.model_watcher import ModelWatcher
from playground.server.monitoring import Monitor
from playground.server.preparation import PreparationScheduler
from playground.server.quotas import Quotas, Reservation
from playground.server.request_context import RequestContext, resolve_proxy
from playground.tasks.memory import BYTES_PER_TOKEN
from playground.tasks.task import Task

_MAX_INLINE_BYTES = 20_000  # A request of this size is tokenized in a few milliseconds.
_MEMORY_PER_REQUEST_BYTE = 8  # For the raw, the decoded and the parsed request.
_MEMORY_PER_TOKENIZED_BYTE = 100  # The tokenizer's peak memory per input byte.
# These options may build tables or render a template, whatever the request's size.
_COSTLY_OPENAI_OPTIONS = ("logit_bias", "messages", "response_format")
_COSTLY_OPTIONS = {*get_option_names(Trait.COSTLY, FillOptions), *_COSTLY_OPENAI_OPTIONS}
_RELEASE_SECONDS = 10  # How often a busy server returns freed memory to the system.
_DRAIN_SECONDS = 2


@dataclass
class _RunningJob:
    job: Job
    context: RequestContext
    reservation: Reservation
    deliver: Callable[[Event], None]
    error: PlaygroundError | None = None  # Set if the job's output exceeded a memory limit.


class Service:
    """Shared server state. Its methods must run on gevent's event loop thread."""

    def __init__(
        self,
        playground: Playground,
        watcher: ModelWatcher | None = None,
        default_base: str | None = None,
    ) -> None:
        self.default_base = default_base  # The name of the base that was installed last.
        self.playground, self.limits = playground, playground.registry.limits
        self.watcher = watcher  # None if the command line lists the models.
        self.quotas = Quotas(self.limits)
        self.monitor = Monitor(self.quotas, lambda: playground.engine.prefix_cache.size)
        self.stopping = False
        self.stop_callbacks: set[Callable[[], None]] = set()
        self._running: dict[Task[Any], _RunningJob] = {}
        self._preparation = PreparationScheduler()
        self._voice_lock, self._conversion_lock = gevent.lock.Semaphore(), gevent.lock.Semaphore()
        self._next_release_time = time.monotonic() + _RELEASE_SECONDS

    def check_running(self) -> None:
        if self.stopping:
            raise Stopping("The server is stopping.")

    def check_depth(self, context: RequestContext, fields: Mapping[str, Any]) -> None:
        self._run_step(context, {}, lambda: self.limits.check_depth(fields))

    def prepare[Value](
        self, context: RequestContext, fields: Mapping[str, Any], function: Callable[[], Value]
    ) -> Value:
        """Call `function`, one step of preparing the request with the options `fields`.

        `function` is retried if it raises `ModelLoading`.
        """
        tokenizer_bytes = min(context.size, self.limits.prompt) * _MEMORY_PER_TOKENIZED_BYTE
        return self._call_with_models(
            lambda: self._run_step(context, fields, function, tokenizer_bytes)
        )

    def finish_preparing(self, context: RequestContext, task: Task[Any]) -> None:
        """Run the remaining steps of preparing `task`, and charge for its memory as it grows."""
        if not task.is_prepared:
            with self.quotas.reserve(context.address, memory=0) as reservation:
                while not task.is_prepared:
                    reservation.resize("memory", task.memory_bytes)
                    self._call_with_models(lambda: self.run_on_worker(context, task.prepare_step))

    def _run_step[Value](
        self,
        context: RequestContext,
        fields: Mapping[str, Any],
        function: Callable[[], Value],
        extra_bytes: int = 0,
    ) -> Value:
        is_costly = any(
            fields[key] not in (None, "", []) for key in fields.keys() & _COSTLY_OPTIONS
        )
        if is_costly or context.size > _MAX_INLINE_BYTES:
            return self.run_on_worker(context, function, extra_bytes)
        return function()

    def run_on_worker[Value](
        self,
        context: RequestContext,
        function: Callable[[], Value],
        extra_bytes: int = 0,
        lock: Any = None,
    ) -> Value:
        self.check_running()
        memory = context.size * _MEMORY_PER_REQUEST_BYTE + extra_bytes
        with self.quotas.reserve(context.address, queue=1, memory=memory), lock or nullcontext():
            return self._preparation.run_step(context, function)

    def convert_file[Value](self, context: RequestContext, function: Callable[[], Value]) -> Value:
        """Run one conversion at a time: one takes seconds, and must not occupy every worker."""
        return self.run_on_worker(context, function, lock=self._conversion_lock)

    def _call_with_models[Value](self, function: Callable[[], Value]) -> Value:
        if not self.watcher:
            return function()
        self.watcher.scan_if_stale()
        has_scanned = False
        while True:
            try:
                return function()
            except ModelLoading as loading:
                self.watcher.wait_for_model(loading.name)
            except UnknownModel:
                if has_scanned:
                    raise
                has_scanned = True
                self.watcher.scan_directory()

    def change_voices(self, command: str, fields: Mapping[str, Any]) -> Any:
        """Create or delete a voice in the thread pool, one at a time to bound memory."""
        with self._voice_lock:
            self.check_running()
            change = functools.partial(
                self.playground.change_voices, command, fields, served_only=not self.watcher
            )
            reply = self._call_with_models(lambda: run_in_thread(change))
            if self.watcher:
                self.watcher.refresh_model(reply.name)
        return reply

    def create_job(
        self,
        context: RequestContext,
        task: Task[Any],
        deliver: Callable[[Event], None],
        streaming: bool,
        has_open_requests: bool = False,
        buffers_reply: bool = False,
    ) -> Job:
        """Return an unstarted job that holds its quota until it ends. `deliver` must not block."""
        self.check_running()
        memory = task.memory_bytes + task.output_bytes * buffers_reply
        reservation = self.quotas.reserve(
            context.address, has_open_requests, queue=1, memory=memory
        )
        send = wrap_for_event_loop(functools.partial(self._on_event, task))
        job = Job(self.playground.engine, task.run, send, streaming, context.client)
        self._running[task] = _RunningJob(job, context, reservation, deliver)
        return job

    def _on_event(self, task: Task[Any], event: Event) -> None:
        running = self._running[task]
        context = running.context
        if isinstance(event, Tokens):
            context.first_token_time = context.first_token_time or time.monotonic()
            try:  # A stream may be unbounded, so its text is charged as it is generated.
                running.reservation.increase_amount("memory", len(event.tokens) * BYTES_PER_TOKEN)
            except PlaygroundError as error:
                running.error = error
                running.job.cancel()
        else:
            context.token_count += running.job.generated
            running.reservation.release()
            del self._running[task]
            event = Failed(running.error) if running.error else event
        running.deliver(event)

    def steer(self, context: RequestContext, task: Task[Any], changes: Mapping[str, Any]) -> bool:
        """Return whether `task` is steerable. Raise if `changes` would exceed a memory limit."""
        previous_options, previous_bytes = task.options, task.memory_bytes
        fields = asdict(task.options) | dict(changes)
        change = self.prepare(context, fields, lambda: task.prepare_steering(changes))
        if not change:
            return False
        if running := self._running.get(task):  # The job may already have finished.
            try:
                running.reservation.increase_amount("memory", task.memory_bytes - previous_bytes)
            except PlaygroundError:
                task.options, task.memory_bytes = previous_options, previous_bytes
                raise
            running.job.steer(change)
        return True

    def record_request(self, context: RequestContext, route: str, outcome: str) -> None:
        """Log a completed request, and periodically return free memory to the system."""
        self.monitor.record_request(context, route, outcome)
        if (now := time.monotonic()) >= self._next_release_time:
            self._next_release_time = now + _RELEASE_SECONDS
            gevent.spawn(run_in_thread, release_memory)

    def list_models(self, may_manage: bool = False) -> Listing:
        """List the loaded models, without waiting for those that are loading."""
        if self.watcher:
            self.watcher.scan_directory()
        loading = sorted(self.playground.registry.loading)
        listing = Listing(__version__, self.limits, self.playground.models(), loading, may_manage)
        bases = list(filter(is_offered_as_base, self.playground.registry.models.values()))
        listing.bases = [base.name for base in bases]
        defaults = [self.default_base, *(b.name for b in bases if b.tokenizer.chat_template)]
        listing.default_base = next((name for name in defaults if name in listing.bases), None)
        return listing

    def drain(self) -> None:
        """Reject new requests, cancel running jobs, and wait for clients to read the replies."""
        self.stopping = True
        for running in self._running.values():
            running.job.cancel()
        with gevent.Timeout(_DRAIN_SECONDS, False):
            while self._running:
                gevent.sleep(0.01)
        gevent.joinall([gevent.spawn(close) for close in self.stop_callbacks], _DRAIN_SECONDS)
        self.monitor.flush()


def get_service() -> Service:
    service: Service = resolve_proxy(current_app).extensions["playground"]
    return service
