"""A server with an API key."""

import json
import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.browser.editor_page import OPENING
from tests.browser.test_access import assert_accessible
from tests.serving import Server

KEY = "sésame 'ouvre' 😀"


@pytest.fixture
def keyed_server(allowed_console_errors):
    # Chromium logs each 401 response to the console.
    allowed_console_errors += ["HTTP Authentication failed", "status of 401"]
    with Server("austen", "--api-key", KEY) as server:
        yield server


def submit_key(editor, key):
    expect(editor.page.get_by_label("API key")).to_be_focused()
    editor.page.keyboard.insert_text(key)
    editor.press_keys("Enter")


def test_api_key_is_requested_once_and_again_when_rejected(open_editor, keyed_server):
    editor = open_editor(keyed_server.url, wait=False, is_owner=False)
    dialog, error = editor.page.get_by_role("dialog"), editor.page.locator("#unlock-fault")
    expect(dialog).to_contain_text("needs a key")
    expect(error).to_be_empty()
    submit_key(editor, "wrong ☃")
    expect(error).to_contain_text("not the right key")
    assert_accessible(editor)
    submit_key(editor, f" {KEY} ")
    editor.wait_until_ready()
    expect(editor.textbox).to_be_focused()
    generated = editor.fill_and_generate()
    editor.reload()
    expect(dialog).to_be_hidden()

    keyed_server.kill()
    keyed_server.command[-1] = "another"
    keyed_server.start()
    expect(error).to_contain_text("may have changed")
    submit_key(editor, "another")
    editor.wait_until_ready()
    assert editor.text == generated != editor.generate()


def test_typing_needs_no_key_and_an_entered_key_authenticates_every_tab(open_editor, keyed_server):
    other_editor, editor = (
        open_editor(keyed_server.url, wait=False, is_owner=False),
        open_editor(keyed_server.url, wait=False, is_owner=False),
    )
    expect(other_editor.get_button("Not now")).to_be_visible()
    editor.get_button("Not now").click()
    editor.type_text(OPENING)
    assert editor.text == OPENING
    expect(editor.get_button("Write")).to_be_disabled()
    editor.get_button("Enter the key").click()
    submit_key(editor, KEY)
    editor.wait_until_ready()
    other_editor.wait_until_ready()
    expect(editor.get_button("Enter the key")).to_be_hidden()

    editor.type_text(" win")
    keyed_server.kill()
    keyed_server.command[-1] = "another"
    keyed_server.start()
    expect(editor.get_button("Enter the key")).to_be_visible()
    editor.type_text("dow")
    assert editor.text == f"{OPENING} window"


def test_key_is_absent_from_urls_exports_and_code(open_editor, keyed_server):
    editor = open_editor(keyed_server.url, wait=False, is_owner=False)
    urls = []
    for event in ("request", "websocket"):
        editor.page.on(event, lambda request: urls.append(request.url))
    submit_key(editor, KEY)
    editor.wait_until_ready()
    generated = editor.fill_and_generate().removeprefix(OPENING).strip()

    curl, python = editor.copy_request_as("curl"), editor.copy_request_as("Python")
    exposed = "".join([*urls, editor.page.url, editor.export_document().decode(), curl, python])
    assert "ouvre" not in exposed
    assert KEY.encode().hex() not in exposed
    options = {"env": {**os.environ, "PLAYGROUND_API_KEY": KEY}, "encoding": "utf-8"}
    reply = subprocess.check_output(["sh", "-c", curl], **options)
    assert json.loads(reply)["prediction"] == generated
    output = subprocess.check_output([sys.executable, "-X", "utf8", "-c", python], **options)
    assert output.strip() == generated


def test_token_replaces_api_key_and_rejected_token_falls_back_to_api_key(open_editor, keyed_server):
    editor = open_editor(keyed_server.url)
    assert editor.fill_and_generate() != OPENING
    editor.wait_until_saved()

    visitor = open_editor(f"{keyed_server.url}/#token=wrong", wait=False, is_owner=False, profile=1)
    submit_key(visitor, KEY)
    visitor.wait_until_ready()
    assert visitor.list_documents() == []
