"""SmolLM2 beside llama.cpp, its adapters, blends by bytes, and drafts. Name parts to run some."""

import functools
import itertools
import statistics
import time
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import click
import psutil

import playground
from benchmarks.clients import Http, sum_concurrently
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.table import Table, measure_rates
from playground.backends.cpu.kernels.thread_pool import ThreadPool
from playground.models.formats.source import ImportOptions
from playground.models.sources import find_models
from tests.serving import Server

PARTS = ("135M", "360M", "voices", "accuracy", "bytes", "drafts")
SMOL, LARGER = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M"
SMALL = "distilbert/distilgpt2"
VOICES = [f"{name}-135m" for name in ("austen", "shakespeare", "holmes", "scripture", "fairytale")]
PROMPT, TOKEN_COUNT, STREAM_COUNT = "It was a dark and stormy night, and", 128, 16
# Minimum ratios to llama.cpp's rates, for SmolLM2-135M.
TARGETS = {"one stream": 2, "after 1,024 tokens": 2, "16 streams": 3, "a 512-token prompt": 3}


class Workloads:
    """llama.cpp's benchmark workloads, through HTTP. Each `run_` method returns a token count."""

    def __init__(self, server, repository):
        self._server = server
        self._tokenizer = find_models([f"hf:{repository}"], ImportOptions())[0].tokenizer
        self._prompt_counter = itertools.count()
        self._long_prompt = self._create_text(1024)

    def generate(self, **options):
        """Use a new connection, since the server closes an idle one while the peer runs."""
        return Http(self._server).generate(**options)

    def run_one_stream(self):
        return self.generate(prompt=PROMPT, n=TOKEN_COUNT)

    def run_after_long_prompt(self):
        """Generate after a 1,024-token prompt, which the first call leaves in the prefix cache."""
        return self.generate(prompt=self._long_prompt, n=TOKEN_COUNT)

    def run_concurrent_streams(self):
        return sum_concurrently(range(STREAM_COUNT), lambda _: self.run_one_stream())

    def prepare_prefill(self, token_count=512):
        """Return a function that prefills `token_count` uncached tokens."""
        prompt = self._create_text(token_count)
        return lambda: token_count * self.generate(prompt=prompt, n=1)

    def _create_text(self, token_count):
        text = f"{next(self._prompt_counter)} " + " ".join(topics["types"][:9000].split())
        _, spans = self._tokenizer.encode_with_offsets(text)
        return text[: spans[token_count - 1][1]]


def measure_rate(work):
    start = time.perf_counter()
    return work() / (time.perf_counter() - start)


def compare_with_llama_cpp(table, repository, programs, gguf_directory, rounds):
    name = repository.split("/")[1]
    with closing(ThreadPool()) as pool:
        peer = LlamaCpp(programs, gguf_directory / f"{name}-Q8_0.gguf", pool.size)
    with Server(f"hf:{repository}") as server:
        workloads = Workloads(server, repository)
        pairs = [
            (lambda: workloads.run_one_stream, lambda: peer.measure_decode(TOKEN_COUNT)),
            (
                lambda: workloads.run_after_long_prompt,
                lambda: peer.measure_decode(TOKEN_COUNT, depth=1024),
            ),
            (
                lambda: workloads.run_concurrent_streams,
                lambda: peer.measure_batch(STREAM_COUNT, TOKEN_COUNT),
            ),
            (workloads.prepare_prefill, lambda: peer.measure_prefill(512)),
        ]
        for (label, target), (create_workload, measure_peer) in zip(
            TARGETS.items(), pairs, strict=True
        ):
            for _ in range(2):  # The first requests after a start are slower.
                create_workload()()
            results = [(measure_rate(create_workload()), measure_peer()) for _ in range(rounds)]
            our_rate, peer_rate = map(statistics.median, zip(*results, strict=True))
            row = f"{name}, {label}, × llama.cpp", our_rate / peer_rate
            detail = f"ours {our_rate:.0f}, llama.cpp {peer_rate:.0f}"
            if repository == SMOL:
                table.check_minimum(*row, target, detail)
            else:
                table.record(*row, detail)


def measure_voices(table, rounds):
    with Server(f"hf:{SMOL}", *VOICES):
        pass  # Fills the caches.
    start = time.perf_counter()
    with Server(f"hf:{SMOL}", *VOICES) as server:
        client = Http(server)
        client.generate(prompt=PROMPT, n=1, models=[[1, VOICES[0]]])
        table.check_maximum("135M and five voices: second start, s", time.perf_counter() - start, 3)
        generate = functools.partial(client.generate, prompt=PROMPT, n=TOKEN_COUNT)
        blends = {count: [[1, name] for name in VOICES[:count]] for count in (1, 4, 5)}
        contenders = {
            count: functools.partial(generate, models=blend) for count, blend in blends.items()
        }
        results = measure_rates(contenders, rounds)
        detail = ", ".join(f"{count}: {value:.0f}" for count, value in results.items())
        table.check_minimum("A blend of four adapters, × one", results[4] / results[1], 0.6, detail)
        generate(models=blends[5], prompt=topics["types"][:2000])
        Workloads(server, SMOL).run_concurrent_streams()
        memory = psutil.Process(server.process.pid).memory_info().rss / 1e6
        table.check_maximum("135M and five voices: memory after all that, MB", memory, 600)


def measure_accuracy(table, text):
    for repository in (SMOL, SMALL):
        with playground.load(f"hf:{repository}", precision="float32") as exact:
            expected = exact.score(text).perplexity
        with playground.load(f"hf:{repository}") as fast:
            change = abs(fast.score(text).perplexity / expected - 1)
        table.check_maximum(
            f"{repository.split('/')[1]}: change of perplexity, %", 100 * change, 0.5
        )


def measure_byte_ensemble(table, text, rounds):
    with playground.load(f"hf:{SMALL}", "shakespeare") as loaded:
        both = "distilgpt2,shakespeare"
        alone = {name: loaded.score(text, models=name).bits_per_byte for name in both.split(",")}
        mixed, detail = loaded.score(text, models=both).bits_per_byte, f"alone: {alone}"
        table.check_maximum(
            "distilgpt2 + shakespeare: bits per byte", mixed, min(alone.values()), detail
        )
        results = measure_rates(
            {both: lambda: len(loaded.generate(text[:400], models=both).text)}, rounds
        )
        table.check_minimum("distilgpt2 + shakespeare: characters a second", results[both], 60)


def measure_drafts(table, rounds):
    for target, draft in [(f"hf:{LARGER}", f"hf:{SMOL}"), ("general", "general-xl")]:
        with Server(target) as alone, Server(target, "--draft", draft) as drafted:
            for temp in (0, 0.7):
                options = {"prompt": PROMPT, "n": TOKEN_COUNT, "temp": temp, "seed": 1}
                contenders = {
                    server: functools.partial(Http(server).generate, **options)
                    for server in (alone, drafted)
                }
                results = measure_rates(contenders, rounds)
                label = f"{Path(target).name} drafted by {Path(draft).name}, temp {temp}, × alone"
                table.check_minimum(
                    label, results[drafted] / results[alone], 0.95, f"alone {results[alone]:.0f}"
                )


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option(
    "--llama-cpp",
    "programs",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The directory with llama-bench and llama-batched-bench.",
)
@click.option(
    "--gguf",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The directory with SmolLM2-135M-Q8_0.gguf and SmolLM2-360M-Q8_0.gguf.",
)
@click.option(
    "--text", type=click.File(encoding="utf-8-sig"), help="Verse to score, if you have any."
)
@click.option("--rounds", default=3)
def main(parts, programs, gguf, text, rounds):
    parts = parts or PARTS
    if {"135M", "360M"} & {*parts} and not (programs and gguf):
        raise click.UsageError("The parts 135M and 360M need --llama-cpp and --gguf.")
    table, passage = Table(), text.read(20_000) if text else topics["types"][:6000]
    run = {
        "135M": lambda: compare_with_llama_cpp(table, SMOL, programs, gguf, rounds),
        "360M": lambda: compare_with_llama_cpp(table, LARGER, programs, gguf, rounds),
        "voices": lambda: measure_voices(table, rounds),
        "accuracy": lambda: measure_accuracy(table, passage),
        "bytes": lambda: measure_byte_ensemble(table, passage, rounds),
        "drafts": lambda: measure_drafts(table, rounds),
    }
    for part in parts:
        run[part]()
    table.exit_with_status()


if __name__ == "__main__":
    main()
