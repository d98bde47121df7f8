"""Models that are added, replaced and deleted in the user's directory while the server runs."""

import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
import requests

from playground.runtime import paths
from tests.server.websocket_client import connect_websocket, read_metric, wait_until
from tests.serving import Server

# The prompt exceeds `MIN_CACHED_TOKENS`, so the prefix cache stores its state.
OPTIONS = {"prompt": "It was a dark night, and the rain fell. " * 6, "n": 12, "seed": 1}
# Runs the server with `load_model` blocked while `.hold` exists, to simulate a slow model load.
SLOW_LOADING = """
import os, runpy
from time import sleep
from gevent import monkey
monkey.patch_all()
from playground.sdk.local import Playground
load_model = Playground.load_model

def load_model_when_unblocked(self, directory):
    while os.path.exists(os.environ["PLAYGROUND_MODELS"] + "/.hold"):
        open(os.environ["PLAYGROUND_MODELS"] + "/.held", "w").close()
        sleep(0.01)
    return load_model(self, directory)

Playground.load_model = load_model_when_unblocked
runpy.run_module("playground", run_name="__main__")
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("changing")
    install_model("holmes", directory / "early")
    return directory


@pytest.fixture(scope="module")
def watching_server(directory):
    environment = os.environ | {"PLAYGROUND_MODELS": str(directory)}
    with Server(env=environment, program=[sys.executable, "-c", SLOW_LOADING]) as server:
        yield server
        assert "Traceback" not in server.log


def install_model(bundled, destination):
    shutil.copytree(paths.BUNDLED_MODELS / bundled, destination, dirs_exist_ok=True)


def get_model_names(server):
    listing = requests.get(f"{server.url}/models", timeout=30).json()
    return [model["name"] for model in listing["models"]]


def predict_text(server, name):
    reply = requests.post(f"{server.url}/predict/{name}", json=OPTIONS, timeout=60)
    return reply.json().get("text", reply.status_code)


@contextmanager
def block_loading(directory):
    (directory / ".held").unlink(missing_ok=True)
    (directory / ".hold").touch()
    try:
        yield lambda: wait_until((directory / ".held").exists)
    finally:
        (directory / ".hold").unlink()


def test_new_model_is_served_without_a_restart(watching_server, directory):
    before = get_model_names(watching_server)
    install_model("austen", directory / "mine")
    assert predict_text(watching_server, "mine") == predict_text(watching_server, "austen")
    assert get_model_names(watching_server) == [*before, "mine"]


@pytest.mark.parametrize("is_replacement", [False, True])
def test_loading_blocks_only_requests_for_that_model(watching_server, directory, is_replacement):
    name = f"slow-{is_replacement}"
    if is_replacement:
        install_model("holmes", directory / name)
        assert predict_text(watching_server, name) == predict_text(watching_server, "holmes")
    with ThreadPoolExecutor() as pool, connect_websocket(watching_server) as ws:
        with block_loading(directory) as wait_until_loading:
            install_model("austen", directory / name)
            wait_until_loading()
            waiting = [pool.submit(predict_text, watching_server, name) for _ in range(3)]
            described = pool.submit(requests.get, f"{watching_server.url}/v1/models/{name}")
            ws.send("generate", models=[[1, name]], **OPTIONS)
            wait_until(lambda: read_metric(watching_server, "connections") == 6)
            assert (name in get_model_names(watching_server)) == is_replacement
            assert requests.get(f"{watching_server.url}/models").json()["loading"] == [name]
            assert predict_text(watching_server, "nobody") == 404
            assert ws.socket.ping().wait(20)
            expected = predict_text(watching_server, "austen")
            assert not any(future.done() for future in waiting)
        assert [future.result() for future in waiting] == [expected] * 3
        assert described.result().ok
        assert "".join(message["token"] for message in ws.receive_until()[:-1]) == expected


@pytest.mark.parametrize("last", ["weights.safetensors", "tokenizer.model", "model.json"])
def test_partially_copied_directory_is_served_once_complete(watching_server, directory, last):
    draft, destination = directory / ".draft", directory / f"late-{last}"
    install_model("austen", draft)
    os.truncate(draft / last, 100)
    draft.rename(destination)
    assert [predict_text(watching_server, destination.name) for _ in range(2)] == [404, 404]
    assert watching_server.log.count(f"Skipping {destination.name}") == 1
    shutil.copy(paths.BUNDLED_MODELS / "austen" / last, destination)
    assert predict_text(watching_server, destination.name) == predict_text(
        watching_server, "austen"
    )


def test_corrupt_replacement_keeps_the_old_model(watching_server, directory):
    install_model("austen", directory / "corrupt")
    before = predict_text(watching_server, "corrupt")
    os.truncate(directory / "corrupt/weights.safetensors", 100)
    wait_until(lambda: "Skipping corrupt" in watching_server.log)
    assert predict_text(watching_server, "corrupt") == before != 404


def test_user_model_shadows_a_bundled_one_until_deleted(watching_server, directory):
    bundled = predict_text(watching_server, "scripture")
    install_model("austen", directory / "scripture")
    get_model_names(watching_server)
    assert (
        predict_text(watching_server, "scripture")
        == predict_text(watching_server, "austen")
        != bundled
    )
    shutil.rmtree(directory / "scripture")
    assert "scripture" in get_model_names(watching_server)
    assert predict_text(watching_server, "scripture") == bundled


@pytest.mark.parametrize("change", ["replace", "delete"])
def test_running_requests_and_sessions_keep_their_model(watching_server, directory, change):
    install_model("holmes", directory / change)
    expected, models = predict_text(watching_server, "holmes"), [[1, change]]
    template = {"template": "${a} and ${b}", "n": 2, "seed": 1}
    with connect_websocket(watching_server) as ws, connect_websocket(watching_server) as filling:
        session = ws.send_request("start", models=models, **OPTIONS)["session"]
        filled = filling.generate_text("fill", models=models, **template)
        first = ws.send_request("generate", models=models, rate=0.01, **OPTIONS)["token"]
        filling.send("generate", rate=0.01, seed=1)
        filling.send("fill", models=models, **template)
        wait_until(lambda: read_metric(watching_server, "queue") == 3)
        if change == "replace":
            install_model("austen", directory / change)
        else:
            shutil.rmtree(directory / change)
        assert (change in get_model_names(watching_server)) == (change == "replace")
        assert predict_text(watching_server, change) == (
            predict_text(watching_server, "austen") if change == "replace" else 404
        )

        ws.send("steer", rate=None)
        assert first + "".join(message["token"] for message in ws.receive_until()[:-1]) == expected
        assert (
            ws.generate_text(session=ws.send_request("fork", session=session)["session"])
            == expected
        )
        assert ws.generate_text(session=session) == expected
        filling.send("steer", rate=None)
        filling.receive_until()
        assert filling.receive_until()[-1]["text"] == filled


@pytest.mark.parametrize("name", ["early", "late"])
def test_deleting_a_model_frees_its_cache_and_weights(watching_server, directory, name):
    def count_mappings():
        maps = psutil.Process(watching_server.process.pid).memory_maps(grouped=False)
        return sum("packed" in future.path for future in maps)

    def measure_resources():
        return read_metric(watching_server, "prefix_cache_bytes"), count_mappings()

    if name == "late":
        install_model("holmes", directory / name)
    assert requests.get(f"{watching_server.url}/predict/{name}?n=1").ok
    # Wait for stable metrics, since models that earlier tests unloaded are freed asynchronously.
    earlier = None
    while earlier != (earlier := measure_resources()):
        time.sleep(0.5)
    states, mapped = earlier
    with connect_websocket(watching_server) as ws:
        ws.send_request("start", models=[[1, name]], **OPTIONS)
        ws.send_request("generate", models=[[1, name]], rate=0.01, **OPTIONS)
        assert measure_resources()[0] > states
        shutil.rmtree(directory / name)
        assert name not in get_model_names(watching_server)
    wait_until(lambda: measure_resources() == (states, mapped - 1))
