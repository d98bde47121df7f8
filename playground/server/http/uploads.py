"""Parses requests with file uploads, for instant voices and manuscript conversion."""

from typing import Any

from flask import g, request

from playground.server.http.handler import read_request_fields
from playground.server.service import get_service
from playground.text_files.budget import ReadBudget
from playground.text_files.reader import NamedFile, read_files


def read_upload() -> tuple[dict[str, Any], list[NamedFile]]:
    """Return the request's options and files, under the limit `upload`."""
    service = get_service()
    size = min(request.content_length or service.limits.upload, service.limits.upload)
    g.context.cleanups.append(service.quotas.reserve(g.context.address, memory=size).release)
    fields = read_request_fields(with_files=True)
    uploads = (file for _, file in request.files.items(multi=True))
    # A browser sends an empty file input as a file with no name.
    return fields, [(file.filename, file.stream) for file in uploads if file.filename]


def pop_encoding(fields: dict[str, Any]) -> str:
    """Remove and return the field `encoding`, which a browser sends even when it is blank."""
    return str(fields.pop("encoding", "")).strip() or "utf-8"


def read_voice_fields(name: str | None) -> dict[str, Any]:
    """Return the options, with `name` from the path or the text of the uploaded files."""
    if name is not None:
        return read_request_fields() | {"name": name}
    service, (fields, files) = get_service(), read_upload()
    if not (request.form or request.files):
        return fields
    column, encoding = str(fields.pop("column", "")), pop_encoding(fields)
    if files:
        budget = ReadBudget.from_limit(service.limits, "voice")
        text = service.convert_file(g.context, lambda: read_files(files, column, encoding, budget))
        fields["text"] = "\n\n".join(filter(None, [fields.get("text"), text]))
    return fields
