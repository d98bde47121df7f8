"""SmolLM3-3B in 4 bits beside llama.cpp, and its memory, start-up and accuracy."""

import os
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import click
import numpy as np
import psutil

from benchmarks.clients import Http
from benchmarks.hub import PROMPT, Workloads, measure_rate
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.table import Table
from playground.backends.cpu.kernels.thread_pool import ThreadPool
from playground.models.formats.source import ImportOptions
from playground.models.network_loader import NetworkLoader
from playground.models.sources import find_models
from playground.runtime import disk_cache
from tests.serving import Server

PARTS = ("speed", "start", "packing", "accuracy")
REPOSITORY, PEER_FORMATS = "HuggingFaceTB/SmolLM3-3B", ("Q4_0", "Q4_K_M")
TOKEN_COUNT, PROMPT_TOKEN_COUNT, SEQUENCE_COUNT = 32, 256, 4


def compare_with_llama_cpp(table, programs, gguf_directory, rounds):
    with closing(ThreadPool()) as pool:
        peers = {
            name: LlamaCpp(programs, gguf_directory / f"SmolLM3-3B-{name}.gguf", pool.size)
            for name in PEER_FORMATS
        }
    with Server(f"hf:{REPOSITORY}") as server:
        workloads = Workloads(server, REPOSITORY)
        options = {"prompt": PROMPT, "n": TOKEN_COUNT}
        rows = {
            "one stream": (
                1.3,
                lambda: lambda: workloads.generate(**options),
                lambda peer: peer.measure_decode(TOKEN_COUNT),
            ),
            "four sequences": (
                2,
                lambda: lambda: workloads.generate(samples=SEQUENCE_COUNT, **options),
                lambda peer: peer.measure_batch(SEQUENCE_COUNT, TOKEN_COUNT // 2),
            ),
            f"a {PROMPT_TOKEN_COUNT}-token prompt": (
                2.3,
                lambda: workloads.prepare_prefill(PROMPT_TOKEN_COUNT),
                lambda peer: peer.measure_prefill(PROMPT_TOKEN_COUNT),
            ),
        }
        workloads.generate(**options)  # This maps the weights' pages.
        for label, (target, create_workload, measure_peer) in rows.items():
            results = [
                (measure_rate(create_workload()), *map(measure_peer, peers.values()))
                for _ in range(rounds)
            ]
            rate, *peer_rates = map(statistics.median, zip(*results, strict=True))
            named_rates = zip(("ours", *peers), (rate, *peer_rates), strict=True)
            detail = ", ".join(f"{name} {value:.1f}" for name, value in named_rates)
            table.check_minimum(f"{label}, × llama.cpp", rate / max(peer_rates), target, detail)


def measure_start(table):
    with Server(f"hf:{REPOSITORY}"):
        pass  # Fills the caches.
    start = time.perf_counter()
    with Server(f"hf:{REPOSITORY}") as server:
        Http(server).generate(prompt=PROMPT, n=1)
        table.check_maximum("A later start, to the first token, s", time.perf_counter() - start, 3)
        Workloads(server, REPOSITORY).prepare_prefill(1000)()
        memory = psutil.Process(server.process.pid).memory_info().rss / 1e9
        table.check_maximum("Memory with a 1,000-token prompt, GB", memory, 2.6)


def measure_packing(table):
    """Start with compiled kernels and no packed weights."""
    with tempfile.TemporaryDirectory() as cache:
        Path(cache, "kernels").symlink_to(disk_cache.get_entry_path("kernels").parent)
        with Server(f"hf:{REPOSITORY}", env=os.environ | {"PLAYGROUND_CACHE": cache}) as server:
            Http(server).generate(prompt=PROMPT, n=1)
            seconds = sum(psutil.Process(server.process.pid).cpu_times()[:4])
    table.check_maximum("The first start, with packing, CPU seconds", seconds, 120)


def measure_accuracy(table, text):
    (source,) = find_models([f"hf:{REPOSITORY}"], ImportOptions())
    ids = np.array([source.tokenizer.encode(text)[:513]], np.int32)
    with closing(ThreadPool()) as pool:
        expected, actual = (
            NetworkLoader(precision, "cpu").load(source).compute_logprobs(pool, ids)
            for precision in ("int8", "int4")
        )
    divergence = (np.exp(expected) * (expected - actual)).sum(axis=1).mean()
    table.check_maximum("KL divergence from 8 bits, nats a token", divergence, 0.04)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--llama-cpp", "programs", type=Path, help="The directory of llama.cpp's programs.")
@click.option("--gguf", type=Path, help="The directory of SmolLM3-3B-Q4_0.gguf and -Q4_K_M.gguf.")
@click.option("--text", type=click.File(encoding="utf-8-sig"), help="A passage of a novel.")
@click.option("--rounds", default=3)
def main(parts, programs, gguf, text, rounds):
    parts, table = parts or PARTS, Table()
    if "speed" in parts and not (programs and gguf):
        raise click.UsageError("The part speed needs --llama-cpp and --gguf.")
    if "accuracy" in parts and not text:
        raise click.UsageError("The part accuracy needs --text.")
    run = {
        "speed": lambda: compare_with_llama_cpp(table, programs, gguf, rounds),
        "start": lambda: measure_start(table),
        "packing": lambda: measure_packing(table),
        "accuracy": lambda: measure_accuracy(table, text.read(10_000)),
    }
    for part in parts:
        run[part]()
    table.exit_with_status()


if __name__ == "__main__":
    main()
