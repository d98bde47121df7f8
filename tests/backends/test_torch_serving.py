"""Compares requests on a torch device with the same requests on the float32 CPU kernels."""

import logging
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import playground
from playground.backends.cpu.network import CpuNetwork
from playground.backends.torch.caches import BlockPool
from playground.engine.job import Job
from playground.models import network_loader
from playground.models.draft import Draft
from playground.models.formats.model_directory import ModelDirectory
from playground.protocol.errors import BadModel, BadRequest, Busy
from tests.backends.devices import TORCH_DEVICES
from tests.engine.test_references import compute_logprob_errors
from tests.hub import tiny
from tests.references import BOTH, CHECKPOINTS, LONG_TEXT

REQUESTS = [
    {"prompt": "it was", "samples": 3},
    {"prompt": LONG_TEXT, "recall": 1},
    {"prompt": LONG_TEXT + " and", "ban": ["the"], "top_p": 0.8},
    {"prompt": "it is", "regex": "( [a-z]+){3}"},
    {"prompt": "it is", "json_schema": {"enum": ["yes", "no"]}},
]


@pytest.fixture(scope="module", params=TORCH_DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def served(device):
    with playground.load(*CHECKPOINTS.values(), device=device) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def transformer_paths(tmp_path_factory):
    """A base whose window is short enough to slide, and an adapter on it."""
    base, adapter = (tmp_path_factory.mktemp("tiny") / name for name in ("base", "adapter"))
    tiny.save_model(base, tiny.make_config("llama", max_position_embeddings=150))
    tiny.save_adapter(adapter, base)
    return base, adapter


def run_concurrent_requests(served, requests):
    """Start all `requests` before any one runs, and return their last events."""
    outboxes = [queue.SimpleQueue() for _ in requests]
    tasks = [served.create_task("generate", fields) for fields in requests]

    def start_jobs(_):
        for outbox, task in zip(outboxes, tasks, strict=True):
            Job(served.engine, task.run, outbox.put).start()
        yield None

    Job(served.engine, start_jobs, lambda _: None).start()
    return [outbox.get() for outbox in outboxes]


def raise_out_of_memory(*_):
    raise torch.OutOfMemoryError


def test_logprobs_match_fastai(served):
    assert max(compute_logprob_errors(served, name).max() for name in CHECKPOINTS) < 0.001


def test_concurrent_blends_match_cpu_backend(served, exact):
    requests = [{"models": BOTH, "n": 20, "seed": 1} | request for request in REQUESTS]
    expected = [exact.generate(**request) for request in requests]
    with ThreadPoolExecutor(len(requests)) as pool:  # The repeats hit the prefix cache.
        assert (
            list(pool.map(lambda request: served.generate(**request), requests * 2)) == expected * 2
        )


def test_adapter_blend_sessions_and_drafts_match_cpu_backend(
    transformer_paths, device, monkeypatch
):
    def run_requests(**compute):
        options = {"n": 60, "seed": 1, "allow": "^[a-z]$"}
        with playground.load(*transformer_paths, precision="float32", **compute) as loaded:
            blend = loaded.generate(
                "a" * 120, models=[[1, "base"], [2, "adapter"]], samples=3, **options
            )
            with loaded.session("It was", models="adapter") as session:
                return blend, [session.generate(**options).text for _ in range(3)]

    monkeypatch.setattr(Draft, "is_profitable", lambda _: True)
    assert run_requests(device=device, draft=transformer_paths[0]) == run_requests()


def test_out_of_memory_in_batch_fails_only_its_request(served, monkeypatch):
    options = {"prompt": "it was", "models": BOTH, "n": 40, "seed": 1, "samples": 2}
    expected, model = served.generate(**options), served.registry.get_model(BOTH[1][1])
    compute_logits, failed_batch_sizes = model.network.compute_logits, []

    def raise_on_token_z(caches, token_ids, with_logits):
        logits = compute_logits(caches, token_ids, with_logits)  # Both members have now advanced.
        if model.tokenizer.get_piece_id("z") in token_ids:
            failed_batch_sizes.append(len(caches))
            raise torch.OutOfMemoryError
        return logits

    monkeypatch.setattr(model.network, "compute_logits", raise_on_token_z)
    monkeypatch.setattr("playground.engine.scheduler.Scheduler.get_time_slice", lambda *_: 1e3)
    good, bad = run_concurrent_requests(served, [options, options | {"allow": "^z$"}])
    assert (good.reply, type(bad.error)) == (expected, Busy)
    assert failed_batch_sizes == [4, 4, 2]  # Mid-slice, next slice, then unbatched.


def test_full_block_pool_fails_one_request_and_recovers(transformer_paths, device, monkeypatch):
    options = {"prompt": "It was", "n": 100, "seed": 1, "allow": "^[a-z]$"}
    with playground.load(
        transformer_paths[0], device=device, precision="float32", cache_size=0
    ) as loaded:
        expected, pool = (
            loaded.generate(**options, samples=4),
            loaded.registry.default_model.network.pool,
        )
        del pool.free_indexes[12:]
        monkeypatch.setattr(BlockPool, "_grow_storage", raise_out_of_memory)
        with pytest.raises(Busy, match="out of memory"):
            loaded.generate(**options, samples=32)
        assert loaded.generate(**options, samples=4) == expected


def test_requests_of_any_size_share_a_gpu_batch(transformer_paths, device, monkeypatch):
    with playground.load(*transformer_paths, device=device) as loaded:
        batch_sizes, decode = [], loaded.engine.runner.decode
        for model in loaded.registry.models.values() if device == "cpu:0" else ():
            model.network.has_flat_step_cost = True

        def record_batch(sequences, *arguments):
            batch_sizes.append(len(sequences))
            return decode(sequences, *arguments)

        monkeypatch.setattr(loaded.engine.runner, "decode", record_batch)
        options = {"prompt": "It", "n": 120, "seed": 1, "allow": "^[a-z]$"}
        run_concurrent_requests(
            loaded, [options, options | {"samples": 8, "models": [[1, "adapter"]]}]
        )
    assert max(batch_sizes) == 9


def test_auto_uses_a_gpu_for_a_large_model_that_fits(monkeypatch, caplog):
    def load_network(device):
        with playground.load(CHECKPOINTS["lstm"], device=device) as loaded:
            return loaded.registry.default_model.network

    caplog.set_level(logging.INFO, "playground")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert isinstance(load_network("auto"), CpuNetwork)
    assert "lstm runs on cpu." in caplog.messages
    monkeypatch.setattr(network_loader, "MIN_GPU_PARAMETERS", 1)
    monkeypatch.setattr(ModelDirectory, "load_torch_network", raise_out_of_memory)
    assert isinstance(load_network("auto"), CpuNetwork)
    assert "lstm does not fit the memory of cuda, and runs on cpu." in caplog.messages
    with pytest.raises(BadModel, match="lstm does not fit the memory of cuda"):
        load_network("cuda")


def test_missing_device_is_a_bad_request():
    with pytest.raises(BadRequest, match="Cannot use --device cuda:99"):
        playground.load(CHECKPOINTS["lstm"], device="cuda:99")


def test_native_architectures_load_without_fastai_or_transformers(transformer_paths):
    program = f"""
import sys
sys.modules.update(fastai=None, transformers=None, peft=None)
import playground
loaded = playground.load("general", {str(transformer_paths[1])!r}, device="cpu:0")
print([loaded.generate("a", n=3, seed=1, models=name).generated for name in ("general", "adapter")])
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout == "[3, 3]\n", run.stderr
