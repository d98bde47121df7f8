"""The OpenAPI document, made from the schemas that check requests and shape replies."""

import functools
from typing import Any

import msgspec

from playground import __version__
from playground.documents.schema import (
    DocumentBody,
    DocumentListing,
    DocumentPatch,
    DocumentSummary,
)
from playground.protocol.options import (
    ExportOptions,
    LargerVoicesOptions,
    Request,
    Trait,
    VoiceOptions,
    get_option_names,
)
from playground.protocol.replies import ImportedManuscript, LargerVoicesStatus, Listing
from playground.sdk.commands import COMMANDS
from playground.server.http.openai_chat_options import ChatRequest
from playground.server.http.openai_options import CompletionRequest
from playground.text_files.docx_writer import DOCX_MEDIA_TYPE

_BINARY = {"type": "string", "format": "binary"}
_FILE_FIELDS = {
    "files": {"type": "array", "items": _BINARY},
    "column": {"type": "string", "description": "The column of CSV or JSON Lines to read."},
    "encoding": {"type": "string", "default": "utf-8"},
}
_IF_MATCH: dict[str, Any] = {"name": "If-Match", "in": "header", "schema": {"type": "string"}}
# The route, method, summary, reply and body of each operation that is not in `COMMANDS`.
_OPERATIONS: list[tuple[str, str, str, type | None, type | None]] = [
    ("/models", "get", "List the models and the limits", Listing, None),
    ("/health", "get", "Whether the server is ready", None, None),
    ("/metrics", "get", "Prometheus metrics", None, None),
    ("/v1/models", "get", "OpenAI's list of models", None, None),
    ("/v1/completions", "post", "OpenAI's completions", None, CompletionRequest),
    ("/v1/chat/completions", "post", "OpenAI's chat", None, ChatRequest),
    ("/convert/markdown", "post", "Convert a manuscript to Markdown", ImportedManuscript, None),
    ("/convert/docx", "post", "Convert Markdown to a Word document", None, ExportOptions),
    ("/larger-voices", "get", "The bases, and the larger voices' state", LargerVoicesStatus, None),
    (
        "/larger-voices/download",
        "post",
        "Install a base or the larger voices",
        LargerVoicesStatus,
        LargerVoicesOptions,
    ),
    ("/larger-voices/download", "delete", "Cancel the installation", LargerVoicesStatus, None),
    ("/documents", "get", "List the owner's documents", DocumentListing, None),
    ("/documents/{id}", "get", "Read a document", DocumentBody, None),
    ("/documents/{id}", "put", "Create or replace a document", DocumentSummary, DocumentBody),
    ("/documents/{id}", "patch", "Add or replace steps", DocumentSummary, DocumentPatch),
    ("/documents/{id}", "delete", "Move a document to the trash", None, None),
    ("/documents/{id}/restore", "post", "Restore a deleted document", DocumentSummary, None),
    ("/documents/{id}/purge", "post", "Erase a deleted document", None, None),
]


class ErrorDetail(msgspec.Struct):
    code: str
    message: str
    param: str | None


class ErrorResponse(msgspec.Struct):
    error: ErrorDetail


def _describe_form(fields: dict[str, Any], required: str) -> dict[str, Any]:
    schema = {"type": "object", "properties": fields, "required": [required]}
    return {"multipart/form-data": {"schema": schema}}


@functools.cache
def build_openapi_document() -> dict[str, Any]:
    routed = {command.route: command for command in COMMANDS.values() if command.route}
    schema_types: list[type] = [ErrorResponse]
    for *_, reply, body in _OPERATIONS:
        schema_types += filter(None, (reply, body))
    for command in routed.values():
        schema_types += [command.options, command.reply]
    references, schemas = msgspec.json.schema_components(
        schema_types, ref_template="#/components/schemas/{name}"
    )
    # Some validators cannot read a tuple's schema in a reply.
    pair = {"type": "array", "items": {"type": ["number", "string"]}, "minItems": 2, "maxItems": 2}
    schemas["Fitted"]["properties"]["models"]["items"] = pair
    content = {
        schema_type: {"application/json": {"schema": reference}}
        for schema_type, reference in zip(schema_types, references, strict=True)
    }

    def describe_operation(summary: str, reply: type | None, body: type | None = None) -> Any:
        failure = {"description": "The message names the cause.", "content": content[ErrorResponse]}
        success = {"description": "Done."} | ({"content": content[reply]} if reply else {})
        description = {"summary": summary, "responses": {"200": success, "default": failure}}
        if body:
            description["requestBody"] = {"required": True, "content": content[body]}
        return description

    def describe_parameter(name: str, schema: Any, options: type[Request]) -> Any:
        as_json = {"content": {"application/json": {"schema": schema}}}
        return {"name": name, "in": "query"} | (
            as_json if name in get_option_names(Trait.STRUCTURED, options) else {"schema": schema}
        )

    paths: dict[str, Any] = {}
    name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
    for route, command in routed.items():
        if "DELETE" in command.methods:
            operation = describe_operation(command.summary, command.reply)
            paths[route] = {"delete": operation, "parameters": [name]}
            continue
        paths[route] = {"post": describe_operation(command.summary, command.reply, command.options)}
        if "GET" in command.methods:
            properties = schemas[command.options.__name__]["properties"]
            operation = paths[route]["get"] = describe_operation(command.summary, command.reply)
            operation["parameters"] = [
                describe_parameter(name, schema, command.options)
                for name, schema in properties.items()
            ]
    paths["/predict/{name}"] = paths["/predict"] | {"parameters": [name]}
    for route, method, summary, reply, body in _OPERATIONS:
        operation = paths.setdefault(route, {})[method] = describe_operation(summary, reply, body)
        if "{id}" in route:
            operation["parameters"] = [name | {"name": "id"}]
            operation["parameters"] += [_IF_MATCH] if method in ("put", "patch", "delete") else []

    paths["/health"]["get"]["security"] = []
    form = _describe_form(schemas["VoiceOptions"]["properties"] | _FILE_FIELDS, "name")
    paths["/voices"]["post"]["requestBody"]["content"] = content[VoiceOptions] | form
    form = _describe_form({"file": _BINARY, "encoding": _FILE_FIELDS["encoding"]}, "file")
    paths["/convert/markdown"]["post"]["requestBody"] = {"required": True, "content": form}
    docx = {DOCX_MEDIA_TYPE: {"schema": _BINARY}}
    paths["/convert/docx"]["post"]["responses"]["200"]["content"] = docx
    return {
        "openapi": "3.1.0",
        "info": {"title": "Playground", "version": __version__},
        "paths": paths,
        "security": [{}, {"key": []}],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
