"""Responds to status requests while the models load, which takes a minute with an empty cache."""

import base64
import hashlib
import html
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import gevent.pool
import gevent.server
import gevent.socket
import gevent.threadpool
from flask import Flask, Response, request

from playground.protocol.errors import PlaygroundError
from playground.server.access import Access
from playground.server.http.handler import make_json_response
from playground.server.wsgi_handler import create_wsgi_server

_STATUS_REQUEST = re.compile(rb"(GET|HEAD) /(health)?[ ?]")
_TIMEOUT_SECONDS = 5
# Reload by script, which preserves `#token=`. For a URL with a fragment, a `Refresh` header may
# only scroll the page.
_SCRIPT = "setTimeout(() => location.reload(), 1000)"
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
_PAGE_POLICY = f"default-src 'none'; img-src data:; script-src 'sha256-{_SCRIPT_HASH}'"
_PAGE = """<!doctype html><html lang="en"><title>Playground is starting</title>
<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<h1>Playground is starting</h1><p>{message}<p>This page opens when the server is ready.
<script>{script}</script>"""


class StartupResponder:
    """Responds to `/` and `/health` with a 503 and `message`, and defers every other connection.

    Kernel compilation blocks the main event loop, so this runs a second loop on a native thread.
    """

    def __init__(self, access: Access) -> None:
        self.message = "Finding the models, and downloading or converting any that need it."
        # The descriptors and addresses of accepted connections, with their requests still unread.
        self.deferred: list[tuple[int, Any]] = []
        self._access = access
        self._app = Flask(__name__, static_folder=None)
        self._app.add_url_rule("/", "routes.get_page", self._make_response)
        self._app.add_url_rule("/health", "routes.get_health", self._make_response)

    def set_message(self, message: str) -> None:
        self.message = message

    @contextmanager
    def run(self, listener: socket.socket) -> Iterator[None]:
        """Accept connections on `listener` until the block exits."""
        stop_reader, stop_writer = socket.socketpair()
        thread_pool = gevent.threadpool.ThreadPool(1)
        result = thread_pool.spawn(
            self._serve_connections, listener.dup().detach(), stop_reader.fileno()
        )
        try:
            yield
        finally:
            stop_writer.close()
            result.get()
            thread_pool.kill()
            stop_reader.close()

    def _serve_connections(self, listener_fd: int, stop_fd: int) -> None:
        # A gevent socket belongs to the thread that created it, so threads pass descriptors.
        listener, greenlets = socket.socket(fileno=listener_fd), gevent.pool.Pool()
        http_server = create_wsgi_server(listener, self._app, _TIMEOUT_SECONDS)
        responding = gevent.pool.Group()

        def handle_connection(client: socket.socket, address: Any) -> None:
            with suppress(OSError):
                try:
                    is_status_request = _STATUS_REQUEST.match(client.recv(16, socket.MSG_PEEK))
                except gevent.GreenletExit:  # Startup ended before the client sent any bytes.
                    is_status_request = None
                if is_status_request:
                    responding.spawn(
                        http_server.handle, socket.socket(fileno=client.detach()), address
                    )
                else:
                    self.deferred.append((client.detach(), address))

        server = gevent.server.StreamServer(listener, handle_connection, spawn=greenlets)
        server.start()
        gevent.socket.wait_read(stop_fd)
        server.close()
        # Start pending greenlets, since killing an unstarted one would drop its connection.
        gevent.sleep(0)
        greenlets.kill()
        responding.join(timeout=1)
        responding.kill()

    def _make_response(self) -> Response:
        try:
            self._access.check_request(request)
            message = self.message
        except PlaygroundError:  # Do not disclose model names to a forbidden host or origin.
            message = "Loading the models."
        if request.path == "/" and "text/html" in request.headers.get("Accept", ""):
            response = Response(_PAGE.format(message=html.escape(message), script=_SCRIPT), 503)
            response.headers["Content-Security-Policy"] = _PAGE_POLICY
        else:
            response = make_json_response({"status": "starting", "message": message}, 503)
            self._access.add_headers(request, response)
        # Close the connection, so that the client's next request can reach the main server.
        response.headers.update(
            {"Retry-After": "1", "Cache-Control": "no-store", "Connection": "close"}
        )
        return response
