"""Each token is prefilled once in any request order, and a cache hit changes no result."""

import itertools
import tracemalloc
from array import array
from collections import Counter

import pytest
import tokenizers
import transformers

import playground
from benchmarks import rereading
from playground.backends import network as network_module
from playground.backends.sequence_state import ModelSequenceState
from playground.engine import prefix_cache
from playground.engine.prefix_cache import PrefixCache
from playground.models import network_loader
from tests.hub import tiny
from tests.references import CHECKPOINTS

WINDOW, VOCAB_SIZE = 1024, 900
STORY = " ".join(rereading.WORDS)
IMPORT_OPTIONS = playground.ImportOptions(max_length=WINDOW)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """Model paths, including a random Llama whose sampled BPE tokens are often non-canonical."""
    directory = tmp_path_factory.mktemp("prefix")
    tiny.save_model(directory / "llama", tiny.make_config("llama", vocab_size=VOCAB_SIZE))
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([STORY], VOCAB_SIZE - 1, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=trained, eos_token="<|end|>")
    tokenizer.save_pretrained(directory / "llama")
    tiny.save_adapter(directory / "adapter", directory / "llama")
    return {name: directory / name for name in ("llama", "adapter")} | CHECKPOINTS


@pytest.fixture(scope="module")
def large(paths):
    """The Llama with no prefix cache, and with pausable forward passes as in a large model."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(network_loader._BATCH_WORK, "auto", 1e6)
        with playground.load(paths["llama"], cache_size=0, import_options=IMPORT_OPTIONS) as loaded:
            yield loaded


@pytest.fixture
def network(large):
    return large.registry.default_model.network


@pytest.fixture
def counter(large):
    return rereading.TokenCounter(large.engine.runner)


def create_ids(count, seed=0):
    return array("i", tiny.make_random_ids(count, seed))


@pytest.mark.parametrize(
    ("names", "options", "max_repeated_count"),
    [
        (["llama"], {}, 0),
        (["llama"], {"prompt_window": 700, "rate": None}, 0),
        (["llama", "adapter"], {"ban": rereading.WORDS[:20:2], "finish_sentence": False}, 0),
        (["lstm_austen"], {"prompt_window": 2048}, 300),
    ],
    ids=["attention", "prompt_window", "adapter blend with bans", "recurrent"],
)
def test_two_interleaved_clients_prefill_each_token_once(
    paths, monkeypatch, names, options, max_repeated_count
):
    """A recurrent cache cannot truncate, so it recomputes the tokens after its last checkpoint."""
    # Without the minimum, the capacity is four windows, which forces evictions.
    if not max_repeated_count:
        monkeypatch.setattr(prefix_cache, "_MIN_DEFAULT_BYTES", 0)
    with playground.load(*(paths[name] for name in names), import_options=IMPORT_OPTIONS) as loaded:
        turns, max_slide_count = rereading.simulate_writers(loaded, 1500, 12, **options)
    assert max(counts["repeated"] for _, counts in turns) <= max_repeated_count
    assert 0 < sum(counts["windows"] for _, counts in turns) <= max_slide_count


@pytest.mark.parametrize("notes", [None, rereading.NOTES])
def test_continuation_and_regeneration_reuse_cached_windows(paths, large, notes):
    with playground.load(paths["llama"], import_options=IMPORT_OPTIONS) as loaded:
        counter = loaded.engine.runner = rereading.TokenCounter(loaded.engine.runner)
        options = {"notes": notes, "prompt_window": WINDOW, "n": 100, "seed": 1}
        options |= {"allow": "^▁(the|and|was)$", "repetition_penalty": 0}
        text = STORY[:2000]
        loaded.generate(text, **options)
        for _ in range(6):
            loaded.generate(text, **options | {"seed": 2})
            reply = loaded.generate(text, **options)
            assert reply == large.generate(text, **options)
            text += reply.text
    assert reply.truncated
    assert (counter.counts["repeated"], counter.counts["windows"]) == (0, 2)


def test_concurrent_prefills_share_passes_and_complete_if_one_is_cancelled(network, counter):
    cache, ids = PrefixCache(1 << 30), create_ids(520)
    states = [ModelSequenceState(network, ids + create_ids(9, seed)) for seed in (1, 1, 2)]
    cancelled, *prefills = (cache.prefill(counter, state) for state in states)
    list(itertools.islice(zip(cancelled, *prefills, strict=True), 3))
    cancelled.close()
    list(itertools.zip_longest(*prefills))
    assert [state.pending_count for state in states] == [528, 0, 0]
    assert counter.counts["prefilled"] == 520 + 2 * 8


def test_cancelled_prefill_keeps_its_finished_passes(network, counter):
    cache, state = PrefixCache(1 << 30), ModelSequenceState(network, create_ids(500))
    any(state.computed_count > 200 for _ in cache.prefill(counter, state))
    assert cache.find_longest_prefix(network, state.token_ids, []).computed_count == 256


def test_one_clients_revisions_do_not_evict_another_clients_entry(network, counter):
    cache = PrefixCache(4 * network.estimate_cache_bytes(WINDOW))
    other_ids, ids = create_ids(WINDOW), create_ids(WINDOW, 1)
    revisions = [ids[:100] + create_ids(WINDOW - 100, seed) for seed in range(2, 10)]
    for text in (other_ids, *revisions):
        list(cache.prefill(counter, ModelSequenceState(network, text)))
    hits = [cache.find_longest_prefix(network, text, []) for text in (other_ids, *revisions)]
    assert Counter(state.pending_count == 0 for state in hits) == {True: 4, False: 5}
    assert hits[0].pending_count == hits[-1].pending_count == 0


def test_default_capacity_scales_with_cache_size_and_free_memory(network, counter, monkeypatch):
    def measure_capacity():
        list((cache := PrefixCache(None)).prefill(counter, state.fork()))
        return cache.capacity

    state = ModelSequenceState(network, create_ids(50))
    assert measure_capacity() == 64 << 20
    monkeypatch.setattr(network, "estimate_cache_bytes", lambda count: count << 15)
    assert measure_capacity() == 4 * (WINDOW << 15)
    used_bytes = network_module.get_memory_limit() - network.measure_free_bytes()
    monkeypatch.setattr(network_module, "get_memory_limit", lambda: used_bytes + (90 << 20))
    assert measure_capacity() == pytest.approx(30 << 20, rel=0.1)


@pytest.mark.parametrize("sample_count", [1, 16])
def test_samples_share_a_slid_window_without_the_prefix_cache(large, network, sample_count):
    prompt = large.detokenize(large.tokenize(STORY).ids[: WINDOW - 10]).text
    fields = {"prompt": prompt, "samples": sample_count, "n": 20, "seed": 1, "allow": "^▁[a-z]"}
    # This call also warms the shared caches before `tracemalloc` starts.
    assert large.call("generate", fields).truncated
    task = large.create_task("generate", fields)
    tracemalloc.start()
    try:
        list(large.run_task(task, streaming=False))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    cache_bytes = task.settings.ensemble.estimate_memory(WINDOW - 10, sample_count, 20)
    assert peak <= task.memory_bytes
    assert cache_bytes <= (2 + sample_count / 8) * network.estimate_cache_bytes(WINDOW)
