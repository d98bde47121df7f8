"""Saving to the browser, export and import."""

import json

from playwright.sync_api import expect

from tests.browser.editor_page import OPENING

FULL_STORAGE = """
    const put = IDBObjectStore.prototype.put;
    IDBObjectStore.prototype.put = function (...record) {
        if (window.isFull) throw new DOMException("Full", "QuotaExceededError");
        return put.apply(this, record);
    };
"""
DISABLE_SAVES = "() => { window.setTimeout = () => 0; window.fetch = () => new Promise(() => {}) }"
DENIED_STORAGE = """for (const name of ["indexedDB", "localStorage", "sessionStorage"]) {
    Object.defineProperty(window, name, { get() { throw new DOMException("Denied"); } });
}"""


def test_documents_are_created_listed_deleted_and_opened(editor):
    editor.type_text("first")
    editor.page.get_by_label("Title").fill("Novel")
    editor.get_button("Documents").click()
    editor.get_button("New document").click()
    editor.type_text("second")
    editor.wait_until_saved()
    editor.reload()
    assert editor.text == "second"
    assert sorted(editor.list_documents()) == ["Novel", "second"]

    editor.delete_document("second")
    expect(editor.page.locator(".entry")).to_have_count(1)
    editor.page.locator(".entry").click()
    editor.wait_for_text("first")


def test_reload_during_a_stream_preserves_its_text(editor):
    editor.start_streaming()
    editor.get_slider("Pace").fill("7")
    editor.wait_for_more_text(500)
    displayed = editor.text
    editor.reload()
    assert editor.text.startswith(displayed)
    assert len(editor.list_documents()) == 1


def test_reload_before_the_first_save_makes_no_failing_request(editor, documents_directory):
    editor.page.evaluate(DISABLE_SAVES)
    editor.type_text("Unsaved")
    editor.reload()
    editor.wait_until_saved()
    assert (documents_directory / "Unsaved.md").read_text() == editor.text == "Unsaved"


def test_failed_browser_save_is_reported_and_retried(open_editor):
    editor = open_editor(script=FULL_STORAGE + "window.isFull = true;", is_owner=False)
    editor.type_text("precious")
    warning = editor.page.locator("#save-fault")
    expect(warning).to_contain_text("storage is full")
    expect(warning).to_be_visible()
    with editor.page.expect_download() as download:
        editor.get_button("Save a file").click()
    assert download.value.suggested_filename == "precious.json"
    editor.reload()
    assert editor.text == "precious"

    editor.page.evaluate("window.isFull = false")
    expect(warning).to_be_hidden()
    assert open_editor(is_owner=False).text == "precious"


def test_denied_browser_storage_is_reported_until_the_token_is_given(open_editor, server):
    editor = open_editor(script=DENIED_STORAGE, is_owner=False)
    text = editor.fill_and_generate()
    expect(editor.page.locator("#saving")).to_have_text("Not saved")
    editor.page.goto(f"{server.url}/#token={server.token}")
    editor.wait_until_saved()
    expect(editor.page.locator("#save-fault")).to_be_hidden()
    assert open_editor(script=DENIED_STORAGE).text == text != OPENING


def test_export_and_import_preserve_the_tree(editor):
    editor.fill_and_generate("A naïve 😀 and")
    text = editor.generate("Again")
    assert editor.export_document("Save as plain text").decode() == text
    exported = editor.export_document()
    assert json.loads(exported)["version"] == 2

    crlf_json = json.dumps(json.loads(exported), indent=2).replace("\n", "\r\n")
    editor.import_file("COPY.JSON", crlf_json.encode("utf-8-sig"))
    expect(editor.page.locator("#documents")).to_be_hidden()
    assert editor.export_document() == exported
    assert len(editor.list_documents()) == 2


def test_plain_text_import_normalizes_line_endings(editor):
    editor.import_file("Letter.txt", "Chère Jane,\r\n\r\nadieu\r".encode("utf-8-sig"))
    editor.wait_for_text("Chère Jane,\n\nadieu\n")
    expect(editor.page.get_by_label("Title")).to_have_value("Letter")


def test_invalid_import_reports_its_cause_and_modifies_no_document(editor):
    text = editor.fill_and_generate()
    exported = editor.export_document()
    good = json.loads(exported)

    def encode_with_changes(**changes):
        return json.dumps(good | changes).encode()

    def encode_library(document):
        documents = [document | {"id": "a", "updated": 0}]
        return encode_with_changes(format="playground-library", version=1, documents=documents)

    def encode_with_last_step(**changes):
        return encode_with_changes(steps=[*good["steps"][:-1], good["steps"][-1] | changes])

    cases = [
        ("cut.json", exported[:-40], "JSON cannot be read"),
        ("other.json", b"null", "not a Playground document"),
        ("newer.json", encode_with_changes(version=3), "newer Playground"),
        ("notes.json", encode_with_changes(notes=None), "its notes are missing"),
        ("head.json", encode_with_changes(head=99), "current step does not exist"),
        ("undo.json", encode_with_changes(history={"undo": [99], "redo": []}), "its history"),
        ("all.json", encode_library(good | {"head": 99}), "Document 1: It is damaged"),
        ("loop.json", encode_with_last_step(parent=2), "step 2 has no parent"),
        ("far.json", encode_with_last_step(removed=999), "step 2 is outside"),
        ("tokens.json", encode_with_last_step(text="x"), "tokens of step 2"),
        ("cover.png", b"\x89PNG\0\0\0\0", "not a Word, RTF or text file"),
        ("empty.txt", b"", "empty"),
    ]
    fault = editor.page.locator("#documents-fault")
    for name, contents, cause in cases:
        editor.import_file(name, contents)
        expect(fault).to_contain_text(f"{name} was not imported")
        expect(fault).to_contain_text(cause)
    editor.reload()
    assert editor.text == text
    assert len(editor.list_documents()) == 1


def test_library_file_restores_documents_and_notes_and_reports_each_change(
    open_editor, allowed_console_errors
):
    allowed_console_errors.append("status of 404")  # The deleted document is requested.
    editor = open_editor(script="navigator.storage.persist = async () => (window.persisted = true)")
    generated = editor.fill_and_generate()
    editor.create_document("Second")
    editor.notes.fill("Noor bakes.\nRafi is nine.")
    editor.wait_until("window.persisted")
    backup = editor.export_library()
    editor.press_keys("Escape")
    editor.notes.fill("Noor bakes.\nTobias left.")
    editor.set_selection(len("Second"))
    editor.type_text(" draft")
    editor.get_button("Documents").click()
    editor.delete_document(OPENING)

    for report in [
        "Added 1 document, changed 1, and left 0 unchanged. "
        "“Second draft”: Its notes gained the file's lines.",
        "Added 0 documents, changed 0, and left 2 unchanged. "
        "“Second draft”: Its fuller notes were kept.",
    ]:
        editor.import_file("all.json", backup)
        expect(editor.page.locator("#documents-outcome")).to_have_text(report)
        expect(editor.entries).to_have_count(2)
    assert editor.text == "Second draft"
    assert (
        editor.page.locator("#notes-text").input_value()
        == "Noor bakes.\nTobias left.\nRafi is nine."
    )
    editor.entries.get_by_text(OPENING).click()
    editor.wait_for_text(generated)
    editor.press_keys("Control+z")
    assert editor.text == OPENING
