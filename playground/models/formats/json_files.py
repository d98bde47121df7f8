"""Reads the JSON files in models' directories."""

from pathlib import Path
from typing import Any

import msgspec

from playground.protocol.errors import BadModel
from playground.protocol.json_depth import exceeds_json_depth


class _Version(msgspec.Struct):
    format: int = 1


def read_file(path: Path) -> bytes:
    with BadModel.wrap_os_errors(f"Cannot read {path}"):
        return path.read_bytes()


def read_text(path: Path) -> str:
    """Decode `path` as UTF-8, accepting the byte-order mark that some editors add."""
    try:
        return read_file(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadModel(f"{path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from error


def read_json(path: Path, schema: Any) -> Any:
    """Decode `path` as `schema`."""
    if exceeds_json_depth(text := read_text(path)):
        raise BadModel(f"{path} is not valid: it is nested too deeply.")
    try:
        return msgspec.json.decode(text, type=schema)
    except msgspec.DecodeError as error:
        raise BadModel(f"{path} is not valid: {error}") from error


def read_versioned_json[Document: msgspec.Struct](
    path: Path, schema: type[Document], max_version: int
) -> Document:
    """Decode `path` as `schema`, after checking that its `format` is at most `max_version`."""
    if not 1 <= (version := read_json(path, _Version).format) <= max_version:
        raise BadModel(
            f"{path} is in format {version}, and the newest that this Playground reads is "
            f"{max_version}. Upgrade Playground."
        )
    document: Document = read_json(path, schema)
    return document
