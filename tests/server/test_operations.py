"""The API key, logging, shutdown, and file errors."""

import os
import re
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from websockets.exceptions import ConnectionClosedOK, InvalidStatus

import playground
from benchmarks.clients import Websocket
from playground.protocol.errors import Unauthorized
from playground.runtime import paths
from tests.references import CHECKPOINTS
from tests.server.websocket_client import (
    UNBOUNDED_OPTIONS,
    connect_websocket,
    read_metric,
    wait_until,
)
from tests.serving import Server

KEY = "s3cret key/é"


@pytest.fixture(scope="module")
def keyed_server():
    with Server(CHECKPOINTS["lstm"], env=os.environ | {"PLAYGROUND_API_KEY": KEY}) as server:
        yield server


@pytest.mark.parametrize(
    "path", ["models", "predict", "metrics", "openapi.json", "v1/models", "no"]
)
def test_api_key_is_required_on_every_route(keyed_server, path):
    def get_status(key):
        headers = {"Authorization": f"Bearer {key}".encode()} if key else {}
        return requests.get(f"{keyed_server.url}/{path}", headers=headers).status_code

    assert [get_status(key) for key in (None, KEY[:-1], KEY)] == [
        401,
        401,
        404 if path == "no" else 200,
    ]


def test_health_and_page_routes_require_no_api_key(keyed_server):
    for path in ("health", "", "static/index.html"):
        assert requests.get(f"{keyed_server.url}/{path}").ok


def test_api_key_is_required_on_the_websocket(keyed_server):
    with pytest.raises(InvalidStatus, match="401"), connect_websocket(keyed_server):
        pass
    with pytest.raises(Unauthorized):
        playground.Client(keyed_server.url, "wrong").models()
    with playground.Client(keyed_server.url, KEY) as client:
        assert client.models()
    with connect_websocket(
        keyed_server, subprotocols=["playground", f"key.{KEY.encode().hex()}"]
    ) as ws:
        assert ws.generate_text(n=3, seed=1)


def test_log_has_a_line_per_request_without_client_text(keyed_server):
    headers = {"Authorization": f"Bearer {KEY}".encode()}
    reply = requests.get(
        f"{keyed_server.url}/predict?prompt=private&seed=1&id=private", headers=headers
    )
    requests.get(f"{keyed_server.url}/predict/private", headers=headers)
    with socket.create_connection(("127.0.0.1", keyed_server.port)) as broken:
        broken.sendall(b"GET /predict?prompt=private words HTTP/1.1\r\n\r\n")
        assert b"400" in broken.recv(100)
    with connect_websocket(
        keyed_server, subprotocols=["playground", f"key.{KEY.encode().hex()}"]
    ) as ws:
        ws.send_request("private")
        ws.generate_text(prompt="private", n=4, seed=1)
    wait_until(lambda: re.search(r"generate length tokens=4 total=\S+ first=", keyed_server.log))
    assert f"id={reply.headers['X-Request-Id']} /predict 200 tokens=" in keyed_server.log
    for secret in ("private", "s3cret", KEY.encode().hex(), reply.json()["prediction"][:20]):
        assert secret not in keyed_server.log


def test_metrics_count_tokens(reference_server):
    before = read_metric(reference_server, "generated_tokens_total")
    requests.get(f"{reference_server.url}/predict?n=7&samples=2&seed=1")
    assert read_metric(reference_server, "generated_tokens_total") >= before + 14


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_shutdown_cancels_open_generations(signal_number):
    with (
        Server(CHECKPOINTS["lstm_austen"]) as server,
        connect_websocket(server) as ws,
        ThreadPoolExecutor() as pool,
    ):
        # `queue` also counts a request in preparation, which a stopping server refuses. So each
        # request must have started before the signal.
        http = pool.submit(
            requests.post, f"{server.url}/predict", json={"rate": 20, **UNBOUNDED_OPTIONS}
        )
        wait_until(lambda: read_metric(server, "queue") == 1)
        non_reader = Websocket(server)
        non_reader.send(command="generate", alternatives=100, **UNBOUNDED_OPTIONS)
        for index in range(3):
            ws.send("generate", id=index, rate=20, **UNBOUNDED_OPTIONS)
            while ws.receive()["id"] != index:
                pass
        wait_until(lambda: read_metric(server, "queue") == 5)
        server.process.send_signal(signal_number)
        assert [ws.receive_until()[-1]["finish"] for _ in range(3)] == ["cancelled"] * 3
        with pytest.raises(ConnectionClosedOK, match="going away"):
            ws.receive()
        assert http.result().json()["finish"] == "cancelled"
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log
        non_reader.close()


def get_model_names(server):
    return [model["name"] for model in requests.get(f"{server.url}/models").json()["models"]]


def test_corrupt_models_are_logged_and_skipped(tmp_path):
    for name, file in [("good", None), ("cut", "weights.safetensors"), ("mute", "tokenizer.model")]:
        shutil.copytree(paths.BUNDLED_MODELS / "austen", tmp_path / name)
        if file:
            os.truncate(tmp_path / name / file, 1000)
    with Server(tmp_path) as server:
        assert get_model_names(server) == ["good"]
        assert re.findall(r"Skipping (\w+)", server.log) == ["cut", "mute"]
