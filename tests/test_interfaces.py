"""Python, the client, HTTP, the websocket, OpenAI's protocol and the command line agree."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests

import playground
from playground.protocol.errors import BadRequest, UnknownModel
from playground.protocol.options import GenerateOptions
from playground.sdk.arguments import GenerateArguments
from playground.sdk.commands import COMMANDS
from tests.cli.test_commands import MEMBERS, run_cli
from tests.references import BOTH
from tests.server.websocket_client import (
    UNBOUNDED_OPTIONS,
    connect_websocket,
    read_metric,
    wait_until,
)


@pytest.fixture
def client(reference_server):
    with playground.Client(reference_server.url) as connected:
        yield connected


def test_a_seed_gives_the_same_text_through_every_interface(reference_server, fast, client):
    options = {"n": 60, "temp": 0.9, "top_p": 0.9, "repetition_penalty": 0.5, "seed": 7}
    url, prompt = reference_server.url, "it was a very"
    body = json.dumps({"prompt": prompt, "models": BOTH, **options})
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with (
        connect_websocket(reference_server) as ws,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none") as openai_client,
    ):
        session = ws.send_request("start", prompt=prompt, models=BOTH, **options)["session"]
        texts = [
            fast.generate(prompt, models={"lstm_austen": 1, "txl_holmes": 2}, **options).text,
            "".join(token.token for token in fast.stream(prompt, models=BOTH, **options)),
            client.generate(prompt, models="lstm_austen,txl_holmes:2", **options).text,
            "".join(token.token for token in client.stream(prompt, models=BOTH, **options)),
            json.loads(subprocess.check_output(["curl", "-s", "-d", body, f"{url}/predict"]))[
                "text"
            ],
            ws.generate_text(prompt=prompt, models=BOTH, **options),
            ws.generate_text(session=session),
            run_cli("generate", prompt, *MEMBERS, *flags).stdout.removesuffix("\n"),
            openai_client.completions.create(
                model="lstm_austen:1,txl_holmes:2",
                prompt=prompt,
                max_tokens=60,
                temperature=0.9,
                top_p=0.9,
                seed=7,
                extra_body={"repetition_penalty": 2},
            )
            .choices[0]
            .text,
        ]
    assert len(texts[0]) > 60
    assert set(texts) == {texts[0]}


@pytest.mark.parametrize(
    "call",
    [
        lambda interface: interface.generate("so", samples=3, seed=1, n=9, stop=["e ", "zz"]),
        lambda interface: interface.generate("so", alternatives=2, seed=1),
        lambda interface: interface.score("it was so", alternatives=2),
        lambda interface: interface.fit("it was so"),
        lambda interface: interface.fill("it was ${x}, ${y}", {"y": ["so", "a"]}, seed=1),
        lambda interface: interface.infill("it was", " so", seed=1),
        lambda interface: interface.models(),
        lambda interface: interface.detokenize(interface.tokenize("It was so", "lstm").ids, "lstm"),
        lambda client: client.find_sentence_ends(["It was so. She left."]),
    ],
)
def test_client_replies_equal_local_replies_on_any_thread(fast, client, call):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, [client, fast] * 4)) == [call(fast)] * 8


def test_client_and_local_raise_same_errors_and_recover(fast, client):
    for interface in (fast, client):
        with pytest.raises(UnknownModel, match="nobody"):
            interface.generate(models="nobody")
        with pytest.raises(BadRequest, match="temp"):
            interface.generate(temp=-1)
        assert interface.generate(n=3, seed=1).generated == 3


@pytest.mark.parametrize(
    ("command", "fields", "param"),
    [
        ("generate", {"temp": -1}, "temp"),
        ("generate", {"nonsense": 1}, "nonsense"),
        ("generate", {"models": [[1, "nobody"]]}, "models"),
        ("generate", {"models": [["heavy", "lstm"]]}, "models"),
        ("generate", {"allow": "("}, "allow"),
        ("generate", {"regex": "a" * 1001}, "regex"),
        ("generate", {"regex": "a", "stop": "b"}, "stop"),
        ("generate", {"stop": ["a"] * 65}, "stop"),
        ("generate", {"samples": 65}, "samples"),
        ("score", {}, "text"),
        ("fill", {"template": "${a}", "slots": {"a": {"temp": -1}}}, "slots"),
        ("fill", {"template": "${a}", "slots": {"a": {"allow": "("}}}, "slots"),
        ("tokenize", {"text": "a", "model": "nobody"}, "model"),
        ("infill", {"prefix": "a" * 600_000, "suffix": "a" * 600_000}, None),
    ],
)
def test_errors_include_param_in_every_interface(
    reference_server, fast, client, command, fields, param
):
    response = requests.post(reference_server.url + COMMANDS[command].route, json=fields)
    expected = response.json()["error"]
    assert expected["param"] == param
    with connect_websocket(reference_server) as websocket:
        assert websocket.send_request(command, **fields) == {"command": "error", **expected}
    for interface in (fast, client):
        with pytest.raises(playground.PlaygroundError) as raised:
            interface.call(command, fields)
        assert raised.value.to_fields() == expected


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        ("completions", {"temperature": -1}, "temperature"),
        ("completions", {"model": "nobody"}, "model"),
        ("completions", {"n": 0}, "n"),
        ("completions", {"n": 65}, "n"),
        ("completions", {"max_tokens": 200_001}, "max_tokens"),
        ("completions", {"logprobs": 101}, "logprobs"),
        ("chat/completions", {"logprobs": True, "top_logprobs": 101}, "top_logprobs"),
        ("chat/completions", {"messages": [{"role": "nobody", "content": ""}]}, "messages"),
    ],
)
def test_openai_errors_use_openai_param_names(reference_server, route, fields, param):
    messages = {"messages": [{"role": "user", "content": "so"}]} if "chat" in route else {}
    response = requests.post(f"{reference_server.url}/v1/{route}", json=messages | fields)
    assert response.json()["error"]["param"] == param


def test_closing_stream_cancels_generation(fast, client, reference_server):
    for interface in (fast, client):
        for _ in interface.stream(rate=3000, **UNBOUNDED_OPTIONS):
            break
    wait_until(
        lambda: not fast.engine.scheduler.jobs and read_metric(reference_server, "queue") == 0
    )


def test_session_replies_match_between_local_and_client(fast, client):
    def run_session(interface):
        session = interface.call("start", {"prompt": "it was", "seed": 1, "n": 5})
        added = interface.call("step", session | {"text": " so"}).added
        text = interface.call("generate", session).text
        assert interface.call("close", session) == session
        with pytest.raises(BadRequest, match="session"):
            interface.call("step", session)
        return added, text

    assert (
        run_session(fast)
        == run_session(client)
        == (" so", fast.generate("it was so", seed=1, n=5).text)
    )


@pytest.mark.parametrize("command", COMMANDS.values(), ids=list(COMMANDS))
def test_every_interface_supports_every_command(reference_server, fast, client, command):
    for interface in (fast, client):
        with pytest.raises(BadRequest, match=r"nonsense|session"):
            interface.call(command.name, {"nonsense": 1})
    headers = reference_server.owner_headers
    with connect_websocket(reference_server, additional_headers=headers) as ws:
        assert re.search("nonsense|session", ws.send_request(command.name, nonsense=1)["message"])
    paths = requests.get(f"{reference_server.url}/openapi.json").json()["paths"]
    for method in command.methods if command.route else ():
        url = f"{reference_server.url}{command.route}?nonsense=1"
        reply = requests.request(method, url, headers=headers)
        assert "nonsense" in reply.json()["error"]["message"]
        assert paths[command.route][method.lower()]["summary"] == command.summary


def test_typed_arguments_match_option_schema():
    assert {*GenerateArguments.__annotations__, "id", "prompt"} == {
        *GenerateOptions.__struct_fields__
    }


def test_import_does_not_monkey_patch_or_block_exit(reference_server):
    program = f"""
import socket, sys, playground
playground.Client({reference_server.url!r}).generate(n=1)
assert "numba" not in sys.modules
playground.load("austen").generate(n=1)
assert socket.socket.__module__ == "socket" and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)


def test_cli_slash_commands_set_options(fast):
    lines = "/n 5\n/seed 2\nso\n/temp hot\n/models txl_holmes\n/n\n//so\n"
    result = run_cli("generate", "--lines", *MEMBERS, input=lines)
    first = fast.generate("so", n=5, seed=2, models=BOTH)
    second = fast.generate("/so", seed=2, models="txl_holmes")
    assert result.stdout == f"{first.text}\n{second.text}\n"
    assert ("Bad option temp" in result.stderr, result.exit_code) == (True, 1)
