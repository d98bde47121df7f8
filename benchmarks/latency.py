"""Latency, start-up time, memory, and scaling with the length of the text."""

import os
import statistics
import tempfile
import threading
import time

import psutil

from benchmarks.clients import Http, Websocket, sum_concurrently
from benchmarks.subjects import generate_text
from benchmarks.table import measure_rates, measure_seconds
from tests.serving import Server


def measure_prefix_cache(table, server, directory, rounds):
    client, models = Http(server), [[1, directory.name]]

    def measure_first_token(prompt):
        return measure_seconds(lambda: client.generate(prompt=prompt, n=1, models=models))

    cold, continued, edited = [], [], []
    for seed in range(rounds):
        text = generate_text(directory.tokenizer, 2000, f"cache {seed}")
        cold.append(measure_first_token(text))
        continued.append(measure_first_token(text + " and then he said that it was"))
        words = text.split(" ")
        edited.append(measure_first_token(" ".join([*words[:-10], "never", *words[-9:]])))
    cold = statistics.median(cold)
    for variant, latencies in (("continued", continued), ("edited 10 words from the end", edited)):
        latency = statistics.median(latencies)
        label = f"{directory.name}: 2,000 tokens {variant}, × sooner"
        table.check_minimum(
            label, cold / latency, 20, f"{latency * 1e3:.1f} ms against {cold * 1e3:.0f} ms"
        )


def measure_long_history(table, server, directory, rounds):
    client, models = Websocket(server), [[1, directory.name]]

    def measure_rate_after(prompt_length):
        """Return tokens per second after a prompt of `prompt_length` tokens, without prefill."""
        prompt = generate_text(directory.tokenizer, prompt_length, "history")
        samples = []
        for _ in range(rounds):
            client.send(command="generate", prompt=prompt, n=1000, models=models)
            client.receive()
            start, token_count = time.perf_counter(), 0
            while client.receive()["command"] == "append":
                token_count += 1
            samples.append(token_count / (time.perf_counter() - start))
        return statistics.median(samples)

    long, short = measure_rate_after(100_000), measure_rate_after(100)
    label = f"{directory.name}: rate after 100,000 tokens, × after 100"
    table.check_minimum(label, long / short, 0.8, f"{long:,.0f} against {short:,.0f}")
    client.close()


def measure_interference(table, server, directory):
    client, models = Websocket(server), [[1, directory.name]]
    text = generate_text(directory.tokenizer, 20_000, "interference")
    prefill_thread = threading.Thread(
        target=lambda: Http(server).generate(prompt=text, n=1, models=models)
    )
    client.send(
        command="generate", n=0, rate=200, models=models, bias=_create_end_token_bias(directory)
    )
    client.receive()
    prefill_thread.start()
    gaps = []
    while prefill_thread.is_alive():
        gaps.append(measure_seconds(client.receive))
    client.close()
    table.check_maximum(
        f"{directory.name}: longest gap beside a long prompt, ms", max(gaps) * 1e3, 50
    )


def _create_end_token_bias(directory):
    return {directory.tokenizer.pieces[token]: -100 for token in directory.tokenizer.end_ids}


def measure_idle_cpu(table, server):
    process = psutil.Process(server.process.pid)
    time.sleep(0.5)
    before = sum(process.cpu_times()[:2])
    time.sleep(2)
    table.check_maximum("idle: CPU seconds in 2 s", sum(process.cpu_times()[:2]) - before, 0.01)


def measure_startup(table, name, source):
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PLAYGROUND_CACHE": cache}
        for start, limit in (("first", 30), ("second", 2)):
            start_time = time.perf_counter()
            with Server(source, "--cache-size", 0, env=environment) as server:
                Http(server).generate(n=1)
                latency = time.perf_counter() - start_time
                table.check_maximum(f"{name}: {start} start to the first token, s", latency, limit)
                assert ("Compiling" in server.log) == (start == "first"), server.log
                label = f"{name}: memory with 16 streams, {start} start, MB"
                table.check_maximum(label, _measure_peak_megabytes(server), 400)


def _measure_peak_megabytes(server):
    clients, process = [Http(server) for _ in range(16)], psutil.Process(server.process.pid)
    load = threading.Thread(
        target=sum_concurrently, args=(clients, lambda client: client.generate(n=400))
    )
    load.start()
    peak_bytes = 0
    while load.is_alive():
        peak_bytes = max(peak_bytes, process.memory_info().rss)
        time.sleep(0.02)
    return peak_bytes / 1e6


def measure_avx2(table, server, directory, rounds):
    """Compile for Haswell, so that the server runs the kernels of an AVX2 laptop."""
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    with Server(directory.path, env=os.environ | target) as avx2_server:
        for samples in (1, 16):
            contenders = {
                "AVX2": lambda n=samples: Http(avx2_server).generate(samples=n),
                "own": lambda n=samples: Http(server).generate(
                    samples=n, models=[[1, directory.name]]
                ),
            }
            results = measure_rates(contenders, rounds)
            detail = f"{results['AVX2']:,.0f} against {results['own']:,.0f}"
            label = f"{directory.name}: AVX2 form, {samples} at once, × this CPU's own"
            table.record(label, results["AVX2"] / results["own"], detail)
