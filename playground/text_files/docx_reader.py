"""Reads the body of a Word document as its author sees it, with tracked changes accepted.

No library is used, here or for RTF: python-docx, mammoth, docx2python, striprtf, pandoc, kreuzberg,
anydoc, undoc and office-oxide each either extract hidden text or drop visible text.
"""

from typing import IO

from playground.text_files.budget import ReadBudget
from playground.text_files.docx_package import (
    Attributes,
    create_damage_error,
    extract_parts,
    parse_part,
)
from playground.text_files.docx_styles import HIDDEN, Properties, StyleSheet, is_false
from playground.text_files.paragraphs import DocumentParser, ParagraphBuilder

# Tags of tracked formatting changes, phonetic guides, tab stops, and content that has a Fallback.
_SKIPPED_TAGS = {
    *("rPrChange", "pPrChange", "trPrChange", "tcPrChange", "tblPrChange"),
    *("rt", "tabs", "Choice"),
}
_OMITTED_BY_TAG = {
    "footnoteReference": "footnotes",
    "endnoteReference": "endnotes",
    "commentReference": "comments",
    "drawing": "pictures or text boxes",
    "pict": "pictures or text boxes",
    "txbxContent": "pictures or text boxes",
    "object": "embedded objects",
    "altChunk": "embedded objects",
    "oMath": "equations",
    "sym": "symbols",
    "numPr": "list numbers",
}
_CHARACTER_BY_TAG = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# Container elements whose properties can hide their content.
_CONTAINER_TAGS = {"tbl", "tr", "tc", "sdt"}


def open_docx(name: str, file: IO[bytes], budget: ReadBudget) -> DocumentParser:
    """Count `file` against `budget`, and return the function that parses it."""
    document, styles = extract_parts(name, file, budget)

    def parse_document(builder: ParagraphBuilder) -> None:
        body = _BodyReader(StyleSheet.from_part(name, styles), builder)
        parse_part(name, document, body.start_element, body.end_element, body.add_characters)
        if not body.has_body:
            raise create_damage_error(name, "it has no body")

    return parse_document


class _BodyReader:
    def __init__(self, styles: StyleSheet, builder: ParagraphBuilder) -> None:
        self.has_body = False
        self._styles, self._builder = styles, builder
        self._paragraph, self._run = Properties(), Properties()
        self._in_row_properties = self._in_text = self._in_paragraph_properties = False
        self._is_mark_removed = False  # If true, the paragraph merges with the next one.
        self._hidden_containers = [False]
        self._open_fields = [False]  # Per open field: whether the parser is in its code.

    def start_element(self, tag: str, attributes: Attributes) -> bool:
        value = attributes.get("val", "")
        match tag:
            case "t":
                self._in_text = True
            case "r":
                self._run = Properties()
            case "p":
                self._paragraph = Properties(self._styles.default_paragraph_style)
                self._run, self._is_mark_removed = Properties(), False
            case "pPr":
                self._in_paragraph_properties = True
            case "pStyle" | "outlineLvl":
                self._paragraph.set_from_element(tag, attributes)
            case "rStyle" | "i" | "b" | "vanish":
                self._run.set_from_element(tag, attributes)
            case "del" | "moveFrom":
                self._is_mark_removed |= self._in_paragraph_properties
                self._hidden_containers[-1] |= self._in_row_properties
                return False
            case "trPr":
                self._in_row_properties = True
            case "fldChar":
                self._track_field(attributes.get("fldCharType", ""))
            case "br" if attributes.get("type") in ("page", "column"):
                if not self._compute_flags() & HIDDEN:
                    self._builder.end_paragraph(self._compute_heading_level())
            case "body":
                self.has_body = True
            case _ if tag in _CONTAINER_TAGS:
                self._hidden_containers.append(self._hidden_containers[-1])
            case "hidden" | "showingPlcHdr" | "cellDel":
                self._hidden_containers[-1] |= not is_false(value)
            case "vMerge":  # Only the first of vertically merged cells is shown.
                self._hidden_containers[-1] |= value != "restart"
            case "tblStyle":
                self._hidden_containers[-1] |= bool(self._styles.resolve_style(value)[0] & HIDDEN)
            case _ if tag in _CHARACTER_BY_TAG:
                self._add_text(_CHARACTER_BY_TAG[tag])
            case _ if tag in _OMITTED_BY_TAG:
                self._builder.omitted.add(_OMITTED_BY_TAG[tag])
                return False
        return tag not in _SKIPPED_TAGS

    def end_element(self, tag: str) -> None:
        if tag == "t":
            self._in_text = False
        elif tag == "trPr":
            self._in_row_properties = False
        elif tag == "pPr":
            self._in_paragraph_properties = False
            self._is_mark_removed |= bool(self._compute_flags() & HIDDEN)
        elif tag in ("tc", "body") or (tag == "p" and not self._is_mark_removed):
            self._builder.end_paragraph(self._compute_heading_level())
        if tag in _CONTAINER_TAGS:
            self._hidden_containers.pop()

    def add_characters(self, text: str) -> None:
        if self._in_text:
            self._add_text(text.replace("\n", " "))

    def _add_text(self, text: str) -> None:
        if not (flags := self._compute_flags()) & HIDDEN:
            self._builder.add_text(text, flags)

    def _track_field(self, boundary: str) -> None:
        if boundary == "begin":
            self._open_fields.append(True)
        elif len(self._open_fields) > 1:
            self._open_fields.pop()
            if boundary == "separate":
                self._open_fields.append(self._open_fields[-1])

    def _compute_flags(self) -> int:
        """Return the current run's flags. ECMA-376 17.7.3: styles toggle, and the run overrides."""
        if self._hidden_containers[-1] or self._open_fields[-1]:
            return HIDDEN
        flags, _ = self._styles.resolve_style(self._paragraph.style_id)
        if self._compute_heading_level():
            flags &= HIDDEN  # A heading style's bold or italics is not emphasis.
        if self._run.style_id:
            flags ^= self._styles.resolve_style(self._run.style_id)[0]
        return self._run.apply_to_flags(flags | self._styles.defaults.enabled_flags)

    def _compute_heading_level(self) -> int:
        if self._paragraph.heading_level is not None:
            return self._paragraph.heading_level
        return self._styles.resolve_style(self._paragraph.style_id)[1]
