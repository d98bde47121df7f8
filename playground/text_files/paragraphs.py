"""The formatted paragraphs that the DOCX, RTF and Markdown code exchange."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

ITALIC, BOLD = 1, 2
MAX_HEADING_LEVEL = 6
_STYLE_RUN = re.compile(rb"(.)\1*+")


class Paragraph(NamedTuple):
    text: str  # "\n" is a line break.
    styles: bytes  # ITALIC and BOLD flags, one byte for each character of `text`.
    heading_level: int = 0  # 0 for body text.

    def iterate_runs(self) -> Iterator[tuple[str, int]]:
        """Yield each maximal substring of `text` that has one style, with that style."""
        for run in _STYLE_RUN.finditer(self.styles):
            yield self.text[run.start() : run.end()], self.styles[run.start()]


class ParagraphBuilder:
    """Receives a document's visible text, and passes each non-empty paragraph to `emit`."""

    def __init__(self, emit: Callable[[Paragraph], None]) -> None:
        self.omitted: set[str] = set()  # Visible content that was skipped, such as "footnotes".
        self._emit = emit
        self._parts: list[str] = []
        self._styles = bytearray()

    def add_text(self, text: str, style: int) -> None:
        self._parts.append(text)
        self._styles += style.to_bytes() * len(text)

    def end_paragraph(self, heading_level: int = 0) -> None:
        if not self._parts:
            return
        text = "".join(self._parts).rstrip()
        start = len(text) - len(text.lstrip())
        if text:
            level = min(heading_level, MAX_HEADING_LEVEL)
            self._emit(Paragraph(text[start:], bytes(self._styles[start : len(text)]), level))
        self._parts.clear()
        self._styles.clear()


type DocumentParser = Callable[[ParagraphBuilder], None]
