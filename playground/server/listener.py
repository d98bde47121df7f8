"""Creates listening sockets, and serves the app with gevent until SIGINT or SIGTERM."""

import errno
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import gevent
import gevent.event
import gevent.pool
from flask import Flask

from playground.protocol.errors import PlaygroundError
from playground.server.service import Service
from playground.server.wsgi_handler import create_wsgi_server

DEFAULT_PORT = 8000
_BACKLOG = 2048


@contextmanager
def listen_tcp(host: str, port: int | None) -> Iterator[tuple[socket.socket, str]]:
    """Yield a listening socket and its URL. If `port` is None, try the ports from 8000 up."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    candidates = list(range(DEFAULT_PORT, DEFAULT_PORT + 20)) if port is None else [port]
    while True:
        try:
            listener = socket.create_server((host, candidates[0]), family=family, backlog=_BACKLOG)
            break
        except OSError as error:
            failed_port = candidates.pop(0)
            if error.errno != errno.EADDRINUSE or not candidates:
                reason = (
                    os.strerror(error.errno) if error.errno and error.errno > 0 else "No such host"
                )
                raise PlaygroundError(
                    f"Cannot listen on {host} port {failed_port}: {reason}. "
                    "Choose another --port or --host."
                ) from None
    with listener:
        # Accepted sockets inherit TCP_NODELAY. Otherwise, Nagle's algorithm delays a reply's second
        # frame by 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        yield listener, f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def listen_unix(path: Path) -> Iterator[tuple[socket.socket, str]]:
    if sys.platform == "win32":
        raise PlaygroundError("--socket needs Unix sockets, which Python lacks on Windows.")
    with socket.socket(socket.AF_UNIX) as listener:
        # Create the socket file with mode 0600, so that other users can never connect.
        mask = os.umask(0o177)
        try:
            _remove_stale_socket(path)
            listener.bind(str(path))
        except OSError as error:
            raise PlaygroundError(f"Cannot listen on {path}: {error.strerror or error}.") from None
        finally:
            os.umask(mask)
        listener.listen(_BACKLOG)
        created = path.lstat()
        try:
            yield listener, f"unix:{path}"
        finally:
            with suppress(FileNotFoundError):
                current = path.lstat()
                is_same_inode = os.path.samestat(created, current)
                if is_same_inode and current.st_mtime_ns == created.st_mtime_ns:
                    path.unlink()


def _remove_stale_socket(path: Path) -> None:
    if path.is_symlink() or (path.exists() and not path.is_socket()):
        raise PlaygroundError(f"Cannot listen on {path}: it exists and is not a socket.")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(2)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError, FileNotFoundError:
            path.unlink(missing_ok=True)
            return
    raise PlaygroundError(f"Cannot listen on {path}: another server is using it.")


def serve(
    app: Flask,
    service: Service,
    listener: socket.socket,
    deferred: list[tuple[int, Any]],
    on_ready: Callable[[], None],
) -> None:
    """Serve `listener`, and the `deferred` connections that were accepted during startup."""
    server = create_wsgi_server(listener, app, service.limits.stall)
    stopping = gevent.event.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        gevent.signal_handler(signal_number, stopping.set)
    server.start()
    for descriptor, address in deferred:
        server.do_handle(socket.socket(fileno=descriptor), address)
    on_ready()
    stopping.wait()
    server.close()
    service.drain()
    server.stop(timeout=0.3)
    service.monitor.flush()
