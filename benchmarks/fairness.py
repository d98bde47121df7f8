"""A fast stream's rate and longest gap, and a request's latency, beside other clients' load."""

import time
from pathlib import Path

import click

from benchmarks.clients import Http, Websocket
from benchmarks.table import Table
from tests.serving import Server

STORY = Path(__file__).with_name("story.txt").read_text("utf-8")
UNBOUNDED_GENERATE = {
    "command": "generate",
    "prompt": "It was",
    "n": 0,
    "seed": 1,
    "allow": "[a-z ,.]",
}


def list_background_loads(large_name):
    on_large = {"models": [[1, large_name]]}
    return {
        "a large model's stream": [UNBOUNDED_GENERATE | on_large],
        "a blend by bytes": [
            UNBOUNDED_GENERATE | {"models": [[1, large_name], [1, "austen"]], "allow": None}
        ],
        "64 samples": [UNBOUNDED_GENERATE | {"samples": 64, "stop": "\0"}],
        "a paced stream": [UNBOUNDED_GENERATE | {"rate": 20}],
        "8 samples that cross a window": [
            UNBOUNDED_GENERATE | on_large | {"prompt": STORY, "samples": 8}
        ],
        "a long score": [{"command": "score", "text": STORY[::-1] * 5} | on_large],
        "three long prompts": [
            UNBOUNDED_GENERATE | on_large | {"prompt": STORY[start:]} for start in (100, 200, 300)
        ],
        "a million characters for a session": [
            {"command": "start"},
            {"command": "step", "session": "s1", "text": (STORY * 200)[:990_000]},
        ],
    }


def measure_stream(server, messages, seconds):
    """Return a stream's tokens per second and longest gap, while a client sends `messages`."""
    fast, other = Websocket(server), Websocket(server)
    fast.send(**UNBOUNDED_GENERATE)
    fast.receive()
    for message in messages:
        other.send(**message)
    other.discard_replies()
    timestamps = [time.perf_counter()]
    while timestamps[-1] < timestamps[0] + seconds:
        assert fast.receive()["command"] == "append"
        timestamps.append(time.perf_counter())
    fast.close()
    other.close()
    time.sleep(0.3)  # Let the server detect the disconnects.
    return len(timestamps) / seconds, max(
        map(float.__sub__, timestamps[1:], timestamps, strict=False)
    )


def create_costly_fill(request_index):
    """Return a `fill` whose 256 slots each need a pattern table that no other request shares."""
    slots = {f"s{i}": {"allow": f"[a-zé]|x{{{request_index}}}y{{{i}}}", "n": 1} for i in range(256)}
    return {"template": " ".join(f"${{{name}}}" for name in slots), "slots": slots}


def measure_latency_beside_fills(server, **options):
    """Return the seconds that one `generate` takes while ten costly fills are being prepared."""
    senders = [Websocket(server) for _ in range(10)]
    for request_index, sender in enumerate(senders):
        sender.send(command="fill", **create_costly_fill(request_index))
    time.sleep(0.5)
    start = time.perf_counter()
    Http(server).generate(n=1, **options)
    seconds = time.perf_counter() - start
    for sender in senders:
        sender.close()
    return seconds


@click.command(help=__doc__)
@click.option("--seconds", default=3.0, show_default=True)
@click.option("--large", default="hf:HuggingFaceTB/SmolLM2-135M", help="The large MODEL.")
def main(seconds, large):
    table = Table()
    with Server("austen", large, "--max-length", 1024) as server:
        for label, messages in list_background_loads(Path(large).name).items():
            baseline_rate, _ = measure_stream(server, [], seconds / 3)
            rate, gap = measure_stream(server, messages, seconds)
            table.check_minimum(
                f"beside {label}, × alone",
                rate / baseline_rate,
                0.35,
                f"alone {baseline_rate:,.0f}",
            )
            table.check_maximum(f"beside {label}, longest gap in ms", gap * 1e3, 100)
        requests = {"a ban": {"ban": ["teacup"]}, "a long prompt": {"prompt": STORY + " " * 20_000}}
        for label, options in requests.items():
            Http(server).generate(n=1, **options)  # Caches the prompt's state.
            latency = measure_latency_beside_fills(server, **options)
            table.check_maximum(
                f"{label} beside ten costly fills, latency in ms", latency * 1e3, 1000
            )
    table.exit_with_status()


if __name__ == "__main__":
    main()
