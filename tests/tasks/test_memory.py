"""A task's memory estimate is an upper bound on its measured peak."""

import gc
import random
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pytest

import playground
from playground.protocol.events import Tokens
from playground.tasks.memory import BYTES_PER_TOKEN
from playground.tasks.session_store import SessionStore
from tests.references import CHECKPOINTS

STORY = (Path(__file__).parents[2] / "benchmarks/story.txt").read_text("utf-8")
WORDS = sorted({word for word in STORY.lower().split() if word.isascii() and word.isalpha()})
VOICES = [f"voice{index}" for index in range(16)]


@pytest.fixture(scope="module")
def loaded():
    """Loaded models with the prefix cache disabled, since its memory has a separate limit."""
    sources = [CHECKPOINTS[name] for name in ("lstm_austen", "txl_holmes", "lstm")]
    with playground.load(*sources, cache_size=0) as models:
        for index, name in enumerate(VOICES):
            base = models.registry.get_model("lstm_austen")
            models.put_model(base.with_voice(name, STORY[100 * index :]))
        yield models


@contextmanager
def trace_memory():
    gc.collect()
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


def measure_task(loaded, command, fields, streaming):
    """Return one request's estimated and measured peak bytes, from parsing to JSON encoding."""
    message = msgspec.json.encode(fields)
    with trace_memory():
        task, token_count = loaded.create_task(command, msgspec.json.decode(message)), 0
        for event in loaded.run_task(task, streaming):
            token_count += len(event.tokens) if isinstance(event, Tokens) else 0
            assert msgspec.json.encode(event) + b"\n"
        _, peak = tracemalloc.get_traced_memory()
    output_bytes = token_count * BYTES_PER_TOKEN if streaming else task.output_bytes
    return task.memory_bytes + output_bytes, peak


def draw_request(command, rng):
    def draw_text(max_length):
        return (STORY * 3)[: rng.choice([40, max_length // 10, max_length])]

    def draw_word_options():
        words = [word for word in rng.sample(WORDS, 100) if len(word) < 8]
        allow = f"[a-z▁]|x{{{rng.randrange(999)}}}"
        choices = [{"bias": dict.fromkeys(words, -1)}, {"ban": words}, {"allow": allow}, {}]
        return rng.choice(choices)

    names = rng.choice([["lstm_austen"], ["txl_holmes"], ["lstm_austen", "txl_holmes"], VOICES])
    blend = {"models": [[1, name] for name in names], "recall": rng.choice([0, 1])}
    records = {"alternatives": rng.choice([0, 5, 100])}
    sampling = {"seed": 1, "n": rng.choice([2, 30]), "samples": rng.choice([1, 4])}
    match command:
        case "generate":
            return blend | records | sampling | draw_word_options() | {"prompt": draw_text(4000)}
        case "infill":
            return blend | sampling | {"prefix": draw_text(4000), "suffix": draw_text(4000)}
        case "fill":
            slots = {f"s{index}": draw_word_options() for index in range(rng.choice([1, 10]))}
            template = draw_text(4000) + "".join(f" ${{{name}}}," for name in slots)
            return blend | records | {"template": template, "slots": slots, "n": 4, "seed": 1}
        case "score":
            return blend | records | {"text": draw_text(500 if records["alternatives"] else 4000)}
        case "fit":
            return {"models": names, "text": draw_text(4000)}
        case "qa":
            question = {"question": "Who came?", "context": draw_text(4000)}
            return {"input": [question] * rng.choice([1, 8])}
        case "tokenize":
            return {"text": draw_text(30_000)}
        case "detokenize":
            return {"ids": rng.choices(range(300, 700), k=rng.choice([10, 10_000]))}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "command", ["generate", "infill", "fill", "score", "fit", "qa", "tokenize", "detokenize"]
)
def test_memory_estimate_bounds_measured_peak(loaded, command, seed):
    rng = random.Random(f"{command} {seed}")
    fields = draw_request(command, rng)
    streaming = command in ("generate", "fill") and rng.random() < 0.5
    loaded.call(command, fields)  # Warms the shared caches, such as the kernel tables.
    charge, peak = measure_task(loaded, command, fields, streaming)
    assert peak <= charge <= 10 * peak + (8 << 20)


@pytest.mark.parametrize(
    ("command", "fields"),
    [
        ("score", {"text": STORY[:200], "alternatives": 100, "models": [[1, v] for v in VOICES]}),
        (
            "score",
            {"text": STORY[:300], "alternatives": 50, "models": [[1, "lstm"], [1, "txl_holmes"]]},
        ),
        ("generate", {"n": 5000, "seed": 1, "bias": {"</s>": -100}}),
    ],
    ids=["sixteen members", "two vocabularies", "long output"],
)
def test_memory_estimate_bounds_peak_of_large_replies(loaded, command, fields):
    loaded.call(command, fields)
    charge, peak = measure_task(loaded, command, fields, streaming=False)
    assert peak <= charge <= 10 * peak + (8 << 20)


def test_memory_estimate_includes_tables_of_many_slots(loaded):
    """Each slot has a unique `bias`, so its word trie is not cached by an earlier request."""
    rng, short_words = random.Random(0), [word for word in WORDS if len(word) < 7]
    slots = {f"s{i}": {"bias": dict.fromkeys(rng.sample(short_words, 140), -1)} for i in range(12)}
    fields = {"template": " ".join(f"${{{name}}}" for name in slots), "n": 2, "seed": 1}
    loaded.call("fill", fields)
    charge, peak = measure_task(loaded, "fill", fields | {"slots": slots}, streaming=False)
    assert peak <= charge < 20 << 20


def test_session_memory_estimate_includes_states_of_previous_models(loaded):
    def run_session(sessions):
        for command, fields in [
            ("start", {"prompt": STORY[:600], "models": [[1, "txl_holmes"]], "n": 2, "seed": 1}),
            ("generate", {"session": "s1"}),
            ("set", {"session": "s1", "models": [[1, "lstm_austen"]]}),
            ("get", {"session": "s1"}),
        ]:
            if task := loaded.prepare_command(command, fields, sessions).task:
                list(loaded.run_task(task, streaming=False))
        return sessions.get_session("s1")

    run_session(SessionStore(loaded.registry))
    with trace_memory():
        session = run_session(SessionStore(loaded.registry))
        gc.collect()
        retained_bytes, _ = tracemalloc.get_traced_memory()
    network = loaded.registry.get_model("txl_holmes").network
    state_bytes = network.estimate_cache_bytes(len(session.context.ids))
    assert session.estimate_bytes() >= retained_bytes
    assert session.context.count_state_bytes() >= state_bytes
