"""The server's state for one HTTP request or websocket command."""

import random
import select
import socket
import time
from collections.abc import Callable

import gevent.socket
from gevent.monkey import get_original

from playground.engine.job import Interrupted

# The interval between polls for a client disconnect. A request that ends sooner is never polled.
DISCONNECT_POLL_SECONDS = 0.1


class RequestContext:
    """Per-request metadata. The fields are logged, so they must not contain the client's text."""

    def __init__(self, address: str, connection: socket.socket | None, size: int = 0) -> None:
        self.id = f"{random.getrandbits(48):012x}"
        self.address, self.connection = address, connection
        self.size = size  # Bytes in the body and query string, or in the websocket message.
        self.client = (address, id(connection))  # The `fairness_key` of this request's jobs.
        self.start_time = self._last_poll = time.monotonic()
        self.preparation_seconds = 0.0
        self.first_token_time: float | None = None
        self.token_count = 0
        # Callbacks that run after the HTTP response has been sent.
        self.cleanups: list[Callable[[], None]] = []

    def is_disconnected(self) -> bool:
        """Return whether the client has closed its socket, or False if it is too soon to poll."""
        if not self.connection or time.monotonic() - self._last_poll < DISCONNECT_POLL_SECONDS:
            return False
        if _is_closed_by_peer(self.connection):
            return True
        self._last_poll = time.monotonic()
        return False

    def check_connected(self) -> None:
        if self.is_disconnected():
            raise Interrupted("cancelled")


def resolve_proxy[Target](proxy: Target) -> Target:
    """Return the object behind a Flask proxy, which adds a microsecond per attribute access."""
    return proxy._get_current_object()  # type: ignore[attr-defined, no-any-return]


def _is_closed_by_peer(connection: socket.socket) -> bool:
    if connection.fileno() < 0:
        return True
    # Linux's POLLRDHUP reports a disconnect even with unread input.
    if hasattr(select, "POLLRDHUP"):
        poller = get_original("select", "poll")()
        poller.register(connection, select.POLLRDHUP)
        return bool(poller.poll(0))
    try:  # Avoid `select`, which fails for file descriptors above 1023.
        gevent.socket.wait_read(connection.fileno(), timeout=0.001)
        return not connection.recv(1, socket.MSG_PEEK)
    except TimeoutError:
        return False
    except OSError:
        return True
