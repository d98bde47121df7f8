"""The Rewrite command, which generates replacements for the selected text."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.test_access import PHONE, assert_accessible

BEFORE, WORDS, AFTER = "😀 <b>She</b> said that ", "it was a fine morning", ", and walked out."
TEXT = BEFORE + WORDS + AFTER


def test_picked_rewrite_replaces_the_selection_and_all_versions_persist(editor):
    editor.textbox.fill(TEXT)
    expect(editor.get_button("Rewrite")).to_be_hidden()
    editor.select_text(WORDS)
    expect(editor.get_button("Rewrite")).to_be_visible()
    _, selection_y = editor.get_coordinates(len(BEFORE))
    assert 0 < editor.get_button("Rewrite").bounding_box()["y"] - selection_y < 40
    assert_accessible(editor)
    editor.get_button("Rewrite").click()
    rewrites = editor.get_candidates()
    assert len({WORDS, *rewrites}) == 4
    assert editor.text == TEXT
    assert editor.get_highlights()["rewrite-target"] == [WORDS]
    assert_accessible(editor)
    editor.cards.nth(1).locator("p").click()
    assert editor.text == BEFORE + rewrites[1] + AFTER
    editor.wait_for_highlight("generated model")

    editor.wait_until_saved()
    editor.reload()
    expect(editor.rows).to_have_count(5)
    for row, words in zip(editor.rows.all()[1:], [WORDS, *rewrites], strict=True):
        row.click()
        assert editor.text == BEFORE + words + AFTER


@pytest.mark.parametrize("selected", [" very fine ", "very fine", "ry fi"])
def test_rewrite_expands_to_whole_words_and_preserves_spaces(editor, sent, selected):
    editor.set_option("Seed", "3")
    editor.set_option("Top-k", "50")
    editor.textbox.fill("It was a very fine morning.")
    editor.select_text(selected)
    editor.press_keys("Control+j")
    words = editor.get_candidates()[0]
    editor.press_keys("1")
    assert editor.text == f"It was a {words.strip()} morning."
    [request] = [message for message in sent if message["command"] == "infill"]
    expected = {"prefix": "It was a ", "suffix": " morning.", "n": 2, "seed": 3, "top_k": 50}
    assert expected.items() <= request.items()


def test_again_regenerates_rewrites_of_the_original_span(editor):
    editor.textbox.fill(TEXT)
    editor.select_text(WORDS)
    editor.press_keys("Control+j")
    editor.get_candidates()
    editor.press_keys("Enter")
    picked = editor.text
    editor.get_button("Again").click()
    editor.get_candidates()
    editor.get_button("Close").click()
    assert editor.text == picked != TEXT
    editor.get_button("Again").click()
    editor.get_candidates()
    editor.get_button("Again").click()
    words = editor.get_candidates()[0]
    assert editor.text == picked
    editor.press_keys("Enter")
    assert editor.text == BEFORE + words + AFTER
    editor.press_keys("Control+z")
    assert editor.text == picked


def test_closing_candidates_restores_the_selection(editor):
    editor.textbox.fill(TEXT)
    editor.select_text(TEXT)
    editor.press_keys("Control+j")
    editor.get_candidates()
    editor.press_keys("Escape")
    expect(editor.get_button("Rewrite")).to_be_visible()
    expect(editor.get_button("Redo")).to_be_disabled()
    editor.press_keys("Control+Shift+z")
    assert editor.text == TEXT
    editor.type_text("x")
    assert editor.text == "x"


def test_typing_closes_candidates_and_inserts_text(editor):
    editor.textbox.fill(TEXT)
    editor.select_text(WORDS)
    editor.press_keys("Control+j")
    editor.get_candidates()
    editor.type_text("we ran")
    assert editor.text == BEFORE + "we ran" + AFTER
    expect(editor.cards).to_have_count(0)
    cases = [("Alt+Enter", "#cards button", ", late"), ("Control+k", ".choice", " late")]
    for key, focused_selector, typed in cases:
        editor.textbox.fill("It was")
        editor.press_keys(key)
        expect(editor.page.locator(focused_selector).first).to_be_focused()
        editor.type_text(typed)
        assert editor.text == "It was" + typed


def test_space_presses_the_focused_use_button(editor):
    editor.textbox.fill(TEXT)
    editor.select_text(WORDS)
    editor.press_keys("Control+j")
    rewrites = editor.get_candidates()
    editor.press_keys("ArrowRight", "Space")
    editor.wait_for_text(BEFORE + rewrites[1] + AFTER)


def test_rewrites_match_paragraph_start_and_end_at_sentence_boundaries(editor):
    for before in ["She left.\n", "She left.\n\n", "The Visit\n", "She left.\n\n\t", ""]:
        editor.textbox.fill(before + "The house was cold and dark.")
        editor.select_text("The house")
        editor.press_keys("Control+j")
        rewrites = editor.get_candidates()
        assert len(rewrites) == 3
        assert all(re.match(r"[A-Z].*[a-z]", words) for words in rewrites), rewrites

    editor.get_button("Solo scripture").click()
    editor.textbox.fill("And it was so.\n\nThe house was dark.")
    editor.select_text("The house")
    editor.press_keys("Control+j")
    assert not re.search(r"\d|CHAP", "".join(editor.get_candidates()))

    editor.get_button("Solo scripture").click()
    editor.textbox.fill("She opened the door. He was not in the room. The fire had gone out.")
    editor.select_text("He was not in the room.")
    editor.press_keys("Control+j")
    for _ in range(2):
        assert all(
            re.search(r"(?<!Mr)(?<!Mrs)[.!?][\"']?$", words) for words in editor.get_candidates()
        )
        editor.get_button("Again").click()


def test_rewrite_retries_with_new_seeds_when_candidates_are_too_few(editor, sent):
    editor.set_option("Seed", "5")
    editor.set_option("Allow", '^▁(she|he|")$')
    editor.textbox.fill("And she said")
    editor.select_text("she")
    editor.press_keys("Control+j")
    assert editor.get_candidates()[0] == "he"
    assert [message["seed"] for message in sent if message["command"] == "infill"] == [
        5,
        1005,
        2005,
    ]


def test_rewrite_errors_are_displayed_at_the_selection(editor):
    error = editor.page.locator("#rewrite-fault")
    editor.textbox.fill(TEXT * 80)
    editor.press_keys("Control+a", "Control+j")
    expect(error).to_contain_text("Select less")
    expect(error).to_be_in_viewport(ratio=1)
    expect(editor.notice).to_be_empty()
    editor.select_text(WORDS)
    expect(error).to_be_empty()

    editor.set_option("Allow", "(")
    editor.get_button("Rewrite").click()
    expect(error).to_contain_text("allow")
    expect(editor.page.locator("#option-allow-fault")).to_contain_text("allow")
    editor.set_option("Allow", "^▁she$")
    editor.textbox.fill("And she said")
    editor.select_text("she")
    editor.press_keys("Control+j")
    expect(error).to_contain_text("no other words")


def test_rewrite_supports_touch_input(open_editor):
    editor = open_editor(**PHONE)
    editor.textbox.fill(TEXT)
    editor.select_text("said")
    expect(editor.get_button("Rewrite")).to_be_in_viewport(ratio=1)
    editor.get_button("Rewrite").tap()
    words = editor.get_candidates()[0]
    editor.get_button("Use Rewrite 1").tap()
    assert editor.text == TEXT.replace("said", words)
