"""The cost of a JSON schema, to its client and to others. Run it on an idle machine."""

import statistics
import threading

import click

from benchmarks.clients import Http
from benchmarks.table import Table, measure_rates, measure_seconds
from tests.serving import Server

PROMPT = "A record of one person in the story, as JSON:\n"
RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[A-Z][a-z]{2,10}$"},
        "age": {"type": "integer", "minimum": 1, "maximum": 99},
        "mood": {"enum": ["glad", "sad", "angry"]},
        "story": {"type": "string", "minLength": 100, "maxLength": 200},
    },
    "required": ["name", "age", "mood", "story"],
}
RECORDS = {"type": "array", "items": RECORD, "minItems": 50}
# For each model: the target ratio, and the number of requests per round.
MODELS = {"austen": (0.5, 20), "general-xl": (0.5, 20), "hf:HuggingFaceTB/SmolLM2-135M": (0.9, 2)}


@click.command(help=__doc__)
@click.option("--only", type=click.Choice(list(MODELS)), multiple=True)
@click.option("--rounds", default=5)
def main(only, rounds):
    table = Table()
    for source in only or MODELS:
        with Server(source) as server:
            name, (target, request_count) = source.rpartition("/")[2], MODELS[source]
            _measure_schema_rate(table, name, server, target, request_count, rounds)
            _measure_competing_rate(table, name, server, request_count, rounds)
            _measure_first_token(table, name, Http(server))
    table.exit_with_status()


def _create_workload(server, request_count, **options):
    http = Http(server)
    return lambda: sum(
        http.generate(prompt=PROMPT, seed=seed, **options) for seed in range(request_count)
    )


def _measure_schema_rate(table, name, server, target, request_count, rounds):
    """Both contenders generate 100 tokens per request, since the schema requires far more."""
    contenders = {
        "plain": _create_workload(server, request_count),
        "schema": _create_workload(server, request_count, json_schema=RECORDS),
    }
    results = measure_rates(contenders, rounds)
    detail = f"{results['schema']:.0f} against {results['plain']:.0f} tokens a second"
    table.check_minimum(
        f"{name}: under a schema, × plain", results["schema"] / results["plain"], target, detail
    )


def _measure_competing_rate(table, name, server, request_count, rounds):
    """Measure a plain client beside a saturating one. A fair share is 0.5."""
    plain = {"plain": _create_workload(server, max(request_count // 2, 1))}
    alone = measure_rates(plain, rounds)["plain"]
    stop, http = threading.Event(), Http(server)

    def send_schema_requests():
        while not stop.is_set():
            http.generate(prompt=PROMPT, json_schema=RECORDS, n=50 * request_count)

    (competitor := threading.Thread(target=send_schema_requests)).start()
    beside = measure_rates(plain, rounds)["plain"]
    stop.set()
    competitor.join()
    table.check_minimum(f"{name}: beside a schema, × alone", beside / alone, 0.4)


def _measure_first_token(table, name, http):
    """Measure the latency of one token. Each request has a new schema or word, to avoid caches."""

    def measure_median_ms(path, fields):
        latencies = [measure_seconds(lambda i=i: http.post(path, **fields(i))) for i in range(5)]
        return statistics.median(latencies) * 1e3

    single_token = {"prompt": PROMPT, "n": 1}
    chat = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 1}
    large = {f"field{i}": RECORD for i in range(150)}
    latencies = {
        "schema": measure_median_ms(
            "/predict", lambda i: single_token | {"json_schema": RECORD | {"title": str(i)}}
        ),
        "large schema": measure_median_ms(
            "/predict",
            lambda i: single_token | {"json_schema": {"properties": large, "title": str(i)}},
        ),
        "ban": measure_median_ms("/predict", lambda i: single_token | {"ban": ["word" + "s" * i]}),
        "bias": measure_median_ms("/predict", lambda i: single_token | {"bias": {"Priya": i + 1}}),
        "chat": measure_median_ms("/v1/chat/completions", lambda _: chat),
    }
    detail = ", ".join(f"{variant} {latency:.1f}" for variant, latency in latencies.items())
    table.record(
        f"{name}: first token, ms", measure_median_ms("/predict", lambda _: single_token), detail
    )


main()
