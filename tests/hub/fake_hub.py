"""A small Hugging Face Hub on this machine, which serves one directory under any name."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WEIGHTS = "model.safetensors"


class FakeHub(ThreadingHTTPServer):
    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {file.name: file.read_bytes() for file in directory.iterdir()}
        self.revision = "1" * 40
        self.requests = []  # The method, path and Range header of each request.
        self.is_offline = self.ignores_range = self.corrupts_weights = False
        self.error_status = None
        # The offset in the weights at which a response stalls until a disconnect.
        self.stall_at = None
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path, self.headers["Range"]))
        if hub.is_offline:
            return
        if hub.error_status:
            self.send_error(hub.error_status)
        elif "/tree/" in self.path:
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": _compute_etag(data)}
                for name, data in hub.files.items()
            ]
            self._send_body(json.dumps(entries).encode())
        elif self.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in hub.files]
            self._send_body(
                json.dumps({"id": "a/b", "sha": hub.revision, "siblings": siblings}).encode()
            )
        elif (name := self.path.rpartition("/")[2]) in hub.files:
            self._send_file(name)
        else:
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", hub.revision)
            self.send_header("Content-Length", 0)
            self.end_headers()

    do_HEAD = do_GET

    def _send_file(self, name):
        hub, range_match = self.server, re.match(r"bytes=(\d+)-", self.headers["Range"] or "")
        data, start = (
            hub.files[name],
            int(range_match[1]) if range_match and not hub.ignores_range else 0,
        )
        self.send_response(206 if start else 200)
        self.send_header("ETag", f'"{_compute_etag(data)}"')
        self.send_header("X-Repo-Commit", hub.revision)
        self.send_header("Content-Length", len(data) - start)
        self.end_headers()
        if self.command == "HEAD":
            return
        end = hub.stall_at if name == WEIGHTS else None
        self.wfile.write(
            (data[::-1] if hub.corrupts_weights and name == WEIGHTS else data)[start:end]
        )
        if end:
            with suppress(OSError):
                self.rfile.read(1)

    def _send_body(self, data):
        self.send_response(200)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def _compute_etag(data):
    return hashlib.sha256(data).hexdigest()
