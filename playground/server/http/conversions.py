"""Converts manuscripts to and from Markdown. These routes store nothing, so they need no token."""

from flask import Blueprint, Response, g

from playground.protocol.errors import BadRequest
from playground.protocol.options import ExportOptions
from playground.protocol.parsing import parse_options
from playground.server.http.handler import make_json_response
from playground.server.http.uploads import pop_encoding, read_upload
from playground.server.service import get_service
from playground.text_files.budget import ReadBudget
from playground.text_files.docx_writer import DOCX_MEDIA_TYPE
from playground.text_files.manuscripts import export_manuscript, import_manuscript

conversions = Blueprint("conversions", __name__)


@conversions.post("/convert/markdown")
def convert_to_markdown() -> Response:
    service, (fields, files) = get_service(), read_upload()
    encoding, budget = pop_encoding(fields), ReadBudget.from_limit(service.limits, "manuscript")
    if len(files) != 1 or fields:
        raise BadRequest("Send a multipart form with one `file` and, optionally, its `encoding`.")
    return make_json_response(
        service.convert_file(g.context, lambda: import_manuscript(*files[0], encoding, budget))
    )


@conversions.post("/convert/docx")
def convert_to_docx() -> Response:
    service, (fields, _) = get_service(), read_upload()
    text = parse_options(ExportOptions, fields).text
    budget = ReadBudget.from_limit(service.limits, "manuscript")
    data = service.convert_file(g.context, lambda: export_manuscript(text, budget))
    return Response(data, mimetype=DOCX_MEDIA_TYPE)
