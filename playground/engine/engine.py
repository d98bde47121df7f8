"""The engine's thread and its loop: schedule, run, emit."""

import queue
import time
from collections.abc import Hashable
from contextlib import suppress
from threading import get_native_id
from typing import Any

from playground.backends.runner import ModelRunner
from playground.engine.decode import TIME_SLICE, DecodeSequence, decode_batch
from playground.engine.job import Interrupted, Job
from playground.engine.prefix_cache import PrefixCache
from playground.engine.scheduler import Scheduler
from playground.protocol.errors import Stopping, to_public_error
from playground.protocol.events import Failed, Finished
from playground.runtime.threads import NativeQueue, start_native_thread

Batch = dict[Job, list[DecodeSequence]]


class Engine:
    def __init__(self, runner: ModelRunner, cache_bytes: int | None) -> None:
        self.runner, self.prefix_cache = runner, PrefixCache(cache_bytes)
        self.scheduler = Scheduler()
        # Callables that `Job.tokenize` queues for the tokenizer thread.
        self.tokenizer_queue: Any = NativeQueue()
        # Holds submitted jobs. A None item only wakes `_run_loop`.
        self._pending_jobs: Any = NativeQueue()
        self._closing = self._closed = False
        self._stopped: Any = NativeQueue()
        # Seconds per decode step per unit of cost, from each queue's latest batch.
        self._seconds_per_cost: dict[Hashable, float] = {}
        self._thread_id = 0
        start_native_thread(self._run_loop, ())
        start_native_thread(self._run_tokenizer_loop, ())

    def submit_job(self, job: Job) -> None:
        self._pending_jobs.put(job)
        self.runner.set_preemption(self.scheduler.allows_preemption())
        # Check `_closed` after the `put`, so that either `_run_loop` or this call dequeues `job`.
        if self._closed:
            self._reject_queued_jobs()

    def wake_loop(self) -> None:
        self._pending_jobs.put(None)
        self.runner.set_preemption(self.scheduler.allows_preemption())

    def close(self) -> None:
        """Cancel every job, and wait until each has sent its last event."""
        if not self._closing:
            self._closing = True
            self.wake_loop()
            # A finalizer may call `close` on the engine's thread, where waiting would deadlock.
            if get_native_id() != self._thread_id:
                self._stopped.get()

    def _run_loop(self) -> None:
        self._thread_id = get_native_id()
        while not self._closing or self.scheduler.jobs:
            self._admit_jobs()
            self._interrupt_jobs()
            self._run_step()
        self._closed = True
        self._reject_queued_jobs()
        self.runner.close()
        self.tokenizer_queue.put(None)
        self._stopped.put(None)

    def _run_step(self) -> None:
        start = time.monotonic()
        queue_key, jobs = self.scheduler.schedule_jobs(start)
        if not jobs:
            return
        if jobs[0].decode_request:
            self._decode_jobs(_take_batch(jobs), queue_key)
        else:
            self._resume_jobs(jobs, deadline=start + TIME_SLICE)
        self.scheduler.add_run_time(queue_key, time.monotonic() - start)

    def _resume_jobs(self, jobs: list[Job], deadline: float) -> None:
        """Resume `jobs` round-robin, until each requests a decode or `deadline` passes."""
        for job in jobs:  # Jobs that remain ready are appended during iteration.
            is_running = self._resume_job(job)
            if is_running and not job.decode_request and job.get_ready_time() <= deadline:
                jobs.append(job)
            if job.last_run_time >= deadline:
                return

    def _decode_jobs(self, batch: Batch, queue_key: Hashable) -> None:
        """Decode for about one time slice, and then resume each job to emit its tokens."""
        sequences = [sequence for job_sequences in batch.values() for sequence in job_sequences]
        start = time.monotonic()
        cost = 1 + sum(sequence.cost for sequence in sequences if not sequence.flat_cost_networks)
        step_seconds = cost * self._seconds_per_cost.get(queue_key, TIME_SLICE)
        max_passes = max(1, round(self.scheduler.get_time_slice(len(batch)) / step_seconds))
        max_steps = min(job.decode_request.max_steps for job in batch if job.decode_request)
        try:
            step_count = decode_batch(self.runner, sequences, max_steps, max_passes)
        except Exception as error:
            for job, job_sequences in batch.items():
                if len(batch) == 1:
                    self._finish_job(job, Failed(to_public_error(error)))
                else:  # Retrying each job alone isolates the one that fails.
                    self._decode_jobs({job: job_sequences}, queue_key)
            return
        self._seconds_per_cost[queue_key] = max(time.monotonic() - start, 1e-6) / step_count / cost
        for job in batch:
            if job.decode_request and not job.decode_request.sequences:
                self._resume_job(job)

    def _admit_jobs(self) -> None:
        """Move new jobs to the scheduler. Block while no job is ready."""
        timeout = 0 if self._closing else self.scheduler.get_next_wakeup() - time.monotonic()
        with suppress(queue.Empty):
            while True:
                if job := self._pending_jobs.get(timeout > 0, min(max(timeout, 0), 1e6)):
                    self.scheduler.jobs.append(job)
                timeout = 0
        # A concurrently submitted job waits at most one time slice.
        self.runner.set_preemption(False)

    def _interrupt_jobs(self) -> None:
        now = time.monotonic()
        for job in list(self.scheduler.jobs):
            if job.cancelled or self._closing:
                self._resume_job(job, Interrupted("cancelled"))
            elif now >= job.deadline:
                self._resume_job(job, Interrupted("timeout"))
            elif job.pending_settings and job.decode_request:
                self._resume_job(job)

    def _resume_job(self, job: Job, interruption: Interrupted | None = None) -> bool:
        """Run `job.work` to its next yield, and return whether it is unfinished.

        An exception from `job.work` fails only `job`.
        """
        try:
            if interruption and not job.last_run_time:
                next(job.work)  # A generator must be started before it can catch an exception.
            job.decode_request = job.work.throw(interruption) if interruption else next(job.work)
            return True
        except StopIteration as finished:
            self._finish_job(job, Finished(finished.value))
        except Exception as error:
            self._finish_job(job, Failed(to_public_error(error)))
        finally:
            job.last_run_time = time.monotonic()
        return False

    def _finish_job(self, job: Job, outcome: Finished | Failed) -> None:
        self.scheduler.jobs.remove(job)
        job.decode_request = None
        job.send(outcome)

    def _reject_queued_jobs(self) -> None:
        with suppress(queue.Empty):
            while True:
                if job := self._pending_jobs.get_nowait():
                    job.send(Failed(Stopping("The engine has been closed.")))

    def _run_tokenizer_loop(self) -> None:
        while function := self.tokenizer_queue.get():
            function()


def _take_batch(jobs: list[Job]) -> Batch:
    """Remove as many sequences from the requests of `jobs` as fit one forward pass."""
    batch: Batch = {}
    free_fraction = 1.0
    for job in jobs:
        assert job.decode_request
        pending = job.decode_request.sequences
        selected = batch[job] = []
        while pending and pending[0].batch_fraction <= free_fraction + 1e-9:
            free_fraction -= pending[0].batch_fraction
            selected.append(pending.pop(0))
        if pending:
            if not selected:
                del batch[job]
            break
    return batch
