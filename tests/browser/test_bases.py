"""Getting a base, and writing with one: directions, suggestions, reading ahead and rewrites."""

import os
import re

from playwright.sync_api import expect

from tests.browser.test_access import assert_accessible
from tests.browser.test_recall import STORY
from tests.hub.test_larger_voices import bundled, hub, serve  # noqa: F401
from tests.server.http.test_voices import get_bases
from tests.serving import Server

BASE = "SmolLM2-135M-Instruct"
SENTENCE = "He had put on weight since the funeral and it suited him."
SCENE = f"{STORY[:700].rpartition('.')[0]}.\n\nTobias came in from the yard. {SENTENCE}"
DIRECTION = "The lights go out."


def list_requests(sent, command):
    return [message for message in sent if message["command"] == command]


def test_new_user_gets_a_directed_paragraph_and_a_rewrite_as_scripture(
    open_editor, sent, received, tmp_path
):
    environment = os.environ | {"PLAYGROUND_MODELS": str(tmp_path)}
    del environment["PLAYGROUND_ADAPTERS"]
    with Server(env=environment) as server:
        editor = open_editor(server.url, is_new_user=True)
        page, suggestion = editor.page, editor.page.locator(".suggestion")
        expect(page.locator("#welcome")).to_contain_text("cannot follow a story")
        editor.get_slider("Pace").fill("5")
        editor.paste_text(SCENE)
        editor.direction.fill(DIRECTION)
        editor.get_button("Get a base that can…").click()
        expect(page.locator("#base-list li").first).to_contain_text(
            re.compile(r"SmolLM3-3B.* GB of memory · about [\d.]+ words a second")
        )
        page.get_by_role("button", name=re.compile(f"(Get|Use): {BASE}")).click()
        expect(editor.get_button(f"In use: {BASE}")).to_be_visible(timeout=300_000)
        editor.get_button("Close").click()
        expect(page.locator(".channel.silent h3")).to_have_text(
            ["austen", "shakespeare", "holmes", "fairytale", "scripture"]
        )

        editor.get_slider("Length").fill("2")
        editor.direction.press("Enter")
        editor.wait_until("document.querySelector('#text .generated')")
        editor.wait_until_ready()
        [request] = list_requests(sent, "generate")
        assert (request["base"], request["models"], request["direction"]) == (BASE, [], DIRECTION)
        assert [reply for reply in received if reply.get("direction") == 1]
        assert len(editor.text.removeprefix(SCENE).split()) > 8
        # The prompt was read in parts before it was needed.
        first, *_, last = (reply for reply in received if reply["command"] == "prefill")
        assert first["prefilled"] < last["prefilled"] == last["total"]
        assert_accessible(editor)

        directed = editor.text
        editor.get_slider("Length").press("End")
        editor.get_button("Write").click()
        editor.wait_for_more_text(1)
        editor.direction.fill("Noor laughs.")
        editor.direction.press("Enter")
        editor.wait_for_more_text(5)
        editor.press_keys("Escape", "Control+z")
        assert editor.text == directed
        assert [steer["direction"] for steer in list_requests(sent, "steer")] == ["Noor laughs."]
        editor.press_keys("Control+k")
        expect(page.locator(".choice").first).to_have_attribute("title", re.compile(BASE))
        editor.press_keys("Escape")

        editor.get_button("Solo scripture").click()
        editor.select_text(SENTENCE)
        page.get_by_label("How to rewrite it").fill("more solemn")
        editor.press_keys("Enter")
        words, written = editor.get_candidates()[0], editor.text
        editor.get_button("Use Rewrite 1").click()
        assert editor.text == written.replace(SENTENCE, words) != written
        [request] = list_requests(sent, "rewrite")
        assert (request["text"], request["direction"]) == (SENTENCE, "more solemn")
        assert request["models"] == [[1, "scripture-135m"]]
        editor.wait_for_highlight("generated model-4")

        editor.direction.fill("")
        editor.set_selection(len(editor.text))
        editor.type_text("\n\nNoor opened the")
        expect(suggestion).to_have_text(re.compile(r"\w \w+ "))
        typed, suggested = editor.text, suggestion.text_content()
        editor.press_keys("Control+ArrowRight")
        assert editor.text == typed + re.match(r"\s*\S+", suggested)[0]
        editor.press_keys("Tab")
        assert editor.text.startswith(typed + suggested)
        expect(editor.textbox).to_be_focused()
        editor.press_keys("Control+z")
        assert editor.text == typed

        editor.wait_until_saved()
        editor.reload()
        assert editor.text == typed
        assert editor.get_last_mix()["base"] == BASE
        expect(page.locator("#base-name")).to_have_text(BASE)
        expect(editor.notice).to_be_empty()
        page.close()


def test_download_resumes_and_choosing_a_base_keeps_the_blend(open_editor, serve, hub):  # noqa: F811
    with serve() as server:
        editor = open_editor(server.url)
        hub.error_status = 403
        editor.get_button("Get a base…").click()
        editor.get_button(f"Get: {BASE}").click()
        expect(editor.page.get_by_role("dialog")).to_contain_text("access was refused")
        hub.error_status, hub.stall_at = None, len(hub.files["model.safetensors"]) // 2
        editor.get_button(f"Get: {BASE}").click()
        editor.wait_until("document.querySelector('#base progress').value > 0")
        expect(editor.get_button("Get: SmolLM3-3B")).to_be_disabled()
        assert_accessible(editor)
        editor.reload()
        expect(editor.page.locator("#base-progress")).to_contain_text("Downloading")
        editor.get_button("Details…").click()
        editor.get_button(f"Cancel: {BASE}").click()
        expect(editor.page.get_by_role("button", name="Resume")).to_have_attribute(
            "aria-label", f"Resume: {BASE}"
        )
        hub.stall_at = None
        editor.get_button(f"Resume: {BASE}").click()
        expect(editor.get_button(f"In use: {BASE}")).to_be_visible(timeout=120_000)
        assert "it/s" not in server.log
        editor.get_button("Close").click()

        editor.get_slider("Length").press("Home")
        editor.get_slider("one-135m weight").fill("0.8")
        for choice, expected_models in [
            ("No base", [[0.7, "general"], [0.8, "one-135m"]]),
            (BASE, [[1, BASE], [0.8, "one-135m"]]),
        ]:
            editor.page.locator("#show-bases").click()
            editor.get_button(f"Use: {choice}").click()
            editor.get_button("Close").click()
            editor.fill_and_generate()
            assert editor.get_last_mix()["models"] == expected_models

        editor.get_button("New voice").click()
        editor.page.keyboard.insert_text(STORY)
        editor.page.get_by_label("Built on").select_option("SmolLM2-135M")
        editor.get_button("Make the voice").click()
        expect(editor.get_button("Solo my voice")).to_be_in_viewport()
        assert get_bases(server)["my voice"] == "SmolLM2-135M"
        editor.page.close()
