"""The owner's documents on the server's disk, and the owner's token."""

import json
import shutil

import pytest
from playwright.sync_api import expect

from tests.browser.test_access import assert_accessible
from tests.documents.builders import replay_steps

DOCUMENT_ROUTES = "**/documents{,/**}"


@pytest.fixture(autouse=True)
def expected_failures(allowed_console_errors):
    allowed_console_errors += ["status of 404", "status of 403", "ERR_FAILED"]


def type_and_save_text(editor, text):
    editor.type_text(text)
    editor.wait_until_saved()


def trigger_document_poll(editor):
    """Dispatch a window focus event, which makes the page poll the server for changes."""
    editor.page.evaluate("dispatchEvent(new Event('focus'))")


def block_document_requests(editor):
    editor.page.route(DOCUMENT_ROUTES, lambda route: route.abort())


def unblock_document_requests(editor):
    editor.page.unroute(DOCUMENT_ROUTES)
    trigger_document_poll(editor)
    editor.wait_until_saved()


def test_token_is_absent_from_url_and_persistent_storage_and_is_shared_with_new_tabs(
    editor, open_editor, server, documents_directory
):
    type_and_save_text(editor, "Dear Jane")
    assert (documents_directory / "Dear Jane.md").read_text() == "Dear Jane"
    exposed = editor.page.evaluate("JSON.stringify([location.href, localStorage, document.cookie])")
    assert server.token not in exposed + editor.export_document().decode() + server.log
    editor.reload()
    type_and_save_text(editor, ",")

    new_tab = open_editor(editor.page.url, is_owner=False)
    new_tab.wait_until_saved()
    other_address = server.url.replace("127.0.0.1", "localhost")
    assert open_editor(other_address, profile=1).text == new_tab.text == "Dear Jane,"


def test_visitor_lists_only_browser_documents_and_entering_token_saves_them_to_disk(
    editor, open_editor, server, documents_directory
):
    type_and_save_text(editor, "Secret")
    visitor = open_editor(is_owner=False, profile=1)
    expect(visitor.page.locator("#storage-notice")).to_contain_text("in this browser only")
    visitor.type_text("Closed")
    visitor.create_document("Open")
    visitor.wait_until_saved("browser")
    expect(visitor.page.locator("#saving")).to_have_text("Browser only")
    assert visitor.list_documents() == ["Open", "Closed"]

    token_field = visitor.page.get_by_label("Owner's token")
    token_field.fill("wrong")
    token_field.press("Enter")
    expect(visitor.page.locator("#token-fault")).to_contain_text("refused")
    assert_accessible(visitor)
    assert [path.name for path in documents_directory.glob("*.md")] == ["Secret.md"]
    token_field.fill(f" {server.token} ")
    token_field.press("Enter")
    expect(visitor.entries).to_have_text(["Open", "Closed", "Secret"])
    expect(visitor.page.locator("#document-list")).not_to_contain_text("Not on disk")
    assert {path.stem for path in documents_directory.glob("*.md")} == {"Open", "Closed", "Secret"}


def test_external_edit_is_an_undoable_step_and_merges_with_unsaved_typing(
    editor, documents_directory
):
    editor.page.get_by_label("Title").fill("Letter")
    editor.textbox.focus()
    type_and_save_text(editor, "Dear Jane")
    path = documents_directory / "Letter.md"
    path.write_text("Dear June\nGoodbye", "utf-8-sig", newline="\r\n")
    editor.wait_for_text("Dear June\nGoodbye")
    editor.press_keys("Control+z")
    assert editor.text == "Dear Jane"
    editor.wait_until_saved()

    block_document_requests(editor)
    path.write_text("Dear Jane\nAdieu")
    editor.set_selection(len("Dear Jane"))
    editor.type_text(" Eyre")
    editor.wait_until_saved("browser")
    unblock_document_requests(editor)
    assert editor.text == path.read_text() == "Dear Jane Eyre\nAdieu"

    block_document_requests(editor)
    path.write_text("Dear Jane Eyre\nFarewell")
    editor.select_text("Adieu")
    editor.type_text("Bye")
    unblock_document_requests(editor)
    notice = editor.page.locator("#storage-notice")
    expect(notice).to_contain_text("is a branch")
    assert editor.text == "Dear Jane Eyre\nBye"
    assert "Dear Jane Eyre\nFarewell" in editor.get_versions()
    editor.get_button("Dismiss").click()

    path.write_bytes("café".encode("cp1252"))
    trigger_document_poll(editor)
    expect(notice).to_contain_text("Letter.md cannot be read")


def test_trash_restores_and_erases_in_every_browser(editor, open_editor, documents_directory):
    type_and_save_text(editor, "Draft")
    other_browser = open_editor(profile=1)
    editor.type_text(" two")
    editor.list_documents()
    editor.delete_document("Draft two")
    trigger_document_poll(other_browser)
    expect(other_browser.page.locator("#saving")).to_have_text("Deleted")

    editor.page.get_by_text("Trash (1)").click()
    assert_accessible(editor)
    editor.get_button("Restore Draft two").click()
    expect(editor.entries).to_have_text(["Draft two"])
    trigger_document_poll(other_browser)
    other_browser.wait_for_text("Draft two")
    other_browser.wait_until_saved()

    other_browser.page.goto("about:blank")
    editor.delete_document("Draft two")
    editor.page.once("dialog", lambda dialog: dialog.accept())
    editor.get_button("Erase Draft two").click()
    expect(editor.page.locator("#trash")).to_be_hidden()
    # The second profile's cached copy must not recreate the purged document.
    other_browser = open_editor(profile=1)
    assert (other_browser.list_documents(), other_browser.text) == ([], "")
    assert list(documents_directory.rglob("*.json")) == []


def test_offline_edits_of_two_browsers_merge_text_title_and_notes(editor, open_editor):
    editor.notes.fill("Noor bakes.")
    editor.textbox.focus()
    type_and_save_text(editor, "middle")
    editor.reload()  # Ends the undo group, so that "Start" is a new step however soon it is typed.
    other_browser = open_editor(profile=1)
    for tab, offset, word in [(editor, 0, "Start"), (other_browser, len("middle"), "End")]:
        block_document_requests(tab)
        tab.page.get_by_label("Title").fill(word)
        tab.notes.fill(f"Noor bakes.\n{word} note.")
        tab.set_selection(offset)
        tab.type_text(word)
    unblock_document_requests(editor)
    unblock_document_requests(other_browser)
    trigger_document_poll(editor)
    editor.wait_for_text("StartmiddleEnd")
    expect(editor.page.get_by_label("Title")).to_have_value("End / Start")
    expect(editor.notes).to_have_value("Noor bakes.\nEnd note.\nStart note.")


def test_working_copy_restores_a_deleted_directory(editor, documents_directory):
    generated = editor.fill_and_generate()
    editor.wait_until_saved()
    editor.page.goto("about:blank")
    shutil.rmtree(documents_directory)
    editor.page.go_back()
    editor.wait_for_text(generated)
    editor.wait_until_saved()
    [path] = documents_directory.glob("*.json")
    assert generated in replay_steps(json.loads(path.read_bytes()))
