"""The fair-share scheduler, which selects the next jobs and executes nothing itself.

Ready jobs are grouped in queues: a prefill queue for each client, and a decode queue for each step
cost. The queue with the least run time is selected, so every queue gets equal run time, and a fast
model is never batched with a slow one.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from itertools import count

from playground.engine.decode import TIME_SLICE
from playground.engine.job import Job

# The time slice in seconds when one batch holds every job. It is also the streaming interval, and a
# new job preempts it.
_UNCONTENDED_SLICE = 0.02
# Each job adds Python overhead per time slice, so a slice lasts `_SLICE_PER_JOB` seconds per job,
# up to `_MAX_SLICE`. Preemption is disabled at `_MAX_PREEMPTING_JOBS` jobs.
_SLICE_PER_JOB, _MAX_SLICE, _MAX_PREEMPTING_JOBS = 0.0005, 0.04, 32
# The base of the logarithmic step-cost buckets. Each bucket has its own decode queue.
_COST_RATIO = 1.5


class Scheduler:
    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self._run_seconds: dict[Hashable, float] = {}  # The accumulated run time of each queue.
        self._virtual_time = 0.0  # The highest run time at which a queue was scheduled.

    def get_next_wakeup(self) -> float:
        return min((min(job.get_ready_time(), job.deadline) for job in self.jobs), default=math.inf)

    def schedule_jobs(self, now: float) -> tuple[Hashable, list[Job]]:
        """Return the next queue's key and its ordered jobs, or (None, []) if no job is ready."""
        queues: dict[Hashable, list[Job]] = defaultdict(list)
        for job in self.jobs:
            if job.get_ready_time() <= now:
                queues[_get_queue_key(job)].append(job)
        if not queues:
            return None, []
        # An idle queue accrues at most `TIME_SLICE` of credit. Excess run time stays charged.
        minimum = self._virtual_time - TIME_SLICE
        self._run_seconds = {
            queue: seconds for queue, seconds in self._run_seconds.items() if seconds > minimum
        }
        queue_key = min(queues, key=lambda queue: self._run_seconds.setdefault(queue, minimum))
        self._virtual_time = max(self._virtual_time, self._run_seconds[queue_key])
        return queue_key, sort_jobs_round_robin(queues[queue_key])

    def get_time_slice(self, job_count: int) -> float:
        """Return the time slice, in seconds, for a batch of `job_count` jobs."""
        minimum = _UNCONTENDED_SLICE if job_count == len(self.jobs) else TIME_SLICE
        return max(minimum, min(job_count * _SLICE_PER_JOB, _MAX_SLICE))

    def allows_preemption(self) -> bool:
        return len(self.jobs) < _MAX_PREEMPTING_JOBS

    def add_run_time(self, queue: Hashable, seconds: float) -> None:
        self._run_seconds[queue] += seconds


def _get_queue_key(job: Job) -> Hashable:
    request = job.decode_request
    if request is None:
        return "prefill", job.fairness_key[0]
    # Constrained requests get separate queues, since computing their token masks would delay the
    # whole batch at every step.
    is_constrained = any(sequence.sampling.constraint for sequence in request.sequences)
    if request.sequences and (networks := request.sequences[0].flat_cost_networks):
        return "decode", networks, is_constrained
    # Requests with `max_steps` of 1, such as rate-limited ones, also get separate queues, since a
    # batch runs the minimum `max_steps` of its requests.
    cost = sum(sequence.cost for sequence in request.sequences)
    return "decode", int(math.log(1 + cost, _COST_RATIO)), request.max_steps == 1, is_constrained


def sort_jobs_round_robin(jobs: list[Job]) -> list[Job]:
    """Sort `jobs` round-robin at each level of `fairness_key`. Break ties by `last_run_time`."""
    jobs.sort(key=lambda job: job.last_run_time)
    for level in range(len(jobs[0].fairness_key), 0, -1) if len(jobs) > 2 else ():
        counters: dict[Hashable, count[int]] = defaultdict(count)
        jobs.sort(key=lambda job: next(counters[job.fairness_key[:level]]))
    return jobs
