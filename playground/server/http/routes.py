"""The HTTP routes."""

import functools
import mimetypes
from typing import Any

import msgspec
import prometheus_client
from flask import Blueprint, Response, g, send_from_directory

from playground.protocol.errors import BadRequest
from playground.runtime import paths
from playground.sdk.commands import COMMANDS
from playground.server.access import check_may_manage
from playground.server.http.handler import (
    HttpJob,
    make_json_response,
    may_manage,
    read_request_fields,
)
from playground.server.http.openapi import build_openapi_document
from playground.server.http.uploads import read_voice_fields
from playground.server.request_context import resolve_proxy
from playground.server.service import get_service

routes = Blueprint("routes", __name__)
# Uses only Python's built-in MIME types. `mimetypes.guess_type` also reads the Windows registry,
# which often maps .js to text/plain, and a browser would then block the script.
_FILE_TYPES = mimetypes.MimeTypes()


@routes.get("/", defaults={"name": "index.html"}, endpoint="get_page")
@routes.get("/static/<path:name>")
def get_static_file(name: str) -> Response:
    file_type = _FILE_TYPES.guess_type(name)[0] or "application/octet-stream"
    return send_from_directory(paths.STATIC, name, mimetype=file_type)


@routes.get("/health")
def get_health() -> Response:
    return make_json_response({"status": "ok"})


@routes.get("/models")
def list_models() -> Response:
    return make_json_response(get_service().list_models(may_manage()))


@routes.get("/metrics")
def get_metrics() -> Response:
    text = get_service().monitor.render_metrics()
    return Response(text, content_type=prometheus_client.CONTENT_TYPE_LATEST)


@routes.get("/openapi.json")
def get_openapi_document() -> Response:
    return make_json_response(build_openapi_document())


@routes.route("/predict/<path:name>", methods=["GET", "POST"])
def predict_with_model(name: str) -> Response:
    fields = read_request_fields()
    if fields.get("models") is not None:
        raise BadRequest.for_option("models", "the path names a model. To blend, use /predict.")
    return _run_command("generate", fields | {"models": [[1, name]]})


def _handle_command(command: str) -> Response:
    return _run_command(command, read_request_fields())


def _handle_voice_command(command: str, name: str | None = None) -> Response:
    check_may_manage(may_manage())  # Authorize before reading a possibly large body.
    fields = read_voice_fields(name)
    return _make_response_with_id(get_service().change_voices(command, fields), fields.get("id"))


def _run_command(command: str, fields: dict[str, Any]) -> Response:
    service, context = get_service(), resolve_proxy(g).context
    task = service.prepare(context, fields, lambda: service.playground.create_task(command, fields))
    service.finish_preparing(context, task)
    return _make_response_with_id(HttpJob(task).wait_for_result(), task.options.id)


def _make_response_with_id(result: Any, request_id: str | int | None) -> Response:
    if request_id is not None:
        # Splice `id` into the encoded JSON, since converting a large `result` to dicts would block
        # the event loop.
        head = msgspec.json.encode({"id": request_id})[:-1]
        result = msgspec.Raw(head + b"," + msgspec.json.encode(result)[1:])
    return make_json_response(result)


for _command in COMMANDS.values():
    if _command.route:
        _handler = _handle_voice_command if _command.voice_method else _handle_command
        _rule = _command.route.replace("{name}", "<path:name>")
        _view = functools.partial(_handler, _command.name)
        routes.add_url_rule(_rule, _command.name, _view, methods=_command.methods)
