"""Files in every format that exceed a limit of `size` characters. Benchmarks also use them."""

import bz2
import gzip
import lzma
import random

from tests.text_files.builders import build_docx, build_paragraph, build_rtf, build_run, build_zip

LINE = "The miller rose early, ate his bread, and went down to the river. "
RUN = build_run(LINE, '<w:rFonts w:ascii="Times"/><w:sz w:val="24"/><w:lang w:val="en-GB"/>')


def repeat_line(template, size):
    """Repeat `template`, which contains one LINE, to 2% more than `size` characters of text."""
    return template * int(1.02 * size / len(LINE))


def compress_prose(size):
    """Return bzip2 streams that expand to more than `size` bytes of shuffled words."""
    text = " ".join(random.Random(0).choices(LINE.split(), k=size // 40))
    return bz2.compress(text.encode()) * 10


def build_json_keys(count):
    return ("{" + ",".join(f'"{index}":0' for index in range(count)) + "}").encode()


OVERSIZED_FILES = {
    "short-lines.txt.xz": lambda size: lzma.compress(b"a\n" * 9 * size, preset=0),
    "blank-lines.txt.gz": lambda size: gzip.compress(b"\r\n" * 9 * size, 1),
    "prose.txt.bz2": lambda size: compress_prose(size),
    "emoji.txt": lambda size: ("😀" + "a" * 999).encode() * (size // 130),
    "accents.md": lambda size: "e\u0301\u00a0".encode() * (size // 2),
    "empty-paragraphs.docx": lambda size: build_docx("<w:p/>" * 3 * size),
    "prose.docx": lambda size: build_docx(repeat_line(build_paragraph(RUN), size)),
    "one-run.docx": lambda size: build_docx(build_paragraph(build_run("a" * 19 * size))),
    "spaces.docx": lambda size: build_docx(" " * 21 * size),
    "late-text.docx": lambda size: build_docx(
        "<w:p/>" * (size // 3) + build_paragraph(build_run("a" * size * 2))
    ),
    "styles.docx": lambda size: build_docx("", "<w:style/>" * size),
    "entries.docx": lambda size: build_zip(dict.fromkeys(map(str, range(size // 100)), "")),
    "prose.rtf": lambda size: build_rtf(repeat_line(rf"{{\f0\fs24 {LINE}}}\par ", size)),
    "cyrillic.rtf": lambda size: build_rtf(r"\'e4\'e0 " * (size // 2)),
    "unicode.rtf": lambda size: build_rtf(r"\u1076?" * (size + 1)),
    "short-paragraphs.rtf": lambda size: build_rtf(r"a\par " * (size * 2 // 5)),
    "groups.rtf.gz": lambda size: gzip.compress(build_rtf("{}" * size), 1),
    "short-rows.csv": lambda size: b"text\n" + b"a\n" * 3 * size,
    "rows.csv": lambda size: b"id,text\n" + (b"1," + b"a" * 16 + b"\n") * (size // 17),
    "prose.csv.bz2": lambda size: bz2.compress(b"text\n") + compress_prose(size) * 4,
    "cells.csv": lambda size: b"id,text\n" + b"," * 7 * size,
    "one-cell.tsv": lambda size: (
        'id\ttext\n1\t"😀'.encode() + (b"a" * 999 + b"\n") * (size // 140) + b'"'
    ),
    "rows.jsonl": lambda size: (b'{"text": "' + b"a" * 20 + b'"}\n') * (size // 20),
    "short-rows.jsonl.gz": lambda size: gzip.compress(b"{}\n" * size, 1),
    "arrays.jsonl": lambda size: b'{"a":[' + b"[]," * 2 * size + b"[]]}",
    "keys.jsonl": lambda size: build_json_keys(size // 5),
}


def build_many_files(size):
    """Return documents that are each within the limits, but whose total exceeds them."""
    return [("part.docx", build_docx("<w:p/>" * (size // 5)))] * 20
