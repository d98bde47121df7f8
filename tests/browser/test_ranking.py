"""Branch orders its cards by the server's ranking, and never while the user is picking one."""

import pytest
from playwright.sync_api import expect

from tests.browser.editor_page import OPENING
from tests.browser.test_access import assert_accessible

IS_RANKED = "document.querySelector('.card .badge:not(:empty)')"


def list_branch_texts(editor, sent):
    """Return the texts of all the latest branches, including hidden ones, by number."""
    editor.wait_until(IS_RANKED)
    *_, request = (message for message in sent if message["command"] == "rank")
    return [candidate["text"] for candidate in request["candidates"]]


def get_card_numbers(editor):
    return [int(key) for key in editor.cards.locator("kbd").all_text_contents()]


def wait_for_ranking(editor, received):
    """Return the numbers of the cards that the server kept, best first."""
    editor.wait_until(IS_RANKED)
    *_, reply = (reply for reply in received if reply["command"] == "rank")
    return [index + 1 for index in reply["ranking"]]


def start_duplicate_branches(editor):
    """Stream three equal branches, of which the ranking keeps only one."""
    editor.get_slider("Temperature").press("Home")
    editor.get_slider("Length").fill("4")
    editor.get_slider("Pace").press("Home")
    editor.textbox.fill(OPENING)
    editor.press_keys("Alt+Enter")
    expect(editor.cards.last.locator(".words")).not_to_be_empty()


def remove_rate_limit(editor):
    """Steer to full speed, without moving the focus or the pointer."""
    editor.get_slider("Pace").evaluate("""(slider) => {
        slider.value = slider.max;
        slider.dispatchEvent(new Event("input", { bubbles: true }));
    }""")


def test_cards_take_the_ranked_order_and_keep_their_keys(editor, sent, received):
    editor.set_option("Branches", "6")
    editor.get_slider("Length").fill("1")
    editor.textbox.fill(OPENING)
    editor.generate("Branch")
    numbers = wait_for_ranking(editor, received)
    assert get_card_numbers(editor) == numbers != sorted(numbers)
    texts = list_branch_texts(editor, sent)
    assert editor.get_candidates() == [texts[number - 1] for number in numbers]
    expect(editor.get_button(f"Use Branch {numbers[0]}")).to_be_focused()
    editor.press_keys("1")
    assert editor.text == OPENING + texts[0]


def test_dropped_cards_stay_in_the_tree_and_a_reorder_delays_picking(editor, received):
    start_duplicate_branches(editor)
    # Hold the delay open, so that the test does not depend on timing.
    devtools = editor.page.context.new_cdp_session(editor.page)
    devtools.send("Animation.setPlaybackRate", {"playbackRate": 0})
    remove_rate_limit(editor)
    assert wait_for_ranking(editor, received) == get_card_numbers(editor)
    expect(editor.cards).to_have_count(1)
    expect(editor.page.locator("#candidates-heading")).to_contain_text("2 broken or repeated")
    editor.press_keys("Enter")
    editor.cards.locator("p").click(force=True)
    assert editor.text == OPENING
    devtools.send("Animation.setPlaybackRate", {"playbackRate": 1})
    [words] = editor.get_candidates()
    editor.cards.locator("p").click()
    assert editor.text == OPENING + words
    assert editor.get_versions()[-3:] == [OPENING + words] * 3


@pytest.mark.parametrize("input_device", ["pointer", "keyboard"])
def test_cards_do_not_move_while_the_user_is_picking(editor, received, input_device):
    start_duplicate_branches(editor)
    if input_device == "pointer":
        editor.cards.last.hover()
    else:
        editor.press_keys("ArrowRight", "ArrowRight")
    bounds = editor.get_button("Use Branch 3").bounding_box()
    remove_rate_limit(editor)
    numbers = wait_for_ranking(editor, received)
    assert get_card_numbers(editor) == [1, 2, 3] != numbers
    assert editor.get_button("Use Branch 3").bounding_box() == bounds
    assert_accessible(editor)
    editor.textbox.hover()
    if input_device == "pointer":
        expect(editor.cards).to_have_count(len(numbers))
    else:
        expect(editor.get_button("Use Branch 3")).to_be_focused()
        expect(editor.cards).to_have_count(3)


def test_early_pick_cancels_the_other_branches_and_ranks_nothing(editor, sent):
    editor.start_streaming("Branch")
    expect(editor.cards.last.locator(".words")).not_to_be_empty()
    editor.press_keys("2")
    editor.wait_for_more_text(5)
    first, _, third = (message["id"] for message in sent if message["command"] == "generate")
    assert [message["id"] for message in sent if message["command"] == "cancel"] == [first, third]
    editor.press_keys("Escape")
    assert "rank" not in {message["command"] for message in sent}
