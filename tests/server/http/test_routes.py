import http.client
import json
import socket
import sys

import pytest
import requests

from playground.runtime import paths
from playground.server.listener import listen_tcp
from tests.references import BOTH, CHECKPOINTS, LONG_TEXT
from tests.server.websocket_client import read_metric, wait_until
from tests.serving import Server


@pytest.fixture
def url(reference_server):
    return reference_server.url


def test_all_request_encodings_generate_the_same_text(url, fast):
    options = {"prompt": "it was é", "n": 20, "seed": 3, "models": BOTH, "stop": ["zzz"]}
    strings = {k: v if isinstance(v, str) else json.dumps(v) for k, v in options.items()}
    replies = [
        requests.get(f"{url}/predict", params=strings),
        requests.post(f"{url}/predict", data=strings),
        requests.post(f"{url}/predict", files={k: (None, v) for k, v in strings.items()}),
        requests.post(f"{url}/predict", json=options),
        requests.post(f"{url}/predict", json=options | {"n": "20", "temp": "0.7"}),
        requests.post(f"{url}/predict", data=json.dumps(options).encode("utf-8-sig")),
    ]
    text = fast.generate(**options).text
    expected = {"prompt": "it was é", "prediction": text.strip(), "text": text}
    for reply in replies:
        assert reply.json() == expected | {"finish": "length", "seed": 3, "generated": 20}


def test_returned_seed_reproduces_the_text(url):
    first = requests.get(f"{url}/predict/txl_holmes").json()
    assert requests.get(f"{url}/predict/txl_holmes?seed={first['seed']}").json() == first


def test_predict_returns_requested_samples_and_alternatives(url):
    reply = requests.get(f"{url}/predict?samples=3&n=4&alternatives=2&id=a&seed=1").json()
    assert (len(reply["predictions"]), reply["generated"], reply["id"]) == (3, 12, "a")
    assert [len(token["alternatives"]) for token in reply["tokens"]] == [2] * 12


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("n", -1), ("n", 1.5), ("n", True), ("temp", "hot"), ("temp", -1), ("temp", "nan")],
        *[("repetition_penalty", 1), ("top_p", 2), ("samples", 0), ("rate", 0), ("seed", 2**70)],
        *[("prompt", 5), ("prompt", "\ud800"), ("blend", "sum"), ("temprature", 1), ("id", [1])],
        *[("end", "nope!"), ("bias", {"▁nope!": 1}), ("allow", "("), ("allow", r"(a)\1")],
        *[("stop", [""]), ("models", []), ("models", [["lstm", 1]]), ("models", [[0, "lstm"]])],
        ("models", [[1, "lstm_austen"], [-1, "txl_holmes"]]),
    ],
    ids=ascii,
)
def test_invalid_option_error_names_the_option(url, name, value):
    reply = requests.post(f"{url}/predict", json={name: value})
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "bad_request")
    assert name in reply.json()["error"]["message"]


def test_repeated_or_file_valued_option_is_rejected(url):
    replies = {
        "stop: give it once": requests.get(f"{url}/predict?stop=a&stop=b"),
        "n: give it once": requests.post(f"{url}/predict", data=[("n", 1), ("n", 2)]),
        "prompt: send it as a field": requests.post(f"{url}/predict", files={"prompt": b"so"}),
    }
    for cause, reply in replies.items():
        assert reply.status_code == 400
        assert cause in reply.json()["error"]["message"]


def test_json_with_bom_is_parsed_despite_form_content_type(url):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    reply = requests.post(f"{url}/predict", '{"n": 2, "seed": 1}'.encode("utf-8-sig"), headers=form)
    assert reply.json()["generated"] == 2


@pytest.mark.parametrize(
    ("target", "headers", "cause"),
    [
        (b"/predict?prompt=caf\xe9", b"", b"not UTF-8"),
        (b"/predictws", b"", b"Upgrade"),
        (b"/predictws", b"Upgrade: websocket\r\nConnection: Upgrade\r\n", b"version 13"),
    ],
)
def test_malformed_request_returns_400_with_the_cause(reference_server, target, headers, cause):
    with socket.create_connection(("127.0.0.1", reference_server.port), 20) as client:
        client.sendall(b"GET %s HTTP/1.1\r\nHost: localhost\r\n%s\r\n" % (target, headers))
        reply = http.client.HTTPResponse(client)
        reply.begin()
        assert reply.status == 400
        assert cause in reply.read()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (b"content-LENGTH:\t2 \r\nX-Empty:\r\nX-Text: caf\xe9\n", 200),
        (b"Content-Length : 2\r\n", 400),
        (b"Content-Length: 2\r\n folded\r\n", 400),
        (b"Content-Length: 2\r\nX-One: a\rX-Two: b\r\n", 400),
        (b"Content-Length: 2\r\nno colon\r\n", 400),
        (b"Content-Length: 2\r\n" + b"X-Many: a\r\n" * 100, 400),
        (b"Content-Length: 2\r\nX-Long: " + b"a" * 66_000 + b"\r\n", 400),
    ],
    ids=["valid", "space", "folded", "carriage return", "no colon", "many", "long"],
)
def test_malformed_header_lines_are_rejected(reference_server, headers, status):
    with socket.create_connection(("127.0.0.1", reference_server.port), 20) as client:
        client.sendall(b"POST /predict?n=1 HTTP/1.1\r\nHost: localhost\r\n%s\r\n{}" % headers)
        reply = http.client.HTTPResponse(client)
        reply.begin()
        assert reply.status == status


def test_keep_alive_connection_handles_all_response_sizes(reference_server):
    connection = http.client.HTTPConnection("127.0.0.1", reference_server.port)
    for method, n in [("GET", 1), ("HEAD", 1), ("GET", 1000), ("GET", 2)]:
        connection.request(method, f"/predict?n={n}&alternatives=5&allow=e&seed=1")
        body = connection.getresponse().read()
        assert json.loads(body)["generated"] == n if method == "GET" else body == b""
    connection.close()


@pytest.mark.parametrize("body", [b"{", b"[1]", b"\xff{}"])
def test_invalid_json_body_returns_400(url, body):
    reply = requests.post(f"{url}/predict", body, headers={"Content-Type": "application/json"})
    assert reply.status_code == 400
    assert "JSON" in reply.json()["error"]["message"]


def test_unknown_model_error_lists_available_models(url):
    reply = requests.get(f"{url}/predict/nobody")
    assert reply.status_code == 404
    assert "lstm_austen, lstm_holmes" in reply.json()["error"]["message"]


def test_different_vocabularies_of_equal_size_blend_by_bytes(url):
    models = [[1, "lstm"], [1, "lstm_austen"]]
    reply = requests.post(
        f"{url}/predict", json={"models": models, "n": 3, "alternatives": 1, "seed": 1}
    )
    assert [token["token_id"] for token in reply.json()["tokens"]] == [None] * 3
    reply = requests.post(f"{url}/infill", json={"models": models})
    assert len(reply.json()["candidates"]) == 8


def test_query_numbers_accept_python_syntax(url):
    loose, strict = (
        requests.get(f"{url}/predict?seed=1&{q}") for q in ("temp=.5&n=02", "temp=0.5&n=2")
    )
    assert loose.json() == strict.json()


def test_models_health_and_page_routes_return_expected_content(url):
    models = requests.get(f"{url}/models").json()["models"]
    assert [model["architecture"] for model in models[1:3]] == ["awd-lstm", "transformer-xl"]
    assert len({model["vocabulary"] for model in models}) == 2
    assert requests.get(f"{url}/health").status_code == 200
    assert "default-src 'self'" in requests.get(url).headers["Content-Security-Policy"]
    assert requests.get(f"{url}/nothing").json()["error"]["code"] == "not_found"


def test_static_file_mime_types_ignore_the_system_table():
    types = {".js": "/javascript", ".css": "text/css", ".html": "text/html", ".svg": "svg+xml"}
    as_on_windows = f"""
import mimetypes, runpy
for suffix in {list(types)}:
    mimetypes.add_type("text/plain", suffix)
runpy.run_module("playground", run_name="__main__")
"""
    with Server(CHECKPOINTS["lstm"], program=[sys.executable, "-c", as_on_windows]) as server:
        for file in paths.STATIC.rglob("*.*"):
            reply = requests.get(f"{server.url}/static/{file.relative_to(paths.STATIC).as_posix()}")
            assert reply.content == file.read_bytes()
            assert types[file.suffix] in reply.headers["Content-Type"]
        assert "text/html" in requests.get(server.url).headers["Content-Type"]
        assert requests.get(f"{server.url}/static/nothing.js").status_code == 404


@pytest.mark.parametrize("name", ["lstm", "txl_holmes"])
@pytest.mark.parametrize(
    "text", ["", " ", "A", "Naïve 🙂 <b>TEXT</b>!!!!", LONG_TEXT * 30], ids=len
)
def test_score_returns_token_offsets(url, name, text):
    reply = requests.post(f"{url}/score", json={"text": text, "models": [[1, name]]}).json()
    assert all(text[token["start"] : token["end"]] == token["token"] for token in reply["tokens"])
    assert "".join(token["token"] for token in reply["tokens"]).strip() == text.strip()


def test_disconnect_cancels_predict(reference_server):
    with socket.create_connection(("127.0.0.1", reference_server.port)) as client:
        client.sendall(b"GET /predict?n=0&rate=1&allow=e HTTP/1.1\r\nHost: localhost\r\n\r\n")
        wait_until(lambda: read_metric(reference_server, "queue") == 1)
    wait_until(lambda: read_metric(reference_server, "queue") == 0)


def test_disconnect_cancels_non_streaming_completion(reference_server):
    # Request 1,000,000 tokens, far more than the server can generate before the disconnect.
    options = {"max_tokens": 200_000, "n": 5, "top_p": 0.99, "logit_bias": {"2": -100}}
    body = json.dumps(options | {"model": "lstm_austen,txl_holmes"}).encode()
    before = read_metric(reference_server, "generated_tokens_total")
    with socket.create_connection(("127.0.0.1", reference_server.port)) as client:
        head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        client.sendall(head % len(body) + body)
        wait_until(lambda: read_metric(reference_server, "queue") == 1)
    wait_until(lambda: read_metric(reference_server, "generated_tokens_total") > before)
    assert read_metric(reference_server, "generated_tokens_total") - before < 1_000_000


def test_accepted_connections_have_tcp_nodelay():
    with listen_tcp("127.0.0.1", 0) as (listener, _):
        client = socket.create_connection(listener.getsockname())
        with client, listener.accept()[0] as accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
