"""Reads the body of an RTF document as its author sees it, with tracked changes accepted."""

import codecs
import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass

from playground.protocol.errors import BadRequest, get_first_line
from playground.text_files import rtf_tables
from playground.text_files.budget import CHUNK_SIZE, ReadBudget
from playground.text_files.docx_styles import get_heading_level
from playground.text_files.paragraphs import BOLD, ITALIC, DocumentParser, ParagraphBuilder

_HIDDEN, _DELETED, _MOVED = 4, 8, 16
_INVISIBLE = _HIDDEN | _DELETED | _MOVED
_FLAG_BY_WORD = {"i": ITALIC, "b": BOLD, "v": _HIDDEN, "deleted": _DELETED, "mvf": _MOVED}
_MAX_GROUP_DEPTH = 256
_TOKEN = re.compile(
    rb"""\\(?P<word>[a-zA-Z]+)(?P<number>-?\d{1,10})?\ ?
    |(?P<text>(?:[^\\{}]{1,4096}|\\'[0-9a-fA-F]{2}|\\[\\{}]){1,256})
    |(?P<symbol>[{}]|\\.)""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(rb"\\(?:'(..)|(.))")
_BINARY_DATA = re.compile(rb"\\(?:\\|bin(\d{1,10}) ?)")
_CONTROL_WORD = re.compile(rb"\\[a-zA-Z]++-?\d*+ ?")
_HEX_DIGITS = b"0123456789abcdefABCDEF"
_HEX_TO_ZERO = bytes.maketrans(_HEX_DIGITS, b"0" * len(_HEX_DIGITS))
_MIN_PICTURE_RUN = b"0" * 32
_PARAGRAPH_COST = 4  # Markup items per paragraph.
# Word writes a phonetic guide as a field with no result, whose code has the base text.
_RUBY_FIELD = re.compile(r"\s*EQ [^(]*\(\\s\\(?:up|do) ?\d+\([^)]*\)[,;](.*)\)\s*")


def open_rtf(name: str, data: bytes, budget: ReadBudget) -> DocumentParser:
    """Count `data` against `budget`, and return the function that parses it."""
    for chunk in _split_chunks(data):
        item_count = sum(map(chunk.count, (b"\\", b"{", b"}"))) - chunk.count(b"\\'")
        budget.markup_items.add_amount(
            item_count + _PARAGRAPH_COST * _count_paragraphs(chunk), name
        )
    data = _remove_binary_data(data)
    for chunk in _split_chunks(data):
        budget.characters.add_amount(_estimate_text_length(chunk), name)

    def parse_document(builder: ParagraphBuilder) -> None:
        try:
            _Parser(builder).parse_tokens(data)
        except (ValueError, LookupError) as error:
            raise BadRequest(f"{name} is damaged RTF: {get_first_line(error)}") from error

    return parse_document


def _split_chunks(data: bytes) -> Iterator[bytes]:
    """Yield `data` in slices of `CHUNK_SIZE` bytes, so that no scan holds the GIL for long."""
    return (data[start : start + CHUNK_SIZE] for start in range(0, len(data), CHUNK_SIZE))


def _count_paragraphs(chunk: bytes) -> int:
    return chunk.count(b"\\par") - chunk.count(b"\\pard") + chunk.count(b"\\\n")


def _estimate_text_length(chunk: bytes) -> int:
    """Estimate the text length of `chunk`, excluding control words, braces and picture data."""
    text = _CONTROL_WORD.sub(b"", chunk).translate(_HEX_TO_ZERO, b"{}\r\n")
    picture_length = len(_MIN_PICTURE_RUN) * text.count(_MIN_PICTURE_RUN)
    return len(text) - picture_length - 3 * text.count(b"\\'") + 2 * _count_paragraphs(chunk)


def _remove_binary_data(data: bytes) -> bytes:
    """Remove the payload of each \\binN, which may contain braces and backslashes."""
    if b"\\bin" not in data:
        return data
    parts, start, position = [], 0, 0
    while match := _BINARY_DATA.search(data, position):
        position = match.end() + int(match[1] or 0)
        if match[1]:
            parts.append(memoryview(data)[start : match.start()])
            start = position
    return b"".join([*parts, memoryview(data)[start:]])


@dataclass(slots=True)
class _Group:
    """The state that a closing brace restores."""

    destination: str = "body"  # Or "fonttbl", "stylesheet", "fldinst" or "skipped".
    flags: int = 0
    font: int | None = None
    style: tuple[str, int] = ("s", 0)
    heading_level: int = 0
    fallback_length: int = 1  # The number of fallback characters after each \\uN.


class _Parser:
    def __init__(self, builder: ParagraphBuilder) -> None:
        self._builder = builder
        self._group = _Group()
        self._stack: list[_Group] = []
        self._default_encoding, self._default_font = "cp1252", 0
        self._font_encodings: dict[int | None, str] = {}
        self._styles: dict[tuple[str, int], tuple[int, int]] = {}  # (hidden flag, heading level)
        self._decoders: dict[str, codecs.IncrementalDecoder] = {}
        self._captured: list[str] = []  # A style's name, or a field's code.
        self._is_starred = False
        self._pending_fallback = self._high_surrogate = 0

    def parse_tokens(self, data: bytes) -> None:
        for token in _TOKEN.finditer(data, data.index(b"{")):
            word, number, text, symbol = token.groups()
            if symbol == b"{":
                self._open_group()
            elif symbol == b"}":
                self._close_group()
                if not self._stack:
                    if re.compile(rb"[^\s\0}]").search(data, token.end()):
                        raise ValueError("text follows its closing brace")
                    return
            elif self._group.destination == "skipped":
                continue
            elif text:
                self._add_bytes(text)
            elif self._pending_fallback:
                self._pending_fallback -= 1
            else:
                self._apply_control_word((word or symbol[1:]).decode("latin-1"), number)
        raise ValueError("it ends before its closing brace")

    def _open_group(self) -> None:
        if len(self._stack) == _MAX_GROUP_DEPTH:
            raise ValueError(f"its groups are nested over {_MAX_GROUP_DEPTH} levels deep")
        self._stack.append(self._group)
        self._group, self._pending_fallback = copy.copy(self._group), 0

    def _close_group(self) -> None:
        if len(self._stack) == 1:
            self._end_paragraph()
        closed, self._group = self._group, self._stack.pop()
        self._pending_fallback, self._is_starred = 0, False
        if closed.destination == self._group.destination == "stylesheet" and self._captured:
            name_level = get_heading_level(self._pop_captured_text().strip("; "))
            self._styles[closed.style] = closed.flags & _HIDDEN, name_level or closed.heading_level
        elif closed.destination == "fldinst" and self._group.destination == "body":
            ruby = _RUBY_FIELD.fullmatch(self._pop_captured_text())
            self._add_text(ruby[1] if ruby else "")

    def _pop_captured_text(self) -> str:
        text, self._captured = "".join(self._captured), []
        return text

    def _apply_control_word(self, word: str, digits: bytes | None) -> None:
        group, number = self._group, int(digits) if digits else 1
        is_starred, self._is_starred = self._is_starred, word == "*"
        match word:
            case "fonttbl" | "stylesheet" | "fldinst":
                group.destination, self._captured = word, []
            case "s" | "cs":
                group.style = word, number
                if group.destination == "body":
                    hidden_flag, heading_level = self._styles.get(group.style, (0, 0))
                    group.flags |= hidden_flag
                    group.heading_level = heading_level if word == "s" else group.heading_level
            case _ if is_starred or word in rtf_tables.SKIPPED_DESTINATIONS:
                if group.destination == "body" and word in rtf_tables.OMITTED_BY_WORD:
                    self._builder.omitted.add(rtf_tables.OMITTED_BY_WORD[word])
                group.destination = "skipped"
            case _ if word in _FLAG_BY_WORD:
                flag = _FLAG_BY_WORD[word]
                group.flags = group.flags | flag if number else group.flags & ~flag
            case "plain":
                group.flags, group.font = 0, None
            case "pard":
                group.heading_level = 0
            case "outlinelevel":
                group.heading_level = number + 1 if 0 <= number < 9 else 0
            case "f":
                group.font = number
            case "u":
                self._add_code_unit(number % 0x10000)
                self._pending_fallback = group.fallback_length
            case "uc":
                group.fallback_length = max(number, 0)
            case "par" | "\n" | "\r" | "page" | "column":
                if not group.flags & _INVISIBLE:
                    self._end_paragraph()
            case "cell" | "nestcell" | "row" | "sect":
                self._end_paragraph()
            case _ if word in rtf_tables.CHARACTER_BY_WORD:
                self._add_text(rtf_tables.CHARACTER_BY_WORD[word])
            case "deff":
                self._default_font = number
            case "ansicpg" if number:
                self._default_encoding = rtf_tables.get_encoding(number)
            case "mac" | "pc" | "pca":
                self._default_encoding = {"mac": "mac_roman", "pc": "cp437", "pca": "cp850"}[word]
            case "fcharset" if number in rtf_tables.CODE_PAGE_BY_CHARSET:
                code_page = rtf_tables.CODE_PAGE_BY_CHARSET[number]
                self._font_encodings[group.font] = rtf_tables.get_encoding(code_page)
            case "cpg" if number:
                self._font_encodings[group.font] = rtf_tables.get_encoding(number)

    def _add_bytes(self, escaped: bytes) -> None:
        data = _ESCAPE.sub(_unescape_byte, escaped.translate(None, b"\r\n"))
        skipped_count = min(self._pending_fallback, len(data))
        self._pending_fallback -= skipped_count
        if self._group.destination == "fonttbl" or not (data := data[skipped_count:]):
            return
        font = self._default_font if self._group.font is None else self._group.font
        encoding = self._font_encodings.get(font, self._default_encoding)
        if encoding not in self._decoders:  # A multibyte character can span two tokens.
            self._decoders[encoding] = codecs.getincrementaldecoder(encoding)()
        decoder = self._decoders[encoding]
        decoder.errors = "strict" if self._group.destination == "body" else "ignore"
        self._add_text(decoder.decode(data))

    def _add_code_unit(self, unit: int) -> None:
        """Add a UTF-16 code unit. RTF writes an emoji as a surrogate pair."""
        if 0xD800 <= unit < 0xDC00 and not self._high_surrogate:
            self._high_surrogate = unit
            return
        units, self._high_surrogate = filter(None, (self._high_surrogate, unit)), 0
        text = b"".join(unit.to_bytes(2) for unit in units).decode("utf-16-be")
        self._add_text(text.replace("\u2028", "\n"))

    def _add_text(self, text: str) -> None:
        group = self._group
        if group.destination != "body":
            self._captured.append(text)
        elif not group.flags & _INVISIBLE:
            # RTF repeats a heading style's bold on the text, where it is not emphasis.
            flags = group.flags & ~BOLD if group.heading_level else group.flags
            self._builder.add_text(text, flags)

    def _end_paragraph(self) -> None:
        if self._high_surrogate:
            raise ValueError("it has half of a surrogate pair")
        if self._group.destination == "body":
            self._builder.end_paragraph(self._group.heading_level)


def _unescape_byte(escape: re.Match[bytes]) -> bytes:
    return escape[2] or int(escape[1], 16).to_bytes()
