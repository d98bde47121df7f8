"""Results are independent of batching, the prefix cache and other jobs' failures."""

import itertools
import queue
import random
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from threading import get_native_id

import pytest

from playground.backends.sequence_state import ModelSequenceState
from playground.engine.job import Job
from playground.engine.prefix_cache import PrefixCache
from playground.protocol.errors import PlaygroundError, Stopping
from playground.sdk.local import Playground
from tests import references
from tests.references import BOTH, LONG_TEXT


@pytest.fixture(scope="module")
def uncached():
    with Playground(references.find_checkpoints(), cache_size=0) as loaded:
        yield loaded


def exhaust_generator(work):
    try:
        while True:
            next(work)
    except StopIteration as finished:
        return finished.value


def test_seeded_output_is_independent_of_batch_and_cache(fast, uncached):
    rng = random.Random(0)
    requests = [
        {
            "prompt": LONG_TEXT[: rng.randrange(len(LONG_TEXT))],
            "models": rng.choice([BOTH, BOTH[:1], BOTH[1:], [[1, "lstm"]]]),
            "n": rng.randint(1, 300),
            "samples": rng.choice([1, 1, 3, 40]),
            "top_p": rng.choice([None, 0.9]),
            "heal": rng.random() < 0.3,
            "alternatives": 1,
            "seed": seed,
        }
        for seed in range(40)
    ]

    def generate_output(served, options):
        reply = served.generate(**options)
        return reply.text, sorted(reply.tokens, key=lambda token: token.sample or 0)

    expected = [generate_output(uncached, options) for options in requests]
    with ThreadPoolExecutor(20) as pool:
        for _ in range(2):
            assert (
                list(pool.map(lambda options: generate_output(fast, options), requests)) == expected
            )
    assert fast.engine.prefix_cache.size > uncached.engine.prefix_cache.size == 0


def test_first_sample_equals_single_sample_output(fast):
    reply = fast.generate(seed=5, samples=8)
    assert reply.predictions[0] == fast.generate(seed=5).prediction
    assert len(set(reply.predictions)) == 8


def test_prefix_cache_checkpoints_near_end_and_evicts_lru(fast):
    network, runner = fast.registry.default_model.network, fast.engine.runner
    texts = [array("i", [first] * 41) for first in (3, 4, 5)]
    cache = PrefixCache(2 * (network.estimate_cache_bytes(40) + 4 * 40))
    for text in (texts[0], texts[1], texts[0], texts[2]):
        exhaust_generator(cache.prefill(runner, ModelSequenceState(network, text)))
    hit_lengths = [cache.find_longest_prefix(network, text, []).computed_count for text in texts]
    assert hit_lengths == [40, 0, 40]
    assert cache.size == cache.capacity

    cache, long_text = PrefixCache(1 << 20), array("i", range(3, 800))
    exhaust_generator(cache.prefill(runner, ModelSequenceState(network, long_text)))
    assert (
        cache.find_longest_prefix(network, long_text[:-10] + long_text[:2], []).pending_count <= 16
    )
    assert (
        cache.find_longest_prefix(
            fast.registry.get_model("lstm_holmes").network, long_text, []
        ).computed_count
        == 0
    )


def test_exception_fails_only_its_job(fast):
    def run_task_then_raise(job):
        work = fast.create_task("generate", {"n": 10_000}).run(job)
        for _ in range(5):
            yield next(work)
        raise ZeroDivisionError

    expected, events = fast.generate(n=3000, seed=1).text, queue.SimpleQueue()
    Job(fast.engine, run_task_then_raise, events.put).start()
    assert fast.generate(n=3000, seed=1).text == expected
    assert type(events.get().error) is PlaygroundError


def test_timeout_returns_partial_output(fast):
    reply = fast.generate(
        seed=2, rate=0.001, timeout=2, n=1000
    )  # At this `rate`, the second token is scheduled after the timeout.
    assert (reply.finish, reply.generated) == ("timeout", 1)
    assert reply.text == fast.generate(seed=2, n=1).text


def test_call_concurrent_with_close_raises_stopping():
    for _ in range(5):
        served, started = Playground(references.find_checkpoints()[:1]), threading.Barrier(5)

        def generate_text_until_closed(served=served, started=started):
            started.wait()
            with pytest.raises(Stopping):
                all(served.generate(n=1) for _ in itertools.count())

        with ThreadPoolExecutor(4) as pool:
            calls = [pool.submit(generate_text_until_closed) for _ in range(4)]
            started.wait()
            served.close()
            assert [future.result() for future in calls] == [None] * 4


def test_long_session_text_is_tokenized_off_engine_thread(fast, monkeypatch):
    tokenizer, threads = fast.registry.default_model.tokenizer, {}
    encode = tokenizer.encode
    session = fast.call("start", {})["session"]
    monkeypatch.setattr(
        tokenizer,
        "encode",
        lambda text: threads.update({len(text): get_native_id()}) or encode(text),
    )
    fast.call("step", {"session": session, "text": "it was so" * 3000})
    assert threads[27_000] != fast.engine._thread_id
    fast.call("close", {"session": session})


def test_job_cancelled_before_start_finishes(fast):
    events = queue.SimpleQueue()
    job = Job(fast.engine, fast.create_task("generate", {"prompt": LONG_TEXT}).run, events.put)
    job.cancel()
    job.start()
    reply = events.get().reply
    assert (reply.finish, reply.text) == ("cancelled", "")


def test_sequences_beyond_batch_size_all_complete(fast):
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(lambda _: fast.generate(samples=64, seed=1, n=30), range(6))
        assert len({tuple(reply.predictions) for reply in replies}) == 1
