import io
import itertools

import docx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from playground.protocol.errors import TooLarge
from playground.protocol.limits import Limits
from playground.text_files.budget import ReadBudget
from playground.text_files.docx_writer import write_docx
from playground.text_files.manuscripts import export_manuscript, import_manuscript
from playground.text_files.markdown import format_paragraph, parse_paragraphs
from playground.text_files.paragraphs import BOLD, ITALIC, Paragraph
from tests.text_files.builders import build_docx, build_paragraph, build_rtf, build_run

MANUSCRIPT = """# The *Marigold*

She said *no, **never** again*, and **paid** 5\\*3 for a_b in C:\\dir.

* * *

\\# 1 is not a heading, nor is <b> & [this](a) markup.
A second line,\twith a tab\u00a0and 😀.

### ***Part*** two"""
FRAGMENTS = st.lists(st.sampled_from([*"ab海😀  \t\n*_\\#.“—<&\u00a0\u0301", "# "]), min_size=1)
RUNS = st.lists(st.tuples(FRAGMENTS.map("".join), st.integers(0, 3)), max_size=6)


def create_budget():
    return ReadBudget.from_limit(Limits(manuscript=1_000_000), "manuscript")


def import_bytes(name, data):
    return import_manuscript(name, io.BytesIO(data), "utf-8", create_budget())


def parse_paragraphs_with_python_docx(data):
    return [
        (
            paragraph.style.name,
            [
                (run.text, ITALIC * bool(run.italic) + BOLD * bool(run.bold))
                for run in paragraph.runs
            ],
        )
        for paragraph in docx.Document(io.BytesIO(data)).paragraphs
    ]


def join_runs(runs):
    styles = b"".join(bytes([style]) * len(text) for text, style in runs)
    return Paragraph("".join(text for text, _ in runs), styles)


def test_manuscript_round_trips_through_docx():
    exported = export_manuscript(MANUSCRIPT, create_budget())
    assert import_bytes("a.docx", exported).text == MANUSCRIPT


def test_python_docx_parses_exported_headings_and_emphasis():
    paragraphs = parse_paragraphs_with_python_docx(export_manuscript(MANUSCRIPT, create_budget()))
    assert paragraphs[0] == ("Heading 1", [("The ", 0), ("Marigold", ITALIC)])
    assert paragraphs[1][1] == [
        *(("She said ", 0), ("no, ", ITALIC), ("never", ITALIC | BOLD), (" again", ITALIC)),
        *((", and ", 0), ("paid", BOLD), (" 5*3 for a_b in C:\\dir.", 0)),
    ]
    assert paragraphs[2] == ("Normal", [("* * *", 0)])
    assert paragraphs[3][1][0][0].endswith("markup.\nA second line,\twith a tab\u00a0and 😀.")
    assert paragraphs[4][0] == "Heading 3"


@settings(max_examples=300)
@given(RUNS)
def test_round_trip_keeps_every_character_and_every_letters_style(runs):
    original = join_runs([("x", 0), *runs, ("x", 0)])
    markdown = import_bytes("a.docx", write_docx([original])).text
    paragraphs = parse_paragraphs_with_python_docx(export_manuscript(markdown, create_budget()))
    assert {style for style, _ in paragraphs} == {"Normal"}
    result = join_runs([run for _, runs in paragraphs for run in [*runs, ("\n", 0)]])
    assert result.text.split() == original.text.split()
    expected, actual = (
        [style for character, style in zip(*paragraph[:2], strict=True) if character.isalnum()]
        for paragraph in (original, result)
    )
    if {style for _, style in runs} <= {0, ITALIC} or {style for _, style in runs} <= {0, BOLD}:
        assert actual == expected
    assert all(before & after == before for before, after in zip(expected, actual, strict=True))


def test_whole_word_styles_render_exactly_in_commonmark():
    for styles in itertools.product(range(4), repeat=4):
        words = zip(["“one,” ", "*two* ", "three—", "_four_"], styles, strict=True)
        paragraph = join_runs(list(words))
        html = MarkdownIt().renderInline(format_paragraph(paragraph))
        for word, style in zip(["one", "two", "three", "four"], styles, strict=True):
            before = html[: html.index(word)]
            depths = [
                before.count(f"<{tag}>") - before.count(f"</{tag}>") for tag in ("em", "strong")
            ]
            assert depths == [style & ITALIC, (style & BOLD) // BOLD], html


@given(FRAGMENTS.map("".join))
def test_plain_text_is_imported_literally(text):
    paragraphs = list(parse_paragraphs(import_bytes("a.txt", text.encode()).text))
    assert " ".join(paragraph.text for paragraph in paragraphs).split() == text.split()
    assert not any(any(styles) or level for _, styles, level in paragraphs)


def test_markdown_file_is_imported_unchanged():
    data = MANUSCRIPT.replace("\n", "\r\n").encode("utf-16")
    assert import_bytes("a.MD", data).text == MANUSCRIPT


def test_docx_styles_convert_to_markdown_and_omissions_are_reported():
    styles = """
    <w:style w:styleId="Otsikko2"><w:name w:val="heading 2"/><w:rPr><w:b/></w:rPr></w:style>
    <w:style w:styleId="Chapter"><w:basedOn w:val="Otsikko2"/></w:style>
    <w:style w:styleId="Quote"><w:rPr><w:i/></w:rPr></w:style>
    <w:style w:styleId="Emphasis"><w:rPr><w:i/></w:rPr></w:style>"""
    emphasis = build_run("ship", '<w:rStyle w:val="Emphasis"/>')
    body = (
        build_paragraph(build_run("One"), properties='<w:pStyle w:val="Chapter"/>')
        + build_paragraph(build_run("My "), emphasis, "<w:r><w:footnoteReference/></w:r>")
        + build_paragraph(build_run("Her "), emphasis, properties='<w:pStyle w:val="Quote"/>')
    )
    imported = import_bytes("a.docx", build_docx(body, styles))
    assert imported.text == "## One\n\nMy *ship*\n\n*Her* ship"
    assert imported.omitted == ["footnotes"]


def test_rtf_formatting_converts_to_markdown():
    body = r"\s1\b One\par\pard\plain My {\i ship }is \b lost\b0 *{\footnote a}\par"
    imported = import_bytes("a.rtf", build_rtf(body))
    assert (imported.text, imported.omitted) == ("# One\n\nMy *ship* is **lost**\\*", ["footnotes"])


def test_long_lines_are_exported_as_separate_paragraphs():
    line = "A long paragraph. " * 10
    paragraphs = parse_paragraphs_with_python_docx(
        export_manuscript(f"{line}\nShort.\0", create_budget())
    )
    assert paragraphs == [("Normal", [(line, 0)]), ("Normal", [("Short.", 0)])]


@pytest.mark.parametrize("text", ["a" * 1_000_001, "*a" * 100_000, "\n" * 100_000], ids=len)
def test_oversized_export_is_rejected(text):
    with pytest.raises(TooLarge, match="limit"):
        export_manuscript(text, create_budget())
