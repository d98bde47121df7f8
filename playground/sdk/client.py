"""A websocket client with the methods of loaded models."""

import functools
import ipaddress
import re
import socket
import threading
import weakref
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import simple_websocket

from playground.protocol import errors
from playground.protocol.events import Finished, Tokens
from playground.protocol.parsing import parse_options
from playground.protocol.replies import Generated, Listing, ModelInfo, Token
from playground.runtime import owner_token
from playground.sdk.commands import COMMANDS, find_command
from playground.sdk.interface import Interface
from playground.sdk.session import Channel

# Hints by HTTP status, since simple-websocket does not expose a rejected handshake's body.
_REJECTION_HINTS = {
    401: "It needs the right api_key.",
    403: "To admit this host name, start it with --allow-host.",
    429: "It has too many connections.",
    503: "It is stopping.",
}


class _SignedWebSocket(simple_websocket.Client):  # type: ignore[misc]
    """Without an API key, authenticates to a server on this machine as its owner."""

    def handshake(self) -> None:
        local_host, peer_host = self.sock.getsockname()[0], self.sock.getpeername()[0]
        is_local = peer_host == local_host or ipaddress.ip_address(peer_host).is_loopback
        if is_local and not self.extra_headers:
            with suppress(OSError):  # Generating needs no token.
                signature = owner_token.sign_connection(owner_token.read_token(), self.sock)
                self.extra_headers.append((owner_token.SIGNATURE_HEADER, signature))
        super().handshake()


class Client(Interface):
    """Each concurrent call uses its own connection, which is then pooled for later calls."""

    def __init__(self, url: str = "http://127.0.0.1:8000", api_key: str | None = None) -> None:
        if not re.match("(http|ws)s?://", url):
            raise errors.BadRequest(
                f"{url!r} is not a server's URL. Begin it with http:// or https://"
            )
        self._url = re.sub("^http", "ws", url).rstrip("/").removesuffix("/predictws") + "/predictws"
        self._api_key = api_key
        self._session_clients: weakref.WeakSet[Client] = weakref.WeakSet()
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._idle: list[Any] = []
        # Close idle connections on garbage collection, since their threads keep them alive.
        weakref.finalize(self, _close_connections, self._idle)

    def close(self) -> None:
        _close_connections(self._idle)
        for client in list(self._session_clients):
            client.close()

    def _open_session_channel(self) -> Channel:
        self._session_clients.add(client := _SessionClient(self._url, self._api_key))
        return Channel(client.stream_events, client.close)

    def models(self) -> list[ModelInfo]:
        (reply,) = self._send_request({"command": "models"})
        return msgspec.convert(reply, Listing).models

    def stream_events(
        self, command: str, fields: Mapping[str, Any], streaming: bool
    ) -> Generator[Tokens | Finished]:
        entry = find_command(command)
        option_fields = {name: value for name, value in fields.items() if name != "session"}
        options: Any = parse_options(entry.options, option_fields)
        tokens: list[Token] = []
        for message in self._send_request({"command": command, **fields}):
            if message["command"] == "append":
                tokens.append(msgspec.convert(message, Token))
                if streaming:
                    yield Tokens([tokens.pop()])
        if command != "generate":
            del message["command"]
            yield Finished(msgspec.convert(message, entry.reply))
            return
        # The `end` of a generation does not repeat its text, so the reply is built from the tokens.
        parts: list[list[str]] = [[] for _ in range(options.samples)]
        for token in tokens:
            parts[token.sample or 0].append(token.token)
        has_records = options.alternatives or self._has_session_alternatives(fields, tokens)
        generated = Generated.from_samples(
            options.prompt,
            list(map("".join, parts)),
            message.get("finishes", [message["finish"]]),
            message["seed"],
            message["generated"],
            tokens if has_records else None,
            message.get("truncated", False),
            message.get("ranking"),
        )
        yield Finished(generated)

    def _has_session_alternatives(self, fields: Mapping[str, Any], tokens: list[Token]) -> bool:
        """Return whether the session's options set `alternatives`, as any sampled token shows."""
        if "session" not in fields or "alternatives" in fields:
            return False
        if sampled := [token for token in tokens if token.token_id is not None]:
            return any(token.alternatives for token in sampled)
        return bool(self.call("get", {"session": fields["session"]}).options["alternatives"])

    def _send_request(self, request: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._borrow_connection() as connection:
            connection.send(msgspec.json.encode(request).decode())
            try:
                while (message := _receive_message(connection))["command"] == "append":
                    yield message
            except GeneratorExit:
                # The connection may hold sessions, so it is kept, and read to the reply's end.
                connection.send('{"command": "cancel"}')
                while _receive_message(connection)["command"] != "end":
                    pass
                return
            entry = COMMANDS.get(request["command"])
            if message["command"] == "error" and entry and entry.end_fields:
                _receive_message(connection)  # Discard the `end` message that follows the error.
        if message["command"] == "error":
            error_class = errors.get_error_class_by_code(message["code"])
            raise error_class(message["message"], message.get("param"))
        yield message

    @contextmanager
    def _borrow_connection(self) -> Iterator[Any]:
        """Yield a pooled connection. An exception closes it, which cancels the server's job."""
        connection = None
        try:
            connection = self._pop_idle_connection() or self._connect()
            yield connection
            self._idle.append(connection)
            connection = None
        except simple_websocket.ConnectionError as error:
            status = error.status_code
            is_known = status in _REJECTION_HINTS
            error_class = errors.get_error_class_by_status(status) if is_known else ConnectionError
            hint = _REJECTION_HINTS.get(status, "Is that a Playground server?")
            raise error_class(f"{self._url} refused the connection with {status}. {hint}") from None
        except simple_websocket.ConnectionClosed as error:
            raise ConnectionError(
                f"{self._url} closed the connection. {error.message or ''}"
            ) from None
        finally:
            if connection:
                _close_connections([connection])

    def _pop_idle_connection(self) -> Any:
        with suppress(IndexError):
            while not (connection := self._idle.pop()).connected:
                pass
            return connection
        return None

    def _connect(self) -> Any:
        connection = _SignedWebSocket(
            self._url,
            headers=self._headers,
            receive_bytes=1 << 16,
            # An open connection must not block interpreter exit.
            thread_class=functools.partial(threading.Thread, daemon=True),
        )
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection


class _SessionClient(Client):
    """Never reconnects, since the server binds a session to the connection that opened it."""

    _has_connected = False

    def _connect(self) -> Any:
        if self._has_connected:
            raise ConnectionError(f"The connection to {self._url} closed, which ended the session.")
        self._has_connected = True
        return super()._connect()


def _receive_message(connection: Any) -> dict[str, Any]:
    message: dict[str, Any] = msgspec.json.decode(connection.receive())
    return message


def _close_connections(connections: list[Any]) -> None:
    while connections:
        with suppress(simple_websocket.ConnectionClosed, OSError, IndexError):
            connections.pop().close()
