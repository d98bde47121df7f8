"""Request preparation is fair, counts against the limits, and stops on a disconnect."""

import json
import socket
from contextlib import ExitStack, closing

import gevent
import pytest
import requests

from benchmarks.clients import Websocket
from benchmarks.fairness import create_costly_fill
from playground.runtime.threads import NativeQueue
from playground.server.preparation import MAX_WORKERS_PER_ADDRESS, PreparationScheduler
from playground.server.request_context import RequestContext
from tests.server.websocket_client import connect_websocket, read_metric, wait_until

FLOOD_SIZE = 10


def send_http_request(server, path, fields):
    body = json.dumps(fields).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(head.encode() + body)
    return connection


def send_http_fill(server, request_index):
    return send_http_request(server, "/fill", create_costly_fill(request_index))


def send_websocket_fills(server, request_index):
    """Send three `fill` commands, so that some are still unread when the client disconnects."""
    websocket = Websocket(server)
    for _ in range(3):
        websocket.send(command="fill", **create_costly_fill(request_index))
    return websocket


@pytest.mark.parametrize(
    ("send", "route", "cancelled"),
    [(send_http_fill, "/fill", "503"), (send_websocket_fills, "fill", "interrupted")],
)
def test_expensive_preparation_yields_to_other_requests_and_stops_on_disconnect(
    server, send, route, cancelled
):
    def get_outcomes():
        lines = map(str.split, server.log[log_start:].splitlines())
        return [words[words.index(route) + 1] for words in lines if route in words]

    log_start = len(server.log)
    with ExitStack() as stack:
        for request_index in range(FLOOD_SIZE):
            stack.enter_context(closing(send(server, request_index)))
        wait_until(lambda: read_metric(server, "queue") == FLOOD_SIZE)
        assert read_metric(server, "memory") > 0
        for path, fields in [
            ("/predict", {"ban": ["teacup"], "n": 1}),
            ("/tokenize", {"text": "It was a dark night. " * 1500}),
            ("/v1/completions", {"logit_bias": {"300": 1}, "max_tokens": 1}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
        ]:
            assert requests.post(server.url + path, json=fields).ok
        with connect_websocket(server) as websocket:
            assert websocket.generate_text(regex="[a-z]{3}", seed=1)
        assert get_outcomes() == []
    wait_until(lambda: len(get_outcomes()) >= FLOOD_SIZE)
    wait_until(lambda: read_metric(server, "queue") == read_metric(server, "memory") == 0)
    assert set(get_outcomes()) == {cancelled}


def test_other_addresses_and_cheaper_requests_get_a_worker_first():
    scheduler, releases, started = PreparationScheduler(), NativeQueue(), []

    def submit_step(name, address, size=0, used_seconds=0):
        context = RequestContext(address, None, size)
        context.preparation_seconds = used_seconds
        step = gevent.spawn(
            scheduler.run_step, context, lambda: (started.append(name), releases.get())
        )
        gevent.sleep(0)
        return step

    def wait_for_starts(count):
        with gevent.Timeout(20):
            while len(started) < count:
                gevent.sleep(0.001)

    steps = [submit_step("running", "192.0.2.1") for _ in range(MAX_WORKERS_PER_ADDRESS)]
    wait_for_starts(len(steps))
    steps.append(submit_step("large", "192.0.2.1", size=8_000_000))
    steps.append(submit_step("resumed", "192.0.2.1", used_seconds=40))
    steps.append(submit_step("small", "192.0.2.1"))
    try:
        for count in range(MAX_WORKERS_PER_ADDRESS + 1, len(steps) + 1):
            releases.put(None)
            wait_for_starts(count)
        steps.append(submit_step("other address", "192.0.2.2", size=8_000_000))
        # The second address gets a worker while the first still holds its workers.
        wait_for_starts(len(steps))
    finally:
        for _ in steps:
            releases.put(None)
    gevent.joinall(steps, raise_error=True)
    assert started[MAX_WORKERS_PER_ADDRESS:] == ["small", "resumed", "large", "other address"]
