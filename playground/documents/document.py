"""A document's tree of steps: parsing, validation, serialization and the text at its head.

This module uses the standard library's `json`, because a step's text may contain a lone surrogate,
which msgspec cannot decode.
"""

import functools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import msgspec

from playground.documents.errors import InvalidDocument, UnsupportedVersion
from playground.documents.schema import (
    DOCUMENT_VERSION,
    DocumentHeader,
    DocumentStep,
    StorageRecord,
)

type JsonObject = dict[str, Any]

_HEADING = re.compile(r"#{1,6} .+")
_MARKUP = re.compile(r"^#{1,6} |\*|\\([*_#\\])", re.MULTILINE)
_EXCERPT = re.compile(r"\S.{0,27}\S{0,40}", re.DOTALL)


class Step(NamedTuple):
    """A validated step. `json` caches its encoding, so a save encodes only the changed steps."""

    parent: int | None
    at: int
    removed: int
    utf16: bytes
    json: bytes

    @classmethod
    def from_fields(cls, fields: Any, index: int) -> Self:
        step = _convert_to_schema(fields, DocumentStep, f"Step {index}")
        utf16 = encode_utf16(step.text)
        if step.tokens and not _are_tokens_consistent(step, len(utf16) // 2):
            raise InvalidDocument(f"The tokens of step {index} do not match its text.")
        return cls(step.parent, step.at, step.removed, utf16, encode_json(fields))


@dataclass
class Document:
    header: JsonObject
    steps: list[Step]
    # A step's index and its UTF-16 text. If that step is an ancestor of the head, `text` replays
    # only the steps after it.
    checkpoint: tuple[int, bytes] = (0, b"")

    def __post_init__(self) -> None:
        if not self.steps or self.steps[0].parent is not None or self.steps[0].utf16:
            raise InvalidDocument("Step 0 must be an empty root, with a null parent.")
        lengths = [0]
        for index, (parent, at, removed, utf16, _) in enumerate(self.steps[1:], 1):
            if parent is None or parent >= index:
                raise InvalidDocument(f"The parent of step {index} must be an earlier step.")
            if at + removed > lengths[parent]:
                raise InvalidDocument(f"The range of step {index} exceeds its parent's text.")
            lengths.append(lengths[parent] - removed + len(utf16) // 2)
        history = self.header.get("history", {"undo": [], "redo": []})
        if max([self.header["head"], *history["undo"], *history["redo"]]) >= len(self.steps):
            raise InvalidDocument(f"Indices in `head` and `history` must be below {len(lengths)}.")

    @classmethod
    def from_json(cls, data: bytes) -> Self:
        header, steps = _parse_json(data)
        if not isinstance(steps, list):
            raise InvalidDocument("`steps` must be an array.")
        return cls(header, [Step.from_fields(step, index) for index, step in enumerate(steps)])

    @classmethod
    def from_title(cls, title: str) -> Self:
        """Create a document that has only the root step."""
        header = {"format": "playground-document", "version": DOCUMENT_VERSION, "title": title}
        root = Step.from_fields({"parent": None, "at": 0, "removed": 0, "text": ""}, 0)
        return cls(header | {"notes": "", "head": 0}, [root])

    def apply_patch(self, data: bytes) -> Document:
        """Return the result of the JSON `DocumentPatch` in `data`."""
        header, changes = _parse_json(data)
        steps, checkpoint = list(self.steps), self.checkpoint
        for index, fields in sorted(_convert_to_schema(changes, dict[int, Any], "`steps`").items()):
            if not 0 <= index <= len(steps):
                raise InvalidDocument(f"Step index {index} is not in the range 0 to {len(steps)}.")
            steps[index : index + 1] = [Step.from_fields(fields, index)]
            if index <= checkpoint[0]:
                checkpoint = (0, b"")
        return Document(header, steps, checkpoint)

    def serialize_to_json(self, storage: StorageRecord) -> bytes:
        """Return the contents of the .json file, which has one line for each step."""
        header = encode_json(self.header | {"storage": msgspec.to_builtins(storage)})
        steps = b",\n".join([step.json for step in self.steps])
        return b'%b,"steps":[\n%b\n]}\n' % (header[:-1], steps)

    @functools.cached_property
    def text(self) -> str:
        """The document's text after the step `header["head"]`."""
        path, index = [], self.header["head"]
        while index not in (0, self.checkpoint[0]):
            path.append(self.steps[index])
            index = path[-1].parent
        utf16 = self.checkpoint[1] if index else b""
        if path:
            # Typing modifies the head step, so `checkpoint` stores the text of its parent.
            self.checkpoint = (path[0].parent or 0, _apply_steps(utf16, path[:0:-1]))
            utf16 = _apply_steps(self.checkpoint[1], path[:1])
        return utf16.decode("utf-16-le", "surrogatepass")

    @property
    def name(self) -> str:
        """The title, or else an excerpt of `text` or of the first non-blank step."""
        step_texts = (step.utf16[:2000].decode("utf-16-le", "ignore") for step in self.steps)
        name = self.header["title"] or _get_excerpt([self.text[:1000]]) or _get_excerpt(step_texts)
        return replace_lone_surrogates(name or "Untitled")


def encode_utf16(text: str) -> bytes:
    return text.encode("utf-16-le", "surrogatepass")


def replace_lone_surrogates(text: str) -> str:
    return encode_utf16(text).decode("utf-16-le", "replace")


def encode_json(value: Any) -> bytes:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except ValueError:
        raise InvalidDocument("A document must not contain NaN or Infinity.") from None
    # "backslashreplace" encodes a lone surrogate as its JSON escape sequence.
    return text.encode("utf-8", "backslashreplace")


def check_version(version: int, latest_version: int) -> None:
    if version > latest_version:
        raise UnsupportedVersion(
            f"It was saved by a newer Playground (format {version}; this one reads "
            f"{latest_version})."
        )


def _parse_json(data: bytes) -> tuple[JsonObject, Any]:
    """Return the validated header, and the unvalidated value of `steps`."""
    try:
        header = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InvalidDocument(f"The document is not valid JSON: {error}.") from None
    check_version(
        _convert_to_schema(header, DocumentHeader, "The document").version, DOCUMENT_VERSION
    )
    steps = header.pop("steps", None)
    return header | {"version": DOCUMENT_VERSION, "notes": header.get("notes", "")}, steps


def _convert_to_schema[T](value: Any, schema: type[T], subject: str) -> T:
    try:
        return msgspec.convert(value, schema, str_keys=True)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidDocument(f"{subject} is invalid: {error}.") from None


def _are_tokens_consistent(step: DocumentStep, text_length: int) -> bool:
    assert step.tokens
    tokens = step.tokens
    lengths = map(
        len, [tokens.logprobs, tokens.mix_of, tokens.leaders, tokens.recalled or tokens.ends]
    )
    last_end = tokens.ends[-1] if tokens.ends else 0
    return last_end == text_length and min(lengths) >= len(tokens.ends)


def _apply_steps(text: bytes, steps: list[Step]) -> bytes:
    """Apply `steps` to `text` in a gap buffer, so that nearby edits copy few bytes."""
    buffer = bytearray(text) + bytes(sum(len(step.utf16) for step in steps))
    gap_start, gap_end = len(text), len(buffer)
    for _, at, removed, utf16, _ in steps:
        start = 2 * at
        shift = start - gap_start
        if shift > 0:
            buffer[gap_start:start] = buffer[gap_end : gap_end + shift]
        else:
            buffer[gap_end + shift : gap_end] = buffer[start:gap_start]
        gap_start, gap_end = start + len(utf16), gap_end + shift + 2 * removed
        buffer[start:gap_start] = utf16
    del buffer[gap_start:gap_end]
    return bytes(buffer)


def _get_excerpt(texts: Iterable[str]) -> str:
    """Return the heading or first words of the first non-blank text, as the page's `name` does."""
    for text in texts:
        heading = _HEADING.match(text)
        if match := _EXCERPT.search(_MARKUP.sub(r"\1", heading[0] if heading else text)):
            return " ".join(match[0].split())
    return ""
