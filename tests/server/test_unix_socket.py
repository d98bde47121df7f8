import json
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from websockets.sync.client import unix_connect

from tests.references import CHECKPOINTS
from tests.server.websocket_client import WebSocketClient
from tests.serving import Server

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="No Unix sockets.")


@pytest.fixture
def path():
    with (
        tempfile.TemporaryDirectory() as directory
    ):  # `tmp_path` can exceed the length limit of a Unix socket path.
        yield Path(directory, "s")


def get_startup_error(path):
    command = [sys.executable, "-m", "playground", "serve", "--socket", path]
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stderr


def test_stale_socket_is_replaced_and_removed_on_exit(path):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    with Server(CHECKPOINTS["lstm"], "--socket", path, port=None) as server:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert "another server is using it" in get_startup_error(path)
        curl = ["curl", "-s", "--unix-socket", path, "http://localhost/predict?seed=1"]
        with unix_connect(str(path), "ws://localhost/predictws") as ws:
            assert (
                WebSocketClient(ws).generate_text(seed=1)
                == json.loads(subprocess.check_output(curl))["text"]
            )
            assert "may_manage" not in WebSocketClient(ws).send_request("models")
        server.process.terminate()
        assert server.process.wait(20) == 0
    assert not path.exists()


def test_regular_file_is_never_replaced(path):
    path.write_text("notes")
    assert "is not a socket" in get_startup_error(path)
    assert path.read_text() == "notes"
