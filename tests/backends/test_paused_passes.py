"""A large network's forward pass runs in parts, between which other batches run."""

from array import array

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import playground
from playground.backends.cpu.network import MAX_PAUSED_PASSES
from playground.backends.sequence_state import ModelSequenceState
from playground.models import network_loader
from tests import references
from tests.hub import tiny

TEXT = "It was a dark and stormy night, and the rain fell in torrents. " * 5


@pytest.fixture(scope="module")
def sources(llama, tmp_path_factory):
    directory = tmp_path_factory.mktemp("paused")
    tiny.save_adapter(directory / "adapter", llama)
    tiny.save_model(directory / "gpt2", tiny.make_config("gpt2"))
    return llama, directory / "adapter", directory / "gpt2", *references.CHECKPOINTS.values()


@pytest.fixture(scope="module")
def small(sources):
    with playground.load(*sources, cache_size=0) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def large(sources):
    """The models of `sources`, with `_BATCH_WORK` lowered so that their passes can pause."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(network_loader._BATCH_WORK, "auto", 1)
        with playground.load(*sources, cache_size=0) as loaded:
            yield loaded


def list_networks(loaded):
    return [model.network for model in loaded.registry.models.values()]


def create_state(network, token_count, seed=0):
    return ModelSequenceState(network, array("i", tiny.make_random_ids(token_count + 1, seed) % 99))


def compute_next_logits(runner, state):
    """Prefill `state` without pausing, and return the logits after its last token."""
    while state.pending_count:
        runner.prefill([state], min(state.pending_count, 16))
    runner._forward([state], 1)
    return state.network.logits[0].copy()


def test_only_large_networks_pause_and_both_prefill_128_tokens(small, large):
    for loaded in (small, large):
        for network in list_networks(loaded):
            state = create_state(network, 256)
            yield_count = len(list(loaded.engine.runner.prefill_in_parts(state, 256)))
            assert state.computed_count == 128
            assert yield_count >= 10 if loaded is large else yield_count == 0


def test_passes_beyond_the_limit_are_short_and_do_not_pause(large):
    runner, network = large.engine.runner, list_networks(large)[0]
    states = [create_state(network, 128) for _ in range(MAX_PAUSED_PASSES + 2)]
    *paused, excess, later = (runner.prefill_in_parts(state, 128) for state in states)
    for parts in paused:
        next(parts)
    assert (list(excess), states[-2].computed_count) == ([], 16)
    paused[0].close()
    assert list(later)
    assert [state.computed_count for state in states] == [0] * MAX_PAUSED_PASSES + [16, 128]


@settings(max_examples=25)
@given(st.data())
def test_interleaved_and_cancelled_passes_produce_identical_caches(large, data):
    runner = large.engine.runner
    base = data.draw(st.sampled_from(list_networks(large))).base
    networks = [network for network in list_networks(large) if network.base is base]
    lengths = data.draw(st.lists(st.integers(2, 200), min_size=2, max_size=6))
    states = [create_state(networks[i % len(networks)], n, i) for i, n in enumerate(lengths)]
    passes = {}
    actions = st.tuples(st.sampled_from(states), st.sampled_from([0, 1, 3, 10, 50]))
    for state, part_count in data.draw(st.lists(actions, min_size=10, max_size=30)):
        if not part_count:
            passes.pop(state, None)
        elif state.pending_count:
            parts = passes.setdefault(state, runner.prefill_in_parts(state, state.pending_count))
            if any(next(parts, True) for _ in range(part_count)):
                del passes[state]
            del parts
        compute_next_logits(runner, create_state(base, 3))
    passes.clear()
    for state in states:
        expected = compute_next_logits(runner, ModelSequenceState(state.network, state.token_ids))
        np.testing.assert_array_equal(compute_next_logits(runner, state), expected)


@pytest.mark.parametrize("names", [["llama"], ["llama", "adapter", "gpt2"]])
def test_paused_passes_match_unpaused_results(small, large, names):
    options = {"models": [[1, name] for name in names], "recall": 0.5, "alternatives": 2}
    assert large.score(TEXT, **options) == small.score(TEXT, **options)
    options |= {"n": 10, "seed": 1}
    assert large.generate(TEXT, **options) == small.generate(TEXT, **options)
