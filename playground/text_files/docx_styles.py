"""Resolves italics, bold, hidden text and heading levels through a Word document's styles."""

import re
from dataclasses import dataclass
from typing import Self

from playground.text_files.docx_package import Attributes, Part, parse_part
from playground.text_files.paragraphs import BOLD, ITALIC

HIDDEN = 4
_FLAG_BY_TAG = {"i": ITALIC, "b": BOLD, "vanish": HIDDEN}
_HEADING_NAME = re.compile(r"heading ?([1-9])|title", re.IGNORECASE)
_MAX_INHERITANCE_DEPTH = 32


@dataclass(slots=True)
class Properties:
    """The formatting that one style, paragraph or run sets."""

    style_id: str = ""  # The id of the referenced style or, for a style, of its parent.
    enabled_flags: int = 0
    disabled_flags: int = 0
    heading_level: int | None = None

    def set_from_element(self, tag: str, attributes: Attributes) -> None:
        value = attributes.get("val", "")
        if flag := _FLAG_BY_TAG.get(tag):
            if is_false(value):
                self.disabled_flags |= flag
            else:
                self.enabled_flags |= flag
        elif tag in ("rStyle", "pStyle", "basedOn"):
            self.style_id = value
        elif tag == "outlineLvl":  # outlineLvl is zero-based, and 9 means body text.
            self.heading_level = int(value) + 1 if re.fullmatch("[0-8]", value) else 0

    def apply_to_flags(self, flags: int) -> int:
        return flags & ~self.disabled_flags | self.enabled_flags


def is_false(value: str) -> bool:
    return value in ("0", "false", "off")


def get_heading_level(style_name: str) -> int | None:
    match = _HEADING_NAME.fullmatch(style_name)
    return int(match[1] or 1) if match else None


class StyleSheet:
    def __init__(self) -> None:
        self.defaults = self._current = Properties()
        self.default_paragraph_style = ""
        self._styles: dict[str, Properties] = {}
        self._resolved: dict[str, tuple[int, int]] = {}

    @classmethod
    def from_part(cls, name: str, part: Part) -> Self:
        sheet = cls()
        parse_part(name, part, sheet._start_element)
        return sheet

    def resolve_style(self, style_id: str) -> tuple[int, int]:
        """Return the flags and heading level of `style_id`, including inherited properties."""
        if style_id not in self._styles:  # Word treats an undefined style id as a built-in style.
            return 0, get_heading_level(style_id) or 0
        if style_id not in self._resolved:
            chain = [self._styles[style_id]]
            while chain[-1].style_id in self._styles and len(chain) < _MAX_INHERITANCE_DEPTH:
                chain.append(self._styles[chain[-1].style_id])
            flags = level = 0
            for style in reversed(chain):
                flags = style.apply_to_flags(flags)
                level = level if style.heading_level is None else style.heading_level
            self._resolved[style_id] = flags, level
        return self._resolved[style_id]

    def _start_element(self, tag: str, attributes: Attributes) -> bool:
        if tag == "style":
            style_id = attributes.get("styleId", "")
            self._current = self._styles[style_id] = Properties()
            is_default = not is_false(attributes.get("default", "0"))
            if is_default and attributes.get("type") == "paragraph":
                self.default_paragraph_style = style_id
        elif tag == "name":
            self._current.heading_level = get_heading_level(attributes.get("val", ""))
        else:
            self._current.set_from_element(tag, attributes)
        return tag not in ("rPrChange", "pPrChange", "tblStylePr", "latentStyles")
