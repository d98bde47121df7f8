"""The /documents routes of a real server."""

import os

import jsonschema
import pytest
import requests

from tests.documents.builders import build_document, get_head_text
from tests.serving import Server

API_KEY = "key"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("library") / "documents"


@pytest.fixture(scope="module")
def documents_server(directory):
    arguments = ["austen", "--api-key", API_KEY, "--limit", "document=10000"]
    with Server(*arguments, env={**os.environ, "PLAYGROUND_DOCUMENTS": str(directory)}) as server:
        yield server


@pytest.fixture(scope="module")
def openapi_schema(documents_server):
    url = f"{documents_server.url}/openapi.json"
    return requests.get(url, headers=documents_server.owner_headers).json()


def send_request(server, method, route, headers=None, **options):
    headers = server.owner_headers | (headers or {})
    return requests.request(method, f"{server.url}/documents{route}", headers=headers, **options)


def get_error_code(response):
    return response.status_code, response.json()["error"]["code"]


def test_every_route_rejects_the_api_key(documents_server, directory, openapi_schema):
    operations = [
        (method, route.removeprefix("/documents").replace("{id}", "secret"))
        for route, methods in openapi_schema["paths"].items()
        for method in methods
        if route.startswith("/documents")
    ]
    assert len(operations) == 7
    for method, route in operations:
        headers = {"Authorization": f"Bearer {API_KEY}"}
        response = send_request(documents_server, method, route, headers, json=build_document())
        assert get_error_code(response) == (403, "forbidden")
    assert not (directory / "secret.json").exists()


def test_replies_match_the_openapi_schema(documents_server, openapi_schema):
    assert send_request(documents_server, "PUT", "/listed", json=build_document("text")).ok
    for route, name in [("", "DocumentListing"), ("/listed", "DocumentBody")]:
        body = send_request(documents_server, "GET", route).json()
        jsonschema.validate(body, openapi_schema | {"$ref": f"#/components/schemas/{name}"})


def test_writes_are_conditional_on_the_etag(documents_server, directory):
    def call_route(method, headers=None, **options):
        return send_request(documents_server, method, "/novel", headers, **options)

    document = build_document("It was", "Novel")
    assert get_error_code(call_route("GET")) == (404, "not_found")
    etag = call_route("PUT", json=document).headers["ETag"]
    response = call_route("GET")
    assert (response.headers["ETag"], response.headers["Cache-Control"]) == (etag, "no-store")
    assert document.items() <= response.json().items()
    assert call_route("GET", {"If-None-Match": etag}).status_code == 304
    assert get_error_code(call_route("PUT", json=document)) == (428, "precondition_required")
    assert call_route("PUT", {"If-None-Match": "*"}, json=document).status_code == 412

    step = {"parent": 1, "at": 6, "removed": 0, "text": " late"}
    response = call_route("PATCH", {"If-Match": etag}, json=document | {"steps": {"3": step}})
    assert get_error_code(response) == (400, "bad_document")
    patch = document | {"head": 2, "steps": {"2": step}}
    response = call_route("PATCH", {"If-Match": f"W/{etag}"}, json=patch)
    assert (directory / response.json()["markdown"]).read_text() == "It was late"
    for method in ["PUT", "PATCH", "DELETE"]:
        response = call_route(method, {"If-Match": etag}, json=document)
        assert get_error_code(response) == (412, "precondition_failed")
    response = call_route("PUT", {"If-Match": "*"}, json=build_document("x" * 10_000))
    assert get_error_code(response) == (413, "too_large")

    assert call_route("DELETE").ok
    assert get_error_code(call_route("GET")) == (404, "deleted")
    assert send_request(documents_server, "POST", "/novel/restore").ok
    assert get_head_text(call_route("GET").json()) == "It was late"
