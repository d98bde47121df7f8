"""The routes that list the bases, and install one or the larger voices."""

from flask import Blueprint, Response, current_app

from playground.protocol.options import LargerVoicesOptions
from playground.protocol.parsing import parse_options
from playground.server.access import check_may_manage
from playground.server.base_installer import BaseInstaller
from playground.server.http.handler import make_json_response, may_manage, read_request_fields

larger_voices = Blueprint("larger_voices", __name__)


def _read_request() -> tuple[BaseInstaller, str | None]:
    check_may_manage(may_manage())
    options = parse_options(LargerVoicesOptions, read_request_fields())
    return current_app.extensions["playground.base_installer"], options.base


@larger_voices.get("/larger-voices")
def get_status() -> Response:
    installer, base_id = _read_request()
    return make_json_response(installer.get_status(base_id))


@larger_voices.post("/larger-voices/download")
def start_download() -> Response:
    installer, base_id = _read_request()
    installer.start_installation(base_id)
    return make_json_response(installer.get_status(base_id))


@larger_voices.delete("/larger-voices/download")
def cancel_download() -> Response:
    installer, base_id = _read_request()
    installer.cancel_installation(base_id)
    return make_json_response(installer.get_status(base_id))
