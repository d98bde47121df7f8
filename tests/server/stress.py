"""A stress test: correct and misbehaving clients on loopback, for a bounded time."""

import itertools
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil

from benchmarks.clients import Http, Websocket
from tests.server.websocket_client import read_metric, wait_until

SEED_COUNT = 16


def run_stress_test(server, seconds, socket_count, writer_count):
    """Return the number of outputs checked. Each must equal the idle server's for its seed."""
    names = [model["name"] for model in Http(server).get("/models")["models"]]

    def get_options(seed):
        models = [[1, name] for name in names[seed % len(names) :][:2]]
        return {"prompt": "It was", "n": 100, "seed": seed, "models": models}

    expected_texts = [
        Http(server).post("/predict", **get_options(seed))["text"] for seed in range(SEED_COUNT)
    ]
    fault_modes = [
        _stop_reading_replies,
        _reset_connection_mid_frame,
        _flood_commands,
        _leak_sessions,
    ] * 2
    clients = [Websocket(server) for _ in range(socket_count)]
    deadline = time.monotonic() + seconds

    def run_writer(number):
        client = clients[number]
        for request_count in itertools.count(1):
            seed, text = (number + request_count) % SEED_COUNT, ""
            client.send(command="generate", **get_options(seed))
            while (message := client.receive())["command"] == "append":
                text += message["token"]
            assert (message["command"], text) == ("end", expected_texts[seed]), message
            if time.monotonic() > deadline:
                break
        return request_count

    def run_faulty_client(inject_fault):
        while time.monotonic() < deadline:
            # The server may disconnect a faulty client at any time.
            with suppress(OSError, ValueError), closing(Websocket(server)) as client:
                client.socket.settimeout(5)
                inject_fault(client, deadline)
            time.sleep(0.05)

    with ThreadPoolExecutor(writer_count + len(fault_modes)) as pool:
        others = pool.map(run_faulty_client, fault_modes)
        text_count = sum(pool.map(run_writer, range(writer_count)))
        list(others)
    for client in clients:
        client.send(command="generate", n=1)
        assert client.receive()["command"] in ("append", "end")
        client.close()
    return text_count


def _stop_reading_replies(client, deadline):
    client.send(command="generate", n=0, samples=4, alternatives=20)
    time.sleep(min(max(deadline - time.monotonic(), 0), 40))


def _reset_connection_mid_frame(client, deadline):
    client.send(command="generate", n=0)
    client.socket.sendall(client.encode_frame(command="generate", prompt="It was " * 50)[:40])
    client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    time.sleep(0.1)


def _flood_commands(client, deadline):
    commands = [
        *({"command": "generate", "id": number, "n": 5} for number in range(50)),
        *({"command": name} for name in ("generate", "steer", "models", "nonsense", "cancel")),
    ]
    burst = b"".join(client.encode_frame(**command) for command in commands)
    for _ in range(40):
        client.socket.sendall(burst)
    time.sleep(1)


def _leak_sessions(client, deadline):
    for _ in range(10):
        client.send(command="start", prompt=f"It was {time.monotonic()} " * 20)
        client.receive()


def count_resources(server):
    """Wait until `server` has released every client, and count its greenlets and sockets."""
    names = ("connections", "queue", "memory", "sessions")
    wait_until(lambda: [read_metric(server, name) for name in names] == [1, 0, 0, 0], 90)
    time.sleep(0.5)
    connections = psutil.Process(server.process.pid).net_connections()
    return {"greenlets": read_metric(server, "greenlets"), "sockets": len(connections)}
