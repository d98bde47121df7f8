import psutil
import pytest
import requests
from websockets.exceptions import InvalidStatus

from tests.references import CHECKPOINTS
from tests.server.websocket_client import connect_websocket
from tests.serving import Server

OTHER_ORIGIN = "https://demo.example"


def test_default_host_is_loopback(reference_server):
    sockets = psutil.Process(reference_server.process.pid).net_connections()
    assert [connection.laddr.ip for connection in sockets if connection.status == "LISTEN"] == [
        "127.0.0.1"
    ]


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"Origin": OTHER_ORIGIN}, "--allow-origin"),
        ({"Origin": "null"}, "--allow-origin"),
        ({"Origin": "http://127.0.0.1:1"}, "--allow-origin"),
        ({"Host": "demo.example"}, "--allow-host"),
        (
            {"Host": "localhost.demo.example", "Origin": "http://localhost.demo.example"},
            "--allow-host",
        ),
        ({"Host": "demo.example", "X-Forwarded-Host": "localhost"}, "--allow-host"),
        ({"Host": "bad host"}, "--allow-host"),
    ],
)
def test_unlisted_host_or_origin_is_forbidden_and_names_the_flag(reference_server, headers, flag):
    reply = requests.get(f"{reference_server.url}/models", headers=headers)
    assert reply.status_code == 403
    assert flag in reply.json()["error"]["message"]
    assert "Access-Control-Allow-Origin" not in reply.headers


def test_cross_origin_websocket_is_forbidden(reference_server):
    with (
        pytest.raises(InvalidStatus, match="403"),
        connect_websocket(reference_server, origin=OTHER_ORIGIN),
    ):
        pass
    with connect_websocket(reference_server, origin=reference_server.url) as same_origin:
        assert same_origin.generate_text(n=3, seed=1)


@pytest.mark.parametrize("allowed", ["*", OTHER_ORIGIN])
def test_allow_flags_enable_host_and_cors(allowed):
    flags = ["--allow-origin", allowed, "--allow-host", "demo.example"]
    with Server(CHECKPOINTS["lstm"], *flags) as server:
        headers = {"Origin": OTHER_ORIGIN, "Host": "Demo.example:8000"}
        reply = requests.get(f"{server.url}/predict?n=1", headers=headers)
        assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (200, allowed)
        preflight_headers = {"Access-Control-Request-Headers": "content-type"}
        preflight = requests.options(f"{server.url}/predict", headers=headers | preflight_headers)
        assert preflight.headers["Access-Control-Allow-Headers"] == "content-type"
        other = requests.get(f"{server.url}/models", headers={"Origin": "https://other.example"})
        assert other.ok == (allowed == "*")
        with connect_websocket(server, origin=OTHER_ORIGIN) as cross_origin:
            assert cross_origin.generate_text(n=3, seed=1)
