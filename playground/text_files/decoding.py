"""Streams a file's bytes, decompressed, and its text, decoded."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import IO, Any

from playground.protocol.errors import BadRequest
from playground.text_files.budget import CHUNK_SIZE, ReadBudget

_CONTROL_CHARACTERS = "".join(map(chr, range(9)))
CONTROL_CHARACTER = re.compile(f"[{_CONTROL_CHARACTERS}]")
_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_ENCODING_BY_BOM = {
    codecs.BOM_UTF32_LE: "utf-32",  # Must precede the UTF-16 BOM, which is a prefix of this one.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def is_compressed(name: str) -> bool:
    return PurePath(name).suffix.lower() in _DECOMPRESSORS


def get_format_suffix(name: str) -> str:
    """Return the lowercase suffix of `name`, ignoring a compression suffix."""
    return PurePath(PurePath(name).stem if is_compressed(name) else name).suffix.lower()


def read_chunks(name: str, file: IO[bytes], budget: ReadBudget) -> Iterator[bytes]:
    """Yield the contents of `file`, decompressed if `name` has a compression suffix."""
    suffix = PurePath(name).suffix.lower()
    decompress = _DECOMPRESSORS.get(suffix)
    counter = budget.bzip2_bytes if suffix == ".bz2" else budget.decompressed_bytes
    try:
        source = decompress(file) if decompress else file
        while chunk := source.read(CHUNK_SIZE):
            if decompress:
                counter.add_amount(len(chunk), name)
            yield chunk
    except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error) as error:
        raise BadRequest(f"Cannot read {name}: {error}.") from error


def join_markup(name: str, chunks: Iterable[bytes], budget: ReadBudget) -> bytes:
    """Concatenate `chunks` without a second copy, counting them in `budget.markup_bytes`."""
    buffer = io.BytesIO()
    for chunk in chunks:
        budget.markup_bytes.add_amount(buffer.write(chunk), name)
    return buffer.getvalue()


def decode_chunks(name: str, chunks: Iterator[bytes], encoding: str) -> Iterator[str]:
    """Yield text with LF line ends. A byte-order mark overrides `encoding`, as in a browser."""
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)  # Raises for non-text codecs such as rot13.
    except (LookupError, ValueError) as error:
        raise BadRequest(f"--encoding {encoding[:80]!r} is not a known text encoding.") from error
    head = next(chunks, b"")
    encoding = next((v for bom, v in _ENCODING_BY_BOM.items() if head.startswith(bom)), encoding)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    for chunk in itertools.chain([head], chunks, [b""]):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeError:
            text = None
        if text is None or any(character in text for character in _CONTROL_CHARACTERS):
            raise BadRequest(
                f"{name} is a binary file, or text that is not in {encoding}. Save it as .docx or "
                "as UTF-8 text, or name its encoding, such as --encoding cp1252."
            )
        yield text
