"""HTTP's overhead: a short request's latency through a server, minus its latency in process."""

import functools
import os
import statistics
from contextlib import closing
from pathlib import Path

import click

import playground
from benchmarks.clients import Http, Websocket
from benchmarks.table import Table, measure_seconds
from tests.serving import Server

MODEL = "austen"
OPTIONS = {"prompt": "It was", "n": 8, "seed": 1}
# The interfaces are interleaved, since a machine's speed drifts.
BATCHES_PER_ROUND, REQUESTS_PER_BATCH = 4, 40


def _measure_latencies(interfaces, rounds):
    """Return the median latency of each of `interfaces`, in ms."""
    times = [[] for _ in interfaces]
    for _ in range(rounds * BATCHES_PER_ROUND):
        for interface, samples in zip(interfaces, times, strict=True):
            run = functools.partial(interface.generate, **OPTIONS)
            samples.extend(measure_seconds(run) * 1e3 for _ in range(REQUESTS_PER_BATCH))
    return list(map(statistics.median, times))


def measure_http_overhead(table, rounds):
    with (
        playground.load(MODEL) as loaded,
        Server(MODEL) as server,
        closing(Websocket(server)) as websocket,
    ):
        python, http, socket = _measure_latencies([loaded, Http(server), websocket], rounds)
    table.check_maximum("added by HTTP, ms", http - python, 0.5, f"{http:.2f} against {python:.2f}")
    table.record(
        "added by the websocket, ms", socket - python, f"{socket:.2f} against {python:.2f}"
    )


def compare_with_baseline(table, directory, rounds):
    """Compare this checkout's server with that in `directory`, which gets a separate cache."""
    env = os.environ | {"PYTHONPATH": str(directory), "PLAYGROUND_CACHE": str(directory / ".cache")}
    with Server(MODEL) as server, Server(MODEL, cwd=directory, env=env) as baseline:
        for name, connect in (("HTTP", Http), ("websocket", Websocket)):
            new, old = _measure_latencies([connect(server), connect(baseline)], rounds)
            detail = f"{new:.2f} ms against {old:.2f}"
            table.check_maximum(f"{name}, × the baseline's latency", new / old, 1.05, detail)


@click.command(help=__doc__)
@click.option(
    "--baseline",
    type=click.Path(exists=True, resolve_path=True, path_type=Path),
    help="A checkout of another version, to compare the latency with.",
)
@click.option("--rounds", default=5)
def main(baseline, rounds):
    table = Table()
    if baseline:
        compare_with_baseline(table, baseline, rounds)
    else:
        measure_http_overhead(table, rounds)
    table.exit_with_status()


if __name__ == "__main__":
    main()
