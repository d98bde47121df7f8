"""The DOCX and RTF readers extract exactly the visible text."""

import zipfile
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from playground.protocol.errors import BadRequest
from tests.text_files.builders import (
    build_docx,
    build_paragraph,
    build_relationships,
    build_rtf,
    build_run,
    build_zip,
    read_bytes,
)

SECRET, VANISH = build_run("secret"), "<w:vanish/>"
STYLES = f"""
<w:style w:type="character" w:styleId="Note"><w:rPr>{VANISH}</w:rPr></w:style>
<w:style w:type="character" w:styleId="Aside"><w:basedOn w:val="Note"/></w:style>
<w:style w:type="paragraph" w:styleId="Plan"><w:rPr>{VANISH}</w:rPr></w:style>
<w:style w:type="table" w:styleId="Grid"><w:rPr>{VANISH}</w:rPr></w:style>
<w:style w:type="character" w:styleId="Loop"><w:basedOn w:val="Loop"/></w:style>"""


def build_field(*parts):
    boundaries = ("begin", "separate", "end")
    marker = '<w:r><w:fldChar w:fldCharType="{}"/></w:r>'.format
    return "".join(marker(part) if part in boundaries else part for part in parts)


def build_table(content, table="", row="", cell=""):
    return (
        f"<w:tbl><w:tblPr>{table}</w:tblPr><w:tr><w:trPr>{row}</w:trPr>"
        f"<w:tc><w:tcPr>{cell}</w:tcPr>{build_paragraph(content)}</w:tc></w:tr></w:tbl>"
    )


def read_docx(body):
    return read_bytes("a.docx", build_docx(body, STYLES))


@pytest.mark.parametrize(
    "markup",
    [
        build_run("secret", VANISH),
        build_run("secret", '<w:rStyle w:val="Note"/>'),
        build_run("secret", '<w:rStyle w:val="Aside"/>'),
        f"<w:r><w:rPr>{VANISH}</w:rPr><w:br w:type='page'/><w:tab/></w:r>",
        "<w:del><w:r><w:delText>secret</w:delText><w:br/></w:r></w:del>",
        f"<w:moveFrom>{SECRET}</w:moveFrom>",
        build_field("begin", "<w:r><w:instrText>secret</w:instrText></w:r>", "end"),
        build_field("begin", "begin", "separate", SECRET, "end", "separate", "end"),
        '<w:r><w:commentReference w:id="1"/><w:footnoteReference w:id="1"/></w:r>',
        f"<w:r><w:pict><w:txbxContent><w:p>{SECRET}</w:p></w:txbxContent></w:pict></w:r>",
        f"<w:r><w:drawing><w:p>{SECRET}</w:p></w:drawing></w:r>",
        f"<w:sdt><w:sdtPr><w:showingPlcHdr/></w:sdtPr><w:sdtContent>{SECRET}</w:sdtContent></w:sdt>",
    ],
)
def test_docx_inline_content_is_excluded(markup):
    assert read_docx(build_paragraph(build_run("Be"), markup, build_run("gun."))) == "Begun."


@pytest.mark.parametrize(
    "markup",
    [
        build_paragraph(SECRET, properties='<w:pStyle w:val="Plan"/>'),
        build_table(SECRET, table='<w:tblStyle w:val="Grid"/>'),
        build_table(SECRET, row="<w:del/>"),
        build_table(SECRET, row="<w:hidden/>"),
        build_table(SECRET, cell="<w:vMerge/>"),
    ],
)
def test_docx_block_is_excluded(markup):
    first, last = (build_paragraph(build_run(text)) for text in ("One.", "Two."))
    assert read_docx(first + markup + last) == "One.\n\nTwo."


@pytest.mark.parametrize(
    "markup",
    [
        build_run("海", '<w:rStyle w:val="Note"/><w:vanish w:val="0"/>'),
        build_run("海", f"<w:rPrChange><w:rPr>{VANISH}</w:rPr></w:rPrChange>"),
        build_run("海", '<w:rStyle w:val="Loop"/>'),
        f"<w:ins>{build_run('海')}</w:ins>",
        f"<w:moveTo><w:hyperlink>{build_run('海')}</w:hyperlink></w:moveTo>",
        f"<w:fldSimple w:instr='secret'>{build_run('海')}</w:fldSimple>",
        build_field("begin", SECRET, "separate", build_run("海"), "end"),
        f"<w:r><w:ruby><w:rt>{SECRET}</w:rt><w:rubyBase>{build_run('海')}</w:rubyBase></w:ruby></w:r>",
        f"<mc:AlternateContent><mc:Choice>{SECRET}</mc:Choice>"
        f"<mc:Fallback>{build_run('海')}</mc:Fallback></mc:AlternateContent>",
    ],
)
def test_docx_visible_text_is_kept_once(markup):
    tab_stops = "<w:tabs><w:tab w:pos='720'/></w:tabs>"
    assert read_docx(build_paragraph(build_run("の"), markup, properties=tab_stops)) == "の海"


@pytest.mark.parametrize("mark", ["<w:del/>", "<w:moveFrom/>", VANISH])
def test_docx_removed_paragraph_mark_joins_paragraphs(mark):
    first = build_paragraph(build_run("She ran "), properties=f"<w:rPr>{mark}</w:rPr>")
    assert read_docx(first + build_paragraph(build_run("home."))) == "She ran home."


def test_docx_breaks_and_cells_separate_text():
    run = "<w:r><w:t>a</w:t><w:br/><w:t>b</w:t><w:br w:type='page'/><w:t>c</w:t></w:r>"
    assert (
        read_docx(build_paragraph(run) + build_table(build_run("d")) * 2) == "a\nb\n\nc\n\nd\n\nd"
    )


def test_strict_ooxml_is_read():
    namespace = "http://purl.oclc.org/ooxml/wordprocessingml/main"
    data = build_docx(build_paragraph(build_run("Strict.")), namespace=namespace)
    assert read_bytes("a.docx", data) == "Strict."


@pytest.mark.parametrize(
    "markup",
    [
        r"{\v secret}",
        r"\v secret\par\v0 ",
        r"\v secret\plain ",
        r"{\cs9 secret}",
        r"{\deleted secret\par}",
        r"{\mvf secret}",
        r"{\field{\*\fldinst HYPERLINK secret}{\fldrslt}}",
        r"{\field{\fldinst{XE secret}}}",
        r"{\*\atnid secret}\chatn{\*\annotation secret\par}",
        r"{\chftn{\footnote secret\par}}",
        r"{\header secret\par}{\info{\author secret}}{\xe{secret}}",
        r"{\shp{\*\shpinst{\shptxt secret}}{\shprslt secret}}",
        r"{\pict\bin8 }secret{}",
        r"{\*\unknown{\b secret}}",
    ],
)
def test_rtf_inline_content_is_excluded(markup):
    assert read_bytes("a.rtf", build_rtf(f"Be{markup}gun.")) == "Begun."


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        (r"{\field{\*\fldinst HYPERLINK secret}{\fldrslt {\revised a link}}}", "a link"),
        (r"\trowd\intbl a\cell b\cell\row\pard c\page d\line e", "a\n\nb\n\nc\n\nd\ne"),
        ("a\\\nb\\uc0\\u8232 c\r\nd", "a\n\nb\ncd"),
        (r"\f1 \'e4\plain \'e9{\f3 \'e1}\'e9", "дéαé"),
        (r"\f2 \'8aC\'95\\", "海表"),
        (r"\u-10179?\u-8704?{\uc2\u28023\'8a\'43}\u233\'e9\u233\tab!", "😀海éé!"),
        (r"\ldblquote a\rdblquote\emdash \{b\}\-c C:\\bin9", "“a”—{b}c C:\\bin9"),
        (r"{\field{\*\fldinst EQ \\* jc2 \\o\\ad(\\s\\up 9(umi),\u28023?)}{\fldrslt}}", "海"),
    ],
)
def test_rtf_visible_text_is_kept(markup, expected):
    assert read_bytes("a.rtf", build_rtf(markup)) == expected


def test_rtf_font_without_charset_uses_document_code_page():
    assert read_bytes("a.rtf", build_rtf(r"\'c4\'e0", code_page=1251)) == "Да"


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.rtf", build_rtf("text")[:-1], "ends before its closing brace"),
        ("a.rtf", build_rtf("text} more {"), "text follows its closing brace"),
        ("a.rtf", build_rtf("{" * 300), "nested"),
        ("a.rtf", build_rtf("text", code_page=7), "cp7"),
        ("a.docx", build_docx("<w:p>" * 300), "nested"),
        ("a.docx", build_docx("<w:p>"), "mismatched tag"),
        ("a.docx", build_docx("", prolog="<!DOCTYPE a [<!ENTITY b 'c'>]>"), "DTD"),
        ("a.docx", build_docx(f"<w:p a='{'b' * 6_000_000}'/>"), "tag is over"),
        ("a.docx", build_zip({"content.xml": "<a/>"}), "no main part"),
        ("a.docx", build_zip({"_rels/.rels": "<a/>"}, zipfile.ZIP_BZIP2), "Word does not use"),
        (
            "a.docx",
            build_zip({"_rels/.rels": build_relationships(officeDocument="a"), "a": "<workbook/>"}),
            "no body",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_document_error_names_cause(name, data, cause):
    with pytest.raises(BadRequest, match=f"{name} is damaged.*{cause}"):
        read_bytes(name, data)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from(["a.docx", "a.rtf"]), st.integers(0, 9999), st.binary(max_size=4))
def test_corrupted_document_is_read_without_hidden_text_or_rejected(name, position, junk):
    body = build_paragraph(build_run("Text."), build_run("secret", VANISH))
    data = build_docx(body) if name == "a.docx" else build_rtf(r"{\i\u233?\f2\'8aC}\bin1 x\par")
    position %= len(data)
    with suppress(BadRequest):
        assert "secret" not in read_bytes(
            name, data[:position] + junk + data[position + len(junk) :]
        )
