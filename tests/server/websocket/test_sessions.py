import msgspec
import pytest

from playground.engine import prefix_cache
from playground.engine.job import Job
from playground.tasks.sessions import Continue, Fork, Start, Step
from tests.references import BOTH, LONG_TEXT
from tests.server.websocket_client import connect_websocket, read_metric, wait_until


@pytest.fixture
def ws(reference_server):
    with connect_websocket(reference_server) as connection:
        yield connection


def get_next_tokens(fast, text, **options):
    return msgspec.to_builtins(fast.score(text, alternatives=3, **options).next)


def test_step_matches_scoring_the_whole_text(ws, fast):
    session = ws.send_request("start", prompt=LONG_TEXT + " it wa", models=BOTH, alternatives=3)[
        "session"
    ]
    text = LONG_TEXT + " it wa"
    assert ws.send_request("step", session=session)["next"] == get_next_tokens(
        fast, text, models=BOTH
    )
    shown = ws.send_request("step", session=session, text="s in")["next"]
    assert shown == get_next_tokens(fast, text + "s in", models=BOTH)
    reply = ws.send_request("step", session=session, token_id=shown[0]["token_id"])
    assert reply["added"] == shown[0]["token"]
    assert reply["next"] == get_next_tokens(fast, text + "s in" + reply["added"], models=BOTH)


def test_generate_appends_to_the_session_and_not_to_its_fork(ws, fast):
    options = {"temp": 0, "repetition_penalty": 0}
    session = ws.send_request("start", prompt="it was", **options)["session"]
    fork = ws.send_request("fork", session=session)["session"]
    assert ws.send_request("set", session=session, n=7) == {"command": "set", "session": session}
    whole = fast.generate("it was", n=14, **options).text
    assert ws.generate_text(session=session) + ws.generate_text(session=session) == whole
    assert ws.generate_text(session=fork, n=14) == whole


def test_stop_string_is_not_appended_to_the_session(ws, fast):
    session = ws.send_request("start", prompt="it was", alternatives=3)["session"]
    text = ws.generate_text(session=session, stop=" the", seed=3, n=500)
    assert ws.send_request("step", session=session)["next"] == get_next_tokens(
        fast, "it was" + text
    )


def test_session_commands_run_in_order_regardless_of_id(ws, fast):
    session = ws.send_request("start", prompt=LONG_TEXT * 5, alternatives=3)["session"]
    for number, word in enumerate([" it", " was", " so"]):
        ws.send("step", session=session, text=word, id=number)
    ws.send("close", session=session, id="last")
    *steps, _ = ws.receive_until("close")
    assert steps[-1]["next"] == get_next_tokens(fast, LONG_TEXT * 5 + " it was so")
    assert "session" in ws.send_request("step", session=session)["message"]


def test_sessions_are_scoped_and_limited_per_connection(ws, reference_server):
    replies = [ws.send_request("start") for _ in range(65)]
    assert "'sessions'" in replies[-1]["message"]
    with connect_websocket(reference_server) as other:
        assert other.send_request("step", session=replies[0]["session"])["command"] == "error"
    ws.send_request("close", session=replies[0]["session"])
    assert ws.send_request("start")["command"] == "start"


@pytest.mark.parametrize(
    "fields", [{"token_id": 1000}, {"token_id": -1}, {"token_id": 1, "text": "a"}, {"temp": 1}]
)
def test_invalid_step_leaves_the_session_unchanged(ws, fields):
    session = ws.send_request("start", prompt="it")["session"]
    before = ws.send_request("step", session=session)
    assert next(iter(fields)) in ws.send_request("step", session=session, **fields)["message"]
    assert ws.send_request("step", session=session) == before


def test_fork_runs_no_prefill(fast, monkeypatch):
    def run_task(task):
        return list(Job(fast.engine, task.run, print).work)

    monkeypatch.setattr(fast.engine, "prefix_cache", prefix_cache.PrefixCache(0))
    run_task(start := Start(fast.registry, "a", {"prompt": LONG_TEXT, "models": BOTH}))
    monkeypatch.setattr(fast.engine.runner, "prefill_in_parts", lambda *_: pytest.fail("Prefill."))
    run_task(fork := Fork(fast.registry, "b", start.session, {}))
    for fields in ({}, {"token_id": 6}, {"text": " house"}):
        run_task(Step(fast.registry, fork.session, fields))
    assert fork.session.context.text == start.session.context.text + " the house"


@pytest.mark.parametrize("command", ["step", "generate"])
def test_appended_text_counts_against_memory(ws, reference_server, command):
    session, text = ws.send_request("start")["session"], "it was so " * 2000
    ws.send(command, session=session, **{"text" if command == "step" else "prompt": text})
    ws.receive_until("step" if command == "step" else "end")
    assert read_metric(reference_server, "memory") > 32 * len(text)
    ws.send_request("close", session=session)
    wait_until(lambda: read_metric(reference_server, "memory") == 0)


def test_long_session_retains_a_bounded_number_of_states(fast):
    start = Start(fast.registry, "a", {"prompt": "it was"})
    for _ in range(20):
        list(fast.run_task(Continue(fast.registry, start.session, {"n": 1}), streaming=False))
    assert len(start.session.context.retained_states) <= 3


def test_states_of_a_replaced_model_count_against_memory_quota(ws, reference_server):
    def change_model(model):
        session = ws.send_request("start", prompt="it was so " * 20, models=[[1, model]])["session"]
        ws.send_request("set", session=session, models=[[1, "lstm_austen"]])
        ws.send_request("get", session=session)
        charged_bytes = read_metric(reference_server, "memory")
        ws.send_request("close", session=session)
        return charged_bytes

    wait_until(lambda: read_metric(reference_server, "memory") == 0)
    # The two models share a tokenizer, and a Transformer-XL's state is far larger than an LSTM's.
    assert change_model("txl_holmes") > change_model("lstm_austen") + 20_000
