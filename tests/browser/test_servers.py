"""The page's behaviour when its server stops, crashes or changes its models."""

import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
import requests
from playwright.sync_api import expect

from tests.server.nginx import NGINX
from tests.server.websocket_client import read_metric, wait_until
from tests.serving import Server
from tests.test_wsgi import run_gunicorn, run_load_balancer

MODELS = Path(__file__).parents[2] / "models"


@pytest.fixture
def cluster(tmp_path):
    """The URL of an nginx load balancer, and its two upstream replicas."""
    if not NGINX and not os.environ.get("CI"):
        pytest.skip("nginx is not installed")
    with (
        run_gunicorn() as one,
        run_gunicorn() as other,
        run_load_balancer(tmp_path, [one, other]) as front,
    ):
        yield front.url, [one, other]


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_stream_fails_over_to_another_replica(
    cluster, open_editor, sent, received, allowed_console_errors, name
):
    if name == "SIGKILL":
        allowed_console_errors.append("status of 502")  # The killed replica may be saving.
    url, replicas = cluster
    editor = open_editor(url)
    editor.start_streaming()
    idle, busy = sorted(replicas, key=lambda replica: read_metric(replica, "connections"))
    if name == "SIGKILL":
        os.killpg(busy.process.pid, signal.SIGKILL)
    else:
        busy.process.terminate()
    busy.process.wait(30)
    wait_until(lambda: read_metric(idle, "queue"))
    editor.wait_for_more_text()
    editor.press_keys("Escape")
    expect(editor.notice).to_be_empty()

    first, second = (message for message in sent if message["command"] == "generate")
    replies = [message for message in received if message["id"] == first["id"]]
    streamed = "".join(reply.get("token", "") for reply in replies)
    assert second["prompt"] == first["prompt"] + streamed
    assert editor.text.startswith(second["prompt"])
    assert replies[-1].get("finish") == {"SIGKILL": None, "SIGTERM": "cancelled"}[name]
    editor.page.close()


@pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's table of mappings.")
def test_replicas_share_one_memory_mapping_of_the_weights(cluster):
    directory, mapped = str(Path(os.environ["PLAYGROUND_CACHE"], "packed")), []
    for replica in cluster[1]:
        assert requests.get(f"{replica.url}/predict/austen").ok
        [worker] = psutil.Process(replica.process.pid).children()
        mapped.append({m.path: m for m in worker.memory_maps() if m.path.startswith(directory)})
    first, second = mapped
    assert len(first) == len(list(MODELS.glob("*/model.json")))
    assert first.keys() == second.keys()
    assert all(Path(path).exists() for path in first)
    assert not any(mapping.anonymous for mapping in [*first.values(), *second.values()])
    assert any(
        mapping.shared_clean + mapping.shared_dirty > mapping.size / 2
        for mapping in second.values()
    )


def test_model_added_at_runtime_is_listed_in_the_mixer(open_editor, tmp_path):
    with Server(env={**os.environ, "PLAYGROUND_MODELS": str(tmp_path)}) as server:
        editor = open_editor(server.url)
        shutil.copytree(MODELS / "austen", tmp_path / "mine")
        editor.page.evaluate("dispatchEvent(new Event('focus'))")
        editor.get_button("Solo mine").click()
        editor.fill_and_generate()
        assert editor.get_last_mix()["models"] == [[1, "mine"]]
        editor.page.close()


def test_client_or_server_disconnect_mid_stream_logs_no_error(open_editor):
    with Server("austen") as server:
        editor = open_editor(server.url)
        editor.start_streaming()
        editor.page.goto("about:blank")
        wait_until(
            lambda: read_metric(server, "queue") == 0 and read_metric(server, "connections") == 1
        )

        editor = open_editor(server.url)
        editor.start_streaming()
        server.process.terminate()
        expect(editor.notice).to_contain_text("cannot be reached")
        assert server.process.wait(30) == 0
        assert [line for line in server.log.splitlines() if " id=" not in line] == []
