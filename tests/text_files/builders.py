"""Builds DOCX and RTF files from markup, and reads files from memory."""

import io
import zipfile

from playground.text_files.reader import read_files

TRANSITIONAL = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
RELATIONSHIP_TYPES = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def read_bytes(name, data, column=None, encoding="utf-8", budget=None):
    return read_files([(name, io.BytesIO(data))], column, encoding, budget)


def build_run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def build_paragraph(*content, properties=""):
    return f"<w:p><w:pPr>{properties}</w:pPr>{''.join(content)}</w:p>"


def build_relationships(**targets):
    items = (
        f'<Relationship Id="{relationship}" Type="{RELATIONSHIP_TYPES}/{relationship}" '
        f'Target="{target}"/>'
        for relationship, target in targets.items()
    )
    return f"<Relationships>{''.join(items)}</Relationships>"


def build_zip(parts, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method, compresslevel=1) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return file.getvalue()


def build_docx(body, styles="", namespace=TRANSITIONAL, prolog=""):
    declarations = f'xmlns:w="{namespace}" xmlns:mc="urn:compatibility"'
    document = f"{prolog}<w:document {declarations}><w:body>{body}</w:body></w:document>"
    return build_zip(
        {
            "_rels/.rels": build_relationships(officeDocument="/word/Document2.xml"),
            "word/document2.xml": document,
            "word/_rels/document2.xml.rels": build_relationships(
                styles="styles2.xml", image="media/missing.png"
            ),
            "word/styles2.xml": f"<w:styles {declarations}>{styles}</w:styles>",
        }
    )


def build_rtf(body, code_page=1252):
    fonts = r"{\f0 Times;}{\f1\fcharset204 Cyr;}{\f2\fcharset128 \'82\'6c;}{\f3\cpg1253 Greek;}"
    styles = r"{\s0 Normal;}{\s1\b\f1 heading 1;}{\*\cs9\v Note;}"
    head = rf"{{\rtf1\ansi\ansicpg{code_page}\deff0{{\fonttbl{fonts}}}{{\stylesheet{styles}}}"
    return f"{head}{body}}}".encode("latin-1")
