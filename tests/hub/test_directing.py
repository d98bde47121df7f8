"""Directing and rewriting on SmolLM2-135M-Instruct, through every interface."""

import re

import msgspec
import openai
import pytest
import requests

import playground
from playground.protocol.errors import BadRequest, TooLarge
from tests.cli.test_commands import run_cli
from tests.server.websocket_client import connect_websocket
from tests.serving import Server

BASE = "SmolLM2-135M-Instruct"
SOURCE = f"hf:HuggingFaceTB/{BASE}"
PROMPT = "Otto put the kettle on. Priya dropped her bag and looked at the"
SENTENCE = "He had put on weight since the funeral, and it suited him."


@pytest.fixture(scope="module")
def chat_server(private_directories):
    with Server(SOURCE, "scripture", "scripture-135m") as running:
        yield running


@pytest.fixture(scope="module")
def client(chat_server):
    with playground.Client(chat_server.url) as connected:
        yield connected


def test_directed_text_is_equal_through_every_interface(chat_server, client):
    options = {"base": BASE, "direction": "A dog barks.", "seed": 1}
    fields = options | {"prompt": PROMPT, "models": [[0.5, "scripture"]], "n": 12}
    fields |= {"temp": 1, "repetition_penalty": 0}
    flags = ["--base", SOURCE, "-m", "scripture:0.5", "--direction", options["direction"]]
    flags += ["-n", 12, "--seed", 1, "--temp", 1, "--repetition-penalty", 0]
    with (
        connect_websocket(chat_server) as websocket,
        openai.OpenAI(base_url=f"{chat_server.url}/v1", api_key="none") as openai_client,
    ):
        websocket.send("select-model", **{"model-name": BASE})
        completion = openai_client.completions.create(
            model="scripture:0.5", prompt=PROMPT, max_tokens=12, extra_body=options
        )
        texts = {
            client.generate(**fields).text,
            requests.post(f"{chat_server.url}/predict", json=fields).json()["text"],
            websocket.generate_text(**fields),
            completion.choices[0].text,
            run_cli("generate", PROMPT, *flags).stdout.removesuffix("\n"),
        }
        assert websocket.generate_text(**fields | {"models": None}) not in texts
    assert len(texts) == 1


def test_direction_raises_likelihood_of_event_and_then_fades(client):
    text = (
        "Otto sat down. Suddenly a huge dog barked at the postman. He ran. It rained. We left. So."
    )

    def compute_event_logprob(direction):
        tokens = client.score(text, base=BASE, direction=direction).tokens
        return sum(
            token.logprob for token in tokens if "dog" in token.token or "post" in token.token
        )

    assert compute_event_logprob("A dog barks at the postman.") > compute_event_logprob(None) + 5
    options = {"base": BASE, "direction": "A huge dog barks at the postman.", "n": 40}
    fractions = [
        token.direction
        for token in client.stream("Otto sat down.", regex=re.escape(text[14:]), **options)
    ]
    assert fractions == sorted(fractions, reverse=True)
    assert (fractions[3], fractions[-1]) == (1, 0)


@pytest.mark.parametrize("direction", [None, "A dog barks."])
def test_short_story_does_not_continue_with_instruction(client, direction):
    options = {"base": BASE, "direction": direction, "temp": 0.5, "samples": 4, "seed": 1}
    texts = client.generate("Otto put the kettle on. He sat down.", n=20, **options).predictions
    assert not [text for text in texts if re.search("next lines|same style|a passage", text)]


@pytest.mark.parametrize("voice", ["scripture", "scripture-135m"])
def test_voice_raises_likelihood_of_its_style(client, voice):
    def compute_gain(text):
        plain, voiced = (client.score(text, base=BASE, models=m) for m in (None, voice))
        return plain.bits_per_byte - voiced.bits_per_byte

    assert compute_gain("And he said unto her, Thou shalt not go.") > 0
    assert compute_gain('So he told her, "You can\'t just go."') < 0


def test_websocket_steers_direction_and_voices(chat_server):
    with connect_websocket(chat_server) as websocket:
        websocket.send("generate", id=1, prompt=PROMPT, base=BASE, n=0, alternatives=1, seed=1)
        assert "direction" not in websocket.receive()
        websocket.send("steer", id=1, direction="It rains.", models=[[1, "scripture"]])
        while "direction" not in (record := websocket.receive()):
            assert record["command"] == "append"
        assert (record["direction"], list(record["members"])) == (1, [BASE, "scripture"])
        websocket.send("cancel", id=1)
        assert websocket.receive_until()[-1]["finish"] == "cancelled"


def test_chat_takes_direction_and_voice(chat_server):
    def request_reply(model, **extra):
        fields = {"messages": [{"role": "user", "content": "Name an animal."}], "model": model}
        fields |= {"temperature": 0, "max_tokens": 12} | extra
        reply = requests.post(f"{chat_server.url}/v1/chat/completions", json=fields).json()
        return reply["choices"][0]["message"]["content"]

    plain = request_reply(BASE)
    assert request_reply(BASE, base=BASE) == plain
    assert request_reply("scripture-135m:2", base=BASE) != plain
    assert "zebra" in request_reply(BASE, direction="Say that it is a zebra.").lower()


def test_ranking_is_equal_through_http_and_client(chat_server, client):
    fields = {"prompt": PROMPT, "models": [[1, "scripture"]], "samples": 4, "rank": True, "seed": 1}
    expected = requests.post(f"{chat_server.url}/predict", json=fields | {"n": 9}).json()
    assert msgspec.to_builtins(client.generate(n=9, **fields)) == expected


def test_rewrite_is_equal_through_every_interface(chat_server, client):
    fields = {"text": f" {SENTENCE}\n", "base": BASE, "samples": 3, "seed": 1}
    reply = requests.post(f"{chat_server.url}/rewrite", json=fields).json()
    texts = [candidate["text"] for candidate in reply["candidates"]]
    assert msgspec.to_builtins(client.rewrite(**fields)) == reply
    output = run_cli(
        "rewrite", fields["text"], "--base", SOURCE, "--samples", 3, "--seed", 1
    ).stdout
    assert output == "\n\n".join(texts) + "\n"
    assert 0 < len(texts) == len(set(texts) - {fields["text"]})
    assert all(text[0] + text[-2:] == " .\n" and "weight" in text for text in texts[:1])


def test_rewritten_word_is_new_and_not_banned(client):
    arguments = "large", "They lived in a ", " house by the sea."
    first = client.rewrite(*arguments, base=BASE, seed=1).candidates[0].text
    others = client.rewrite(*arguments, base=BASE, seed=1, ban=first).candidates
    assert first == first.strip() != "large"
    assert "house" not in first
    assert not {"large", first} & {candidate.text for candidate in others}


@pytest.mark.parametrize(
    ("fields", "error_class", "param"),
    [
        ({"text": "so", "base": "scripture"}, BadRequest, "base"),
        ({"text": " ! "}, BadRequest, "text"),
        ({"text": "so " * 1000}, TooLarge, "text"),
    ],
)
def test_rewrite_errors_name_their_option(client, fields, error_class, param):
    with pytest.raises(error_class) as raised:
        client.rewrite(**fields)
    assert raised.value.param == param
