"""Concurrent edits in several tabs, synchronized through IndexedDB and, for owners, the server."""

import functools

import pytest
from playwright.sync_api import expect

DISABLE_BROADCASTS = "BroadcastChannel = class { postMessage() {} }"
# Disables the page's timers, so that a tab closes with unsaved text.
DISABLE_TIMERS = "() => { window.setTimeout = () => 0 }"


@pytest.fixture
def open_visitor(open_editor):
    return functools.partial(open_editor, is_owner=False)


def type_and_close_tab(editor, text):
    editor.page.evaluate(DISABLE_TIMERS)
    editor.type_text(text)
    editor.page.close()


def test_tabs_merge_each_others_edits_and_preserve_their_cursors(open_editor):
    first_tab = open_editor()
    first_tab.type_text("from one")
    first_tab.wait_until_saved()
    second_tab = open_editor()
    second_tab.type_text(", from two")
    first_tab.wait_for_text("from one, from two")
    first_tab.type_text(", and one")
    second_tab.wait_for_text("from one, from two, and one")

    second_tab.set_selection(len("from one"))
    first_tab.type_text("!")
    first_tab.press_keys("Home")
    first_tab.type_text("All ")
    second_tab.wait_for_text("All from one, from two, and one!")
    second_tab.type_text(" alone")
    first_tab.wait_for_text("All from one alone, from two, and one!")
    first_tab.type_text("this ")
    assert first_tab.text == "All this from one alone, from two, and one!"
    assert len(second_tab.list_documents()) == 1


def test_conflicting_edits_become_branches_of_one_tree(open_visitor):
    first_tab = open_visitor()
    first_tab.type_text("shared")
    first_tab.wait_until_saved("browser")
    second_tab = open_visitor(script=DISABLE_BROADCASTS)
    first_tab.type_text(" one")
    first_tab.wait_until_saved("browser")
    second_tab.type_text(" two")
    second_tab.wait_until_saved("browser")
    first_tab.reload()
    assert first_tab.text == second_tab.text == "shared two"
    assert {"shared one", "shared two"} <= set(first_tab.get_versions())
    assert len(first_tab.list_documents()) == 1


def test_typing_stops_a_stream_in_another_tab(open_editor):
    first_tab = open_editor()
    first_tab.type_text("It")
    first_tab.wait_until_saved()
    second_tab = open_editor()
    first_tab.start_streaming()
    second_tab.wait_for_more_text()
    second_tab.type_text("@")
    first_tab.wait_until_ready()
    second_tab.wait_until_saved()
    assert second_tab.text.endswith("@")
    first_tab.wait_for_text(second_tab.text)
    assert len(first_tab.get_steps()) <= 6


def test_journal_merges_unsaved_text_and_does_not_restore_a_deleted_document(open_visitor):
    first_tab = open_visitor()
    first_tab.type_text("Begun")
    first_tab.wait_until_saved("browser")
    type_and_close_tab(open_visitor(), ", closed")
    first_tab.wait_for_text("Begun, closed")
    first_tab.type_text(", gone on")
    first_tab.reload()
    assert first_tab.text == "Begun, closed, gone on"
    first_tab.wait_until_saved("browser")

    observer, closing_tab = open_visitor(), open_visitor(script=DISABLE_BROADCASTS)
    assert first_tab.list_documents() == ["Begun, closed, gone on"]
    first_tab.delete_document("Begun, closed, gone on")
    expect(observer.page.locator("#saving")).to_have_text("Deleted")
    expect(observer.notice).to_contain_text("deleted in another tab")
    type_and_close_tab(closing_tab, " too late")
    first_tab.reload()
    assert first_tab.list_documents() == []

    observer.type_text("!")
    observer.wait_until_saved("browser")
    expect(observer.notice).to_be_empty()
    first_tab.reload()
    assert first_tab.text == "Begun, closed, gone on!"


def test_hash_change_opens_the_linked_document(editor):
    editor.type_text("first")
    editor.wait_until_saved()
    link = editor.page.url
    editor.create_document("second")
    editor.page.goto(link)
    editor.wait_for_text("first")
    editor.type_text(" again")
    editor.page.goto(f"{link}0")
    expect(editor.notice).to_contain_text("could not be opened")
    assert editor.text == ""
    assert sorted(editor.list_documents()) == ["first again", "second"]
