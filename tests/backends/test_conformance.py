"""Conformance tests for every back end. "cpu" is the kernels, and any other device is torch's."""

import functools
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import playground
from playground.architectures.lstm import LstmConfig
from playground.architectures.qrnn import QrnnConfig
from playground.architectures.transformer_xl import TransformerXlConfig
from playground.backends.cpu.kernels.thread_pool import ThreadPool
from playground.backends.cpu.network import CpuNetwork
from playground.backends.cpu.packing import pack_tensors
from playground.backends.network import TruncatableCache
from playground.backends.torch.loading import load_native_network
from playground.training.modules import build_module
from tests.backends.devices import DEVICES
from tests.backends.test_native_architectures import create_random_tensors
from tests.hub import tiny

TOLERANCE = 0.001  # The maximum absolute logprob error, in nats.
SIZES = {"vocab_size": tiny.PIECES, "hidden_size": 22}
XL_SIZES = SIZES | {"layer_count": 2, "head_count": 3, "head_size": 5, "intermediate_size": 30}
NATIVE_CONFIGS = {
    "lstm": LstmConfig(**SIZES, layer_sizes=(35, 22)),
    "qrnn": QrnnConfig(**SIZES, layer_sizes=(35, 17), tied=False),
    "transformer-xl": TransformerXlConfig(**XL_SIZES, memory=20, activation="gelu"),
    "transformer-xl without memory": TransformerXlConfig(**XL_SIZES, memory=0),
}
TRANSFORMER_OPTIONS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "vocab_size": 400},
    "mistral": {"sliding_window": 3, "num_key_value_heads": 6},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 80},
    "smollm3": {"pad_token_id": None, "no_rope_layer_interval": 2},
    "gemma3_text": {"sliding_window": 70, "sliding_window_pattern": 2, "num_key_value_heads": 1},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}
each_architecture = pytest.mark.parametrize("name", [*NATIVE_CONFIGS, *TRANSFORMER_OPTIONS])
pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(scope="module")
def forward():
    """A function that extends `caches`, and returns the logprobs [sequence, step, vocab]."""

    def run_forward(network, caches, texts, with_logits=True):
        token_ids, pools = (
            np.array(texts, np.int32, order="C"),
            [pool] * isinstance(network, CpuNetwork),
        )
        network.base.forward(*pools, caches, token_ids, with_logits)
        logprobs = torch.tensor(network.logits[: token_ids.size]).log_softmax(1)
        return logprobs[:, : tiny.PIECES].unflatten(0, (-1, len(caches))).transpose(0, 1)

    with closing(ThreadPool()) as pool:
        yield run_forward


@pytest.fixture(scope="module")
def save_transformer(tmp_path_factory):
    @functools.cache
    def save_once(name):
        path = tmp_path_factory.mktemp(name)
        return path, tiny.save_model(path, tiny.make_config(name, **TRANSFORMER_OPTIONS[name]))

    return save_once


@pytest.fixture(scope="module")
def load(save_transformer):
    """A function that returns a network, and the reference module that it must equal."""

    @functools.cache
    def load_once(name, device):
        if name in TRANSFORMER_OPTIONS:
            path, module = save_transformer(name)
            return *tiny.load_networks(path, device=device), module
        tensors = create_random_tensors(config := NATIVE_CONFIGS[name])
        if device == "cpu":
            network = CpuNetwork(config, pack_tensors(config, tensors, 32))
        else:
            network = load_native_network(config, tensors, device)
        return network, build_module(config, tensors)

    return load_once


@torch.no_grad()
def compute_expected(module, ids):
    getattr(module, "reset", bool)()
    outputs = module(torch.tensor(np.array(ids)).long()[None])
    return getattr(outputs, "logits", outputs)[0, :, : tiny.PIECES].log_softmax(1)


def assert_close(actual, expected, tolerance=TOLERANCE):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def split_ids(ids, sizes):
    return np.split(ids, np.cumsum(sizes))[: len(sizes)]


@each_architecture
def test_logprobs_equal_the_reference_however_the_text_is_split(forward, load, name, device):
    network, module = load(name, device)
    sizes = [1, 1, 60, 1, 1, 1, 1, 4, 4, 128, 1, 1]  # Decode steps cross the end of a block.
    ids, cache = tiny.make_random_ids(sum(sizes)), network.create_cache()
    actual = [forward(network, [cache], [chunk])[0] for chunk in split_ids(ids, sizes)]
    assert_close(torch.cat(actual), compute_expected(module, ids))


@each_architecture
def test_ragged_batch_equals_its_members_alone(forward, load, name, device):
    network, _ = load(name, device)
    caches = [network.create_cache() for _ in range(5)]
    for cache, length in zip(caches[1:], [1, 62, 64, 127], strict=True):
        forward(network, [cache], [tiny.make_random_ids(length, length)])
    forks = [cache.fork() for cache in caches]
    for seed, step_count in enumerate([1, 1, 3, 1]):
        texts = tiny.make_random_ids(5 * step_count, seed).reshape(5, -1)
        alone = [forward(network, [fork], [ids]) for fork, ids in zip(forks, texts, strict=True)]
        assert_close(
            forward(network, caches, texts), torch.cat(alone), 0 if device == "cpu" else 1e-4
        )


@pytest.mark.parametrize("name", [*NATIVE_CONFIGS, "llama"])
def test_random_forks_and_truncations_do_not_affect_other_caches(forward, load, name, device):
    (network, module), random = load(name, device), np.random.default_rng(0)
    entries = [(network.create_cache(), [])]
    for seed in range(40):
        cache, ids = entries[random.integers(len(entries))]
        entries.append((cache.fork(), [*ids]))
        if isinstance(cache, TruncatableCache) and random.random() < 0.4:
            del ids[random.integers(len(ids) + 1) :]
            cache.truncate(len(ids))
        ids += list(chunk := tiny.make_random_ids(random.choice([1, 1, 5, 40]), seed))
        expected = compute_expected(module, ids)[-len(chunk) :]
        assert_close(forward(network, [cache], [chunk])[0], expected)
        if len(entries) > 4:  # Free a cache, so that its KV blocks are reused.
            del entries[random.integers(len(entries))]


def test_decoding_late_in_a_long_text_and_past_the_window(forward, load, device):
    network, module = load("smollm3", device)
    sizes = [*[120] * 9, 117, 1, 1, 1]
    ids, cache = tiny.make_random_ids(network.window), network.create_cache()
    actual = [forward(network, [cache], [chunk])[0] for chunk in split_ids(ids, sizes)]
    assert_close(torch.cat(actual), compute_expected(module, ids))
    with pytest.raises(ValueError, match="1201 tokens"):
        forward(network, [cache], [[0]])


@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_each_row_uses_its_adapter(forward, save_transformer, tmp_path, name, device):
    base_path, base_module = save_transformer(name)
    paths, some_modules = [tmp_path / "all", tmp_path / "some"], r".*(v_proj|up_proj|c_fc)"
    modules = [
        base_module,
        tiny.save_adapter(paths[0], base_path),
        tiny.save_adapter(paths[1], base_path, seed=1, r=3, target_modules=some_modules),
    ]
    networks, ids = tiny.load_networks(base_path, *paths, device=device), tiny.make_random_ids(12)
    for members in ([0], [0, 2], [2, 0, 1, 2], [1, 0]):
        caches = [networks[index].create_cache() for index in members]
        chunks = split_ids(ids, [9, 1, 1, 1])
        actual = [forward(networks[0], caches, [chunk] * len(caches)) for chunk in chunks]
        expected = [compute_expected(modules[index], ids) for index in members]
        assert_close(torch.cat(actual, 1), torch.stack(expected))


@pytest.mark.parametrize("name", ["smollm3", "gemma3_text", "gpt2"])
def test_default_precision_is_close(forward, save_transformer, monkeypatch, name, device):
    """The default precision is int8 on the kernels, and bfloat16 on a GPU."""
    monkeypatch.setattr("playground.backends.torch.loading.has_bfloat16", lambda _: True)
    (path, module), ids = save_transformer(name), tiny.make_random_ids(100)
    (network,) = tiny.load_networks(path, precision="int8", device=device)
    cache, chunks = network.create_cache(), split_ids(ids, [80, *[1] * 20])
    actual = torch.cat([forward(network, [cache], [chunk])[0] for chunk in chunks])
    errors = (actual - compute_expected(module, ids)).abs()
    assert 1e-4 < errors[:80].mean() < 0.08
    assert 1e-4 < errors[80:].mean() < 0.08


@pytest.mark.parametrize("name", ["lstm", "transformer-xl", "gemma3_text", "gpt2"])
def test_padded_passes_without_logits_fill_the_cache(forward, load, monkeypatch, name, device):
    network, module = load(name, device)
    if device == "cpu:0":  # This pads each pass as for a CUDA graph.
        graphs = SimpleNamespace(run_graph=lambda _, run, inputs: run(inputs), clear=lambda: None)
        monkeypatch.setattr(network, "graphs", graphs)
    for seed in range(2):  # The second round replays the graphs.
        texts = tiny.make_random_ids(3 * 140, seed).reshape(3, -1)
        caches = [network.create_cache() for _ in texts]
        *prompt_chunks, short_chunk, last_chunk = np.split(texts, [37, 71, 105, 136, 139], axis=1)
        for chunk in prompt_chunks:
            forward(network, caches, chunk, with_logits=False)
        actual = [forward(network, caches, chunk) for chunk in (short_chunk, last_chunk)]
        expected = [compute_expected(module, ids)[-4:] for ids in texts]
        assert_close(torch.cat(actual, 1), torch.stack(expected))


def test_base_with_voices_and_direction_matches_kernels(tmp_path, device):
    """The rows differ in length, adapter and vocabulary, and bans truncate them."""
    tiny.save_chat_model(tmp_path / "chat", max_position_embeddings=400)
    tiny.save_adapter(tmp_path / "adapter", tmp_path / "chat")
    options = {"base": "chat", "models": "adapter:0.5,austen:0.5", "direction": "It rains."}

    def compute_logprobs(device, cache_size):
        arguments = {"precision": "float32", "device": device, "cache_size": cache_size}
        with playground.load(tmp_path, "austen", **arguments) as loaded:
            sampling = {"n": 20, "seed": 1, "allow": "^[ab▁]$", "ban": "a", "samples": 2}
            tokens = loaded.generate("It was. " * 30, alternatives=1, **sampling, **options).tokens
            tokens += loaded.score("It was a dark night.", **options).tokens[1:]
        return torch.tensor([token.logprob for token in tokens])

    assert_close(compute_logprobs(device, None), compute_logprobs("cpu", 0), tolerance=0.01)
