"""The routes of the owner's documents."""

from collections.abc import Callable, Container
from typing import Any

import gevent.lock
from flask import Blueprint, Response, current_app, g, request

from playground.documents.schema import DocumentSummary
from playground.documents.store import DocumentStore
from playground.protocol.errors import Forbidden
from playground.server.access import get_access
from playground.server.bridge import run_in_thread
from playground.server.http.handler import make_json_response
from playground.server.service import get_service

documents = Blueprint("documents", __name__, url_prefix="/documents")
# Serializes calls to `DocumentStore`, so that waiting for its file lock blocks at most one pool
# thread.
_store_lock = gevent.lock.Semaphore()


@documents.before_request
def check_owner() -> None:
    if request.method != "OPTIONS" and not get_access().is_owner(request):
        raise Forbidden(
            "Documents need the owner's token, which `playground token` prints. "
            "Send: Authorization: Bearer TOKEN"
        )


@documents.after_request
def disable_caching(response: Response) -> Response:
    response.cache_control.no_store = True
    return response


@documents.get("")
def list_documents() -> Response:
    return make_json_response(_call_store(DocumentStore.list_documents))


@documents.get("/<document_id>")
def get_document(document_id: str) -> Response:
    data, etag = _call_store(DocumentStore.read_document, document_id)
    is_unchanged = request.if_none_match.contains_weak(etag)
    response = Response(status=304) if is_unchanged else Response(data, mimetype="application/json")
    response.set_etag(etag)
    return response


@documents.put("/<document_id>")
def put_document(document_id: str) -> Response:
    if_match, is_new = _get_if_match(), request.if_none_match.star_tag
    summary = _call_store(DocumentStore.put_document, document_id, _read_body(), if_match, is_new)
    return _create_summary_response(summary)


@documents.patch("/<document_id>")
def patch_document(document_id: str) -> Response:
    summary = _call_store(DocumentStore.patch_document, document_id, _read_body(), _get_if_match())
    return _create_summary_response(summary)


@documents.delete("/<document_id>")
def delete_document(document_id: str) -> Response:
    _call_store(DocumentStore.delete_document, document_id, _get_if_match())
    return make_json_response({"id": document_id})


@documents.post("/<document_id>/restore")
def restore_document(document_id: str) -> Response:
    return _create_summary_response(_call_store(DocumentStore.restore_document, document_id))


@documents.post("/<document_id>/purge")
def purge_document(document_id: str) -> Response:
    _call_store(DocumentStore.purge_document, document_id)
    return make_json_response({"id": document_id})


def _call_store[Result](method: Callable[..., Result], *arguments: Any) -> Result:
    store: DocumentStore = current_app.extensions["playground.documents"]
    with _store_lock:
        return run_in_thread(lambda: method(store, *arguments))


def _get_if_match() -> Container[str] | None:
    """Return the ETags in If-Match, weak ones included: a compressing proxy weakens them."""
    if "If-Match" not in request.headers:
        return None
    return request.if_match if request.if_match.star_tag else request.if_match.as_set(True)


def _read_body() -> bytes:
    limits = get_service().limits
    g.body_limit, request.max_content_length = "document", limits.document + 1
    body = request.get_data()
    # Werkzeug truncates a chunked body at `max_content_length`, one byte over the limit.
    limits.check("document", len(body))
    return body


def _create_summary_response(summary: DocumentSummary) -> Response:
    response = make_json_response(summary)
    response.headers["ETag"] = summary.etag
    return response
