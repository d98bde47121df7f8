"""Tests of the simple-websocket behavior that `Transport` relies on. Run them on an upgrade."""

import socket

import gevent
import gevent.socket
import pytest
from simple_websocket import Server

from benchmarks.clients import Websocket
from playground.protocol.limits import Limits
from playground.server.websocket.transport import Transport, get_server_options

LIMITS = Limits(message=20_000)
HANDSHAKE = {
    "HTTP_CONNECTION": "Upgrade",
    "HTTP_UPGRADE": "websocket",
    "HTTP_SEC_WEBSOCKET_KEY": "AAAAAAAAAAAAAAAAAAAAAA==",
    "HTTP_SEC_WEBSOCKET_VERSION": "13",
    "HTTP_SEC_WEBSOCKET_EXTENSIONS": "permessage-deflate",
    "HTTP_SEC_WEBSOCKET_PROTOCOL": "caf\xe9, playground",
    "HTTP_ORIGIN": "https://demo.example",
    "gunicorn.socket": None,
}


@pytest.fixture
def connection():
    """The client's socket after the handshake, the transport, and the library's websocket."""
    client, accepted = gevent.socket.socketpair()
    with client, accepted, gevent.Timeout(30):
        transport = Transport(accepted, LIMITS)
        websocket = Server.accept(transport.wrap_environ(HANDSHAKE), **get_server_options(LIMITS))
        transport.attach_websocket(websocket)
        response = client.recv(1000)
        assert response.startswith(b"HTTP/1.1 101")
        assert b"Protocol: playground\r\n" in response
        assert b"deflate" not in response
        yield client, transport, websocket
        client.shutdown(socket.SHUT_WR)
        transport.disconnect()
        assert websocket.thread.successful()


def test_library_uses_the_transport_and_returns_a_plain_response(connection):
    _, transport, websocket = connection
    # In any other mode, flask-sock skips the response's close callbacks, which release quotas.
    assert (websocket.sock, websocket.mode) == (transport, "werkzeug")


def test_reading_pauses_until_buffered_messages_are_consumed(connection):
    client, transport, websocket = connection
    frame = Websocket.encode_frame(command="a" * 1000)
    client.sendall(frame * 64)
    gevent.idle()
    gevent.sleep(0.05)
    assert 0 < len(websocket.input_buffer) <= websocket.receive_bytes // len(frame)
    messages = transport.iter_messages()
    assert all(frame.endswith(next(messages)) for _ in range(64))


@pytest.mark.parametrize("text", ["a" * 60_000, "🙂" * 20_000], ids=["ascii", "four-byte"])
def test_message_size_limit_counts_bytes(connection, text):
    client, transport, websocket = connection
    client.sendall(Websocket.encode_frame(command=text))
    assert list(transport.iter_messages()) == []
    close_frame = client.recv(100)
    assert (close_frame[0], int.from_bytes(close_frame[2:4])) == (0x88, 1009)
    assert len(websocket.incoming_message) <= 2 * LIMITS.message + websocket.receive_bytes


def test_message_before_a_close_frame_is_delivered(connection):
    client, transport, _ = connection
    client.sendall(Websocket.encode_frame(command="a") + b"\x88\x80\0\0\0\0")
    assert list(transport.iter_messages()) == [b'{"command":"a"}']


def test_disconnect_ends_iteration_for_an_idle_client(connection):
    _, transport, _ = connection
    consumer = gevent.spawn(list, transport.iter_messages())
    gevent.idle()
    transport.disconnect()
    assert consumer.get() == []
