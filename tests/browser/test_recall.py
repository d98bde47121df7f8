"""Recall and its colour, and a document's notes."""

import json
import re
import subprocess
from pathlib import Path

from playwright.sync_api import expect

from tests.browser.editor_page import OPENING
from tests.browser.test_tabs import DISABLE_BROADCASTS, type_and_close_tab

STORY = (Path(__file__).parents[2] / "benchmarks/story.txt").read_text("utf-8")
NAMES = re.compile("Noor|Tobias|Imogen|Kwame|Delphine|Rafi")
NOTES = "Noor runs a bakery with Tobias.\nRafi is her nephew. 😀"


def test_recall_is_enabled_by_default_and_highlights_recalled_names(editor):
    """The stored test settings omit `recall`, as those of release 0.1.0 do."""
    expect(editor.get_slider("Recall")).to_have_attribute("aria-valuetext", "1.00")
    editor.import_file("story.txt", STORY.encode())
    editor.wait_for_text(STORY)
    assert NAMES.search(editor.generate().removeprefix(STORY))
    editor.reload()
    recalled = editor.get_highlights()["generated recalled"]
    assert NAMES.search("".join(recalled))
    editor.get_button("recalled").click()
    assert {name.split()[1] for name in editor.get_highlights()} == {"recalled"}

    editor.get_slider("Recall").press("Home")
    assert not NAMES.search(editor.generate("Again").removeprefix(STORY))
    assert "recalled" not in editor.get_steps()[-1]["tokens"]


def test_recall_is_steerable_and_its_fraction_is_shown_in_alternatives(editor, sent):
    editor.textbox.fill("Zuleika came in. Zuleika sat down. Then Zuleika")
    editor.press_keys("Control+k")
    expect(editor.page.locator("#token-facts")).to_contain_text("recalled")
    expect(editor.page.locator(".choice").first).to_have_attribute("title", re.compile("^recalled"))
    editor.press_keys("Escape")
    editor.start_streaming()
    editor.get_slider("Recall").press("End")
    editor.wait_for_more_text()
    editor.press_keys("Escape")
    assert [message["recall"] for message in sent if message["command"] == "steer"] == [2]
    expect(editor.notice).to_be_empty()


def test_recall_indexes_the_start_of_a_long_document(editor):
    text = "Zuleika Dobrowolska came in. " * 3 + "\nShe walked on, and said nothing." * 4500
    text += "\nThen came Zuleika"
    editor.import_file("long.txt", text.encode())
    editor.wait_for_text(text)
    editor.get_slider("Length").press("Home")
    editor.get_slider("Temperature").press("Home")
    written = editor.generate().removeprefix(text)
    assert written.startswith(" Dobrowolska")
    reply = subprocess.check_output(["sh"], input=editor.copy_request_as("curl").encode())
    assert json.loads(reply)["prediction"] == written.strip()


def test_notes_are_sent_with_every_model_request(editor, sent):
    editor.notes.fill(NOTES)
    editor.get_slider("Length").press("Home")
    editor.fill_and_generate()
    editor.press_keys("Control+k")
    expect(editor.page.locator("#alternatives")).to_be_visible()
    editor.press_keys("Escape")
    editor.select_text("fine")
    editor.press_keys("Control+j")
    assert editor.get_candidates()
    editor.get_button("Match my text").click()
    expect(editor.page.locator("#match-result")).to_contain_text("Matched")
    model_requests = [
        message
        for message in sent
        if message["command"] not in ("models", "cancel", "steer", "sentences")
    ]
    assert {message["command"] for message in model_requests} == {
        "generate",
        "score",
        "infill",
        "fit",
    }
    assert {(message["notes"], message["recall"]) for message in model_requests} == {(NOTES, 1)}


def test_notes_have_separate_undo_and_are_not_truncated_at_the_limit(editor):
    editor.type_text(OPENING)
    editor.notes.focus()
    editor.type_text("typo")
    editor.press_keys("Control+z")
    assert (editor.text, editor.notes.input_value()) == (OPENING, "")

    editor.notes.fill("Noor. " * 3334)
    expect(editor.page.locator("#notes-fault")).to_contain_text("Remove 3 of")
    assert editor.generate() == OPENING
    expect(editor.notice).to_contain_text("20,000 characters of notes")
    editor.notes.press("Control+End")
    editor.press_keys(*["Backspace"] * 4)
    expect(editor.page.locator("#notes-fault")).to_be_empty()
    assert editor.generate() != OPENING


def test_notes_synchronize_across_tabs_and_round_trip_through_export(open_editor):
    one = open_editor()
    one.notes.fill(NOTES)
    one.wait_until_saved()
    two = open_editor(script=DISABLE_BROADCASTS)
    expect(two.notes).to_have_value(NOTES)
    one.notes.fill("Later notes.")
    one.wait_until_saved()
    two.type_text("Text from a tab with the earlier notes.")
    expect(two.notes).to_have_value("Later notes.")
    two.notes.focus()
    two.press_keys("Control+End")
    type_and_close_tab(two, " Unsaved.")
    expect(one.notes).to_have_value("Later notes. Unsaved.")

    exported = one.export_document()
    one.create_document()
    expect(one.notes).to_have_value("")
    one.import_file("copy.json", exported)
    expect(one.notes).to_have_value("Later notes. Unsaved.")
    assert one.text == "Text from a tab with the earlier notes."


def test_write_finishes_its_sentence_unless_inserted_mid_sentence(editor):
    editor.get_slider("Length").press("Home")
    assert re.search(r"[.!?][\"'”’]*\s*$", editor.fill_and_generate())
    editor.textbox.fill("She opened the door.")
    editor.set_selection(len("She opened the"))
    editor.generate()
    assert re.fullmatch(r"She opened the [^.!?]+ door\.", editor.text)
