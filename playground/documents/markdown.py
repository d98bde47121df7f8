"""A document's Markdown file: its name, its decoding, and the steps that record external edits."""

import codecs
import difflib
import itertools
import re
import secrets
import unicodedata
from collections.abc import Iterable, Iterator

import pathvalidate

from playground.documents.document import Document, Step, encode_utf16
from playground.documents.errors import InvalidDocument

_MAX_STEM_BYTES = 120
# difflib is quadratic in the worst case, so a changed range with more lines than this is recorded
# as one splice.
_MAX_DIFF_LINES = 10_000
_LINE_BREAK = re.compile(r"\r\n?")


def choose_file_name(name: str, existing_names: Iterable[str]) -> str:
    """Derive a portable file name from `name` that collides with none of `existing_names`."""
    printable = "".join(character if character.isprintable() else " " for character in name[:500])
    # A leading dot would hide the file, and commands read a leading hyphen as an option.
    words = pathvalidate.sanitize_filename(printable.lstrip(" .-#"), " ", max_len=_MAX_STEM_BYTES)
    stem = unicodedata.normalize("NFC", " ".join(words.split()).strip(" .-#")) or "Untitled"
    reserved = set(map(_fold_file_name, existing_names))
    candidates = (f"{stem} {n}.md" if n > 1 else f"{stem}.md" for n in itertools.count(1))
    return next(name for name in candidates if _fold_file_name(name) not in reserved)


def decode_markdown(data: bytes) -> str:
    """Decode UTF-8, or UTF-16 with a byte-order mark, and normalize line breaks to LF."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise InvalidDocument("It is not UTF-8 text. Save it as UTF-8, or import it in the page.")
    return _LINE_BREAK.sub("\n", text)


def record_external_edit(document: Document, text: str, timestamp: int) -> Document:
    """Append steps that change `document.text` to `text`, as one entry in the undo history."""
    if text == _LINE_BREAK.sub("\n", document.text):
        return document
    header, steps = document.header, list(document.steps)
    head = header["head"]
    for at, removed, inserted in _compute_splices(document.text, text):
        fields = {"parent": head, "at": at, "removed": removed, "text": inserted}
        head = len(steps)
        steps.append(
            Step.from_fields(fields | {"id": secrets.token_hex(8), "external": True}, head)
        )
    # `movedAt` must increase, even if a browser with a skewed clock set its previous value.
    moved_at = max(timestamp, header.get("movedAt", 0) + 1)
    changes = {"head": head, "movedAt": moved_at, "updated": timestamp}
    if "history" in header:
        changes["history"] = {"undo": [*header["history"]["undo"], header["head"]], "redo": []}
    return Document(header | changes, steps)


def _compute_splices(before: str, after: str) -> Iterator[tuple[int, int, str]]:
    """Yield (at, removed, text) for each changed block of lines, in UTF-16 code units.

    Unchanged text between two blocks keeps its token records, and is not stored again.
    """
    at, before, after = _trim_common_ends(before, after)
    old_lines, new_lines = before.splitlines(keepends=True), after.splitlines(keepends=True)
    blocks = [(before, after)]
    if max(len(old_lines), len(new_lines)) <= _MAX_DIFF_LINES:
        opcodes = difflib.SequenceMatcher(None, old_lines, new_lines).get_opcodes()
        blocks = [("".join(old_lines[a:b]), "".join(new_lines[c:d])) for _, a, b, c, d in opcodes]
    for old_block, new_block in blocks:
        if old_block != new_block:
            offset, removed, inserted = _trim_common_ends(old_block, new_block)
            yield at + offset, _count_code_units(removed), inserted
        at += _count_code_units(new_block)


def _trim_common_ends(first: str, second: str) -> tuple[int, str, str]:
    """Strip the common prefix and suffix. Return the prefix's UTF-16 length and both remainders."""
    prefix = _find_common_prefix(first, second)
    first, second = first[len(prefix) :], second[len(prefix) :]
    suffix = _find_common_prefix(first[::-1], second[::-1])[::-1]
    return _count_code_units(prefix), first.removesuffix(suffix), second.removesuffix(suffix)


def _find_common_prefix(first: str, second: str) -> str:
    pairs = enumerate(zip(first, second, strict=False))
    return first[: next((index for index, (a, b) in pairs if a != b), len(second))]


def _count_code_units(text: str) -> int:
    return len(encode_utf16(text)) // 2


def _fold_file_name(name: str) -> str:
    """Fold `name` as case-insensitive file systems do."""
    return unicodedata.normalize("NFC", name).casefold()
