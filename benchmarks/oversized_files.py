"""The cost of rejecting oversized files: python -m benchmarks.oversized_files"""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import requests

from benchmarks.table import Table
from playground.protocol.limits import Limits
from tests.serving import Server
from tests.text_files.oversized import OVERSIZED_FILES, build_many_files


def measure_rejection(table, server, label, files):
    process = psutil.Process(server.process.pid)
    form = requests.Request(
        "POST",
        f"{server.url}/voices",
        server.owner_headers,
        [("files", file) for file in files],
        {"name": "oversized"},
    ).prepare()

    def sample_during_upload(read_sample):
        samples = []
        with ThreadPoolExecutor(1) as pool, requests.Session() as session:
            upload = pool.submit(session.send, form)
            while not (samples and upload.done()):
                samples.append(read_sample())
                time.sleep(0.005)
        assert upload.result().status_code == 413, upload.result().text
        return max(samples)

    start_cpu, start_rss = sum(process.cpu_times()[:2]), process.memory_info().rss
    peak_rss = sample_during_upload(lambda: process.memory_info().rss)
    cpu_seconds = sum(process.cpu_times()[:2]) - start_cpu
    # A second upload, so that the CPU time above excludes the health checks.
    health_url = f"{server.url}/health"
    max_latency = sample_during_upload(lambda: requests.get(health_url).elapsed.total_seconds())
    table.check_maximum(f"{label}: CPU to reject, s", cpu_seconds, 1, f"{len(form.body):,} bytes")
    table.check_maximum(f"{label}: added memory, MB", (peak_rss - start_rss) / 1e6, 200)
    table.check_maximum(f"{label}: slowest /health, ms", max_latency * 1e3, 250)


def measure_oversized_files(table):
    size = Limits().voice
    with tempfile.TemporaryDirectory() as directory:
        # glibc then returns freed blocks at once, so each file is measured from the same baseline.
        environment = {"PLAYGROUND_MODELS": directory, "MALLOC_MMAP_THRESHOLD_": "131072"}
        with Server("general", env=os.environ | environment) as server:
            requests.get(f"{server.url}/models").raise_for_status()  # Waits for start-up.
            for name, build_file in OVERSIZED_FILES.items():
                measure_rejection(table, server, name, [(name, build_file(size))])
            measure_rejection(table, server, "20 documents", build_many_files(size))


if __name__ == "__main__":
    measure_oversized_files(results := Table())
    results.exit_with_status()
