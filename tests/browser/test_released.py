"""Documents that releases 0.1.0 and 0.2.0 exported or stored in a browser load without loss.

The files in format1/ and format2/ came from those releases' pages in Chromium. `storage.json` is
the IndexedDB and localStorage after four tabs were closed with " Last words." unsaved: in a
document that was otherwise saved, one that another tab then edited, one that was then deleted, and
one that was never saved. `library.json` is the result of Export all.
"""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.documents.builders import get_head_text

RESTORE = """async ({ localStorage: items, headers, steps }) => {
    Object.assign(localStorage, items);
    const request = indexedDB.open("playground", 1);
    request.onupgradeneeded = ({ target: { result: database } }) => {
        const headerStore = database.createObjectStore("headers", { keyPath: "id" });
        const stepStore = database.createObjectStore("steps");
        for (const header of headers) headerStore.put(header);
        for (const [key, step] of steps) stepStore.put(step, key);
    };
    await new Promise((resolve) => (request.onsuccess = resolve));
    request.result.close();
}"""


def read_fixture(version, name):
    return (Path(__file__).parent / f"format{version}" / name).read_bytes()


def assert_matches_exported_document(document, version):
    migrated = {"notes": ""} | json.loads(read_fixture(version, "exported.json")) | {"version": 2}
    assert migrated.items() <= document.items()


def assert_displays_exported_document(editor, version):
    text = read_fixture(version, "exported.txt").decode()
    editor.wait_for_text(text)
    assert_matches_exported_document(json.loads(editor.export_document()), version)
    editor.get_button("Undo").click()
    assert editor.text == text.removesuffix(" The end.")


def read_saved_documents(directory):
    documents = [json.loads(path.read_bytes()) for path in directory.glob("*.json")]
    return {document["title"]: document for document in documents}


@pytest.mark.parametrize("version", [1, 2])
def test_exported_document_imports_without_data_loss(editor, documents_directory, version):
    editor.import_file("Novel.json", read_fixture(version, "exported.json"))
    editor.wait_until_saved()
    assert_matches_exported_document(read_saved_documents(documents_directory)["Novel"], version)
    assert (documents_directory / "Novel.md").read_bytes() == read_fixture(version, "exported.txt")
    assert_displays_exported_document(editor, version)


def test_exported_library_imports_without_data_loss(editor, documents_directory):
    library = read_fixture(2, "library.json")
    editor.import_file("Playground documents.json", library)
    expect(editor.page.locator("#documents-outcome")).to_contain_text("Added 4 documents")
    saved = read_saved_documents(documents_directory)
    for document in json.loads(library)["documents"]:
        assert (documents_directory / f"{document.pop('id')}.json").exists()
        assert document.items() <= saved[document["title"]].items()


@pytest.mark.parametrize(("version", "is_owner"), [(1, True), (2, True), (2, False)])
def test_browser_storage_loads_without_data_loss_and_migrates_to_disk(
    open_editor, server, documents_directory, allowed_console_errors, version, is_owner
):
    allowed_console_errors.append("favicon.ico")
    editor = open_editor(f"{server.url}/static/icon.svg", wait=False, is_owner=False)
    editor.page.evaluate(RESTORE, json.loads(read_fixture(version, "storage.json")))
    editor.page.goto(f"{server.url}/#token={server.token}" if is_owner else server.url)
    editor.wait_until_ready()
    if version == 1:
        expect(editor.get_slider("holmes weight")).to_have_value("0.5")
    assert sorted(editor.list_documents()) == ["Closed early", "Never saved", "Novel", "Overtaken"]
    expect(editor.page.locator("#document-list")).not_to_contain_text("Not on disk")
    saved = read_saved_documents(documents_directory)
    assert len(saved) == (4 if is_owner else 0)
    editor.entries.get_by_text("Novel").click()
    assert_displays_exported_document(editor, version)

    endings = {"Closed early": "Last words.", "Never saved": "Last words."}
    for name, ending in (endings | {"Overtaken": "Newer work."}).items():
        editor.get_button("Documents").click()
        editor.entries.get_by_text(name).click()
        editor.wait_for_text(f"Saved words. {ending}")
        assert "Saved words. Last words." in editor.get_versions()
        assert not is_owner or get_head_text(saved[name]) == editor.text
    assert editor.page.evaluate("Object.keys(localStorage)") == ["playground-settings"]
