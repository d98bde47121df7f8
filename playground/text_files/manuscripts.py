"""Imports a file as Markdown, and exports Markdown as a Word document."""

import re
from typing import IO

from playground.protocol.replies import ImportedManuscript
from playground.text_files import markdown
from playground.text_files.budget import ROW_COST, ReadBudget
from playground.text_files.decoding import get_format_suffix
from playground.text_files.docx_writer import write_docx
from playground.text_files.reader import format_document, open_prose

_LINE_BREAK = re.compile("\r\n?|[\v\f]")


def import_manuscript(
    name: str, file: IO[bytes], encoding: str, budget: ReadBudget
) -> ImportedManuscript:
    """Convert `file` to Markdown. Unlike a voice's text, it is not normalized."""
    content = open_prose(name, file, encoding, budget)
    if not isinstance(content, str):
        text, omitted = format_document(name, content, markdown.format_paragraph, budget)
        return ImportedManuscript(text, sorted(omitted))
    is_markdown = get_format_suffix(name) in (".md", ".markdown")
    return ImportedManuscript(content if is_markdown else markdown.escape_text(content), [])


def export_manuscript(text: str, budget: ReadBudget) -> bytes:
    budget.characters.add_amount(len(text), "text")
    break_count = sum(map(text.count, "\n\r\v\f\t"))
    delimiter_count = sum(map(text.count, "*_\\"))
    budget.markup_items.add_amount(ROW_COST * (break_count + 2 * delimiter_count), "text")
    return write_docx(markdown.parse_paragraphs(_LINE_BREAK.sub("\n", text)))
