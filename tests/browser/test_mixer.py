"""Weights, steering, Compare and Match my text."""

import json
from pathlib import Path
from urllib.request import Request, urlopen

from playwright.sync_api import expect

from tests.browser.editor_page import OPENING
from tests.server.websocket_client import wait_until
from tests.serving import Server

ROOT = Path(__file__).parents[2]
READ_COLORS = """(channels) => channels.map((channel) => [
    channel.querySelector("h3").textContent,
    getComputedStyle(channel.querySelector(".swatch")).backgroundColor,
])"""


def test_each_model_has_a_channel_with_its_description(editor, server):
    with urlopen(f"{server.url}/models") as reply:
        models = json.load(reply)["models"]
    expect(editor.page.locator(".channel")).to_have_count(len(models))
    expect(editor.get_slider("general-xl weight")).to_be_hidden()
    editor.page.get_by_text("More models").click()
    for model in models:
        channel = editor.page.locator(".channel", has=editor.get_slider(f"{model['name']} weight"))
        expect(channel).to_contain_text(model["description"])


def test_first_visit_displays_and_uses_the_default_mix(open_editor):
    editor = open_editor(is_new_user=True, viewport={"width": 1280, "height": 720})
    for name in ["general", "austen"]:
        expect(editor.get_slider(f"{name} weight")).to_be_in_viewport()
    assert editor.fill_and_generate() != OPENING
    assert editor.get_last_mix()["models"] == [[0.6, "general"], [0.4, "austen"]]


def test_solo_and_mute_change_the_requested_mix(editor):
    editor.get_button("Solo shakespeare").click()
    editor.fill_and_generate()
    assert editor.get_last_mix()["models"] == [[1, "shakespeare"]]
    editor.get_button("Mute shakespeare").click()
    editor.generate()
    assert editor.get_last_mix()["models"] == [[0.7, "austen"]]

    editor.get_button("Mute austen").click()
    expect(editor.page.locator("#mixer-fault")).to_contain_text("Raise at least one")
    assert editor.text == editor.generate()
    expect(editor.notice).to_contain_text("silent")
    editor.get_button("Mute austen").click()
    expect(editor.notice).to_be_empty()


def test_negative_weights_persist_and_apply_only_to_a_product(editor):
    editor.open_more_options()
    editor.page.get_by_label("Product").check()
    editor.get_slider("austen weight").fill("1.3")
    editor.get_slider("shakespeare weight").fill("-0.3")
    editor.reload()
    editor.fill_and_generate()
    assert editor.get_last_mix() == {
        "blend": "product",
        "models": [[1.3, "austen"], [-0.3, "shakespeare"]],
    }
    editor.open_more_options()
    editor.page.get_by_label("Mixture").check()
    editor.generate()
    assert editor.get_last_mix() == {"blend": "mixture", "models": [[1, "austen"]]}


def test_sliders_steer_a_running_generation(editor, sent):
    editor.get_slider("shakespeare weight").press("Home")
    editor.start_streaming()
    editor.get_slider("shakespeare weight").press("End")
    editor.get_slider("austen weight").press("Home")
    editor.get_slider("Temperature").press("ArrowRight")
    editor.wait_for_highlight("generated model-1")
    expect(editor.get_button("Stop")).to_be_visible()
    editor.wait_for_more_text()
    editor.press_keys("Escape")

    [request] = [message for message in sent if message["command"] == "generate"]
    steers = [message for message in sent if message["command"] == "steer"]
    assert steers[-2]["models"] == [[1, "shakespeare"]]
    assert steers[-1] == {"command": "steer", "temp": 0.75, "id": request["id"]}
    mixes = editor.get_steps()[-1]["tokens"]["mixes"]
    assert (mixes[0]["models"], mixes[-1]["models"]) == ([[0.7, "austen"]], [[1, "shakespeare"]])
    expect(editor.notice).to_be_empty()


def test_stream_applies_mixer_changes_despite_invalid_options(editor, sent):
    # With recall, a voice that takes over inside a word can repeat its last piece without end.
    editor.get_slider("Recall").press("Home")
    editor.start_streaming()
    editor.get_button("Mute austen").click()
    editor.get_button("Mute shakespeare").click()
    expect(editor.notice).to_contain_text("every model is silent")
    paused = editor.text
    editor.set_option("Min-p", "0")
    assert editor.text == paused
    editor.get_button("Solo holmes").click()
    editor.wait_for_highlight("generated model-2")
    expect(editor.notice).to_be_empty()

    editor.set_option("Bias", "_zzzq:1")
    expect(editor.notice).to_contain_text("'_zzzq' is not a token")
    editor.get_button("Solo fairytale").click()
    editor.wait_for_highlight("generated model-3")
    expect(editor.notice).to_contain_text("_zzzq")
    editor.set_option("Bias", "")
    expect(editor.notice).to_be_empty()

    # Soloing resumes the paused stream with a new request, which has the invalid pattern.
    editor.set_option("Allow", "(")
    expect(editor.notice).to_contain_text("allow")
    editor.wait_for_more_text()
    editor.get_button("Solo fairytale").click()
    editor.set_option("Allow", "^zzzq$")
    editor.get_button("Solo scripture").click()
    editor.wait_for_highlight("generated model-4")
    expect(editor.page.locator("#option-allow-fault")).to_contain_text("matches no token")
    editor.press_keys("Escape")
    requests = [message for message in sent if message["command"] == "generate"]
    assert [request["min_p"] for request in requests[:2]] == [0.05, None]
    assert requests[-1]["allow"] is None

    editor.set_option("Min-p", "")
    editor.set_option("Allow", "^zzzq$")
    editor.generate()
    expect(editor.notice).to_contain_text("matches no token")
    editor.set_option("Allow", "")
    expect(editor.notice).to_be_empty()


def test_zero_weights_and_settings_of_both_tabs_persist_across_reload(open_editor):
    editor, other = open_editor(), open_editor()
    for name in ["austen", "shakespeare"]:
        editor.get_slider(f"{name} weight").press("Home")
    editor.get_button("Solo holmes").click()
    other.get_button("Dark theme").click()
    editor.wait_until("localStorage['playground-settings'].includes('dark')")
    editor.reload()
    expect(editor.get_button("Solo holmes")).to_have_attribute("aria-pressed", "true")
    expect(editor.get_button("Dark theme")).to_have_attribute("aria-pressed", "true")
    for name in ["austen", "shakespeare"]:
        expect(editor.get_slider(f"{name} weight")).to_have_value("0")

    settings_with_removed_model = {"version": 1, "values": {"weights": {"austen": 0, "gone": 1}}}
    editor.page.evaluate(
        "(v) => (localStorage['playground-settings'] = v)", json.dumps(settings_with_removed_model)
    )
    editor.reload()
    expect(editor.get_slider("general weight")).to_have_value("0.6")


def test_stale_fit_reply_is_ignored(editor, received):
    def get_fit_reply_ids():
        editor.page.wait_for_timeout(20)  # Lets Playwright deliver the frames.
        return {message["id"] for message in received if message["command"] in ("fit", "error")}

    editor.textbox.fill("O, wherefore dost thou weep, my lord?")
    for count, control in enumerate(["[aria-label='Mute holmes']", "#new"], start=1):
        editor.page.evaluate(
            "(all) => all.forEach((control) => document.querySelector(control).click())",
            ["#match", control],
        )
        wait_until(lambda count=count: len(get_fit_reply_ids()) == count)
    editor.fill_and_generate()
    assert editor.get_last_mix()["models"] == [[0.7, "austen"], [0.3, "shakespeare"]]
    expect(editor.page.locator("#match-result")).to_be_empty()


def test_compare_runs_each_model_alone_on_the_same_seed(editor):
    editor.set_option("Seed", "11")
    editor.textbox.fill(OPENING)
    editor.generate("Compare")
    expect(editor.cards.locator("h3")).to_have_text(["The blend", "austen", "shakespeare"])
    blend, austen, shakespeare = editor.cards.locator(".words").all_text_contents()
    assert austen != shakespeare

    assert editor.generate() == OPENING + blend
    editor.get_button("Solo austen").click()
    assert editor.generate("Again") == OPENING + austen
    editor.generate("Compare")
    expect(editor.cards.locator("h3")).to_have_text(["austen", "general"])


def test_picked_compare_card_follows_the_mixer(editor):
    editor.open_more_options()
    editor.start_streaming("Compare")
    editor.get_button("Use shakespeare").click()
    editor.wait_for_highlight("generated model-1")
    editor.get_button("Solo holmes").click()
    editor.wait_for_highlight("generated model-2")


def test_match_sets_the_sliders_to_the_fitted_weights(editor, server):
    editor.get_button("Match my text").click()
    expect(editor.page.locator("#match-result")).to_contain_text("some text first")
    text = "O, wherefore dost thou weep, my lord? Thy father hath not slain thee yet."
    editor.textbox.fill(text)
    expect(editor.page.locator("#match-result")).to_be_empty()
    editor.get_button("Match my text").click()
    expect(editor.page.locator("#match-result")).to_contain_text("bits a byte")

    names = editor.page.locator(".channel h3:visible").all_text_contents()
    body = json.dumps({"models": names, "text": text, "recall": 1}).encode()
    with urlopen(Request(f"{server.url}/fit", body, {"Content-Type": "application/json"})) as reply:
        for weight, name in json.load(reply)["models"]:
            assert float(editor.get_slider(f"{name} weight").input_value()) == round(weight, 2)


def test_seventeen_models_keep_distinct_colors_and_can_be_fitted(open_editor, tmp_path):
    def get_colors():
        return dict(editor.page.locator(".channel").evaluate_all(READ_COLORS))

    for number in range(16):
        (tmp_path / f"copy{number}").symlink_to(ROOT / "models/austen")
    (tmp_path / "plays").symlink_to(ROOT / "models/shakespeare")
    with Server(tmp_path) as server:
        editor = open_editor(server.url)
        expect(editor.page.locator(".channel")).to_have_count(17)
        expect(editor.get_slider("Length")).to_be_in_viewport()
        assert len(set(get_colors().values())) == 17
        editor.get_slider("copy9 weight").press("End")
        editor.fill_and_generate()
        assert editor.get_last_mix()["models"][-1] == [1, "copy9"]

        editor.textbox.fill("O, wherefore dost thou weep, my lord? Thy father hath not slain thee.")
        editor.get_button("Match my text").click()
        expect(editor.page.locator("#match-result")).to_contain_text("bits a byte")
        assert float(editor.get_slider("plays weight").input_value()) > 0.5
        assert editor.text != editor.generate()

        colors = get_colors()
        (tmp_path / "copy0").rename(tmp_path / "added")
        server.kill()
        server.start()
        editor.reload()
        assert get_colors().items() - colors.items() == {("added", get_colors()["added"])}
        assert get_colors()["added"] not in colors.values()
        editor.page.close()
