"""Writes paragraphs as a Word document, with Word's built-in heading styles."""

import html
import io
import re
import zipfile
from collections.abc import Iterable

from playground.text_files.paragraphs import BOLD, ITALIC, MAX_HEADING_LEVEL, Paragraph

DOCX_MEDIA_TYPE = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
_SCHEMAS = "http://schemas.openxmlformats.org"
_NAMESPACE = f'xmlns:w="{_SCHEMAS}/wordprocessingml/2006/main"'
_PART_NAMES = ("styles", "settings")
_INVALID_XML_CHARACTER = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
_TEXT_START = '<w:t xml:space="preserve">'
# Without the compatibilityMode setting, Word opens the document in compatibility mode.
_SETTINGS = (
    f'<w:settings {_NAMESPACE}><w:compat><w:compatSetting w:name="compatibilityMode" '
    'w:uri="http://schemas.microsoft.com/office/word" w:val="15"/></w:compat></w:settings>'
)


def write_docx(paragraphs: Iterable[Paragraph]) -> bytes:
    body = "".join(map(_format_paragraph, paragraphs)) or "<w:p/>"
    parts = {
        "[Content_Types].xml": _format_content_types(),
        "_rels/.rels": _format_relationships({"officeDocument": "word/document.xml"}),
        "word/document.xml": f"<w:document {_NAMESPACE}><w:body>{body}</w:body></w:document>",
        "word/_rels/document.xml.rels": _format_relationships(
            {name: f"{name}.xml" for name in _PART_NAMES}
        ),
        "word/styles.xml": _format_styles(),
        "word/settings.xml": _SETTINGS,
    }
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, xml in parts.items():
            archive.writestr(name, '<?xml version="1.0" encoding="UTF-8" standalone="yes"?>' + xml)
    return file.getvalue()


def _format_paragraph(paragraph: Paragraph) -> str:
    level = paragraph.heading_level
    properties = f'<w:pPr><w:pStyle w:val="Heading{level}"/></w:pPr>' if level else ""
    runs = (_format_run(text, style) for text, style in paragraph.iterate_runs())
    return f"<w:p>{properties}{''.join(runs)}</w:p>"


def _format_run(text: str, style: int) -> str:
    # The Cs elements apply to complex scripts, such as Arabic and Hebrew.
    flags = "<w:b/><w:bCs/>" * bool(style & BOLD) + "<w:i/><w:iCs/>" * bool(style & ITALIC)
    xml = html.escape(_INVALID_XML_CHARACTER.sub("", text), quote=False)
    for character, element in (("\n", "<w:br/>"), ("\t", "<w:tab/>")):
        xml = xml.replace(character, f"</w:t>{element}{_TEXT_START}")
    return f"<w:r>{flags and f'<w:rPr>{flags}</w:rPr>'}{_TEXT_START}{xml}</w:t></w:r>"


def _format_styles() -> str:
    """Return styles.xml. Font sizes are in half-points, and spacing in twentieths of a point."""
    font = "Times New Roman"
    headings = (
        f'<w:style w:type="paragraph" w:styleId="Heading{level}"><w:name w:val="heading {level}"/>'
        '<w:basedOn w:val="Normal"/><w:next w:val="Normal"/><w:qFormat/>'
        f'<w:pPr><w:keepNext/><w:spacing w:before="360"/><w:outlineLvl w:val="{level - 1}"/>'
        f'</w:pPr><w:rPr><w:b/><w:bCs/><w:sz w:val="{max(24, 40 - 4 * level)}"/></w:rPr></w:style>'
        for level in range(1, MAX_HEADING_LEVEL + 1)
    )
    return (
        f"<w:styles {_NAMESPACE}><w:docDefaults><w:rPrDefault><w:rPr>"
        f'<w:rFonts w:ascii="{font}" w:hAnsi="{font}" w:cs="{font}"/><w:sz w:val="24"/>'
        '</w:rPr></w:rPrDefault><w:pPrDefault><w:pPr><w:spacing w:after="160"/></w:pPr>'
        '</w:pPrDefault></w:docDefaults><w:style w:type="paragraph" w:default="1" '
        f'w:styleId="Normal"><w:name w:val="Normal"/><w:qFormat/></w:style>{"".join(headings)}'
        "</w:styles>"
    )


def _format_content_types() -> str:
    prefix = DOCX_MEDIA_TYPE.removesuffix("document")
    subtypes = {"document": "document.main", **{name: name for name in _PART_NAMES}}
    overrides = (
        f'<Override PartName="/word/{name}.xml" ContentType="{prefix}{subtype}+xml"/>'
        for name, subtype in subtypes.items()
    )
    return (
        f'<Types xmlns="{_SCHEMAS}/package/2006/content-types"><Default Extension="rels" '
        'ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
        f'<Default Extension="xml" ContentType="application/xml"/>{"".join(overrides)}</Types>'
    )


def _format_relationships(targets: dict[str, str]) -> str:
    items = (
        f'<Relationship Id="rId{index}" Target="{target}" '
        f'Type="{_SCHEMAS}/officeDocument/2006/relationships/{relationship}"/>'
        for index, (relationship, target) in enumerate(targets.items(), 1)
    )
    namespace = f"{_SCHEMAS}/package/2006/relationships"
    return f'<Relationships xmlns="{namespace}">{"".join(items)}</Relationships>'
