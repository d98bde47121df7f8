"""A server whose models are still loading."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import requests
from playwright.sync_api import expect, sync_playwright

import playground
from tests.browser.editor_page import find_chromium
from tests.references import CHECKPOINTS
from tests.server.nginx import make_endpoint
from tests.server.websocket_client import wait_until

# Blocks the main thread's event loop, as compiling does, until standard input closes.
BLOCKED_LOADING = """
import os, runpy
from gevent import monkey
monkey.patch_all()
from playground.sdk.local import Playground
initialize = Playground.__init__
Playground.__init__ = lambda *args, **kwargs: os.read(0, 1) or initialize(*args, **kwargs)
runpy.run_module("playground", run_name="__main__")
"""


def test_status_is_reported_during_loading_and_other_requests_wait():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = make_endpoint(port).url
    command = [
        sys.executable,
        "-c",
        BLOCKED_LOADING,
        "serve",
        CHECKPOINTS["lstm"],
        f"--port={port}",
    ]

    def is_loading_model():
        with suppress(requests.ConnectionError):
            return "lstm" in requests.get(f"{url}/health", timeout=30).json()["message"]

    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process,
        ThreadPoolExecutor() as pool,
        sync_playwright() as playwright,
        playground.Client(url) as client,
    ):
        try:
            wait_until(is_loading_model, 120)
            options = {"n": 3, "seed": 1}
            over_http = pool.submit(requests.get, f"{url}/predict", options)
            over_websocket = pool.submit(client.generate, **options)
            silent = socket.create_connection(("127.0.0.1", port), 120)
            for path in ("/", "/health"):
                response = requests.get(url + path, timeout=30)
                assert (response.status_code, response.json()["status"]) == (503, "starting")
            assert "lstm" not in requests.get(url, headers={"Host": "demo.example"}).text

            page = playwright.chromium.launch(executable_path=find_chromium(playwright)).new_page()
            page.add_init_script("window.initialHash = location.hash")
            page.goto(f"{url}/#token=abc")
            expect(page.get_by_text("Preparing lstm")).to_be_visible()
            assert not over_http.done()
            assert not over_websocket.done()

            process.stdin.close()
            assert over_http.result(120).json()["text"] == over_websocket.result(120).text
            with silent:
                silent.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
                assert silent.recv(12) == b"HTTP/1.1 200"
            expect(page).not_to_have_title("Playground is starting", timeout=30_000)
            assert page.evaluate("initialHash") == "#token=abc"
        finally:
            process.kill()
        assert b"Traceback" not in process.stderr.read()
