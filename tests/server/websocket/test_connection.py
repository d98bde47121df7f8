import pytest
import requests

from benchmarks.clients import Websocket
from tests.references import BOTH
from tests.server.websocket_client import (
    UNBOUNDED_OPTIONS,
    connect_websocket,
    is_idle,
    read_metric,
    wait_until,
)


@pytest.fixture
def ws(reference_server):
    with connect_websocket(reference_server) as connection:
        yield connection
    assert "Traceback" not in reference_server.log


def test_classic_protocol_selects_and_generates(ws, fast):
    for selection, models in [
        (None, None),
        ({"command": "select-model", "model-name": "txl_holmes"}, BOTH[1:]),
        ({"command": "select-models", "models": [["1", "lstm_austen"], [2, "txl_holmes"]]}, BOTH),
    ]:
        if selection:
            ws.send(**selection)
        text = ws.generate_text(prompt="it was", n="30", temp="0.7", end="", seed=1)
        assert text == fast.generate(prompt="it was", n=30, seed=1, models=models).text


def test_requests_without_an_id_keep_their_order(ws):
    ws.send("generate", n=300, seed=1)
    ws.send("generate", n=-1)
    ws.send("models")
    ws.send("generate", n=1, seed=3)
    commands = [message["command"] for _ in range(3) for message in ws.receive_until()]
    assert commands == ["append"] * 300 + ["end", "error", "end", "models", "append", "end"]


def test_requests_with_ids_run_concurrently(ws):
    ws.send("generate", id="slow", rate=20, **UNBOUNDED_OPTIONS)
    ws.send("generate", id=7, n=5, samples=2, seed=1)
    messages = ws.receive_until()
    assert messages[-1]["id"] == 7
    assert sorted(m["sample"] for m in messages[:-1] if m["id"] == 7) == [0] * 5 + [1] * 5
    ws.send("cancel", id="slow")
    assert ws.receive_until()[-1].items() >= {"id": "slow", "finish": "cancelled"}.items()


def test_cancel_ends_running_and_queued_requests(ws):
    for _ in range(3):
        ws.send("generate", **UNBOUNDED_OPTIONS)
    ws.send("cancel")
    assert [ws.receive_until()[-1]["finish"] for _ in range(3)] == ["cancelled"] * 3
    assert ws.send_request("models")["command"] == "models"


def test_steer_switches_models(ws, fast):
    ws.send("generate", prompt="it was", n=12, temp=0, repetition_penalty=0, rate=0.01, id=1)
    first = ws.receive()["token"]
    ws.send("steer", id=1, models=BOTH[1:], rate=None)
    rest = "".join(message["token"] for message in ws.receive_until()[:-1])
    options = {"n": 11, "temp": 0, "repetition_penalty": 0, "models": BOTH[1:]}
    assert rest == fast.generate(prompt="it was" + first, **options).text


def test_invalid_steer_does_not_stop_generation(ws):
    ws.send("generate", rate=0.01, n=2, seed=1)
    ws.receive()
    assert "seed" in ws.send_request("steer", seed=1)["message"]
    assert "vocabulary" in ws.send_request("steer", models=[[1, "lstm"]])["message"]
    ws.send("steer", rate=None)
    assert ws.receive_until()[-1]["finish"] == "length"


def test_steer_with_null_models_uses_the_selection(ws):
    ws.send("select-model", **{"model-name": "txl_holmes"})
    ws.send_request("generate", models=[[1, "lstm_holmes"]], rate=0.01, n=2, seed=1, alternatives=1)
    ws.send("steer", models=None, rate=None)
    assert list(ws.receive_until()[0]["members"]) == ["txl_holmes"]


def test_steering_a_fill_is_an_error(ws):
    ws.send_request("fill", template="so ${what}", rate=0.01, seed=1, id=1)
    ws.send("steer", id=1, rate=None)
    assert "generate" in ws.receive_until("error")[-1]["message"]


def test_pongs_do_not_interleave_with_frames(ws):
    ws.send("generate", n=300, alternatives=100, seed=1, bias={"</s>": -100})
    pongs, messages = [], [ws.receive()]
    while messages[-1]["command"] == "append":
        pongs.append(ws.socket.ping())
        messages.append(ws.receive())
    assert len(messages) == 301
    assert pongs[-1].wait(20)


def test_failed_selection_has_no_fallback(ws):
    assert ws.send_request("select-model", **{"model-name": "nobody"})["code"] == "unknown_model"
    assert "nobody" in ws.send_request("generate")["message"]
    assert ws.receive()["finish"] == "error"
    ws.send("select-model", **{"model-name": "lstm"})
    assert ws.generate_text(n=5, seed=1)


@pytest.mark.parametrize(
    "message", ["{", "[]", '{"command": 1}', '{"command": "\\ud800"}', b"\xff"]
)
def test_malformed_message_leaves_the_connection_usable(ws, message):
    ws.socket.send(message)
    assert ws.receive()["code"] == "bad_request"
    assert ws.generate_text(n=5, seed=1)


def test_score_and_fit_match_http(ws, reference_server):
    for command in ("score", "fit"):
        expected = requests.post(f"{reference_server.url}/{command}", json={"text": "it was so"})
        assert (
            ws.send_request(command, text="it was so", id=1)
            == {"command": command, "id": 1} | expected.json()
        )


def test_generation_does_not_block_other_clients_and_stops_on_disconnect(reference_server, ws):
    with connect_websocket(reference_server) as busy:
        busy.send("generate", samples=4, rate=2000, **UNBOUNDED_OPTIONS)
        busy.receive()
        assert requests.get(f"{reference_server.url}/health").ok
        assert ws.generate_text(n=5, seed=1)
    wait_until(lambda: read_metric(reference_server, "queue") == 0)


def test_slow_reader_blocks_only_itself_and_loses_no_tokens(reference_server, ws, fast):
    options = {"n": 20_000, "seed": 1, "allow": "[a-z]"}
    with connect_websocket(reference_server) as slow:
        slow.send("generate", alternatives=10, **options)
        # Waits until backpressure has paused the job.
        wait_until(lambda: is_idle(reference_server))
        assert ws.generate_text(n=5, seed=1)
        text = "".join(message["token"] for message in slow.receive_until()[:-1])
    assert text == fast.generate(**options).text


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        (b"\x88\x82\0\0\0\0\x03\xe8", 1000),
        (b"\x88\x80\0\0\0\0", None),
        (b"\x81\x01a", 1002),  # An unmasked client frame.
        (b"\x81\x81\0\0\0\0\xff", 1007),  # A text frame with invalid UTF-8.
    ],
)
def test_close_frame_is_echoed_before_tcp_closes(reference_server, frame, code):
    for _ in range(20):
        client = Websocket(reference_server)
        client.socket.settimeout(20)
        client.socket.sendall(frame)
        answer = b"".join(iter(lambda client=client: client.socket.recv(1000), b""))
        client.close()
        assert answer[:2] == bytes([0x88, len(answer) - 2])
        assert answer[2:4] == (code.to_bytes(2) if code else b"")


def test_fragmented_message_is_reassembled(ws, fast):
    ws.socket.send(['{"command": "generate", "prompt": "caf', "é", '", "n": 5, "seed": 1}'])
    text = "".join(message["token"] for message in ws.receive_until()[:-1])
    assert text == fast.generate("café", n=5, seed=1).text


def test_compression_is_declined(ws):
    assert "Sec-WebSocket-Extensions" in ws.socket.request.headers
    assert "Sec-WebSocket-Extensions" not in ws.socket.response.headers
