"""An adapter between simple-websocket and the client's socket.

simple-websocket buffers unbounded incoming messages, blocks on a client that does not read,
decompresses a message before checking its size, and closes the socket with unread input. Passing it
a `Transport` as its socket prevents all four. test_transport.py checks the library behavior that
this module relies on.
"""

import functools
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import gevent
import gevent.event
from simple_websocket import ConnectionClosed, Server
from wsproto.frame_protocol import CloseReason

from playground.protocol.limits import Limits
from playground.server.access import SUBPROTOCOL
from playground.server.websocket.frame_writer import FrameWriter

# Sec-WebSocket-Extensions is omitted to decline compression, and Origin because `Access` checks it.
_HANDSHAKE_KEYS = (
    *("HTTP_CONNECTION", "HTTP_UPGRADE"),
    *("HTTP_SEC_WEBSOCKET_KEY", "HTTP_SEC_WEBSOCKET_VERSION", "HTTP_SEC_WEBSOCKET_PROTOCOL"),
)
_READ_BYTES = 1 << 14
# The time to wait for the client's FIN. Closing a socket with unread input sends a TCP RST, which
# can make the client discard the Close frame.
_LINGER_SECONDS = 1


def get_server_options(limits: Limits) -> dict[str, Any]:
    """Return flask-sock's `SOCK_SERVER_OPTIONS`."""
    return {
        "subprotocols": [SUBPROTOCOL],
        "receive_bytes": _READ_BYTES,
        # Read messages of up to twice `limits.message`, so that they get an error naming the limit.
        "max_message_size": 2 * limits.message,
        # `Greenlet.start` does not yield, so `attach_websocket` runs before the first `recv`.
        "thread_class": lambda target: gevent.Greenlet(target),
        "event_class": gevent.event.Event,
    }


class Transport:
    """A socket adapter, whose `recv`, `sendall` and `close` methods simple-websocket calls."""

    def __init__(self, client: socket.socket, limits: Limits) -> None:
        self._socket, self._limits = client, limits
        self._is_open = True
        self._message_consumed = gevent.event.Event()

    @functools.cached_property
    def writer(self) -> FrameWriter:
        """The `FrameWriter`, created lazily since a rejected handshake gets an HTTP response."""
        return FrameWriter(self._socket, self._limits, self._abort_connection)

    def wrap_environ(self, environ: dict[str, Any]) -> dict[str, Any]:
        """Return the WSGI environment from which simple-websocket accepts the handshake."""
        wrapped = {key: value for key, value in environ.items() if not key.startswith("HTTP_")}
        for key in _HANDSHAKE_KEYS:
            if key in environ:
                wrapped[key] = environ[key].encode("ascii", "replace").decode()
        return wrapped | {"HTTP_HOST": "localhost", "werkzeug.socket": self}

    def attach_websocket(self, websocket: Server) -> None:
        self._websocket = websocket
        self._socket.settimeout(None)  # A websocket has no idle timeout.
        _enable_keepalive(self._socket, self._limits.stall)

    def iter_messages(self) -> Iterator[bytes]:
        """Yield messages until the connection closes. After an abort, discard buffered messages."""
        with suppress(ConnectionClosed):
            while (message := self._websocket.receive()) is not None and self._is_open:
                self._message_consumed.set()
                yield message.encode() if isinstance(message, str) else message
                if self._websocket.input_buffer:
                    # Yield to the event loop, so that other clients are not starved.
                    gevent.sleep(0)

    def disconnect(self, code: int = CloseReason.NORMAL_CLOSURE, reason: str | None = None) -> None:
        """Send the queued frames and a Close frame, and then shut down TCP."""
        with suppress(ConnectionClosed):
            self._websocket.close(code, reason)
        self._stop_reading()
        self.writer.close()
        self._websocket.thread.join(_LINGER_SECONDS)
        self._abort_connection()
        self._websocket.thread.join()
        # Free the partial message now, since `_websocket` is in a reference cycle.
        self._websocket.incoming_message = None

    def recv(self, size: int) -> bytes:
        """Read after `input_buffer` is empty, so that TCP flow control applies backpressure."""
        websocket = self._websocket
        # Check the size in bytes, since simple-websocket counts a text message's characters.
        if len(websocket.incoming_message or b"") > websocket.max_message_size:
            websocket.close(CloseReason.MESSAGE_TOO_BIG, "Message is too big")
            return b""
        gevent.sleep(0)
        while self._is_open and websocket.input_buffer:
            self._message_consumed.clear()
            self._message_consumed.wait()
        data = self._socket.recv(size)
        return data if self._is_open else b""

    def sendall(self, data: bytes) -> None:
        self.writer.send_frames(data)

    def close(self) -> None:
        """Discard input until EOF. simple-websocket's reader greenlet calls this when it exits."""
        self.writer.finish_writing()
        with suppress(OSError):
            while self._socket.recv(_READ_BYTES):
                gevent.sleep(0)

    def _abort_connection(self) -> None:
        """Shut down the socket immediately. The WSGI server closes it when the route returns."""
        self._stop_reading()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _stop_reading(self) -> None:
        self._is_open = False
        self._message_consumed.set()


def _enable_keepalive(client: socket.socket, idle_seconds: int) -> None:
    """Enable TCP keepalive, since many clients reply to websocket pings only while reading."""
    with suppress(OSError):  # A Unix socket rejects the TCP options, and needs no keepalive.
        client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        timings = {"TCP_KEEPIDLE": idle_seconds, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6}
        for name, value in timings.items():
            if hasattr(socket, name):
                client.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
