"""Extracts the XML parts of a Word document within a budget, and streams their elements."""

import codecs
import posixpath
import re
import zipfile
import zlib
from collections.abc import Callable
from typing import IO
from xml.parsers import expat

from playground.protocol.errors import BadRequest, get_first_line
from playground.text_files.budget import CHUNK_SIZE, ReadBudget

type Attributes = dict[str, str]
type Part = list[bytes]

_MAX_XML_DEPTH = 256
_MAX_TAG_BYTES = 4 << 20
_ZIP_ENTRY_COST = 100  # Markup items per ZIP entry, for which zipfile builds an object.
_TEXT_ELEMENT = re.compile(r"<(?:\w+:)?t(?: [^<>]*+)?>([^<]*+)")


def extract_parts(name: str, file: IO[bytes], budget: ReadBudget) -> tuple[Part, Part]:
    """Return the main part and the styles part, which may be empty. Pictures are never read."""
    while chunk := file.read(CHUNK_SIZE):
        budget.markup_items.add_amount(_ZIP_ENTRY_COST * chunk.count(b"PK\1\2"), name)
    try:
        with zipfile.ZipFile(file) as archive:
            package = _Package(name, archive, budget)
            if not (main_path := package.find_related_part("", "officeDocument")):
                raise zipfile.BadZipFile("it has no main part")
            styles_path = package.find_related_part(main_path, "styles")
            document, styles = package.read_part(main_path), package.read_part(styles_path)
    # zipfile raises RuntimeError for a password, and the others for corrupt headers.
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise create_damage_error(name, get_first_line(error)) from error
    _count_text_characters(name, document, budget)
    return document, styles


def create_damage_error(name: str, cause: str) -> BadRequest:
    return BadRequest(f"{name} is damaged, has a password, or is not a Word document: {cause}")


def parse_part(
    name: str,
    part: Part,
    on_start: Callable[[str, Attributes], bool | None],
    on_end: Callable[[str], None] = lambda _: None,
    on_text: Callable[[str], None] = lambda _: None,
) -> None:
    """Stream `part` to the callbacks. If `on_start` returns False, that element is skipped.

    Names lose their namespace, so that Strict and Transitional OOXML are read alike.
    """
    depth = skipped_depth = 0

    def start_element(tag: str, attributes: Attributes) -> None:
        nonlocal depth, skipped_depth
        if (depth := depth + 1) > _MAX_XML_DEPTH:
            raise expat.ExpatError(f"its XML is nested over {_MAX_XML_DEPTH} levels deep")
        if not skipped_depth:
            attributes = {key.rpartition(":")[2]: value for key, value in attributes.items()}
            if on_start(tag.rpartition(":")[2], attributes) is False:
                skipped_depth = depth

    def end_element(tag: str) -> None:
        nonlocal depth, skipped_depth
        if not skipped_depth:
            on_end(tag.rpartition(":")[2])
        elif depth == skipped_depth:
            skipped_depth = 0
        depth -= 1

    def reject_doctype(*_: object) -> None:
        raise expat.ExpatError("its XML has a DTD")  # Entities could expand without bound.

    parser = expat.ParserCreate(intern=None)
    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = start_element, end_element
    parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = on_text, reject_doctype
    fed_bytes = 0
    try:
        for index, chunk in enumerate(part, 1):
            parser.Parse(chunk, index == len(part))
            if (fed_bytes := fed_bytes + len(chunk)) - parser.CurrentByteIndex > _MAX_TAG_BYTES:
                raise expat.ExpatError(f"an XML tag is over {_MAX_TAG_BYTES:,} bytes long")
    except (expat.ExpatError, LookupError, ValueError) as error:  # Includes bad encodings.
        raise create_damage_error(name, get_first_line(error)) from error


def _count_text_characters(name: str, document: Part, budget: ReadBudget) -> None:
    """Add the length of all text elements, plus 2 per paragraph, to `budget.characters`."""
    open_tag = ""
    for chunk in codecs.iterdecode(document, "utf-8", "ignore"):
        xml = open_tag + chunk
        text = "".join(_TEXT_ELEMENT.findall(xml))
        budget.characters.add_amount(
            len(text) - 3 * text.count("&") + 2 * xml.count("</w:p>"), name
        )
        # An element that continues in the next chunk is matched again there.
        last = _TEXT_ELEMENT.match(xml, max(xml.rfind("<"), 0))
        open_tag = "<t>" if last else ""


class _Package:
    def __init__(self, name: str, archive: zipfile.ZipFile, budget: ReadBudget) -> None:
        self._name, self._archive, self._budget = name, archive, budget
        # Part names are case-insensitive, and some programs write them with backslashes.
        self._entries = {
            entry.filename.lower().replace("\\", "/"): entry for entry in archive.infolist()
        }

    def find_related_part(self, source_path: str, relationship: str) -> str:
        """Return the path of the part that has `relationship` to `source_path`, or ""."""
        directory, file_name = posixpath.split(source_path)
        targets: list[str] = []

        def collect_target(_: str, attributes: Attributes) -> None:
            if attributes.get("Type", "").endswith(f"/{relationship}") and not targets:
                targets.append(posixpath.join("/", directory, attributes.get("Target", "")))

        relationships = self.read_part(posixpath.join(directory, "_rels", f"{file_name}.rels"))
        parse_part(self._name, relationships, collect_target)
        # Without a relationship, a part with the conventional name is used.
        target = targets[0] if targets else posixpath.join(directory, f"{relationship}.xml")
        path = posixpath.normpath(target).lstrip("/").lower()
        return path if path in self._entries else ""

    def read_part(self, path: str) -> Part:
        if not (entry := self._entries.get(path)):
            return []
        # zipfile cannot limit the decompressed size for other compression methods.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise zipfile.BadZipFile("it is compressed with a method that Word does not use")
        # zipfile decompresses at most `file_size` bytes.
        self._budget.markup_bytes.add_amount(entry.file_size, self._name)
        part = []
        with self._archive.open(entry) as file:
            while chunk := file.read(CHUNK_SIZE):
                self._budget.markup_items.add_amount(chunk.count(b"<"), self._name)
                part.append(chunk)
        return part
