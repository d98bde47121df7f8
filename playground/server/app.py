"""The Flask app factory, with the request hooks and the error handler."""

import functools
from collections.abc import Callable
from typing import Any

import flask
from flask import Flask, Response, g
from werkzeug.exceptions import HTTPException, NotFound, RequestEntityTooLarge
from werkzeug.middleware.proxy_fix import ProxyFix
from werkzeug.routing import WebsocketMismatch
from wsproto.utilities import ProtocolError

from playground.documents.store import DocumentStore
from playground.protocol.errors import BadRequest, PlaygroundError, TooLarge, to_public_error
from playground.runtime import paths
from playground.server.access import PUBLIC_ENDPOINTS, Access, get_client_socket
from playground.server.base_installer import BaseInstaller
from playground.server.http.conversions import conversions
from playground.server.http.documents import documents
from playground.server.http.handler import make_json_response
from playground.server.http.larger_voices import larger_voices
from playground.server.http.openai import openai
from playground.server.http.openai_chat import chat
from playground.server.http.openai_replies import make_error_body
from playground.server.http.routes import routes
from playground.server.request_context import RequestContext, resolve_proxy
from playground.server.service import Service, get_service
from playground.server.websocket.route import websocket_routes
from playground.server.websocket.transport import get_server_options


class _App(Flask):
    def ensure_sync(self, func: Callable[..., Any]) -> Callable[..., Any]:
        return func  # Nothing here is async, and Flask would inspect each hook on each request.


def create_app(service: Service, access: Access, installer: BaseInstaller) -> Flask:
    """Create the app. The process must have been patched by gevent."""
    app = _App("playground", static_folder=None)
    app.extensions["playground"], app.extensions["playground.access"] = service, access
    app.extensions["playground.base_installer"] = installer
    store = DocumentStore(paths.get_documents_directory(), service.limits.document)
    app.extensions["playground.documents"] = store
    # `limits.message` plus one byte, so that an oversized chunked body is detected.
    max_bytes = service.limits.message + 1
    size_limits = {"max_content_length": max_bytes, "max_form_memory_size": max_bytes}
    app.request_class = type("Request", (flask.Request,), size_limits)  # Faster than `app.config`.
    if access.behind_proxy:
        app.wsgi_app = ProxyFix(app.wsgi_app, x_for=1, x_proto=1, x_host=1)  # type: ignore[method-assign]
    app.config["SOCK_SERVER_OPTIONS"] = get_server_options(service.limits)
    for blueprint in (
        routes,
        websocket_routes,
        openai,
        chat,
        conversions,
        larger_voices,
        documents,
    ):
        app.register_blueprint(blueprint)
    app.before_request(functools.partial(_before_request, service, access))
    app.after_request(functools.partial(_after_request, service, access))
    app.register_error_handler(Exception, _make_error_response)
    return app


def _before_request(service: Service, access: Access) -> None:
    request = resolve_proxy(flask.request)
    client = get_client_socket(request)
    resolve_proxy(g).context = context = RequestContext(request.remote_addr or "", client)
    if client:
        client.settimeout(service.limits.stall)
    access.check_request(request)
    service.check_running()
    if request.endpoint not in PUBLIC_ENDPOINTS:
        context.cleanups.append(service.quotas.reserve(context.address, connections=1).release)


def _after_request(service: Service, access: Access, response: Response) -> Response:
    request, context = resolve_proxy(flask.request), resolve_proxy(g).context
    access.add_headers(request, response)
    if request.endpoint in PUBLIC_ENDPOINTS:
        return response
    response.headers.add("X-Request-Id", context.id)
    # The log gets the route and not the path, which may hold the client's text.
    route = request.url_rule.rule if request.url_rule else "unknown"
    blueprint = request.blueprint
    is_websocket = blueprint == websocket_routes.name and response.status_code == 200
    outcome = "closed" if is_websocket else str(response.status_code)
    # An open page polls and saves every few seconds, which would flood the log.
    is_recorded = blueprint != documents.name or response.status_code >= 400

    @response.call_on_close
    def finish_request() -> None:
        while context.cleanups:
            context.cleanups.pop()()
        if is_recorded:
            service.record_request(context, route, outcome)

    return response


def _make_error_response(error: Exception) -> Response:
    headers, path = {}, flask.request.path
    is_openai = path.startswith("/v1/")
    if isinstance(error, NotFound) and is_openai:
        error = NotFound(
            "Playground has only /v1/models, /v1/completions and /v1/chat/completions. If your "
            "client uses the Responses API, select Chat Completions: in pydantic-ai, write "
            "openai-chat:MODEL in place of openai:MODEL."
        )
    elif isinstance(error, RequestEntityTooLarge):
        error = TooLarge(get_service().limits.format_limit_error(g.get("body_limit", "message")))
    elif isinstance(error, WebsocketMismatch | ProtocolError):
        error = BadRequest(
            "/predictws takes a websocket handshake of version 13, and no other route takes one. "
            "A proxy must pass on the Upgrade and Connection headers."
        )
    if isinstance(error, HTTPException):
        public_error = PlaygroundError(error.description or error.name)
        public_error.code = error.name.lower().replace(" ", "_")
        public_error.status = error.code or 500
        headers = {name: value for name, value in error.get_headers() if name == "Allow"}
    else:
        public_error = to_public_error(error)
    status = public_error.status
    body = make_error_body(public_error, path) if is_openai else {"error": public_error.to_fields()}
    response = make_json_response(body, status)
    response.headers.update(headers)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if status in (429, 503):
        response.headers["Retry-After"] = "1"
    return response
