"""A real `playground serve` process for tests and benchmarks."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path


class Server:
    def __init__(self, *arguments, cwd=None, env=None, port=0, program=None):
        self.command = [*(program or [sys.executable, "-m", "playground"]), "serve"]
        self.command += map(str, arguments)
        self.cwd, self.env, self.port = cwd, env, port

    def __enter__(self):
        self._log = tempfile.TemporaryFile()
        # The default PLAYGROUND_DATA, so that tests never use the user's data directory.
        self._default_data = tempfile.TemporaryDirectory()
        self.env = {"PLAYGROUND_DATA": self._default_data.name, **(self.env or os.environ)}
        self.start()
        return self

    def __exit__(self, _, error, __):
        if error:
            other_lines = [line for line in self.log.splitlines() if " id=" not in line][-40:]
            error.add_note("\n".join([f"The server's status: {self.process.poll()}", *other_lines]))
        self.kill()
        self._log.close()
        self._default_data.cleanup()

    def start(self):
        """Start the process. After `kill`, reuse the same port."""
        port = [] if self.port is None else ["--port", str(self.port)]
        self.process = subprocess.Popen(
            self.command + port,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            cwd=self.cwd,
            env=self.env,
        )
        self.first_line = self.process.stdout.readline()
        assert self.first_line, f"The server did not start:\n{self.log}"
        if match := re.search(r"http://\S+:(\d+)", self.first_line):
            self.url, self.port = match[0], int(match[1])
            self.ws_url = self.url.replace("http", "ws") + "/predictws"

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    @property
    def token(self):
        return Path(self.env["PLAYGROUND_DATA"], "token").read_text().strip()

    @property
    def owner_headers(self):
        return {"Authorization": f"Bearer {self.token}"}

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read().decode(errors="replace")
