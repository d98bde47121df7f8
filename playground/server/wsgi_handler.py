"""gevent's WSGI server and connection handler, with a timeout and no logging of requests."""

import functools
import re
import socket
from contextlib import suppress
from http.client import HTTPException
from types import SimpleNamespace
from typing import Any, BinaryIO

import gevent
import gevent.pool
from flask import Flask
from gevent import pywsgi

# Matches a header line, or the blank line that ends the headers (RFC 9112, section 5).
_HEADER_LINE = re.compile(rb"([\w!#$%&'*+.^`|~-]+:[^\r\n\0]*)?\r?\n")
_SMALL_BODY_BYTES = 1 << 16


class WsgiHandler(pywsgi.WSGIHandler):  # type: ignore[misc]
    headers_sent: bool

    def __init__(self, client: socket.socket, *arguments: Any, timeout: float) -> None:
        super().__init__(client, *arguments)
        client.settimeout(timeout)

    def handle(self) -> None:
        with suppress(OSError):
            super().handle()

    def MessageClass(self, file: BinaryIO, *arguments: Any) -> Any:
        """Parse the headers, rejecting malformed lines that a proxy might parse differently."""

        def read_valid_line(size: int) -> bytes:
            if not _HEADER_LINE.fullmatch(line := file.readline(size)):
                raise ValueError("Invalid header line.")  # gevent responds with a 400.
            return line

        try:
            return super().MessageClass(SimpleNamespace(readline=read_valid_line), *arguments)
        # gevent prints a traceback for any exception other than ValueError.
        except HTTPException as error:
            raise ValueError(error) from None

    def get_environ(self) -> dict[str, Any]:
        environ: dict[str, Any] = super().get_environ()
        environ["playground.socket"] = self.socket
        return environ

    def write(self, data: bytes) -> None:
        """Send the headers and a small body in one `sendall`, which saves the client a wakeup."""
        if self.headers_sent or not self.provided_content_length or len(data) > _SMALL_BODY_BYTES:
            super().write(data)
            return
        self.headers_sent = True
        self.finalize_headers()
        lines = [b"HTTP/1.1 " + self.status, *map(b": ".join, self.response_headers), b"", data]
        response = b"\r\n".join(lines)
        self.response_length += len(response)
        self.socket.sendall(response)

    def log_request(self) -> None:
        """Disable gevent's access log, whose query strings may contain prompts."""

    def handle_error(self, error_type: type, error: Exception, traceback: Any) -> None:
        self.close_connection = True
        if not isinstance(error, OSError | gevent.GreenletExit):  # A disconnect is not an error.
            super().handle_error(error_type, error, traceback)


def create_wsgi_server(listener: socket.socket, app: Flask, timeout: float) -> pywsgi.WSGIServer:
    pywsgi.MAX_REQUEST_LINE = 1 << 18  # A query string may hold a prompt.
    return pywsgi.WSGIServer(
        listener,
        app,
        spawn=gevent.pool.Pool(),
        log=None,
        error_log=None,  # gevent's error log quotes the request line, which may contain a prompt.
        handler_class=functools.partial(WsgiHandler, timeout=timeout),
        # Avoids gevent's reverse DNS lookup, which can take seconds.
        environ={"SERVER_NAME": "localhost"},
    )
