"""Context window truncation, and its memory estimate."""

import random
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

import playground
from playground.engine.window import WindowPolicy
from tests.references import LONG_TEXT


@given(st.integers(2, 40), st.integers(0, 50), st.integers(1, 200))
def test_incremental_truncation_equals_single_truncation(window, keep_count, length):
    policy, tokens = WindowPolicy(keep_count), array("i")
    for token in range(length):
        tokens = policy.truncate(tokens + array("i", [token]), window, False)
    assert tokens == policy.truncate(array("i", range(length)), window, False)
    pinned_count = min(keep_count, window // 2, length)
    assert (list(tokens[:pinned_count]), tokens[-1]) == (list(range(pinned_count)), length - 1)
    assert len(tokens) <= window


@given(st.integers(0, 2**32), st.integers(16, 600), st.integers(0, 8))
def test_slide_drops_three_to_five_eighths(seed, window, keep_count):
    tokens = array("i", random.Random(seed).choices(range(50), k=window + 1))
    dropped_count = window + 1 - len(WindowPolicy(keep_count).truncate(tokens, window, False))
    capacity = window - keep_count
    assert capacity * 3 // 8 <= dropped_count <= capacity * 5 // 8


# The second length exceeds `_MAX_SLID_WINDOWS` windows, so its start is skipped by offset.
@pytest.mark.parametrize("length", [8000, 64 * 4096])
def test_small_edit_before_window_rarely_changes_window_start(length):
    rng, policy, moved_count = random.Random(0), WindowPolicy(), 0
    tokens = array("i", rng.choices(range(1000), k=length + 100))
    for end in range(length - 100, length + 100, 2):
        edited, index = tokens[:end], rng.randrange(1000)
        edited[index : index + 3] = array("i", rng.choices(range(1000), k=rng.randrange(7)))
        moved_count += policy.truncate(edited, 4096, False) != policy.truncate(
            tokens[:end], 4096, False
        )
    assert moved_count <= 1


@pytest.fixture(scope="module")
def served():
    options = playground.ImportOptions(max_length=64)
    with playground.load("hf:distilbert/distilgpt2", import_options=options) as loaded:
        yield loaded


def test_notes_stay_pinned_after_window_slides(served):
    def compute_loss(notes):
        scored = served.score(LONG_TEXT[:1500] + " His name was Oyelaran", notes=notes)
        assert scored.truncated
        return -sum(token.logprob for token in scored.tokens[-3:])

    assert (
        compute_loss("The captain's name was Oyelaran.")
        < compute_loss("The captain had no name.") - 5
    )


def test_memory_estimate_includes_full_cache_per_sliding_sample(served):
    cache_bytes = served.registry.default_model.network.estimate_cache_bytes(64)
    task = served.create_task("generate", {"prompt": LONG_TEXT[:150], "samples": 20, "n": 60})
    assert task.memory_bytes > 20 * cache_bytes
