"""Logits depend only on a sequence's tokens and adapter."""

import tracemalloc
from array import array
from itertools import takewhile
from operator import eq

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import playground
from playground.backends.cpu.kernels import paged_attention
from playground.backends.cpu.kernels.native import addressof
from playground.backends.network import BLOCK_TOKENS
from playground.backends.sequence_state import ModelSequenceState
from playground.engine import prefix_cache
from tests.hub import tiny


def test_block_size_matches_the_kernels():
    assert BLOCK_TOKENS == paged_attention.BLOCK_TOKENS


@pytest.fixture(scope="module", params=["float32", "int8", "int4"])
def networks(request, tmp_path_factory):
    """A base whose first layer has a sliding window, and two adapters for it."""
    directory = tmp_path_factory.mktemp("cache")
    layer_types = ["sliding_attention", "full_attention"]
    config = tiny.make_config(
        "qwen2", use_sliding_window=True, sliding_window=70, layer_types=layer_types
    )
    tiny.save_model(directory / "base", config)
    tiny.save_adapter(directory / "all", directory / "base")
    tiny.save_adapter(
        directory / "some", directory / "base", r=3, target_modules=["v_proj", "up_proj"]
    )
    sources = (directory / name for name in ("base", "all", "some"))
    return tiny.load_networks(*sources, precision=request.param)


ACTIONS = st.tuples(
    st.sampled_from(["fork", "truncate", "drop", "prefill", "decode"]),
    st.sets(st.integers(0, 7), min_size=1, max_size=4),
    st.sampled_from([1, 2, 5, 31, 32]),
)


@settings(max_examples=40)
@given(st.lists(ACTIONS, min_size=8, max_size=30))
def test_logits_are_invariant_to_forks_and_batching(pool, networks, actions):
    base, random = networks[0], np.random.default_rng(0)
    live = [(network, network.create_cache(), [], []) for network in networks]
    for action, indexes, steps in actions:
        batch = [live[index] for index in {value % len(live) for value in indexes}]
        states = [state for _, state, _, _ in batch]
        tokens = random.integers(0, tiny.PIECES, (len(batch), steps), np.int32)
        if action == "fork":
            live += [(net, state.fork(), [*ids], [*rows]) for net, state, ids, rows in batch]
            continue
        if action == "truncate":
            for _, state, ids, rows in batch:
                state.truncate(length := max(len(ids) - steps, 0))
                del ids[length:], rows[length:]
            continue
        if action == "drop":
            live = live[1:] or live
            continue
        if action == "prefill":
            base.forward(pool, states, tokens, with_logits=True)
            logits = base.logits[: tokens.size].reshape(steps, len(batch), -1).copy()
        else:  # Like the engine, reserve more decode steps than are run.
            latest, logits = np.zeros((len(batch), 1), np.int32), []
            kernels = base.prepare_decode(states, list(map(addressof, latest)), steps + steps // 2)
            for column in tokens.T:
                latest[:, 0] = column
                pool.run(kernels)
                logits.append(base.logits[: len(batch)].copy())
        for index, (_, _, ids, rows) in enumerate(batch):
            ids += tokens[index].tolist()
            rows += [step[index] for step in logits]

    for network, state, ids, rows in live:
        rows += list(tiny.compute_logits(pool, network, [7], state=state))
        prefilled = network.create_cache()
        for start in range(0, len(ids), 100):
            base.forward(
                pool, [prefilled], np.array([ids[start : start + 100]], np.int32), with_logits=False
            )
        np.testing.assert_array_equal(
            rows[-1:], tiny.compute_logits(pool, network, [7], state=prefilled)
        )
        np.testing.assert_array_equal(rows, tiny.compute_logits(pool, network, [*ids, 7], chunk=23))


def test_forks_share_prefix_and_match_memory_estimate(pool, networks):
    network, ids = networks[1], tiny.make_random_ids(1000)
    tiny.compute_logits(pool, network, ids)  # Warm up, to exclude the programs' memory.
    tiny.compute_logits(pool, network, ids[:30])
    tracemalloc.start()
    try:
        state = network.create_cache()
        tiny.compute_logits(pool, network, ids, state=state)
        prompt_bytes, _ = tracemalloc.get_traced_memory()
        forks = [state.fork() for _ in range(10)]
        for fork in forks:
            tiny.compute_logits(pool, network, ids[:30], state=fork)
        fork_bytes = tracemalloc.get_traced_memory()[0] - prompt_bytes
        del state, fork, forks
        remaining_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert prompt_bytes == pytest.approx(network.estimate_cache_bytes(1000), rel=0.03)
    assert fork_bytes == pytest.approx(10 * network.estimate_fork_bytes(1000, 30), rel=0.1)
    assert network.estimate_fork_bytes(1000, 30) <= network.estimate_cache_bytes(1000) / 8
    assert remaining_bytes < prompt_bytes / 30


def test_prefix_cache_counts_shared_blocks_once(llama):
    with playground.load(llama) as served:
        cache, network = served.engine.prefix_cache, served.registry.default_model.network
        for length in (1000, 1005, 1010):
            served.generate("a" * length, n=2)
        assert (
            network.estimate_cache_bytes(1000)
            < cache.size
            < 1.5 * network.estimate_cache_bytes(1000)
        )
        cache.evict_network(network)
        assert cache.size == 0


def test_reserve_beyond_window_raises(networks):
    state = networks[0].create_cache()
    state.reserve_capacity(1200)
    with pytest.raises(ValueError, match="window"):
        state.reserve_capacity(1201)


@settings(max_examples=60)
@given(st.lists(st.lists(st.sampled_from([3, 256]), max_size=5), min_size=2, max_size=8))
def test_prefix_cache_finds_the_longest_usable_prefix(fast, networks, texts):
    """A KV cache is reusable for any common prefix; a recurrent state only for its whole text."""
    *stored, query = (array("i", [5] * 32 + text + [7]) for text in texts)
    for network in (networks[0], fast.registry.default_model.network):
        cache, expected = prefix_cache.PrefixCache(1 << 30), 0
        for ids in stored:
            state = ModelSequenceState(network, ids)
            fast.engine.runner.prefill([state], len(ids) - 1)
            cache.store_state(state)
            count = len(list(takewhile(bool, map(eq, ids[:-1], query[:-1], strict=False))))
            expected = max(expected, count if network.window or count == len(ids) - 1 else 0)
        assert cache.find_longest_prefix(network, query, []).computed_count == expected
