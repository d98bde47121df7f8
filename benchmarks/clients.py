"""Clients with low CPU overhead, since they share the machine with the server under test."""

import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec


def _connect(server):
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection, connection.makefile("rb", 1 << 16)


def _format_headers(token):
    return "Host: localhost\r\n" + (f"Authorization: Bearer {token}\r\n" if token else "")


def _read_headers(file):
    return b"".join(iter(lambda: file.readline().lstrip(b"\r\n"), b""))


class Http:
    def __init__(self, server, token=None):
        self._socket, self._file = _connect(server)
        self._headers = _format_headers(token)

    def get(self, path):
        return self.request("GET", path)

    def post(self, path, **fields):
        return self.request("POST", path, fields)

    def request(self, method, path, fields=None):
        body = msgspec.json.encode(fields) if method == "POST" else b""
        head = f"{method} {path} HTTP/1.1\r\n{self._headers}Content-Length: {len(body)}\r\n\r\n"
        self._socket.sendall(head.encode() + body)
        size = re.search(rb"Content-Length: (\d+)", _read_headers(self._file))[1]
        reply = msgspec.json.decode(self._file.read(int(size)))
        assert "error" not in reply, reply
        return reply

    def generate(self, **options):
        return self.post("/predict", **options)["generated"]

    def score(self, **options):
        return len(self.post("/score", **options)["tokens"])


class InProcess:
    def __init__(self, playground):
        self._playground = playground

    def generate(self, **options):
        return self._playground.generate(**options).generated

    def score(self, **options):
        return len(self._playground.score(**options).tokens)


class Websocket:
    """Decodes every frame's JSON, as any client must."""

    def __init__(self, server, token=None):
        self.socket, self._file = _connect(server)
        self.socket.sendall(
            f"GET /predictws HTTP/1.1\r\n{_format_headers(token)}Connection: Upgrade\r\n"
            "Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
            "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n".encode()
        )
        assert b" 101 " in _read_headers(self._file)

    @staticmethod
    def encode_frame(**message):
        data = msgspec.json.encode(message)
        if len(data) < 126:
            size = bytes([0x80 | len(data)])
        else:
            size = (
                b"\xfe" + len(data).to_bytes(2)
                if len(data) < 1 << 16
                else b"\xff" + len(data).to_bytes(8)
            )
        return b"\x81" + size + bytes(4) + data  # A zero mask leaves `data` unchanged.

    def send(self, **message):
        self.socket.sendall(self.encode_frame(**message))

    def receive(self):
        _, size = self._file.read(2)
        if size >= 126:
            size = int.from_bytes(self._file.read(2 if size == 126 else 8))
        return msgspec.json.decode(self._file.read(size))

    def call(self, command, fields):
        """Return the last message of the reply to `command`."""
        self.send(command=command, **fields)
        while (message := self.receive())["command"] == "append":
            pass
        assert message["command"] in (command, "end"), message
        return message

    def generate(self, **options):
        return self.call("generate", options)["generated"]

    def discard_replies(self):
        def drain():
            with suppress(OSError):
                while self.socket.recv(1 << 20):
                    pass

        threading.Thread(target=drain, daemon=True).start()

    def close(self):
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self._file.close()
        self.socket.close()


_pool = ThreadPoolExecutor(16)


def sum_concurrently(clients, work):
    return sum(_pool.map(work, clients))
