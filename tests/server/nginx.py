"""A real nginx process in front of the servers under test."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest
import requests

from tests.server.websocket_client import wait_until

NGINX = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
requires_nginx = pytest.mark.skipif(
    not NGINX and not os.environ.get("CI"), reason="nginx is not installed"
)


def make_endpoint(port):
    address = f"127.0.0.1:{port}"
    return SimpleNamespace(
        address=address, url=f"http://{address}", ws_url=f"ws://{address}/predictws"
    )


@contextmanager
def run_process_group(command, **options):
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def run_nginx(directory, site):
    """Serve `site`, the body of an `http` block, with its `listen 80;` moved to a free port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        proxy = make_endpoint(probe.getsockname()[1])
    site = site.replace("listen 80;", f"listen {proxy.address};")
    modules = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    site += "".join(f"{module}_temp_path {directory};\n" for module in modules)
    config = f"daemon off; master_process off; pid {directory}/pid; events {{}} http {{\n{site}}}"
    (directory / "nginx.conf").write_text(config)

    def is_ready():
        with suppress(requests.ConnectionError):
            return requests.get(f"{proxy.url}/health").ok

    with run_process_group([NGINX, "-e", "stderr", "-c", directory / "nginx.conf"]):
        wait_until(is_ready)
        yield proxy
