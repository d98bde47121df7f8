"""Load test: 1,000 websockets, 200 of them generating, among misbehaving clients."""

import multiprocessing
import resource
import statistics
import time
from types import SimpleNamespace

import click
import psutil

from benchmarks.clients import Http
from benchmarks.table import Table, measure_seconds
from tests.server.stress import count_resources, run_stress_test
from tests.serving import Server

MEMORY_CAP = 3 << 30  # Bytes of address space, well above the resident size.


def _poll_health(port, pid, duration):
    """Run in a separate process, so that the load's threads do not add to the latencies."""
    client, process = Http(SimpleNamespace(port=port)), psutil.Process(pid)
    latencies, rss_megabytes, deadline = [], [], time.monotonic() + duration
    while time.monotonic() < deadline:
        latencies.append(measure_seconds(lambda: client.get("/health")))
        rss_megabytes.append(process.memory_info().rss / 1e6)
        time.sleep(0.02)
    return latencies, rss_megabytes


@click.command(help=__doc__)
@click.argument("models", nargs=-1)
@click.option("--minutes", default=0.5, help="10 makes it a soak test.")
def main(models, minutes):
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    table = Table()
    with Server(*models) as server, multiprocessing.Pool(1) as pool:
        psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
        before = count_resources(server)
        polling = pool.apply_async(_poll_health, (server.port, server.process.pid, 60 * minutes))
        texts = run_stress_test(server, 60 * minutes, socket_count=1000, writer_count=200)
        latencies, rss_megabytes = polling.get()
        table.record("texts, each equal to what its seed gives alone", texts)
        detail = f"median {statistics.median(latencies) * 1e3:.1f}, of {len(latencies)}"
        table.check_maximum(
            "/health, 99th percentile, ms",
            statistics.quantiles(latencies, n=100)[98] * 1e3,
            100,
            detail,
        )
        fifths = [
            max(rss_megabytes[len(rss_megabytes) * i // 5 : len(rss_megabytes) * (i + 1) // 5])
            for i in range(5)
        ]
        detail = "peak MB by fifths: " + " ".join(f"{size:.0f}" for size in fifths)
        if minutes >= 10:  # The prefix cache takes some minutes to fill.
            table.check_maximum(
                "memory in the last fifth, × the fourth", fifths[4] / fifths[3], 1.02, detail
            )
        else:
            table.record("memory at the end, MB", fifths[4], detail)
        for name, count in count_resources(server).items():
            table.check_maximum(f"{name} left behind", count - before[name], 0)
        table.check_maximum("tracebacks in the log", server.log.count("Traceback"), 0)
    table.exit_with_status()


if __name__ == "__main__":
    main()
