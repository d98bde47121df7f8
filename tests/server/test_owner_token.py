"""The storage, confidentiality and permissions of the owner's token."""

import os
import socket
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from flask import Request
from websockets.sync.server import serve

import playground
from playground.protocol.errors import Forbidden
from playground.runtime import owner_token
from playground.server.access import Access
from tests.references import CHECKPOINTS
from tests.server.nginx import requires_nginx, run_nginx
from tests.server.websocket_client import connect_websocket, wait_until

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="Needs POSIX modes and terminals.")
PLAYGROUND = [sys.executable, "-m", "playground"]


@pytest.fixture
def token_path(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAYGROUND_DATA", str(tmp_path / "data"))
    return tmp_path / "data/token"


@posix_only
def test_concurrent_creators_get_one_private_token(token_path, monkeypatch):
    barrier = threading.Barrier(4)
    # Block in `fsync` until all four threads have found no token and staged their own.
    monkeypatch.setattr(
        os, "fsync", lambda fd: stat.S_ISREG(os.fstat(fd).st_mode) and barrier.wait(20)
    )
    with ThreadPoolExecutor(4) as pool:
        tokens = set(pool.map(lambda _: owner_token.ensure_token(), range(4)))
    assert tokens == {subprocess.check_output([*PLAYGROUND, "token"], text=True).strip()}
    assert list(token_path.parent.iterdir()) == [token_path]
    assert stat.S_IMODE(token_path.stat().st_mode) == 0o600


@posix_only
@pytest.mark.parametrize(("content", "mode"), [("", 0o600), ("short", 0o600), ("a" * 48, 0o644)])
def test_malformed_or_shared_token_authorizes_nothing(token_path, caplog, content, mode):
    owner_token.ensure_token()
    token_path.write_text(content)
    token_path.chmod(mode)
    access = Access()
    assert not access.is_owner(Request.from_values(headers={"Authorization": f"Bearer {content}"}))
    assert str(token_path) in caplog.text
    assert access.token not in caplog.text + repr(access)


def test_api_key_grants_management_but_not_owner_access(token_path):
    access = Access(api_key="key")
    for secret, expected in [("key", (True, False)), (access.token, (True, True))]:
        subprotocols = f"playground, key.{secret.encode().hex()}"
        for header in [
            ("Authorization", f"Bearer {secret}"),
            ("Sec-WebSocket-Protocol", subprotocols),
        ]:
            request = Request.from_values(headers=[header])
            access.check_request(request)
            assert (access.may_manage(request), access.is_owner(request)) == expected


def test_token_is_in_printed_url_and_absent_from_log(reference_server):
    address = f"{reference_server.url}/#token={reference_server.token}"
    assert reference_server.first_line == f"Playground is at {address}\n"
    assert requests.get(f"{reference_server.url}/models", headers=reference_server.owner_headers).ok
    assert reference_server.token not in reference_server.log


@posix_only
def test_output_to_a_file_that_others_can_read_omits_the_token(token_path, tmp_path):
    (path := tmp_path / "serve.log").touch()
    path.chmod(0o644)
    command = [*PLAYGROUND, "serve", CHECKPOINTS["lstm"], "--port=0"]
    with path.open("w") as file, subprocess.Popen(command, stdout=file) as process:
        try:
            wait_until(lambda: path.read_text().endswith("\n"))
        finally:
            process.kill()
    assert "http://127.0.0.1:" in path.read_text()
    assert owner_token.read_token() not in path.read_text()


@posix_only
def test_terminal_output_includes_the_token(token_path):
    controller, terminal = os.openpty()
    command = [*PLAYGROUND, "serve", CHECKPOINTS["lstm"], "--port=0"]
    with subprocess.Popen(command, stdout=terminal) as process, os.fdopen(controller) as output:
        os.close(terminal)
        line = output.readline()
        process.kill()
    assert line.strip().endswith(f"/#token={owner_token.read_token()}")


@requires_nginx
def test_default_nginx_proxy_does_not_authorize_anonymous_requests(reference_server, tmp_path):
    location = f"location / {{ proxy_pass {reference_server.url}; proxy_http_version 1.1; }}"
    with run_nginx(tmp_path, f"access_log off; server {{ listen 80; {location} }}") as proxy:
        assert requests.get(f"{proxy.url}/predict?n=1").ok
        for method, path in [
            ("POST", "voices"),
            ("DELETE", "voices/mine"),
            ("POST", "larger-voices/download"),
        ]:
            assert requests.request(method, f"{proxy.url}/{path}").status_code == 403
        owner_headers = reference_server.owner_headers
        assert requests.delete(f"{proxy.url}/voices/mine", headers=owner_headers).status_code == 404


def test_another_listener_gets_no_usable_credential_from_the_client(reference_server):
    received_headers = {}

    def handle_connection(connection):
        received_headers.update(connection.request.headers)
        connection.recv()
        connection.send('{"command": "error", "code": "forbidden", "message": ""}')

    with serve(handle_connection, "127.0.0.1", 0) as listener:
        threading.Thread(target=listener.serve_forever).start()
        url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
        with playground.Client(url) as client, pytest.raises(Forbidden):
            client.delete_voice("mine")
    token = reference_server.token
    assert token not in str(received_headers)
    assert token.encode().hex() not in str(received_headers)
    name = owner_token.SIGNATURE_HEADER.lower()
    with connect_websocket(
        reference_server, additional_headers={name: received_headers[name]}
    ) as ws:
        assert ws.send_request("models").get("may_manage") is not True


def test_signature_is_invalid_for_a_server_that_starts_later(token_path):
    earlier = Access()
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as client,
        listener.accept()[0] as accepted,
    ):
        signature = owner_token.sign_connection(earlier.token, client)
        request = Request.from_values(
            headers={owner_token.SIGNATURE_HEADER: signature},
            environ_base={"playground.socket": accepted},
        )
        later = Access(start_ns=int(signature.partition(".")[0]) + 1)
        assert (earlier.is_owner(request), later.is_owner(request)) == (True, False)
