"""Importing Word, RTF, Markdown and text files, and exporting Word documents."""

import io

import docx
import pytest
from playwright.sync_api import expect

from tests.browser.test_access import assert_accessible
from tests.text_files.builders import build_docx, build_paragraph, build_rtf, build_run

DROP_FILES = """(element, files) => {
    const dataTransfer = new DataTransfer();
    for (const [name, bytes] of files) {
        dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    }
    const { right, top, height } = element.getBoundingClientRect();
    const position = { clientX: right - 2, clientY: top + height / 2 };
    const options = { dataTransfer, bubbles: true, cancelable: true, ...position };
    element.dispatchEvent(new DragEvent("drop", options));
}"""


def drop_files_after_first_line(editor, files):
    line = editor.page.locator(".cm-line").first
    line.evaluate(DROP_FILES, [[name, list(data)] for name, data in files.items()])


def test_docx_keeps_formatting_through_import_and_export(editor):
    body = build_paragraph(build_run("One"), properties='<w:pStyle w:val="Heading1"/>')
    body += build_paragraph(
        build_run("She "),
        build_run("ran", "<w:i/>"),
        build_run(" 5*3*2 miles."),
        build_run(" Check this.", "<w:vanish/>"),
        "<w:r><w:footnoteReference/></w:r>",
    )
    editor.import_file("Novel.docx", build_docx(body))
    editor.wait_for_text("# One\n\nShe *ran* 5\\*3\\*2 miles.")
    expect(editor.page.get_by_label("Title")).to_have_value("Novel")
    expect(editor.page.locator("#file-notice")).to_contain_text("Its footnotes were left out.")

    heading, paragraph = docx.Document(
        io.BytesIO(editor.export_document("Save for Word"))
    ).paragraphs
    assert (heading.style.name, heading.text) == ("Heading 1", "One")
    runs = [(run.text, run.italic) for run in paragraph.runs]
    assert runs == [("She ", None), ("ran", True), (" 5*3*2 miles.", None)]
    assert editor.export_document("Save as Markdown") == editor.text.encode()
    assert editor.export_document("Save as plain text") == b"One\n\nShe ran 5*3*2 miles."


def test_markdown_is_kept_and_plain_text_is_escaped(editor):
    editor.import_file("a.md", "\ufeff*Zoë*\r\n".encode("utf-16-be"))
    editor.wait_for_text("*Zoë*\n")
    editor.import_file("b.txt", "*Zoë*\r\n".encode("utf-16"))
    editor.wait_for_text("\\*Zoë\\*\n")


def test_dropped_files_are_inserted_in_order_and_undoable(editor, allowed_console_errors):
    allowed_console_errors.append("status of 400")
    editor.import_file("Draft.txt", b"First.\n\nLast.")
    editor.wait_for_text("First.\n\nLast.")
    files = {"a.rtf": build_rtf(r"{\b Bold} text."), "<b>.docx": b"no", "c.md": b"# Two\n"}
    drop_files_after_first_line(editor, files)
    editor.wait_for_text("First.\n\n**Bold** text.\n\n# Two\n\nLast.")
    expect(editor.page.locator("#file-notice")).to_contain_text("<b>.docx was not imported.")
    editor.page.keyboard.press("Control+z")
    editor.wait_for_text("First.\n\n**Bold** text.\n\nLast.")


@pytest.mark.parametrize(
    ("text", "encoding", "label"),
    [
        ("“Café,” she said.", "cp1252", "Windows-1252"),
        ("Она ушла.", "cp1251", "Windows-1251"),
        ("海を見た。", "cp932", "Shift JIS"),
        ("No mark.", "utf-16-le", "little-endian"),
    ],
)
def test_encoding_is_chosen_from_previews(editor, text, encoding, label):
    editor.import_file("Old.txt", text.encode(encoding))
    option = editor.page.locator("#encoding-options label", has_text=label)
    expect(option).to_contain_text(text)
    option.click()
    editor.get_button("Use this encoding").click()
    editor.wait_for_text(text)


def test_cancelling_encoding_dialog_imports_nothing(editor):
    editor.import_file("Draft.txt", b"First.")
    editor.wait_for_text("First.")
    drop_files_after_first_line(editor, {"Old.txt": b"Caf\xe9", "New.txt": b"Next."})
    expect(editor.get_button("Use this encoding")).to_be_visible()
    assert_accessible(editor)
    editor.page.keyboard.press("Escape")
    editor.wait_for_text("First.\n\nNext.")
