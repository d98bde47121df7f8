"""The document store on a real directory."""

import errno
import itertools
import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from playground.documents import directory as directory_module
from playground.documents.errors import (
    DocumentDeleted,
    DocumentNotFound,
    InvalidDocument,
    PreconditionFailed,
    StorageError,
)
from playground.documents.store import DocumentStore
from tests.documents.builders import encode_document, get_head_text, replay_steps

TEXT = "Chère Jane,\n\nadieu 😀\n"


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "documents"


def open_store(directory):
    return DocumentStore(directory, max_file_size=1000)


@pytest.fixture
def store(directory):
    """A store with the document `a`, whose Markdown file is Letter.md."""
    store = open_store(directory)
    store.put_document("a", encode_document(TEXT, "Letter"))
    return store


def read_document(store, document_id="a"):
    return json.loads(store.read_document(document_id)[0])


def replace_document(store, *arguments, **fields):
    etag = store.read_document("a")[1]
    return store.put_document("a", encode_document(*arguments, **fields), [etag])


def read_markdown_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.md")}


def list_names(store):
    return sorted(summary.name for summary in store.list_documents().documents)


def test_save_writes_a_private_tree_and_markdown_file(store, directory):
    assert read_markdown_files(directory) == {"Letter.md": TEXT.encode()}
    saved = json.loads((directory / "a.json").read_bytes())
    assert (get_head_text(saved), saved["storage"]["version"]) == (TEXT, 1)
    for path in [directory, *directory.iterdir()]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


def test_markdown_file_name_derives_from_the_title_and_never_collides(store, directory):
    store.put_document("b", encode_document("second", "letter"))
    replace_document(store, "It was a fine morning, and the birds sang")
    expected = {"letter 2.md", "It was a fine morning, and the.md"}
    assert set(read_markdown_files(directory)) == expected
    assert replace_document(store, "# The *Inn*\nIt was").markdown == "The Inn.md"


def test_script_update_advances_merge_timestamps_and_clocks(store):
    page_fields = {"movedAt": 5, "notesClock": {"tab": 5}, "titleClock": {"tab": 5}}
    replace_document(store, TEXT, "Letter", notes="From a page.", **page_fields)
    assert page_fields.items() <= read_document(store).items()
    replace_document(store, TEXT, "Letter", notes="From a script.", head=0, **page_fields)
    saved = read_document(store)
    assert saved["movedAt"] > 5
    assert (set(saved["notesClock"]), set(saved["titleClock"])) == ({"tab", "server"}, {"tab"})


def test_lone_surrogates_are_kept_in_the_tree_and_replaced_in_markdown(store, directory):
    replace_document(store, "half \ud83d", "\ude00")
    assert get_head_text(read_document(open_store(directory))) == "half \ud83d"
    assert read_markdown_files(directory) == {"\ufffd.md": "half \ufffd".encode()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\r"])
def test_external_edit_becomes_one_step_in_any_encoding(store, directory, encoding, line_break):
    path = directory / "Letter.md"
    path.write_text(TEXT, encoding, newline=line_break)
    assert replay_steps(read_document(store)) == ["", TEXT]

    stale_etag = store.read_document("a")[1]
    path.write_text(TEXT + "P.S.\n", encoding, newline=line_break)
    edited_bytes = path.read_bytes()
    with pytest.raises(PreconditionFailed):
        store.put_document("a", encode_document("stale", "Letter"), [stale_etag])
    assert replay_steps(read_document(store)) == ["", TEXT, TEXT + "P.S.\n"]
    replace_document(store, TEXT + "P.S.\n", "Letter", notes="Only the notes changed.")
    assert path.read_bytes() == edited_bytes


def test_external_edit_with_unchanged_size_and_mtime_is_never_overwritten(store, directory):
    path = directory / "Letter.md"
    os.utime(path, (1, 1))
    store.list_documents()
    path.write_text(TEXT.replace("Jane", "June"), "utf-8")
    os.utime(path, (1, 1))
    assert "June" in get_head_text(read_document(store))


def test_external_edit_during_a_save_is_not_overwritten(store, directory, monkeypatch):
    stage_file = directory_module.stage_file

    def edit_markdown_and_stage_file(path, data):
        (directory / "Letter.md").write_text("edited meanwhile")
        return stage_file(path, data)

    monkeypatch.setattr(directory_module, "stage_file", edit_markdown_and_stage_file)
    with pytest.raises(PreconditionFailed):
        replace_document(store, "from the page", "Letter")
    assert get_head_text(read_document(store)) == "edited meanwhile"


@pytest.mark.parametrize("title", ["Letter", "Renamed"])
def test_markdown_file_created_during_a_save_is_not_overwritten(
    store, directory, monkeypatch, title
):
    """A text editor that saves by a rename can hide Letter.md from the directory scan."""
    path, stage_file = directory / f"{title}.md", directory_module.stage_file
    path.unlink(missing_ok=True)

    def create_markdown_and_stage_file(*arguments):
        path.write_text("from a text editor")
        return stage_file(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(directory_module, "stage_file", create_markdown_and_stage_file)
        with pytest.raises(PreconditionFailed, match=f"{title}.md was created"):
            replace_document(store, TEXT, title)
    assert path.read_text() == "from a text editor"
    assert TEXT in replay_steps(read_document(store))


@pytest.mark.parametrize("data", ["café".encode("cp1252"), "wide".encode("utf-16-le"), b"x" * 1001])
def test_unreadable_markdown_is_reported_and_never_overwritten(store, directory, data):
    (directory / "Letter.md").write_bytes(data)
    replace_document(store, "from the page", "Letter")
    assert read_markdown_files(directory) == {"Letter.md": data, "Letter 2.md": b"from the page"}
    assert [error.file for error in store.list_documents().unreadable] == ["Letter.md"]


def test_renamed_markdown_file_keeps_its_document_and_its_name(store, directory):
    (directory / "Letter.md").rename(directory / "Draft.md")
    replace_document(store, "revised", "Letter")
    assert read_markdown_files(directory) == {"Draft.md": b"revised"}
    assert list_names(store) == ["Letter"]


def test_deleted_markdown_file_keeps_its_tree_and_is_written_at_the_next_save(store, directory):
    (directory / "Letter.md").unlink()
    assert get_head_text(read_document(store)) == TEXT
    replace_document(store, "revised", "Letter")
    assert read_markdown_files(directory) == {"Letter.md": b"revised"}


def test_added_markdown_file_becomes_a_document_and_other_files_are_ignored(store, directory):
    for name in ["Poem.MD", ".#Poem.md", "Poem.md~", "package.json"]:
        (directory / name).write_text('{"version": "1.0"}')
    (directory / "list.json").write_text("[]")
    listing = store.list_documents()
    assert (list_names(store), listing.unreadable) == (["Letter", "Poem"], [])
    with pytest.raises(StorageError, match="not a document"):
        store.put_document("package", encode_document("text"))


@pytest.mark.parametrize("length", [0, 40, -10])
def test_corrupt_tree_loses_no_text_and_is_backed_up_when_replaced(store, directory, length):
    store.put_document("b", encode_document("intact", "Other"))
    damaged = (directory / "a.json").read_bytes()[:length]
    (directory / "a.json").write_bytes(damaged)
    listing = store.list_documents()
    texts = {get_head_text(read_document(store, summary.id)) for summary in listing.documents}
    assert texts == {"intact", TEXT}
    assert [error.file for error in listing.unreadable] == ["a.json"]
    store.put_document("a", encode_document("from a working copy"), is_new=True)
    assert [path.read_bytes() for path in directory.glob("*.damaged")] == [damaged]


def test_newer_storage_version_is_reported_and_never_modified(store, directory):
    path = directory / "a.json"
    newer = path.read_bytes().replace(b'"storage":{"version":1', b'"storage":{"version":2')
    path.write_bytes(newer)
    listing = store.list_documents()
    assert listing.documents == []
    assert "newer Playground" in listing.unreadable[0].message
    with pytest.raises(StorageError):
        store.put_document("a", encode_document("text"))
    assert path.read_bytes() == newer


def test_trash_restores_a_document_whose_id_and_name_were_reused(store, directory):
    (directory / "Letter.md").write_text("edited just before")
    store.delete_document("a")
    assert read_markdown_files(directory) == {}
    with pytest.raises(DocumentDeleted):
        store.read_document("a")
    store.put_document("a", encode_document("successor", "Letter"))
    restored = store.restore_document("a")
    assert replay_steps(read_document(store, restored.id)) == ["", TEXT, "edited just before"]
    expected = {"Letter.md": b"successor", "Letter 2.md": b"edited just before"}
    assert read_markdown_files(directory) == expected
    assert list((directory / "trash").iterdir()) == []


def test_purge_leaves_only_a_tombstone(store, directory):
    with pytest.raises(DocumentNotFound):
        store.purge_document("a")
    store.delete_document("a")
    store.purge_document("a")
    assert [path.stat().st_size for path in (directory / "trash").iterdir()] == [0]
    with pytest.raises(DocumentDeleted):
        store.read_document("a")


@pytest.mark.parametrize("document_id", ["../a", "a/b", "a.b", "", "-a", "a\0", "a" * 65])
def test_invalid_id_is_rejected(store, document_id):
    with pytest.raises(InvalidDocument):
        store.put_document(document_id, encode_document())
    with pytest.raises(DocumentNotFound):
        store.read_document(document_id)


@pytest.mark.parametrize("failing_call", range(5))
@pytest.mark.parametrize("has_markdown", [True, False])
def test_failure_at_any_write_leaves_one_consistent_document(
    store, directory, monkeypatch, failing_call, has_markdown
):
    if not has_markdown:
        (directory / "Letter.md").unlink()
    call_counter = itertools.count()

    def inject_failure(function):
        def call_or_raise_enospc(*arguments):
            if next(call_counter) >= failing_call:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return function(*arguments)

        return call_or_raise_enospc

    with monkeypatch.context() as patch:
        for owner, name in [(os, "fsync"), (Path, "replace"), (Path, "rename")]:
            patch.setattr(owner, name, inject_failure(getattr(owner, name)))
        with pytest.raises(StorageError, match="No space left"):
            replace_document(store, "revised", "Renamed")
    restarted = open_store(directory)
    [summary] = restarted.list_documents().documents
    _, text = replay_steps(read_document(restarted, summary.id))
    assert text in (TEXT, "revised")
    assert set(read_markdown_files(directory).values()) <= {text.encode()}
    assert list(directory.glob(".staged*")) == []


def test_concurrent_stores_lose_no_update(store, directory):
    def append_letters(letter):
        other_store, append_count = open_store(directory), 0
        while append_count < 10:
            data, etag = other_store.read_document("a")
            text = get_head_text(json.loads(data)) + letter
            try:
                other_store.put_document("a", encode_document(text, "Letter"), [etag])
            except PreconditionFailed:
                continue
            append_count += 1

    with ThreadPoolExecutor() as pool:
        list(pool.map(append_letters, "XYZ"))
    text = (directory / "Letter.md").read_text("utf-8")
    assert sorted(text.removeprefix(TEXT)) == sorted("XYZ" * 10)
