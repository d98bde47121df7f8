"""A websocket client and metric readers for tests of a real server."""

import json
import re
import time
from contextlib import contextmanager

import psutil
import requests
from websockets.sync.client import connect

UNBOUNDED_OPTIONS = {"n": 0, "bias": {"</s>": -100}}


class WebSocketClient:
    def __init__(self, socket):
        self.socket = socket

    def send(self, command, **fields):
        self.socket.send(json.dumps({"command": command, **fields}))

    def receive(self):
        return json.loads(self.socket.recv(timeout=30))

    def send_request(self, command, **fields):
        self.send(command, **fields)
        return self.receive()

    def receive_until(self, command="end"):
        messages = [self.receive()]
        while messages[-1]["command"] != command:
            messages.append(self.receive())
        return messages

    def generate_text(self, command="generate", **options):
        self.send(command, **options)
        *appends, end = self.receive_until()
        assert end["finish"] != "error", appends
        return "".join(message["token"] for message in appends)


@contextmanager
def connect_websocket(server, **options):
    with connect(server.ws_url, max_size=None, proxy=None, close_timeout=1, **options) as socket:
        yield WebSocketClient(socket)


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "Timed out waiting for the condition."
        time.sleep(0.02)


def is_idle(server):
    return psutil.Process(server.process.pid).cpu_percent(interval=0.3) < 5


def read_metric(server, name):
    return float(
        re.search(rf"^playground_{name} (.*)", requests.get(f"{server.url}/metrics").text, re.M)[1]
    )
