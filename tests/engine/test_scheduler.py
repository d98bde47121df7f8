"""Scheduler fairness and the draft's timing policy, with simulated time."""

from collections import Counter
from types import SimpleNamespace

import pytest

from playground.engine.decode import DecodeRequest
from playground.engine.job import Job
from playground.engine.scheduler import TIME_SLICE, Scheduler
from playground.models.draft import Draft


def create_job(client, cost=None, sequences=1, steps=100):
    job = Job(None, lambda _: None, print, fairness_key=(client,))
    if cost:
        sequence = SimpleNamespace(
            flat_cost_networks=frozenset(), cost=cost, sampling=SimpleNamespace(constraint=None)
        )
        job.decode_request = DecodeRequest([sequence] * sequences, steps)
    return job


def simulate_schedule(scheduler, seconds_per_turn, turn_count):
    """Run `turn_count` scheduling rounds, and return each job's total seconds."""
    run_seconds = Counter()
    for _ in range(turn_count):
        queue_key, jobs = scheduler.schedule_jobs(0)
        scheduler.add_run_time(queue_key, seconds := max(map(seconds_per_turn.get, jobs)))
        run_seconds.update(dict.fromkeys(jobs, seconds))
    return run_seconds


@pytest.mark.parametrize(
    "other",
    [
        create_job("a", 135e6),
        create_job("a", 8e6, sequences=64),
        create_job("a", 8e6, steps=1),
        create_job("a"),
        create_job("b"),
    ],
    ids=["a larger model", "many samples", "a paced stream", "own prefill", "another's prefill"],
)
def test_queues_share_time_equally_despite_overruns(other):
    scheduler, fast = Scheduler(), create_job("a", 8e6)
    scheduler.jobs = [other, fast]
    run_seconds = simulate_schedule(scheduler, {fast: TIME_SLICE, other: 0.2}, 1000)
    assert run_seconds[fast] / run_seconds.total() == pytest.approx(0.5, abs=0.02)


def test_equal_cost_requests_share_batch():
    scheduler = Scheduler()
    scheduler.jobs = [create_job(client, 8e6) for client in "abc"]
    assert set(scheduler.schedule_jobs(0)[1]) == set(scheduler.jobs)


def test_large_batch_gets_longer_slice_without_preemption():
    scheduler = Scheduler()
    scheduler.jobs = [create_job(client, 8e6) for client in range(17)]
    assert (scheduler.get_time_slice(16), scheduler.allows_preemption()) == (TIME_SLICE, True)
    scheduler.jobs = [create_job(client, 8e6) for client in range(200)]
    assert scheduler.get_time_slice(1) == TIME_SLICE < scheduler.get_time_slice(128) < 0.05
    assert not scheduler.allows_preemption()


def test_new_queue_runs_first_without_accrued_credit():
    scheduler, old, new = Scheduler(), create_job("a", 8e6), create_job("b")
    scheduler.jobs = [old]
    simulate_schedule(scheduler, {old: TIME_SLICE}, 1000)
    scheduler.jobs.append(new)
    assert scheduler.schedule_jobs(0)[1] == [new]
    run_seconds = simulate_schedule(scheduler, {old: TIME_SLICE, new: TIME_SLICE}, 20)
    assert run_seconds[new] == pytest.approx(run_seconds[old], abs=2.1 * TIME_SLICE)


@pytest.mark.parametrize(
    ("slowdown", "min_ratio", "max_ratio"), [(5, 1, 1.03), (1.2, 1, 1.03), (0.5, 0.5, 0.52)]
)
def test_speculation_is_enabled_only_while_faster(slowdown, min_ratio, max_ratio):
    draft, plain, tokens, seconds = Draft(None), 0.003, 0, 0
    # Simulates a slow first step with cold caches.
    draft.add_timing(1, 100 * plain, speculated=False)
    while tokens < 20_000:
        speculated = draft.is_profitable()
        count = 2 if speculated else 6
        draft.add_timing(
            count, elapsed := count * plain * (slowdown if speculated else 1), speculated
        )
        tokens, seconds = tokens + count, seconds + elapsed
    assert min_ratio <= seconds / (tokens * plain) <= max_ratio
