"""The flask-sock route for `/predictws`."""

from flask import Blueprint, g, request
from flask_sock import Sock
from simple_websocket import Server

from playground.server.access import get_client_socket
from playground.server.http.handler import may_manage
from playground.server.service import get_service
from playground.server.websocket.connection import Connection
from playground.server.websocket.transport import Transport

websocket_routes = Blueprint("websocket", __name__)


@websocket_routes.before_request
def install_transport() -> None:
    client = get_client_socket(request)
    assert client, "A websocket needs `playground serve` or gunicorn."
    g.transport = Transport(client, get_service().limits)
    request.environ = g.transport.wrap_environ(request.environ)


@Sock().route("/predictws", bp=websocket_routes)  # type: ignore[untyped-decorator]
def serve_websocket(websocket: Server) -> None:
    # `serve` shuts down the socket, so the WSGI server's HTTP response is never sent.
    g.transport.attach_websocket(websocket)
    Connection(g.transport, get_service(), g.context, may_manage()).serve()
