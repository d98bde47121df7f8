"""Branch candidates and navigation of the document tree."""

from playwright.sync_api import expect

from tests.browser.editor_page import OPENING
from tests.browser.test_ranking import IS_RANKED, get_card_numbers, list_branch_texts


def test_picking_a_branch_keeps_all_candidates_in_the_tree(editor):
    editor.set_option("Branches", "4")
    editor.textbox.fill(OPENING)
    assert editor.generate("Branch") == OPENING
    editor.wait_until(IS_RANKED)
    candidates = editor.get_candidates()
    editor.press_keys(str(get_card_numbers(editor)[-1]))
    assert editor.text == OPENING + candidates[-1]
    expect(editor.cards).to_have_count(0)

    editor.wait_until_saved()
    editor.reload()
    expect(editor.rows).to_have_count(6)
    reached = set()
    for row in editor.rows.all()[2:]:
        row.click()
        reached.add(editor.text)
    assert len(reached) == 4
    assert reached >= {OPENING + words for words in candidates}


def test_branches_stream_concurrently_and_the_picked_one_continues(editor):
    editor.textbox.fill(OPENING)
    editor.get_slider("Length").press("End")
    editor.get_slider("Pace").fill("1")
    editor.get_button("Branch").click()
    for card in editor.cards.all():
        expect(card.locator(".words")).not_to_be_empty()
    expect(editor.page.locator(".card[aria-busy=true]")).to_have_count(3)
    seen = editor.cards.nth(1).locator(".words").text_content()
    editor.press_keys("ArrowRight", "Enter")
    editor.wait_for_more_text(10)
    assert editor.text.startswith(OPENING + seen)


def test_again_regenerates_branch_candidates(editor, sent):
    written = editor.fill_and_generate()
    editor.generate("Branch")
    first = list_branch_texts(editor, sent)
    assert editor.generate("Again") == written
    assert len({*first, *list_branch_texts(editor, sent)}) == 6


def test_arrow_keys_navigate_the_tree(editor):
    first = editor.fill_and_generate()
    second = editor.generate("Again")
    longer = editor.generate()
    editor.page.get_by_role("tree").focus()
    expected_texts = [
        ("ArrowUp", second),
        ("ArrowUp", first),
        ("ArrowLeft", OPENING),
        ("ArrowRight", first),
        ("ArrowDown", second),
        ("Home", ""),
        ("End", longer),
    ]
    for key, text in expected_texts:
        editor.press_keys(key)
        assert editor.text == text
    expect(editor.rows.last).to_have_attribute("aria-selected", "true")


def test_typing_after_undo_keeps_the_undone_branch(editor):
    written = editor.fill_and_generate()
    editor.textbox.focus()
    editor.press_keys("Control+z")
    editor.type_text(" rain")
    expect(editor.rows).to_have_count(4)
    expect(editor.rows.last).to_have_text("rain")
    editor.rows.nth(2).click()
    assert editor.text == written


def test_typo_correction_shares_a_row_and_deletion_starts_one(editor):
    editor.type_text("A first linr")
    editor.press_keys("Backspace")
    editor.type_text("e\nand a second")
    editor.press_keys("Control+a", "Delete")
    expect(editor.rows).to_have_text(["Blank page", "A first line and a second", "Deletion"])
    editor.rows.nth(1).click()
    assert editor.text == "A first line\nand a second"
