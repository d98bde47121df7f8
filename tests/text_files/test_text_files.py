import bz2
import csv
import gzip
import io
import json
import lzma
import unicodedata

import docx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from playground.protocol.errors import BadRequest
from playground.text_files.reader import read_paths
from playground.training.examples import Example, read_examples
from tests.text_files.builders import read_bytes


@pytest.fixture
def rows():
    days = [f"The miller rose on day {day}.\nHe ate, and went home." for day in range(20)]
    return [*days, '"Ääkköset; and, commas," she said.']


def build_table(rows, delimiter=",", header=("id", "text")):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([header, *enumerate(rows)])
    return file.getvalue().encode()


def build_json_lines(rows):
    return "".join(json.dumps({"id": 1, "text": row}) + "\n" for row in rows).encode()


def build_prose(rows):
    return "\n\n".join(rows).encode()


def build_docx(rows):
    document, file = docx.Document(), io.BytesIO()
    for row in rows:
        document.add_paragraph(row)
        document.add_paragraph("")
    document.save(file)
    return file.getvalue()


def build_rtf(rows):
    body = "\\par\r\n".join(rows).replace(".\n", ".\\line ").replace("Ää", r"\'c4\u228?")
    head = r"{\rtf1\ansi\ansicpg1252{\fonttbl{\f0 Times;}}{\info{\author Me}}\f0\fs24 "
    return (head + body.replace("ö", r"{\i \'f6}") + "}").encode()


def build_single_column(rows):
    file = io.StringIO()
    csv.writer(file).writerows([row] for row in rows)
    return file.getvalue().encode()


FILE_BUILDERS = {
    "novel.docx": build_docx,
    "novel.RTF": build_rtf,
    "novel.doc": build_rtf,
    "named.csv": lambda rows: build_single_column(["Text", *rows]),
    "named.tsv": lambda rows: build_single_column(["text", *rows]),
    "titled-column.csv": lambda rows: build_single_column(["My stories, 2024", "", "text", *rows]),
    "title-with-a-comma.csv": lambda rows: b'"My stories, 2024"\r\n' + build_table(rows),
    "padded-title.csv": lambda rows: b"Stories,\r\nAll of 2024.,\r\n,\r\n" + build_table(rows),
    "plain.txt": build_prose,
    "notes.md": build_prose,
    "windows.TXT": lambda rows: (
        b"\xef\xbb\xbf" + build_prose(rows).replace(b"\n", b"\r\n") + b"\r\n"
    ),
    "mac.txt": lambda rows: unicodedata.normalize("NFD", " \n\n".join(rows)).encode(),
    "book.txt.gz": lambda rows: gzip.compress(build_prose(rows)),
    "book.txt.bz2": lambda rows: bz2.compress(build_prose(rows)),
    "book.txt.xz": lambda rows: lzma.compress(build_prose(rows)),
    "commas.csv": build_table,
    "semicolons.csv": lambda rows: build_table(rows, ";"),
    "tabs.tsv": lambda rows: build_table(rows, "\t"),
    "excel.csv": lambda rows: (
        b"\xef\xbb\xbf" + build_table(rows, header=("Id", " Text")) + b",\r\n\r\n"
    ),
    "titled.csv": lambda rows: b"My stories, 2024\r\n\r\n" + build_table(rows, ";"),
    "rows.jsonl": lambda rows: build_json_lines(rows) + b'\n{"text": null}\n{"id": 3}\n',
    "rows.jsonl.gz": lambda rows: gzip.compress(build_json_lines(rows)),
}


@pytest.mark.parametrize("name", FILE_BUILDERS)
def test_every_format_gives_same_text(name, rows, tmp_path):
    (tmp_path / name).write_bytes(FILE_BUILDERS[name](rows))
    assert read_paths([tmp_path / name]) == "\n\n".join(rows)
    assert read_bytes(name, FILE_BUILDERS[name](rows)) == "\n\n".join(rows)


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("a.tsv", "id\ttext\n", "1\t{}\n"),
        ("a.tsv", "text\tid\n", "{}\t1\n"),
        ("a.tsv", "text\n", "{}\n"),
        ("a.csv", "text\n", "{}\n"),
    ],
)
def test_bare_quotation_marks_are_literal(name, header, row):
    cells = ['"Come in," she said.', '"No."', '"It goes on', 'and ends."', "Well; yes."]
    data = (header + "".join(map(row.format, cells))).encode()
    assert read_bytes(name, data) == "\n\n".join(cells)


@pytest.mark.parametrize(
    "rows",
    [
        ["Roses are red", "Violets are blue", "Sugar", "is sweet and so", "are you"],
        ["Roses are red", "Sugar", "is sweet and so", "are you"],
        ["Sugar", "is sweet and so", "are you"],
        ["Roses are red", "Violets are blue", "text", "me if you", "miss me too"],
        ["apple", "text", "word", "zebra"],
        ["Story", "It began.", "It ended."],
    ],
)
def test_single_column_without_named_header_is_rejected(rows):
    with pytest.raises(BadRequest, match=f"no column 'text'.*--column: {rows[0]}"):
        read_bytes("a.csv", "\n".join(rows).encode())


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([*',;\t"\n\n\f a.', "text", "Story"])), st.sampled_from([None, " "])
)
def test_arbitrary_table_is_read_or_rejected(parts, column):
    data = "".join(["first\n", *parts, "\nlast"]).encode()
    try:
        text = read_bytes("a.csv", data, column)
    except BadRequest as error:
        text = str(error)
    assert "a.csv" in text or "text" in parts or text.endswith("last")


def test_blank_column_is_ignored_and_unknown_encoding_is_rejected():
    assert read_bytes("a.csv", b" \n", " ") == ""
    assert read_bytes("a.csv", b"id,text\n1,Hello\n", " ") == "Hello"
    for encoding in ("a\0", "", "rot13", "nothing"):
        with pytest.raises(BadRequest, match="not a known text encoding"):
            read_bytes("a.txt", b"abc", encoding=encoding)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.text('ab ,;|"\t\n', max_size=8).map("{}.".format), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
)
def test_csv_writer_output_round_trips(cells, delimiter):
    assert read_bytes("a.csv", build_table(cells, delimiter)) == read_bytes(
        "a.jsonl", build_json_lines(cells)
    )


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_encoding_without_bom_must_be_named(encoding, rows):
    text = "\n\n".join(rows)
    assert read_bytes("book.txt", text.encode(encoding), encoding=encoding) == text
    with pytest.raises(BadRequest, match=r"book\.txt.*--encoding"):
        read_bytes("book.txt", text.encode(encoding))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_bom_overrides_encoding(encoding):
    data = "\ufeffZoë 😀\r\nran.".encode(encoding)
    assert read_bytes("book.txt", data, encoding="cp1251") == "Zoë 😀\nran."


def test_directory_reads_each_non_hidden_file_once(tmp_path):
    story = "It began."
    (tmp_path / "~$open.docx").write_bytes(b"\2Me")
    (tmp_path / "part").mkdir()
    (tmp_path / "a.txt").write_text(story)
    (tmp_path / "part" / "b.md").write_text("The end.")
    (tmp_path / "._a.txt").write_bytes(b"\0\5\26\7")
    (tmp_path / "cover.png").write_bytes(b"\x89PNG")
    (tmp_path / "index.csv").write_text("id,title\n1,A title\n")
    assert read_paths([tmp_path, tmp_path / "a.txt"]) == f"{story}\n\nThe end."
    assert read_paths([tmp_path], column="title") == f"{story}\n\nA title\n\nThe end."


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("letter.odt", b"PK\3\4" * 5, "binary file"),
        ("letter.docx", b"PK\3\4" * 5, "not a Word document"),
        ("a.rtf", rb"{\rtf1 \u-10179?}", "damaged RTF"),
        ("a.csv", b"Stories\ntitle,body\nA,B\nC,D\n", "--column: title, body"),
        ("a.csv", b'1,"It began."\n2,"It ended."\n', "first row must name the columns"),
        ("cut.txt.gz", gzip.compress(b"words " * 5000)[:-9], r"Cannot read .*cut\.txt\.gz"),
        ("a.csv", b"title,body\nA,B\n", "--column: title, body"),
        ("a.csv", b"id,text\n1,fine\n2,not, quoted\n", "line 3"),
        ("a.csv", b'id,text\n1,"never closed\n2,swallowed\n', "line 3"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2"),
        ("a.jsonl", b'{"text": ["a"]}\n', "line 1: 'text' is not a string"),
        ("a.jsonl", b'{"a":' + b"[" * 9999 + b"]" * 9999 + b"}", "line 1 is nested too deeply"),
        ("a.csv", b"kind,body\ntext,Hello there\nimage,A cat\n", "--column: kind, body"),
        ("a.csv", b"kind, body\n\ntext, Hello\n\nimage, A cat\n", "--column: kind, body"),
        ("a.csv", b",kind\n0,image\n1,text\n2,sound\n", "no column 'text'"),
        ("a.csv", b'id,body\n1,"Some\ntext\nhere"\n2,More\n', "--column: id, body"),
        ("a.csv", b"Roses are red\nCall, text, or write\nI miss you\n", "line 3"),
        ("a.json", b'[{"text": "a"}]', "JSON Lines"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_input_error_names_cause(name, data, message, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(BadRequest, match=message):
        read_paths([tmp_path / name])


def test_read_examples_accepts_bom_crlf_and_blank_lines(tmp_path):
    lines = [
        '{"prompt": "Zoë said ", "completion": "no.\\u0000"}',
        "",
        '{"completion": "\\r\\nYes. ", "prompt": "Well?", "id": 2}',
        '{"prompt": "Nothing follows.", "completion": " "}',
        " ",
    ]
    (file := tmp_path / "examples.jsonl").write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    assert read_examples(file, "utf-8") == (Example("Zoë said", " no."), Example("Well?", "\nYes."))


def test_examples_error_names_required_keys(tmp_path):
    (file := tmp_path / "examples.jsonl").write_text('{"prompt": "a", "response": "b"}')
    cause = r"no key 'completion'\. Each line needs prompt and completion.*prompt, response\.$"
    with pytest.raises(BadRequest, match=cause):
        read_examples(file, "utf-8")
