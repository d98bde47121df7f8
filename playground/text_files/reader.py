"""Reads the text of files and directories: plain text, Word and RTF documents, and tables."""

import codecs
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from playground.protocol.errors import BadRequest
from playground.text_files import decoding, tables
from playground.text_files.budget import Counter, ReadBudget
from playground.text_files.docx_reader import open_docx
from playground.text_files.paragraphs import DocumentParser, Paragraph, ParagraphBuilder
from playground.text_files.rtf_reader import open_rtf
from playground.tokenization.normalization import normalize

type NamedFile = tuple[str, IO[bytes]]

_PROSE_SUFFIXES = (".txt", ".md", ".markdown", ".docx", ".rtf")
_TABLE_READERS = {
    **dict.fromkeys((".csv", ".tsv"), tables.read_csv_column),
    **dict.fromkeys((".jsonl", ".ndjson"), tables.read_json_lines_column),
}


def read_paths(
    paths: Sequence[Path],
    column: str | None = None,
    encoding: str = "utf-8",
    budget: ReadBudget | None = None,
) -> str:
    """Read files and directories, as `read_files` does."""
    file_paths = dict.fromkeys(file for path in paths for file in _list_files(path, column))
    return read_files(_open_paths(file_paths), column, encoding, budget)


def read_files(
    files: Iterable[NamedFile],
    column: str | None = None,
    encoding: str = "utf-8",
    budget: ReadBudget | None = None,
) -> str:
    """Return the cleaned text of `files`, with a blank line between files and between rows.

    A file's name selects its format. Without a `budget`, only each file's decompressed size is
    limited.
    """
    contents: Iterable[tuple[str, str | DocumentParser]] = (
        (name, _open_file(name, file, column, encoding, budget or _create_default_budget(name)))
        for name, file in files
    )
    if budget:
        contents = list(contents)  # Check all files against `budget` before parsing any.
    texts = (clean_text(_extract_text(name, content, budget)) for name, content in contents)
    return "\n\n".join(filter(None, texts))


def read_json_columns(path: Path, columns: list[str], encoding: str) -> list[list[str]]:
    """Return the cells of each of `columns` in a JSON Lines file, without trimming them."""
    name, budget = str(path), _create_default_budget(path.name)
    with _open_path(path) as file:
        data = _transcode_to_utf8(name, file, encoding, budget)
    cells = []
    for column in columns:
        try:
            raw_cells = tables.read_json_lines_column(name, data, column, budget)
            cells.append([decoding.CONTROL_CHARACTER.sub("", cell) for cell in raw_cells])
        except tables.MissingColumn as error:
            raise BadRequest(
                f"{name} has no key {column!r}. Each line needs {' and '.join(columns)}, "
                f"and these have: {error.names or 'none'}."
            ) from error
    return cells


def open_prose(
    name: str, file: IO[bytes], encoding: str, budget: ReadBudget
) -> str | DocumentParser:
    """Count `file` against `budget`. Return its text or, for DOCX and RTF, its parser."""
    chunks = decoding.read_chunks(name, file, budget)
    if decoding.get_format_suffix(name) == ".docx":
        if decoding.is_compressed(name) or not file.seekable():
            file = io.BytesIO(decoding.join_markup(name, chunks, budget))
        return open_docx(name, file, budget)
    head = next(chunks, b"")
    chunks = itertools.chain([head], chunks)
    # Detect RTF by content, since RTF files often have the suffix .doc.
    if head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(rb"{\rtf"):
        return open_rtf(name, decoding.join_markup(name, chunks, budget), budget)
    return _join_text(name, decoding.decode_chunks(name, chunks, encoding), "", budget.characters)


def format_document(
    name: str,
    parse: DocumentParser,
    format_paragraph: Callable[[Paragraph], str],
    budget: ReadBudget,
) -> tuple[str, set[str]]:
    """Return the formatted paragraphs between blank lines, and the content that was omitted."""
    text = io.StringIO()

    def write_paragraph(paragraph: Paragraph) -> None:
        budget.parsed_characters.add_amount(len(paragraph.text) + 2, name)
        text.write(format_paragraph(paragraph) + "\n\n")

    parse(builder := ParagraphBuilder(write_paragraph))
    return text.getvalue().removesuffix("\n\n"), builder.omitted


def clean_text(text: str) -> str:
    """Normalize `text`, and remove control characters and trailing spaces."""
    lines = normalize(decoding.CONTROL_CHARACTER.sub("", text)).split("\n")
    return "\n".join(map(str.rstrip, lines)).strip()


def _create_default_budget(name: str) -> ReadBudget:
    return ReadBudget.for_training_file(decoding.get_format_suffix(name))


def _open_file(
    name: str, file: IO[bytes], column: str | None, encoding: str, budget: ReadBudget
) -> str | DocumentParser:
    suffix = decoding.get_format_suffix(name)
    if suffix == ".json":
        raise BadRequest(f"{name}: JSON is read as JSON Lines, one object a line, named .jsonl.")
    if not (read_column := _TABLE_READERS.get(suffix)):
        return open_prose(name, file, encoding, budget)
    data = _transcode_to_utf8(name, file, encoding, budget)
    cells = read_column(name, data, column if column and column.strip() else None, budget)
    return _join_text(name, filter(None, map(str.strip, cells)), "\n\n", budget.characters)


def _extract_text(name: str, content: str | DocumentParser, budget: ReadBudget | None) -> str:
    if isinstance(content, str):
        return content
    budget = budget or _create_default_budget(name)
    return format_document(name, content, lambda paragraph: paragraph.text, budget)[0]


def _join_text(name: str, parts: Iterable[str], separator: str, length: Counter) -> str:
    counted_parts = []
    for part in parts:
        length.add_amount(len(part) + len(separator), name)
        counted_parts.append(part)
    return separator.join(counted_parts)


def _transcode_to_utf8(name: str, file: IO[bytes], encoding: str, budget: ReadBudget) -> bytes:
    """Return the text as UTF-8 bytes. One emoji would make a `str` use 4 bytes per character."""
    texts = decoding.decode_chunks(name, decoding.read_chunks(name, file, budget), encoding)
    return decoding.join_markup(name, (text.encode(errors="replace") for text in texts), budget)


def _open_paths(paths: Iterable[Path]) -> Iterator[NamedFile]:
    """Yield each file, which stays open until the next one is requested."""
    for path in paths:
        with _open_path(path) as file:
            yield str(path), file


def _open_path(path: Path) -> IO[bytes]:
    with BadRequest.wrap_os_errors(f"Cannot read {path}"):
        return path.open("rb")


def _list_files(path: Path, column: str | None) -> list[Path]:
    if not path.is_dir():
        return [path]
    # Without `column`, skip tables: in a directory they are usually metadata, not training text.
    suffixes = _PROSE_SUFFIXES if column is None else (*_PROSE_SUFFIXES, *_TABLE_READERS)
    hidden_prefixes = (".", "~$")  # Word's lock files start with ~$.
    files = [
        file
        for file in sorted(path.rglob("*"))
        if decoding.get_format_suffix(file.name) in suffixes
        and file.is_file()
        and not any(part.startswith(hidden_prefixes) for part in file.relative_to(path).parts)
    ]
    if not files:
        raise BadRequest(
            f"{path} holds no .txt, .md, .docx or .rtf file. For CSV or JSON Lines, add --column."
        )
    return files
