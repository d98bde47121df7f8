"""Downloading the bundled adapters' base through a running server, from a Hub on this machine."""

import itertools
import json
import os
import shutil
import sys

import pytest
import requests

from playground.models.hub import BUNDLED_BASE as BASE
from playground.models.hub import CHAT_TEMPLATE
from playground.runtime import paths
from tests.hub import tiny
from tests.hub.fake_hub import WEIGHTS, FakeHub
from tests.server.http.test_voices import TEXT, create_voice, get_bases
from tests.server.websocket_client import connect_websocket, wait_until
from tests.serving import Server

CHAT_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ["one-135m", "two-135m"]
WITH_OTHER_BUNDLED_MODELS = """
import os, pathlib, runpy
from playground.runtime import paths
paths.BUNDLED_MODELS = pathlib.Path(os.environ["BUNDLED"])
runpy.run_module("playground", run_name="__main__")
"""


@pytest.fixture(scope="module")
def bundled(llama, tmp_path_factory):
    directory = tmp_path_factory.mktemp("bundled")
    shutil.copytree(paths.BUNDLED_MODELS / "general", directory / "general")
    for seed, name in enumerate(NAMES):
        tiny.save_adapter(directory / name, llama, seed)
        file = directory / name / "adapter_config.json"
        config = json.loads(file.read_text()) | {"base_model_name_or_path": BASE}
        file.write_text(json.dumps(config))
    return directory


@pytest.fixture
def hub(llama):
    with FakeHub(llama) as running:
        running.files[CHAT_TEMPLATE] = b"{% for m in messages %}{{ m.content }}{% endfor %}"
        yield running


@pytest.fixture
def serve(hub, bundled, tmp_path):
    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf")}
    environment |= {"BUNDLED": str(bundled), "PLAYGROUND_MODELS": str(tmp_path / "models")}
    for name in ("PLAYGROUND_ADAPTERS", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
        environment.pop(name, None)
    program = [sys.executable, "-c", WITH_OTHER_BUNDLED_MODELS]
    return lambda *arguments: Server(*arguments, env=environment, program=program)


def get_status(server, **fields):
    return requests.get(f"{server.url}/larger-voices", fields, headers=server.owner_headers).json()


def request_download(server, method="POST", **options):
    options.setdefault("headers", server.owner_headers)
    return requests.request(method, f"{server.url}/larger-voices/download", **options)


def download_and_wait(server, **fields):
    assert request_download(server, json=fields).ok
    wait_until(lambda: get_status(server, **fields)["state"] in ("ready", "failed"), seconds=120)
    return get_status(server, **fields)


def stall_and_cancel_download(server, hub, byte):
    hub.stall_at = byte
    earlier = itertools.takewhile(lambda name: name != WEIGHTS, hub.files)
    expected = byte + sum(len(hub.files[name]) for name in earlier)
    request_download(server)
    wait_until(lambda: get_status(server)["received_bytes"] == expected)
    assert request_download(server).json()["state"] == "downloading"
    assert requests.get(f"{server.url}/predict?n=1").ok
    cancelled = request_download(server, "DELETE").json()
    assert (cancelled["state"], cancelled["received_bytes"]) == ("missing", expected)
    hub.stall_at = None
    return expected


def list_requested_ranges(hub):
    return [
        byte_range
        for method, path, byte_range in hub.requests
        if method == "GET" and WEIGHTS in path
    ]


def test_download_resumes_after_restart_and_loads_dependent_voices(serve, hub, tmp_path):
    waiting = tmp_path / "models/waiting"
    waiting.mkdir(parents=True)
    (waiting / "text.txt").write_text(TEXT, "utf-8")
    (waiting / "instant.json").write_text(json.dumps({"format": 1, "base": NAMES[0]}))
    with serve() as server:
        first = get_status(server)
        assert (first["state"], first["voices"], first["received_bytes"]) == ("missing", NAMES, 0)
        assert list(get_bases(server)) == ["general"]
        assert create_voice(server, "early", base=NAMES[0]).status_code == 404
        assert request_download(server, headers={}).status_code == 403
        assert request_download(server, json={"model": "other/model"}).status_code == 400
        assert hub.requests == []

        received = stall_and_cancel_download(server, hub, 1000)
        server.kill()
        server.start()
        assert get_status(server)["received_bytes"] == received
        last = download_and_wait(server)
        assert (last["state"], last["error"]) == ("ready", None)
        assert last["received_bytes"] == last["total_bytes"] == sum(map(len, hub.files.values()))
        assert list_requested_ranges(hub) == [None, "bytes=1000-"]
        fetched = [
            path for method, path, _ in hub.requests if method == "GET" and "resolve" in path
        ]
        assert len(fetched) == len(hub.files) + 1
        wait_until(lambda: list(get_bases(server)) == ["general", *NAMES, "waiting"])
        assert requests.get(f"{server.url}/predict/waiting?n=3").ok
        assert request_download(server).json()["state"] == "ready"


def test_failed_download_reports_cause_and_can_be_retried(serve, hub):
    with serve("general") as server:
        hub.is_offline = True
        assert "Check that you are online" in download_and_wait(server)["error"]
        hub.is_offline, hub.error_status = False, 403
        error = download_and_wait(server)["error"]
        assert "access was refused. A proxy or firewall" in error
        assert "None" not in error
        hub.error_status, hub.corrupts_weights = None, True
        assert "damaged" in download_and_wait(server)["error"]
        hub.corrupts_weights, hub.ignores_range = False, True
        stall_and_cancel_download(server, hub, 500)
        assert download_and_wait(server)["state"] == "ready"
        assert list(get_bases(server)) == ["general", *NAMES]
        assert "Traceback" not in server.log

        with connect_websocket(server) as client:
            client.send_request("models")
        requests.get(f"{server.url}/predict?n=2")
        wait_until(lambda: "tokens=2" in server.log)
        assert " /larger-voices/download 200" in server.log
        assert " /larger-voices 200" not in server.log
        assert " models ok" not in server.log


def test_installed_base_is_the_default_after_a_restart(serve, hub, llama, tmp_path):
    def get_listing():
        return requests.get(f"{server.url}/models").json()

    cached = tmp_path / "hf/hub/models--someone--other"
    shutil.copytree(llama, cached / "snapshots" / hub.revision)
    for name in (CHAT_TEMPLATE, "tokenizer_config.json"):
        (cached / "snapshots" / hub.revision / name).write_bytes(hub.files[name])
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(hub.revision)
    with serve() as server:
        large, _, small, _, other = bases = get_status(server)["bases"]
        assert [base["name"] for base in bases if base["recommended"]] == ["SmolLM3-3B"]
        assert large["total_bytes"] > 6e9 > large["memory_bytes"] > small["memory_bytes"]
        assert 0 < 5 * large["tokens_per_second"] < small["tokens_per_second"]
        assert (other["base"], other["total_bytes"]) == ("someone/other", 0)
        refused = request_download(server, json={"base": "someone/unlisted"})
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "base")
        assert (hub.requests, get_listing()["default_base"]) == ([], None)

        assert download_and_wait(server, base="someone/other")["state"] == "ready"
        assert (hub.requests, get_listing()["default_base"]) == ([], "other")

        hub.stall_at = 1000
        request_download(server, json={"base": CHAT_BASE})
        wait_until(lambda: list_requested_ranges(hub))
        assert "Cancel that first" in request_download(server, json={"base": large["base"]}).text
        assert request_download(server, "DELETE", json={"base": CHAT_BASE}).ok
        hub.stall_at = None
        assert download_and_wait(server, base=CHAT_BASE)["state"] == "ready"
        assert get_listing()["bases"] == ["other", small["name"]]
        assert get_status(server)["state"] == "ready"
        server.kill()
        server.start()
        assert list(get_bases(server)) == ["general", *NAMES, small["name"]]
        assert get_listing()["default_base"] == small["name"]


def test_download_is_unavailable_without_adapters(reference_server):
    assert get_status(reference_server)["state"] == "unavailable"
    assert request_download(reference_server).status_code == 400
