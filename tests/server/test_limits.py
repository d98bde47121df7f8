import json
import socket
from contextlib import ExitStack

import pytest
import requests
from websockets.exceptions import ConnectionClosed, InvalidStatus

from benchmarks.clients import Websocket
from playground.engine.job import Job
from playground.engine.scheduler import sort_jobs_round_robin
from tests.references import BOTH, CHECKPOINTS
from tests.server.websocket_client import (
    UNBOUNDED_OPTIONS,
    connect_websocket,
    read_metric,
    wait_until,
)
from tests.serving import Server

LIMITS = {"message": 20_000, "prompt": 5000, "requests": 3, "stall": 2, "client_queue": 5}
LIMITS |= {"queue": 8, "client_connections": 5, "client_memory": 30_000_000}


@pytest.fixture(scope="module")
def limited_server():
    flags = [f"--limit={name}={value}" for name, value in LIMITS.items()]
    with Server(CHECKPOINTS["txl_holmes"], "--behind-proxy", *flags) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(autouse=True)
def leak_check(limited_server):
    yield
    # The one connection is the request for /metrics.
    names = ("queue", "memory", "sessions", "connections")
    wait_until(lambda: [read_metric(limited_server, name) for name in names] == [0, 0, 0, 1])


def test_models_route_lists_the_limits(limited_server):
    assert requests.get(f"{limited_server.url}/models").json()["limits"].items() >= LIMITS.items()


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("message", {"prompt": "a" * 20_000}),
        ("depth", {"bias": json.loads("[" * 70 + "]" * 70)}),
        ("prompt", {"prompt": "a" * 5001}),
        ("n", {"n": 200_001}),
        ("samples", {"samples": 65}),
        ("tokens", {"n": 100_000, "samples": 11}),
        ("alternatives", {"alternatives": 101}),
        ("stops", {"stop": ["a"] * 65}),
        ("stop_length", {"stop": "a" * 1001}),
        ("pattern", {"allow": "a" * 1001}),
        ("client_memory", {"samples": 64, "alternatives": 5}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limit_error_names_the_limit(limited_server, name, fields):
    reply = requests.post(f"{limited_server.url}/predict", json=fields)
    assert reply.status_code == 413
    assert f"limit {name!r}" in reply.json()["error"]["message"]
    with connect_websocket(limited_server) as ws:
        assert f"limit {name!r}" in ws.send_request("generate", **fields)["message"]
        assert ws.receive()["finish"] == "error"


def test_oversized_bodies_and_messages_are_rejected(limited_server):
    url = f"{limited_server.url}/predict"
    assert requests.post(url, data=iter([b"prompt=" + b"a" * 30_000])).status_code == 413
    assert requests.post(url, data=b'{"a":' + b"[" * 10_000).status_code == 413
    with connect_websocket(limited_server) as ws:
        ws.socket.send("a" * 50_000)
        with pytest.raises(ConnectionClosed, match="1009"):
            ws.receive()


def test_queue_limits_apply_per_connection_address_and_server(limited_server):
    def get_status(address):
        reply = requests.get(
            f"{limited_server.url}/predict?n=1", headers={"X-Forwarded-For": address}
        )
        assert reply.ok or reply.headers["Retry-After"]
        return reply.status_code

    def start_requests(address, count):
        ws = stack.enter_context(
            connect_websocket(limited_server, additional_headers={"X-Forwarded-For": address})
        )
        for number in range(count):
            assert ws.send_request("generate", id=number, rate=0.001, seed=1)["command"] == "append"
        return ws

    with ExitStack() as stack:
        assert "'requests'" in start_requests("192.0.2.1", 3).send_request("generate")["message"]
        # Past half of a queue, only a connection's first request is accepted.
        assert (
            "'client_queue'"
            in start_requests("192.0.2.1", 1).send_request("generate", id="more")["message"]
        )
        assert get_status("192.0.2.1") == 200
        start_requests("192.0.2.1", 1)
        assert (get_status("192.0.2.1"), get_status("192.0.2.2")) == (429, 200)
        for _ in range(3):
            start_requests("192.0.2.2", 1)
        assert get_status("192.0.2.3") == 429
        assert requests.get(f"{limited_server.url}/health").ok


def test_model_added_by_steering_counts_against_memory():
    def start_generation(ws):
        ws.send_request("generate", id=1, models=BOTH[:1], rate=0.01, n=2, seed=1, alternatives=1)
        return read_metric(server, "memory")

    checkpoints = [CHECKPOINTS[name] for _, name in BOTH]
    with Server(*checkpoints) as server, connect_websocket(server) as ws:
        single_model_bytes = start_generation(ws)
        ws.send("steer", id=1, models=BOTH)
        wait_until(lambda: read_metric(server, "memory") > single_model_bytes)
        ws.send("cancel")
        wait_until(lambda: read_metric(server, "memory") == 0)
    with (
        Server(*checkpoints, f"--limit=memory={single_model_bytes + 1000:.0f}") as server,
        connect_websocket(server) as ws,
    ):
        start_generation(ws)
        assert "limit 'memory'" in ws.send_request("steer", id=1, models=BOTH)["message"]
        assert read_metric(server, "memory") == single_model_bytes
        ws.send("steer", id=1, rate=None)
        assert list(ws.receive_until()[0]["members"]) == [BOTH[0][1]]


def test_connections_are_limited(limited_server):
    with ExitStack() as stack:
        for _ in range(5):
            stack.enter_context(connect_websocket(limited_server))
        with pytest.raises(InvalidStatus, match="429"), connect_websocket(limited_server):
            pass


def test_non_reading_clients_are_disconnected(limited_server):
    non_reader = Websocket(limited_server)
    non_reader.send(command="generate", alternatives=100, **UNBOUNDED_OPTIONS)
    assert non_reader.receive()["command"] == "append"
    body = b'{"max_tokens": 200000, "stream": true, "logit_bias": {"2": -100}}'
    with socket.create_connection(("127.0.0.1", limited_server.port)) as http:
        head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        http.sendall(head % len(body) + body)
        assert http.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: read_metric(limited_server, "connections") == 1, seconds=60)
    non_reader.close()


def test_stream_ends_with_an_error_when_its_text_exceeds_memory():
    with (
        Server(CHECKPOINTS["lstm_austen"], "--limit=memory=1000000") as server,
        connect_websocket(server) as ws,
    ):
        ws.send("generate", seed=1, n=20_000, bias=UNBOUNDED_OPTIONS["bias"])
        *appends, error, end = ws.receive_until()
        assert 100 < len(appends) < 20_000, error
        assert ("limit 'memory'" in error["message"], end["finish"]) == (True, "error")
        assert read_metric(server, "memory") == 0


def test_buffered_records_count_against_memory(limited_server):
    reply = requests.post(
        f"{limited_server.url}/predict", json={"alternatives": 100, **UNBOUNDED_OPTIONS}
    )
    assert "limit 'client_memory'" in reply.json()["error"]["message"]


def test_incomplete_request_times_out_but_idle_websocket_does_not(limited_server):
    with (
        connect_websocket(limited_server) as idle,
        socket.create_connection(("127.0.0.1", limited_server.port), 20) as slow,
    ):
        slow.sendall(b"GET /predict")
        assert slow.recv(100) == b""
        assert idle.generate_text(n=3, seed=1)


def test_scheduling_is_round_robin_by_address_and_connection():
    clients = [("a", 1)] * 3 + [("a", 2), ("b", 3), ("b", 3)]
    jobs = [Job(None, lambda _: None, print, fairness_key=client) for client in clients]
    order = [job.fairness_key for job in sort_jobs_round_robin(jobs)]
    assert order == [("a", 1), ("b", 3), ("a", 2), ("b", 3), ("a", 1), ("a", 1)]


def test_unread_messages_are_discarded_on_disconnect(limited_server):
    client, before = Websocket(limited_server), limited_server.log.count(" tokenize ")
    client.socket.sendall(client.encode_frame(command="tokenize", text="a") * 2000)
    client.close()
    wait_until(lambda: read_metric(limited_server, "connections") == 1)
    assert limited_server.log.count(" tokenize ") - before < 500
