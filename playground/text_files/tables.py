"""Reads named columns of text from a CSV, TSV or JSON Lines file."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator

import msgspec

from playground.protocol.errors import BadRequest, TooLarge
from playground.protocol.json_depth import MAX_JSON_DEPTH, exceeds_json_depth
from playground.text_files.budget import ROW_COST, ReadBudget

DEFAULT_COLUMN = "text"
_DELIMITERS = "\t,;|"
_NO_DELIMITER = "\0"  # Never occurs in decoded text, so each record is one cell.
_MAX_TITLE_LINES = 10
_MAX_HEADER_BYTES = 100_000
_MAX_JSON_KEYS = 100_000
# Matches if every quotation mark belongs to a quoted cell of tab-separated values.
_QUOTED_TSV = re.compile(rb'(?:(?: *+"(?:[^"]++|"")*+"|[^"\t\n]*+)(?:[\t\n]|\Z))*+')
_JSON_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])
_JSON_CELL = msgspec.json.Decoder(str | None)


def read_csv_column(
    name: str, data: bytes, column: str | None, budget: ReadBudget
) -> Iterator[str]:
    """Yield the cells under the header `column`. `data` is UTF-8 with LF line ends."""
    if not data or data.isspace():
        return
    csv.field_size_limit(2**31 - 1)  # Remove the default limit of 128 KiB per cell.
    column = column or DEFAULT_COLUMN
    budget.markup_items.add_amount(ROW_COST * data.count(b"\n"), name)
    top_lines = data[:_MAX_HEADER_BYTES].decode(errors="ignore").split("\n")[:_MAX_TITLE_LINES]
    title_count, delimiter = _find_header(name, top_lines, column)
    budget.markup_items.add_amount(data.count(delimiter.encode()), name)

    rows = _parse_rows(name, data, title_count, delimiter, budget)
    _, header = next(rows)
    names = _split_line(top_lines[title_count], delimiter)
    index = names.index(_match_names(names, column)[0])
    for line_number, cells in rows:
        if any(cells[len(header) :]):
            raise _create_row_error(name, line_number, "it has more cells than the header")
        if index < len(cells):
            yield cells[index]
        elif title_count and any(map(str.strip, cells)):  # The detected header was not one.
            raise _create_row_error(name, line_number, f"it has no cell under {column!r}")


def read_json_lines_column(
    name: str, data: bytes, column: str | None, budget: ReadBudget
) -> Iterator[str]:
    """Yield each record's `column`, or "". It defaults to `text`, or else to the only key."""
    budget.markup_items.add_amount(ROW_COST * data.count(b"\n") + data.count(b","), name)
    column_name = column or DEFAULT_COLUMN
    all_keys: dict[str, None] = {}
    has_records = has_column = False
    for line_number, record in _parse_json_lines(name, data, budget):
        if not has_column and len(all_keys) < _MAX_JSON_KEYS:
            all_keys |= dict.fromkeys(record)
        keys = _match_names(record, column_name)
        has_records, has_column = True, has_column or bool(keys)
        try:
            cell = _JSON_CELL.decode(record[keys[0]]) if keys else None
        except msgspec.DecodeError as error:
            message = f"{name}, line {line_number}: {column_name!r} is not a string."
            raise BadRequest(message) from error
        yield cell or ""
    if has_records and not has_column:
        if column or len(all_keys) != 1:
            raise MissingColumn(name, column_name, all_keys)
        yield from read_json_lines_column(name, data, next(iter(all_keys)), budget)


class MissingColumn(BadRequest):
    def __init__(self, name: str, column: str, names: Iterable[str], advice: str = "") -> None:
        self.names = ", ".join(itertools.islice(names, 100))[:200]
        super().__init__(
            f"{name} has no column {column!r}. {advice}Choose one with --column: {self.names}."
        )


def _find_header(name: str, lines: list[str], column: str) -> tuple[int, str]:
    """Return the number of title lines above the header that names `column`, and the delimiter.

    A title line has fewer cells than the header. With a single column, an empty row must separate
    the title from the header.
    """
    for index, line in enumerate(lines):
        for delimiter in (*(mark for mark in _DELIMITERS if mark in line), _NO_DELIMITER):
            names = _split_line(line, delimiter)
            if not _match_names(names, column):
                continue
            widths = [len(_split_line(title, delimiter)) for title in lines[:index]]
            is_set_apart = len(names) == 1 and widths[-1:] == [0]
            if max(widths, default=0) < len(names) + is_set_apart:
                return index, delimiter
    first_rows = (_split_line(line, max(_DELIMITERS, key=line.count)) for line in lines[:3])
    advice = (
        "Its first row must name the columns; a title above that row must be narrower than it, or "
        "have an empty row below it if there is one column. "
    )
    widest_row = max(first_rows, key=len)
    raise MissingColumn(name, column, widest_row, advice)


def _split_line(line: str, delimiter: str) -> list[str]:
    """Return the cells of `line`, without trailing empty ones."""
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _match_names(names: Iterable[str], column: str) -> list[str]:
    """Return `column` if it is in `names`, or else the names that differ in case or padding."""
    if column in names:
        return [column]
    return [name for name in names if name.strip().casefold() == column.strip().casefold()]


def _parse_rows(
    name: str, data: bytes, title_count: int, delimiter: str, budget: ReadBudget
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row after the first `title_count` lines."""
    file = io.BytesIO(data)
    row_start = sum(map(len, itertools.islice(file, title_count)))
    # Some TSV writers quote cells that contain quotation marks, and others never quote.
    is_literal = delimiter in ("\t", _NO_DELIMITER) and not _QUOTED_TSV.fullmatch(data, row_start)

    def read_lines() -> Iterator[str]:
        for line in file:
            _check_row_size(name, file.tell() - row_start, budget)
            yield line.decode()

    reader = csv.reader(
        read_lines(),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL,
        strict=True,
        skipinitialspace=True,
    )
    try:
        for cells in reader:
            row_start = file.tell()
            yield title_count + reader.line_num, cells
    except csv.Error as error:
        raise _create_row_error(name, title_count + reader.line_num, str(error)) from error


def _parse_json_lines(
    name: str, data: bytes, budget: ReadBudget
) -> Iterator[tuple[int, dict[str, msgspec.Raw]]]:
    for line_number, line in enumerate(io.BytesIO(data), 1):
        if len(line) > MAX_JSON_DEPTH:  # A shorter line cannot fail `_check_json_line`.
            _check_json_line(name, line_number, line, budget)
        if line.isspace():
            continue
        try:
            yield line_number, _JSON_OBJECT.decode(line)
        except msgspec.DecodeError as error:
            message = f"{name}, line {line_number} is not one JSON object: {error}."
            raise BadRequest(message) from error


def _check_json_line(name: str, line_number: int, line: bytes, budget: ReadBudget) -> None:
    _check_row_size(name, len(line), budget)
    budget.markup_items.add_amount(line.count(b"[") + line.count(b"{"), name)
    if line.count(b":") > _MAX_JSON_KEYS:
        raise TooLarge(f"{name}, line {line_number} is over the limit of {_MAX_JSON_KEYS:,} keys.")
    if exceeds_json_depth(line.decode("latin-1")):
        raise BadRequest(f"{name}, line {line_number} is nested too deeply.")


def _check_row_size(name: str, byte_count: int, budget: ReadBudget) -> None:
    """Check a row's `byte_count` against `budget.characters`, at three bytes per character."""
    budget.characters.check_limit(byte_count // 3, name)


def _create_row_error(name: str, line_number: int, cause: str) -> BadRequest:
    return BadRequest(
        f"{name}, line {line_number}: {cause}. A cell that holds the separator or a quotation mark "
        "must be quoted."
    )
