"""Blends of models with different vocabularies."""

import pytest
from playwright.sync_api import expect

from tests.browser.editor_page import OPENING
from tests.references import CHECKPOINTS
from tests.serving import Server

OTHER = "lstm_austen"
BYTE_BLEND = [[0.7, "austen"], [1, OTHER]]


@pytest.fixture(scope="module")
def server(private_directories):
    with Server("austen", CHECKPOINTS[OTHER]) as running:
        yield running


def test_stream_restarts_when_the_set_of_vocabularies_changes(editor, sent):
    editor.set_option("Seed", "1")
    editor.start_streaming()
    editor.get_slider(f"{OTHER} weight").press("End")
    expect(editor.page.locator("#blend-caveat")).to_contain_text("slower")
    editor.wait_for_more_text(5)
    editor.get_button(f"Mute {OTHER}").click()
    editor.wait_for_more_text()
    editor.press_keys("Escape")

    requests = [message for message in sent if message["command"] == "generate"]
    assert [request["models"] for request in requests] == [
        BYTE_BLEND[:1],
        BYTE_BLEND,
        BYTE_BLEND[:1],
    ]
    assert all(editor.text.startswith(request["prompt"]) for request in requests)
    _, _, step = editor.get_steps()
    assert [mix["models"] for mix in step["tokens"]["mixes"]] == [
        BYTE_BLEND[:1],
        BYTE_BLEND,
        BYTE_BLEND[:1],
    ]
    expect(editor.notice).to_be_empty()


def test_byte_blend_supports_highlights_alternatives_compare_rewrite_and_match(editor):
    editor.set_option("Seed", "1")
    editor.get_slider(f"{OTHER} weight").press("End")
    editor.get_slider("Length").press("Home")
    editor.set_colouring()
    editor.textbox.fill(OPENING)
    editor.wait_for_highlight("typed model")
    editor.press_keys("Control+k")
    choice = editor.page.locator(".choice").first
    letters = choice.locator(".word").text_content()
    choice.click()
    editor.wait_until_ready()
    assert editor.text.startswith(OPENING.removesuffix("the") + letters)
    assert editor.get_last_mix()["models"] == BYTE_BLEND

    editor.generate("Compare")
    expect(editor.cards.locator("h3")).to_have_text(["The blend", "austen", OTHER])
    assert all(editor.cards.locator(".words").all_text_contents())
    editor.select_text("fine")
    editor.press_keys("Control+j")
    expect(editor.cards.first).to_contain_text("Rewrite 1")
    words = editor.get_candidates()[0]
    editor.press_keys("1")
    assert editor.text.startswith(f"It was a {words} morning")
    editor.get_button("Match my text").click()
    expect(editor.page.locator("#match-result")).to_contain_text("bits a byte")
    expect(editor.notice).to_be_empty()


def test_match_uses_one_vocabulary_and_reports_truncation(editor, sent):
    editor.textbox.fill("She walked on, and said nothing at all about it.\n" * 420)
    editor.press_keys("Control+a")
    editor.get_button("Match my text").click()
    result = editor.page.locator("#match-result")
    expect(result).to_contain_text("the last 20,000 characters of the selection")
    expect(result).to_contain_text("another vocabulary were left out")
    [request] = [message for message in sent if message["command"] == "fit"]
    assert request["models"] == ["austen"]
    assert len(request["text"]) > 19_900
    expect(editor.get_slider(f"{OTHER} weight")).to_have_value("0")


def test_token_bias_error_in_a_byte_blend_is_displayed_at_its_field(editor):
    editor.get_slider(f"{OTHER} weight").press("End")
    editor.textbox.fill(OPENING)
    editor.set_option("Bias", "_the:1")
    assert editor.generate() == OPENING
    expect(editor.page.locator("#option-bias-fault")).to_contain_text("bias")


def test_seq2seq_model_generates_solo_and_is_never_scored(open_editor, sent):
    with Server("hf:google/flan-t5-small", "austen") as server:
        editor = open_editor(server.url)
        expect(editor.page.locator(".channel input")).to_have_count(1)
        editor.get_button("Solo flan-t5-small").click()
        editor.get_slider("Temperature").press("Home")
        assert (
            "Haus"
            in editor.fill_and_generate("Translate to German: The house is old.").split("\n")[1]
        )
        editor.press_keys("Control+k")
        expect(editor.page.locator("#alternatives")).to_contain_text("no alternatives")
        editor.press_keys("Escape")
        editor.select_text("The house is old")
        editor.get_button("Rewrite").click()
        expect(editor.page.locator("#rewrite-fault")).to_contain_text("cannot rewrite")
        editor.get_button("Match my text").click()
        expect(editor.page.locator("#match-result")).to_contain_text("bits a byte")
        assert "flan" not in str(
            [message for message in sent if message["command"] in ("score", "fit")]
        )
        editor.page.close()
