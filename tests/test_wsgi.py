"""gunicorn workers behind nginx, configured by deploy/nginx.conf."""

import os
import signal
import socket
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import requests
from websockets.exceptions import ConnectionClosed

from tests.references import BOTH, CHECKPOINTS
from tests.server.nginx import make_endpoint, requires_nginx, run_nginx, run_process_group
from tests.server.websocket_client import connect_websocket, read_metric, wait_until

CONFIGURATION = Path(__file__).parents[1] / "deploy/nginx.conf"
MODEL = CHECKPOINTS[BOTH[0][1]]


@contextmanager
def run_gunicorn(*models):
    factory = f"playground.wsgi:create_app{('--behind-proxy', *map(str, models))!r}"
    command = [sys.executable, "-m", "gunicorn", "--worker-class", "gevent", "--timeout", "120"]
    with ExitStack() as stack:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            replica, descriptor = make_endpoint(listener.getsockname()[1]), listener.fileno()
            command += [
                "--no-control-socket",
                "--worker-connections",
                "4000",
                "--bind",
                f"fd://{descriptor}",
                factory,
            ]
            replica.process = stack.enter_context(run_process_group(command, pass_fds=[descriptor]))
        assert requests.get(f"{replica.url}/health", timeout=120).ok
        yield replica


def run_load_balancer(directory, replicas):
    site = CONFIGURATION.read_text().replace("/var/log/nginx", str(directory))
    for port, replica in zip((8001, 8002), replicas, strict=True):
        site = site.replace(f"127.0.0.1:{port};", f"{replica.address};")
    return run_nginx(directory, site)


def test_sigterm_to_gunicorn_cancels_open_generations():
    with run_gunicorn(MODEL) as replica, connect_websocket(replica) as ws:
        assert ws.send_request("generate", rate=0.01, seed=1)["command"] == "append"
        replica.process.terminate()
        assert ws.receive_until()[-1]["finish"] == "cancelled"
        assert replica.process.wait(20) == 0


@requires_nginx
def test_failover_to_another_replica_generates_the_same_text(tmp_path, fast):
    options = {"prompt": "it was secret", "n": 20, "seed": 1}
    text = fast.generate(**options, models=BOTH[:1]).text
    with (
        run_gunicorn(MODEL) as first,
        run_gunicorn(MODEL) as second,
        run_load_balancer(tmp_path, [first, second]) as proxy,
    ):
        with connect_websocket(proxy, origin=proxy.url) as ws:
            assert ws.send_request("generate", rate=0.01, **options)["command"] == "append"
            (busy,) = [replica for replica in (first, second) if read_metric(replica, "queue")]
            os.killpg(busy.process.pid, signal.SIGKILL)
            with pytest.raises(ConnectionClosed):
                ws.receive()
        with connect_websocket(proxy, origin=proxy.url) as ws:
            assert ws.generate_text(**options) == text
        assert requests.get(f"{proxy.url}/predict", params=options).json()["text"] == text
        for url in (
            proxy.url,
            *(replica.url for replica in (first, second) if replica is not busy),
        ):
            assert requests.delete(f"{url}/voices/any").status_code == 403
        wait_until(lambda: "/predict 200" in (tmp_path / "playground.log").read_text())
    assert "secret" not in (tmp_path / "playground.log").read_text()
