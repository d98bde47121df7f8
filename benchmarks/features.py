"""The targets for sessions and infill, on a short text and a long one."""

import functools
import statistics

import numpy as np

import playground
from benchmarks.clients import Http, Websocket
from benchmarks.subjects import generate_text
from benchmarks.table import measure_seconds


def _measure_median_ms(run, rounds):
    run()
    return statistics.median(measure_seconds(run) for _ in range(rounds)) * 1e3


def measure_features(table, server, directory, rounds):
    with playground.load(directory.path) as local:
        network, ids = local.registry.default_model.network, np.array([[5]], np.int32)
        batch = (local.engine.runner.pool, [network.create_cache()], ids)
        forward_ms = _measure_median_ms(lambda: network.forward(*batch, with_logits=True), 300)
        for token_count in (20, 2000):
            label, text = (
                f"{directory.name}, {token_count} tokens",
                generate_text(directory.tokenizer, token_count, 1),
            )
            _measure_sessions(table, label, server, directory, text, forward_ms)
            _measure_infill(table, label, server, directory, text, 2 * rounds)


def _measure_sessions(table, label, server, directory, text, forward_ms):
    websocket = Websocket(server)

    def send_command(command, **fields):
        return websocket.call(command, fields).get("session")

    session = send_command("start", prompt=text, models=[[1, directory.name]])
    word = next(piece for piece in directory.tokenizer.pieces[20:] if piece[0] == "▁").replace(
        "▁", " "
    )
    for input_name, fields in (("a token", {"token_id": 20}), ("text", {"text": word})):
        latency = _measure_median_ms(
            lambda fields=fields: send_command("step", session=session, **fields), 200
        )
        detail = f"{latency:.2f} ms against {forward_ms:.2f} ms"
        table.check_maximum(
            f"{label}: step with {input_name}, ms over the model", latency - forward_ms, 1, detail
        )
    fork = _measure_median_ms(
        lambda: send_command("close", session=send_command("fork", session=session)), 50
    )
    table.record(f"{label}: fork and close, ms", fork)
    websocket.close()


def _measure_infill(table, label, server, directory, text, rounds):
    fields = {"prefix": text, "suffix": " and then he said that it was time to go home."}
    infill = functools.partial(
        Http(server).post, "/infill", models=[[1, directory.name]], seed=1, **fields
    )
    one, many = (
        _measure_median_ms(functools.partial(infill, samples=count), rounds) for count in (1, 16)
    )
    detail = f"{many:.1f} ms against {one:.1f} ms"
    table.check_maximum(f"{label}: infill, 16 candidates × 1", many / one, 4, detail)
