"""Token highlighting, and the list of alternative tokens."""

from playwright.sync_api import expect

from tests.browser.editor_page import OPENING
from tests.browser.test_access import PHONE


def get_highlighted_text(editor, prefix):
    highlights = editor.get_highlights().items()
    return "".join(text for name, texts in highlights if name.startswith(prefix) for text in texts)


def test_typed_text_is_plain_and_unscored_until_its_colours_are_enabled(editor, sent):
    editor.get_button("Solo shakespeare").click()
    editor.get_slider("Recall").press("Home")
    generated = editor.fill_and_generate().removeprefix(OPENING).replace("\n", "")
    assert set(editor.get_highlights()) == {"generated model-1"}
    assert get_highlighted_text(editor, "generated") == generated
    assert "score" not in [message["command"] for message in sent]

    editor.set_colouring("Model")
    editor.wait_for_highlight("typed")
    assert set(editor.get_highlights()) == {"typed model-1", "generated model-1"}
    assert get_highlighted_text(editor, "typed") == OPENING
    expect(editor.page.locator(".chip")).to_have_text(["shakespeare"])

    editor.set_colouring("Off")
    assert set(editor.get_highlights()) == {"generated plain"}
    editor.reload()
    assert get_highlighted_text(editor, "generated plain") == generated


def test_typed_text_highlights_have_correct_offsets_after_emoji(editor):
    text = "😀😀😀 Elizabeth was certainly very agreeable; thou hast slain thy liege"
    editor.get_slider("Recall").press("Home")
    editor.set_colouring()
    editor.textbox.fill(text)
    editor.wait_for_highlight("typed")
    assert set(editor.get_highlights()) == {"typed model-0", "typed model-1"}
    assert sorted(get_highlighted_text(editor, "typed")) == sorted(text)

    editor.get_button("shakespeare").click()
    assert set(editor.get_highlights()) == {"typed model-1"}


def test_partially_deleted_token_is_rescored(editor):
    editor.set_colouring()
    editor.textbox.fill(OPENING + "y")
    editor.wait_for_highlight("typed")
    editor.press_keys("Backspace", "Control+k")
    expect(editor.page.locator("#token")).to_have_text("the")
    assert sorted(get_highlighted_text(editor, "typed")) == sorted(OPENING)


def test_surprise_mode_highlights_low_probability_tokens(editor):
    editor.set_colouring("Surprise")
    editor.textbox.fill("I am sure that he is one of the zqxj")
    editor.wait_for_highlight("typed surprise-4")
    assert set("zqxj") & set(get_highlighted_text(editor, "typed surprise-4"))
    assert " the" not in get_highlighted_text(editor, "typed surprise-4")
    expect(editor.page.locator("#legend")).to_contain_text("surprising")


def test_only_visible_text_is_scored(editor, sent):
    editor.set_colouring()
    editor.paste_text("First line.\n" + "She walked on, and said nothing at all about it.\n" * 2000)
    editor.wait_for_highlight("typed")
    editor.press_keys("Control+Home")
    expect(editor.page.locator(".cm-line:has(.typed)", has_text="First line.")).to_be_visible()
    assert max(len(message["text"]) for message in sent if message["command"] == "score") < 8000


def test_alternatives_are_sorted_and_choosing_one_creates_a_branch(editor):
    original = editor.fill_and_generate()
    editor.page.mouse.click(*editor.get_coordinates(OPENING.index("as")))
    editor.get_button("Alternatives").click()
    choices = editor.page.locator(".choice")
    expect(choices.first.locator(".bar i")).to_have_count(2)
    expect(editor.page.locator("#token-facts")).to_contain_text("typed")
    probabilities = [
        float(text.strip("<%")) for text in choices.locator(".probability").all_text_contents()
    ]
    assert probabilities == sorted(probabilities, reverse=True)

    choice = choices.last
    word = choice.locator(".word").text_content()
    choice.click()
    editor.wait_until_ready()
    assert editor.text.removeprefix("It").lstrip().startswith(word.strip("↵␣"))
    assert editor.text != original
    editor.rows.filter(has_text=" ".join(original.removeprefix(OPENING).split()[:5])).click()
    assert editor.text == original


def test_choice_by_keyboard_forks_a_generated_passage(editor):
    original = editor.fill_and_generate()
    editor.textbox.focus()
    editor.press_keys("Control+k")
    expect(editor.page.locator(".choice").first).to_be_focused()
    last = editor.page.locator(".choice").first.element_handle()
    editor.press_keys("ArrowLeft")
    last.wait_for_element_state("hidden")
    editor.press_keys("ArrowDown", "Enter")
    editor.wait_until_ready()
    expect(editor.textbox).to_be_focused()

    _, _, old, new = editor.get_steps()
    assert OPENING + old["text"] == original
    assert new["parent"] == old["parent"]
    shared = new["tokens"]["ends"][len(old["tokens"]["ends"]) - 6]
    assert new["text"][:shared] == old["text"][:shared]
    assert editor.generate("Again").startswith(OPENING + new["text"][: new["kept"]])


def test_escape_closes_alternatives_and_restores_the_cursor(editor):
    editor.textbox.fill(OPENING)
    editor.press_keys("ArrowLeft", "Control+k")
    expect(editor.page.locator("#token")).to_have_text("the")
    editor.press_keys("Escape", "@")
    expect(editor.page.locator("#alternatives")).to_be_hidden()
    assert editor.text == OPENING[:-1] + "@e"


def test_alternatives_do_not_open_on_hover_click_or_tap(open_editor, sent):
    editor = open_editor(**PHONE)
    editor.page.clock.install()
    editor.textbox.fill(OPENING)
    point = editor.get_coordinates(OPENING.index("fine"))
    for action in [editor.page.mouse.move, editor.page.mouse.click, editor.page.touchscreen.tap]:
        action(*point)
        editor.page.clock.run_for(2000)
    expect(editor.page.locator("#alternatives")).to_be_hidden()

    editor.get_button("Alternatives").tap()
    expect(editor.page.locator("#alternatives")).to_be_in_viewport(ratio=1)
    assert [message["command"] for message in sent].count("generate") == 1


def test_alternative_replaces_only_its_paragraph_and_reports_the_word_count(editor):
    before, after = "She left.\nIt was", "\n\n# Two\nNobody was there."
    text = f"{before} a cold and windy morning.{after}"
    editor.get_slider("Length").press("Home")
    editor.get_slider("Pace").press("End")
    editor.textbox.fill(text)
    editor.set_selection(len(f"{before} a"))
    editor.press_keys("Control+k")
    expect(editor.page.locator("#choices-hint")).to_contain_text("in place of the next 4 words")
    editor.page.locator(".choice").last.click()
    notice = editor.page.locator("#replacement-notice")
    expect(notice).to_have_text("The alternative replaced 5 words. Undo brings them back.")
    for result in [editor.generate("Again"), editor.generate("Again")]:
        assert result.startswith(before)
        assert result.endswith(after)
        assert "windy" not in result
    while editor.text != text:
        expect(editor.get_button("Undo")).to_be_enabled()
        editor.get_button("Undo").click()
    expect(notice).to_be_empty()


def test_alternative_does_not_split_an_emoji(editor):
    editor.get_slider("Length").press("Home")
    editor.get_slider("Pace").press("End")
    for emoji in ["😀", "👩‍👩‍👧", "👍🏽", "🇳🇿", "❤️"]:
        editor.textbox.fill(f"She said {emoji}")
        editor.press_keys("Control+k")
        expect(editor.page.locator("#token")).to_have_text(emoji)
        editor.press_keys("Enter")
        editor.wait_until_ready()
        assert not set(editor.text) & set(emoji)
