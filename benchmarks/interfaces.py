"""Times each feature through each interface, on a small and a large input. Worst gaps come first.

Pass the names of cases to time only those.
"""

import functools
import os
import statistics
import tempfile
from contextlib import closing

import click

import playground
from benchmarks.clients import Http, Websocket
from benchmarks.interface_cases import BASE, CASES, VOICES
from benchmarks.table import Table, measure_seconds
from playground.sdk.arguments import to_fields
from playground.sdk.commands import COMMANDS
from tests.serving import Server

MODELS = (*VOICES, f"hf:HuggingFaceTB/{BASE}")
INTERFACES = ("Python", "HTTP", "websocket", "Client", "OpenAI")
SECONDS_PER_SIZE, MIN_ROUNDS, MAX_ROUNDS = 1, 2, 30
# An interface may take this many times the sum of Python's time and `FIXED_MS` per command.
MAX_SLOWDOWN, FIXED_MS = 1.5, 1
# The largest size is this many times the one that growth is measured from.
GROWTH_FACTOR, MAX_GROWTH = 4, 6
_COMMAND_COUNTS = {"session": 7, "voice": 3}
_OPENAI_NAMES = {"n": "max_tokens", "samples": "n", "alternatives": "logprobs"}


def _run_session(call, fields):
    session = {"session": call("start", fields)["session"]}
    call("step", session | {"text": " and"})
    fork = {"session": call("fork", session)["session"]}
    call("generate", fork | {"n": 8, "seed": 1})
    call("get", fork)
    call("close", fork)
    call("close", session)


def _use_voice(call, fields):
    call("make-voice", fields | {"name": "benchmark"})
    call("generate", {"models": [[1, "benchmark"]], "n": 8, "seed": 1})
    call("delete-voice", {"name": "benchmark"})


def _call_sdk(interface, command, fields):
    return interface.call(command, to_fields(**fields))


def _call_http(http, command, fields):
    entry = COMMANDS[command]
    return http.request(entry.methods[-1], entry.route.format_map(fields), fields)


def _convert_to_openai(fields):
    request = {_OPENAI_NAMES.get(name, name): value for name, value in fields.items()}
    if models := request.pop("models", None):
        request["model"] = ",".join(f"{name}:{weight}" for weight, name in models)
    if schema := request.pop("json_schema", None):
        named = {"name": "case", "schema": schema}
        request["response_format"] = {"type": "json_schema", "json_schema": named}
    # OpenAI's defaults differ, and its `repetition_penalty` is a divisor.
    return {"temperature": 0.7, "repetition_penalty": 1 / 0.3} | request


def _create_runs(case, size, calls, http):
    """Return a function for each interface that has `case`. The first is the reference."""
    fields = case.build_fields(size)
    if case.command == "chat":
        return {"OpenAI": functools.partial(http.post, "/v1/chat/completions", **fields)}
    if script := {"session": _run_session, "voice": _use_voice}.get(case.command):
        names = [name for name in calls if (name, case.command) != ("HTTP", "session")]
        return {name: functools.partial(script, calls[name], fields) for name in names}
    runs = {name: functools.partial(call, case.command, fields) for name, call in calls.items()}
    if case.on_openai:
        request = _convert_to_openai(fields)
        runs["OpenAI"] = functools.partial(http.post, "/v1/completions", **request)
    return runs


def _measure_runs(runs):
    """Return the reference's first time, and each interface's median time after that, in ms."""
    first_seconds, *_ = map(measure_seconds, list(runs.values())[:2])  # Warms both processes.
    times = {name: [] for name in runs}
    for round_index in range(MAX_ROUNDS):
        if round_index >= MIN_ROUNDS and sum(map(sum, times.values())) > SECONDS_PER_SIZE:
            break
        for name, run in runs.items():
            times[name].append(measure_seconds(run))
    medians = {name: statistics.median_low(values) * 1e3 for name, values in times.items()}
    return first_seconds * 1e3, medians


def _measure_case(case, create_runs):
    """Print the times of `case`, and return its gaps and its growth as (ratio, label, detail)."""
    gaps = []
    for size in (case.small_size, case.large_size):
        first_ms, times = _measure_runs(create_runs(size))
        label = f"{case.name}, {size:,} {case.unit}"
        cells = (f"{times[name]:10.1f}" if name in times else " " * 10 for name in INTERFACES)
        print(f"{label:38}{first_ms:10.1f}{''.join(cells)}", flush=True)
        if "Python" in times:
            slowest = max(times, key=times.get)
            python_ms = times["Python"] + FIXED_MS * _COMMAND_COUNTS.get(case.command, 1)
            detail = f"{times[slowest]:.1f} ms against {times['Python']:.1f}"
            gaps.append((times[slowest] / python_ms, f"{label}: {slowest}", detail))
    reference = next(iter(create_runs(max(case.large_size // GROWTH_FACTOR, 1)).values()))
    small_first, small_repeat = (measure_seconds(reference) * 1e3 for _ in range(2))
    large_repeat = next(iter(times.values()))
    detail = f"first {small_first:.1f} to {first_ms:.1f} ms, then {small_repeat:.1f} to "
    growth = max(first_ms / small_first, large_repeat / small_repeat)
    return gaps, (growth, label, f"{detail}{large_repeat:.1f}")


def measure_interfaces(table, names=()):
    with (
        tempfile.TemporaryDirectory() as local_models,
        tempfile.TemporaryDirectory() as server_models,
        Server(*MODELS, env=os.environ | {"PLAYGROUND_MODELS": server_models}) as server,
        playground.Client(server.url, server.token) as client,
        closing(Websocket(server, server.token)) as websocket,
    ):
        os.environ["PLAYGROUND_MODELS"] = local_models
        with playground.load(*MODELS) as local:
            http = Http(server, server.token)
            calls = {
                "Python": functools.partial(_call_sdk, local),
                "HTTP": functools.partial(_call_http, http),
                "websocket": websocket.call,
                "Client": functools.partial(_call_sdk, client),
            }
            print(f"{'ms':38}{''.join(f'{name:>10}' for name in ('First', *INTERFACES))}")
            results = [
                _measure_case(case, functools.partial(_create_runs, case, calls=calls, http=http))
                for case in CASES
                if case.name in names or not names
            ]
    print(f"\nThe slowest interface, × (Python + {FIXED_MS} ms a command)")
    for ratio, label, detail in sorted((gap for gaps, _ in results for gap in gaps), reverse=True):
        table.check_maximum(label, ratio, MAX_SLOWDOWN, detail)
    print(f"\nThe large input, × one {GROWTH_FACTOR} times smaller")
    for ratio, label, detail in sorted((growth for _, growth in results), reverse=True):
        table.check_maximum(label, ratio, MAX_GROWTH, detail)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice([case.name for case in CASES]))
def main(names):
    measure_interfaces(table := Table(), names)
    table.exit_with_status()


if __name__ == "__main__":
    main()
