"""Throughput through the server or the Python API, compared with in-process peers."""

import itertools

import numpy as np

from benchmarks import peers
from benchmarks.clients import Http, Websocket, sum_concurrently
from benchmarks.subjects import generate_text
from benchmarks.table import measure_rates

STREAM_COUNT, TOKEN_COUNT = 16, 100  # The default length of a text.
_seeds = itertools.count()


def _compare_with_peers(table, label, workload, peer_workloads, rounds):
    results = measure_rates({"ours": workload, **peer_workloads}, rounds)
    detail = ", ".join(f"{name} {rate:,.0f}" for name, rate in results.items())
    table.check_minimum(
        f"{label}, × best peer", results.pop("ours") / max(results.values()), 2, detail
    )


def _send_requests(client, repeats, **options):
    return sum(client.generate(prompt="It was", **options) for _ in range(repeats))


def measure_generation(table, connect, directory, contenders, rounds):
    name, models = directory.name, [[1, directory.name]]
    clients = [connect() for _ in range(STREAM_COUNT)]

    def create_peer_workloads(streams):
        return {
            peer: lambda peer=peer: peers.generate(
                [contenders[peer]], streams, 20 if peer == "float32" else TOKEN_COUNT
            )
            for peer in contenders
        }

    def run_one_stream():
        return _send_requests(clients[0], 3, models=models)

    def run_concurrent_requests():
        return sum_concurrently(clients, lambda client: _send_requests(client, 2, models=models))

    def run_samples():
        return _send_requests(clients[0], 2, models=models, samples=STREAM_COUNT)

    _compare_with_peers(
        table, f"{name}: one stream", run_one_stream, create_peer_workloads(1), rounds
    )
    _compare_with_peers(
        table,
        f"{name}: 16 requests",
        run_concurrent_requests,
        create_peer_workloads(STREAM_COUNT),
        rounds,
    )
    _compare_with_peers(
        table, f"{name}: 16 samples", run_samples, create_peer_workloads(STREAM_COUNT), rounds
    )


def measure_prefill(table, connect, directory, contenders, rounds):
    name, models, client, tokenizer = (
        directory.name,
        [[1, directory.name]],
        connect(),
        directory.tokenizer,
    )
    prompts = [generate_text(tokenizer, 512, next(_seeds)) for _ in range(3 * (rounds + 1))]
    ids = np.array(tokenizer.encode(prompts[0]))

    def run_prefill():
        for _ in range(3):
            client.generate(prompt=prompts.pop(), n=1, models=models)
        return 3 * len(ids)

    def create_peer_prefill(peer):
        return lambda: sum(peers.read_prompt(peer, ids) for _ in range(3))

    peer_workloads = {name: create_peer_prefill(peer) for name, peer in contenders.items()}
    _compare_with_peers(
        table, f"{name}: a new 512-token prompt", run_prefill, peer_workloads, rounds
    )

    text = generate_text(tokenizer, 10_000, 0)
    long_ids = np.array(tokenizer.encode(text))
    peer_workloads = {
        peer: lambda peer=peer: peers.score(
            contenders[peer], long_ids[: 1000 if peer == "float32" else None]
        )
        for peer in contenders
    }

    def run_score():
        return client.score(text=text, models=models)

    _compare_with_peers(
        table, f"{name}: scoring 10,000 tokens", run_score, peer_workloads, min(rounds, 3)
    )


def measure_blend(table, server, peers_by_model, rounds):
    client, models = Http(server), [[1, name] for name in peers_by_model]
    model_peers = list(peers_by_model.values())
    peer_workloads = {
        peer: lambda peer=peer: peers.generate(
            [contenders[peer] for contenders in model_peers],
            1,
            20 if peer == "float32" else TOKEN_COUNT,
        )
        for peer in model_peers[0]
    }
    _compare_with_peers(
        table,
        "blend of both: one stream",
        lambda: _send_requests(client, 2, models=models),
        peer_workloads,
        rounds,
    )


def measure_overheads(table, server, directory, rounds):
    models = [[1, directory.name]]
    for count, repeats in ((1, 5), (STREAM_COUNT, 2)):
        http, sockets = ([connect(server) for _ in range(count)] for connect in (Http, Websocket))

        def create_workload(clients, repeats=repeats, **options):
            return lambda: sum_concurrently(
                clients, lambda client: _send_requests(client, repeats, models=models, **options)
            )

        contenders = {
            "plain": create_workload(http),
            "websocket": create_workload(sockets),
            "top_p=0.9": create_workload(http, top_p=0.9),
        }
        if count == 1:
            contenders["alternatives=10"] = create_workload(http, alternatives=10)
        results = measure_rates(contenders, rounds)
        plain = results.pop("plain")
        for variant, rate in results.items():
            label = f"{directory.name}: {variant}, {count} at once, × plain"
            table.check_minimum(label, rate / plain, 0.8, f"{rate:,.0f} against {plain:,.0f}")
        for websocket in sockets:
            websocket.close()
