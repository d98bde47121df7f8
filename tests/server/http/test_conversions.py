import io

import docx
import gevent
import pytest
import requests

from playground.runtime.threads import NativeQueue
from playground.server.preparation import MAX_WORKERS_PER_ADDRESS
from playground.server.request_context import RequestContext
from playground.server.service import Service
from tests.text_files.builders import build_docx


def post_file(server, name, data, **fields):
    return requests.post(f"{server.url}/convert/markdown", fields, files={"file": (name, data)})


def test_docx_round_trips_without_token(server):
    text = "# One\n\nShe *ran* for 5\\*3 miles."
    exported = requests.post(f"{server.url}/convert/docx", json={"text": text})
    assert exported.headers["Content-Type"].endswith("wordprocessingml.document")
    paragraphs = docx.Document(io.BytesIO(exported.content)).paragraphs
    assert [paragraph.text for paragraph in paragraphs] == ["One", "She ran for 5*3 miles."]
    assert post_file(server, "a.docx", exported.content).json() == {"text": text, "omitted": []}


def test_legacy_encoding_requires_encoding_field(server):
    data = "“Café”".encode("cp1252")
    assert "not in utf-8" in post_file(server, "a.txt", data).json()["error"]["message"]
    assert post_file(server, "a.txt", data, encoding="cp1252").json()["text"] == "“Café”"


@pytest.mark.parametrize(
    ("route", "arguments", "status", "cause"),
    [
        ("markdown", {"json": {}}, 400, "one `file`"),
        ("markdown", {"files": {"file": ("a.docx", b"no")}}, 400, "a.docx is damaged"),
        (
            "markdown",
            {"files": {"file": ("a.docx", build_docx("<p/>" * 2_000_001))}},
            413,
            "markup",
        ),
        ("docx", {"json": {"text": 1}}, 400, "text"),
        ("docx", {"json": {"text": "a" * 4_000_001}}, 413, "'manuscript'"),
    ],
    ids=["no file", "damaged", "markup", "wrong type", "long text"],
)
def test_invalid_conversion_error_names_cause(server, route, arguments, status, cause):
    response = requests.post(f"{server.url}/convert/{route}", **arguments)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]


def test_pending_conversions_occupy_one_worker(fast):
    service, releases = Service(fast), NativeQueue()
    conversions = [
        gevent.spawn(service.convert_file, RequestContext("127.0.0.1", None), releases.get)
        for _ in range(MAX_WORKERS_PER_ADDRESS)
    ]
    gevent.sleep(0)  # Each conversion runs until it blocks, on a worker or on the lock.
    try:
        with gevent.Timeout(20):
            assert service.run_on_worker(RequestContext("127.0.0.1", None), lambda: 1) == 1
    finally:
        for index in range(len(conversions)):
            releases.put(index)
    assert [conversion.get(timeout=20) for conversion in conversions] == [*range(len(conversions))]
