"""Session objects, on loaded models and through the client."""

import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import requests

import playground
from playground.protocol.errors import BadRequest
from tests.server.websocket_client import (
    UNBOUNDED_OPTIONS,
    connect_websocket,
    read_metric,
    wait_until,
)


@pytest.fixture(params=["loaded", "client"])
def served(request, fast, reference_server):
    with playground.Client(reference_server.url) as client:
        yield fast if request.param == "loaded" else client


def test_saved_session_can_be_restored(served):
    with served.session("it was", models={"txl_holmes": 1}, n=5, notes="a note") as session:
        text = "it was so" + session.generate(" so", seed=1).text
        text += session.fill(" and ${x}, ${y} ", {"y": ["he", "she"]}, seed=1).text
        text += session.step("said").added
        session.set(temp=0)
        saved = json.loads(msgspec.json.encode(session.get()))
        continuation = session.generate().text
    assert saved["text"] == text
    assert (saved["options"]["temp"], saved["options"]["models"]) == (0, [[1, "txl_holmes"]])
    assert served.session(saved["text"], **saved["options"]).generate().text == continuation


def test_session_fill_uses_session_text_and_options(served):
    template, slots = "${a}, and ${b}.", {"b": ["he", "so"]}
    stateless = served.fill("it was " + template, slots, n=4, seed=3)
    filled = served.session("it was ", n=4, seed=3).fill(template, slots)
    assert (filled.slots, "it was " + filled.text) == (stateless.slots, stateless.text)


def test_session_remains_usable_after_error_and_cancelled_stream(served):
    session = served.session("it was")
    for invalid_call in (lambda: session.generate(n=10**9), lambda: session.fill("${")):
        with pytest.raises(playground.PlaygroundError):
            invalid_call()
    for token in session.stream(rate=3000, **UNBOUNDED_OPTIONS):
        with pytest.raises(BadRequest, match="streaming"):
            session.get()
        first = token.token
        break
    assert session.get().text.startswith("it was" + first)
    session.close()
    with pytest.raises(BadRequest, match="session"):
        session.get()


def test_sessions_and_forks_are_usable_from_any_thread(served):
    sessions = [served.session("it was", n=5), served.session("it was", n=5)]
    sessions += [session.fork() for session in sessions]
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda seed: sessions[seed].generate(seed=seed).text, range(4)))
    assert texts == [served.generate("it was", n=5, seed=seed).text for seed in range(4)]


def test_a_stream_may_be_read_from_several_threads(served):
    session = served.session("it was", n=5, seed=1)
    stream = session.stream()
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        first = one.submit(next, stream).result()
        for get_state in (session.get, one.submit(session.get).result):
            with pytest.raises(BadRequest, match="streaming"):
                get_state()
        rest = other.submit(list, stream).result()
    assert session.get().text == "it was" + "".join(token.token for token in [first, *rest])


def test_token_records_use_session_alternatives_option(served):
    immediate_end = {"end": "▁the", "bias": {"▁the": 100}}
    with served.session("it was", alternatives=2, n=3, seed=1) as session, session.fork() as fork:
        assert [len(token.alternatives) for token in fork.generate().tokens] == [2, 2, 2]
        assert session.generate(**immediate_end).tokens == []
        assert session.generate(alternatives=0).tokens is None
        session.set(alternatives=0)
        assert session.generate().tokens is session.generate(**immediate_end).tokens is None


def test_closing_last_session_closes_connection(reference_server):
    before = set(threading.enumerate())
    with playground.Client(reference_server.url) as client:
        with client.session("it was") as session:
            fork = session.fork()
        (reader,) = set(threading.enumerate()) - before
        assert fork.get().text == "it was"
        fork.close()
        reader.join(30)
        assert not reader.is_alive()


def test_closing_the_client_ends_its_sessions(reference_server):
    with playground.Client(reference_server.url) as client:
        session = client.session("it was")
    wait_until(lambda: read_metric(reference_server, "sessions") == 0)
    with pytest.raises(ConnectionError, match="ended the session"):
        session.get()


def test_get_waits_for_earlier_commands_and_not_for_later_ones(reference_server):
    with connect_websocket(reference_server) as ws:
        session = ws.send_request("start", prompt="it was", n=9)["session"]
        ws.send("generate", session=session, id=1, rate=200)
        ws.send("get", session=session, id=2)
        ws.send("set", session=session, id=3, n=1)
        *appends, _, saved = ws.receive_until("get")
    assert saved["text"] == "it was" + "".join(message["token"] for message in appends)
    assert saved["options"]["n"] == 9


def test_choices_report_their_probabilities(served):
    choices = ["he", "she", "the house"]
    filled = served.fill("and then ${who} was", {"who": [*choices, "he"]})
    scored = [served.score(f"and then {choice} was").tokens[1:] for choice in choices]
    likelihoods = [math.exp(sum(token.logprob for token in tokens)) for tokens in scored]
    expected = {
        choice: value / sum(likelihoods) for choice, value in zip(choices, likelihoods, strict=True)
    }
    assert filled.probabilities == {"who": pytest.approx(expected, rel=1e-3)}
    assert filled.slots["who"] == max(expected, key=expected.get)


@pytest.mark.parametrize("text", ["", "It was", " two  spaces\n\nand é 🙂"])
def test_tokenize_and_detokenize_round_trip(server, text):
    def post_json(route, **fields):
        return requests.post(server.url + route, json={"model": "holmes", **fields}).json()

    tokenized = post_json("/tokenize", text=text)
    assert len(tokenized["pieces"]) == len(tokenized["ids"])
    assert post_json("/detokenize", ids=tokenized["ids"]) == {"text": text}
    assert "Bad option ids" in post_json("/detokenize", ids=[10**6])["error"]["message"]
