"""Typing, the clipboard, drag and drop, and input methods."""

import random
from urllib.parse import urljoin

from playwright.sync_api import expect


def paste_from_clipboard(editor, text, html=""):
    """Copy `text` and `html` to the system clipboard in another tab, and paste them."""
    source = editor.page.context.new_page()
    source.goto(urljoin(editor.page.url, "static/icon.svg"))
    source.evaluate(
        """([text, html]) => navigator.clipboard.write([new ClipboardItem({
            "text/plain": text, ...(html && { "text/html": html }),
        })])""",
        [text, html],
    )
    source.close()
    editor.press_keys("Control+v")


def test_lines_split_and_join(editor):
    editor.type_text("one\n\ntwo  three ")
    assert editor.text == "one\n\ntwo  three "
    editor.press_keys("Home", "Backspace", "Backspace", "Shift+Enter", "Delete")
    assert editor.text == "one\nwo  three "
    editor.press_keys("Shift+ArrowUp")
    editor.type_text("X")
    assert editor.text == "Xwo  three "
    editor.press_keys("Control+a", "Backspace", "Backspace")
    editor.type_text("new")
    assert editor.text == "new"


def test_random_editing_matches_a_textarea(editor):
    keys = [*"aab  ", "Enter", "Backspace", "Delete", "ArrowLeft", "ArrowRight", "Home", "End"]
    keys += ["Shift+ArrowLeft", "Shift+ArrowRight", "Shift+Home"]
    presses = random.Random(1).choices(keys, k=150)
    plain = editor.page.context.new_page()
    plain.set_content("<textarea cols=200></textarea>")
    plain.focus("textarea")
    for key in presses:
        plain.keyboard.press(key)
    editor.press_keys(*presses)
    assert editor.text == plain.input_value("textarea")
    editor.reload()
    assert editor.text == plain.input_value("textarea")


def test_undo_and_redo_traverse_edits_in_order(editor):
    paste_from_clipboard(editor, "first")
    editor.press_keys("Enter")
    paste_from_clipboard(editor, "second")
    editor.press_keys("Control+a", "x", "Control+z")
    assert editor.text == "first\nsecond"
    editor.press_keys("Control+z", "Control+z")
    assert editor.text == "first"
    editor.press_keys("Control+Shift+z", "Control+y")
    assert editor.text == "first\nsecond"
    editor.get_button("Redo").click()
    assert editor.text == "x"


def test_consecutive_insertions_and_deletions_form_separate_undo_groups(open_editor):
    editor = open_editor(script="performance.now = () => 0")
    editor.type_text("burst")
    editor.press_keys("Backspace", "Backspace", "Control+z")
    assert editor.text == "burst"
    editor.press_keys("Control+z")
    assert editor.text == ""


def test_html_and_emoji_are_inserted_as_text(editor):
    text = "<script>alert(1)</script> <img src=x> 👩‍👩‍👧 é & 😀\nשלום"
    paste_from_clipboard(
        editor, text.replace("\n", "\r\n"), html="<span style='color: red'>red</span>"
    )
    assert editor.generate().startswith(text)
    editor.generate("Branch")
    editor.get_button("Documents").click()
    expect(editor.page.locator(".entry")).to_contain_text("<script>")
    assert editor.page.locator("body script, body img[src=x], #text [style*=red]").count() == 0
    editor.reload()
    assert editor.text.startswith(text)


def test_backspace_deletes_a_whole_grapheme_cluster(editor):
    paste_from_clipboard(editor, "a😀👩‍👩‍👧")
    editor.press_keys("Backspace", "Backspace")
    assert editor.text == "a"


def test_cut_and_paste_keep_blank_lines(editor):
    editor.type_text("a\n\n\nb")
    editor.press_keys("Control+a", "Control+x")
    assert editor.text == ""
    editor.press_keys("Control+v", "Control+v")
    assert editor.text == "a\n\n\nba\n\n\nb"


def test_dragging_moves_text(editor):
    editor.textbox.fill("alpha beta gamma")
    editor.press_keys("Home", *["Shift+ArrowRight"] * 6)
    mouse = editor.page.mouse
    mouse.move(*editor.get_coordinates(2))
    mouse.down()
    x, y = editor.get_coordinates(11)
    mouse.move(x - 3, y, steps=30)
    mouse.up()
    editor.wait_for_text("beta alpha gamma")
    editor.press_keys("Control+z")
    assert editor.text == "alpha beta gamma"


def test_input_method_composes_over_a_selection(editor):
    editor.textbox.fill("one\ntwo")
    editor.press_keys("ArrowLeft", *["Shift+ArrowLeft"] * 4)
    method = editor.page.context.new_cdp_session(editor.page)
    for draft in ["n", "に", "にほ", "にほん"]:
        caret = {"selectionStart": len(draft), "selectionEnd": len(draft)}
        method.send("Input.imeSetComposition", {"text": draft, **caret})
        assert editor.text == f"on{draft}o"
    method.send("Input.insertText", {"text": "日本"})
    assert editor.text == "on日本o"
    editor.press_keys("Control+z")
    assert editor.text == "ono"
    editor.press_keys("Control+y", "!")
    editor.reload()
    assert editor.text == "on日本!o"
