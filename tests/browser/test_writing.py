"""Write, Stop and Again; options; and server failures."""

import json
import re
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.browser.editor_page import OPENING
from tests.serving import Server


def test_starter_inserts_its_prompt_and_generates(editor):
    starter = editor.page.locator(".starter").first
    prompt = starter.locator("span").first.text_content()
    starter.click()
    editor.wait_for_more_text()
    assert editor.text.startswith(prompt)
    expect(starter).to_be_hidden()


def test_starter_is_continued_by_its_own_model(editor, sent):
    for name in ["shakespeare", "austen"]:
        editor.page.locator(".starter", has_text=name).first.click()
        editor.wait_for_more_text(1)
        editor.press_keys("Escape", "Control+a", "Delete")
    mixes = [message["models"] for message in sent if message["command"] == "generate"]
    assert mixes == [[[1, "shakespeare"]], [[0.7, "austen"], [0.3, "shakespeare"]]]


def test_write_generates_in_an_empty_document(editor):
    assert editor.generate().strip()


def test_write_streams_at_the_cursor(editor):
    editor.get_slider("Pace").press("End")
    editor.textbox.fill(f"{OPENING}\nTHE END")
    editor.press_keys("Control+Home", "End", "Control+Enter")
    editor.wait_until_ready()
    editor.type_text("@")
    assert re.fullmatch(f"{OPENING}.{{20,}}@\nTHE END", editor.text, re.DOTALL)
    expect(editor.page.locator("#speed")).to_contain_text("tokens/s")


def test_generated_text_is_separated_from_adjacent_words_by_one_space(editor):
    editor.get_slider("Length").press("Home")
    editor.textbox.fill("She opened the door. He was not there.")
    editor.set_selection(len("She opened the door. "))
    finished = r"She opened the door\. \S.*[.!?][\"']?\s+He was not there\."
    assert re.fullmatch(finished, editor.generate(), re.DOTALL)

    editor.set_option("Allow", "^▁?[A-Za-z]+$")
    cases = [
        ("She opened the |door.", r"She opened the W door\."),
        ("One\n|“two”", "One\n ?W “two”"),
        ("She opened the do|or, and left.", r"She opened the door ?W, and left\."),
        ("She said:\t|", "She said:\tW"),
        ("She said to\u00a0|", "She said to\u00a0W"),
    ]
    for marked, pattern in cases:
        editor.textbox.fill(marked.replace("|", ""))
        editor.set_selection(marked.index("|"))
        for button in ["Write", "Again"]:
            assert re.fullmatch(
                pattern.replace("W", "[A-Za-z]+( [A-Za-z]+)*"), editor.generate(button)
            )
    text = editor.text
    editor.reload()
    assert editor.text == text


def test_write_before_a_full_stop_ends_at_a_word_boundary(editor, received):
    editor.get_slider("Length").press("Home")
    editor.get_slider("Temperature").fill("30")
    editor.textbox.fill("The house.")
    editor.set_selection(len("The house"))
    token_counts = []
    for button in ["Write", *["Again"] * 7]:
        text = editor.generate(button).removeprefix("The house").removesuffix(".")
        request_id = max(reply["id"] for reply in received if "token" in reply)
        tokens = [x["token"] for x in received if "token" in x and x["id"] == request_id]
        streamed = "".join(tokens)
        assert streamed.startswith(text)
        assert not re.fullmatch(r"\w\w", streamed[len(text) - 1 : len(text) + 1])
        token_counts.append(next(n for n in range(14) if len("".join(tokens[:n])) >= len(text)))
    assert min(token_counts) == 5 < max(token_counts)


def test_write_and_branch_send_the_rest_of_the_chapter_as_the_suffix(editor, sent):
    editor.get_slider("Length").press("Home")
    editor.textbox.fill("She left. He stayed.\n# Two\nIt rained.")
    for button in ["Branch", "Write"]:
        editor.set_selection(len("She left."))
        editor.generate(button)
    suffixes = [message["suffix"] for message in sent if message["command"] == "generate"]
    assert suffixes == [" He stayed."] * 4


def test_write_uses_the_servers_rule_for_a_sentence_end(editor, sent):
    editor.get_slider("Length").press("Home")
    for before in ["They met Prof. ", "They met. "]:
        editor.textbox.fill(before + "Bell was late.")
        editor.set_selection(len(before))
        editor.generate()
    requests = [message for message in sent if message["command"] == "generate"]
    assert [request.get("finish_sentence") for request in requests] == [None, True]


def test_write_above_the_first_quotation_uses_the_documents_quote_style(editor):
    opening = "She turned to him and said,"
    editor.set_option("Bias", '_":6')
    editor.textbox.fill(f"{opening}\n“I don’t know,” he said.")
    editor.set_selection(len(opening))
    text = editor.generate()
    assert text.count("“") > 1
    assert not set(text) & set("\"'")


def test_double_click_on_write_only_starts_it(editor, sent):
    editor.get_slider("Length").press("End")
    editor.get_button("Write").dblclick()
    editor.wait_for_more_text(5)
    assert "cancel" not in [message["command"] for message in sent]


def test_default_rate_is_12_tokens_per_second(editor, sent):
    editor.get_button("Write").click()
    editor.wait_for_more_text(1)
    assert [message["rate"] for message in sent if message["command"] == "generate"] == [12]


def test_stop_discards_tokens_in_transit(editor, sent):
    editor.start_streaming()
    editor.press_keys("Escape")
    stopped = editor.text
    # Websocket messages are ordered, so any token in transit arrives before the `fit` reply.
    editor.get_button("Match my text").click()
    expect(editor.page.locator("#match-result")).to_contain_text("Matched")
    assert editor.text == stopped
    assert "cancel" in [message["command"] for message in sent]


@pytest.mark.parametrize("pace", ["Home", "End"])
def test_typing_stops_a_stream(editor, pace):
    editor.start_streaming()
    editor.get_slider("Pace").press(pace)
    editor.textbox.focus()
    editor.wait_for_more_text(3000 if pace == "End" else 1)
    editor.type_text("@@@")
    editor.wait_until_ready()
    assert editor.text.endswith("@@@")


def test_focus_returns_to_the_cursor_that_a_stream_has_moved(editor):
    editor.start_streaming()
    editor.get_slider("Pace").focus()
    editor.wait_for_more_text()
    editor.textbox.evaluate("""(textbox) => {
        textbox.focus();
        document.execCommand("insertText", false, "@@@");
    }""")
    editor.wait_until_ready()
    assert editor.text.endswith("@@@")


def test_stream_autoscrolls_until_the_user_scrolls_away(editor):
    editor.start_streaming()
    editor.get_slider("Pace").fill("7")
    scroller = editor.page.locator("#scroller")
    editor.wait_until("document.querySelector('#scroller').scrollTop > 200")
    scroller.evaluate("(scroller) => (scroller.scrollTop = 0)")
    editor.wait_for_more_text(200)
    assert scroller.evaluate("(scroller) => scroller.scrollTop") == 0


def test_again_replaces_the_continuation_and_keeps_the_old_one(editor):
    expect(editor.get_button("Again")).to_be_disabled()
    first = editor.fill_and_generate()
    second = editor.generate("Again")
    assert first != second
    assert [OPENING + step["text"] for step in editor.get_steps()[2:]] == [first, second]


def test_seed_reproduces_output_and_stop_string_truncates_it(editor):
    editor.set_option("Seed", "7")
    first = editor.fill_and_generate()
    second = editor.generate("Again")
    assert second != first
    expect(editor.page.get_by_label("Seed")).to_have_value("8")
    editor.set_option("Seed", "7")
    assert editor.generate("Again") == first
    stop = max(first[len(OPENING) + 20 :].split(), key=len)
    editor.set_option("Stop at", stop)
    assert editor.generate("Again").rstrip() == first[: first.index(stop, len(OPENING))].rstrip()

    editor.get_slider("Temperature").press("Home")
    assert editor.generate("Again") == editor.generate("Again")
    expect(editor.notice).to_contain_text("always the same")
    editor.get_slider("Temperature").press("End")
    expect(editor.notice).to_be_empty()


def test_uncommitted_option_input_applies_to_the_request(editor, sent):
    editor.page.get_by_text("More options").click()
    editor.page.get_by_label("Seed").fill("1")
    editor.get_button("Write").click()
    editor.wait_for_more_text(1)
    editor.page.get_by_label("Seed").fill("2")
    editor.press_keys("Control+Shift+Enter")
    editor.wait_until("document.querySelectorAll('[role=treeitem]').length === 3")
    assert [message["seed"] for message in sent if message["command"] == "generate"] == [1, 2]


def test_text_options_are_sent_to_the_server(editor, sent):
    typed = {"Top-k": "40", "Top-p": "0.9", "Min-p": ".01", "Time limit": "60", "Bias": "_the:-5"}
    for label, value in {**typed, "Allow": "^[^eE<]*$"}.items():
        editor.set_option(label, value)
    written = editor.fill_and_generate("A man said,").removeprefix("A man said,")
    assert written
    assert "e" not in written.lower()
    request = next(message for message in sent if message["command"] == "generate")
    expected = {"top_k": 40, "top_p": 0.9, "min_p": 0.01, "timeout": 60, "bias": {"▁the": -5}}
    assert expected.items() <= request.items()


def test_ban_and_bias_options_affect_the_output(editor, sent):
    editor.set_option("Ban", " the,and , of her,")
    editor.set_option("Bias", "Priya: 9, at last:−3 in:-1,")
    written = editor.fill_and_generate().removeprefix(OPENING)
    assert re.search(r"\bPriya\b", written)
    assert not re.search(r"\b(the|and|of her)\b", written, re.IGNORECASE)
    [request] = [message for message in sent if message["command"] == "generate"]
    assert request["bias"] == {" Priya": 9, " at last": -3, " in": -1}

    editor.set_option("Ban", "")
    editor.start_streaming()
    editor.set_option("Ban", "priya")
    editor.wait_for_more_text(40)
    banned_from = len(editor.text)
    editor.wait_for_more_text(100)
    assert "Priya" not in editor.text[banned_from:]
    editor.set_option("Bias", "Dev, Priya:9")
    expect(editor.page.locator("#option-bias-fault")).to_contain_text("“Dev” needs a colon")


@pytest.mark.parametrize(
    ("label", "key", "value", "expected_message"),
    [("Top-p", "top_p", "7", "up to 1"), ("Allow", "allow", "(", "allow")],
)
def test_invalid_option_error_is_displayed_at_its_field(
    editor, label, key, value, expected_message
):
    editor.set_option(label, value)
    editor.page.get_by_text("More options").click()
    assert editor.fill_and_generate() == OPENING
    error = editor.page.locator(f"#option-{key}-fault")
    expect(error).to_contain_text(expected_message)
    expect(error).to_be_in_viewport()
    editor.set_option(label, "")
    assert editor.generate() != OPENING
    expect(error).to_be_empty()


def test_copy_as_curl_reproduces_a_picked_branch(editor):
    opening = 'It\'s "$HOME" `pwd` \\ 😀,\nsaid she, and'
    editor.textbox.fill(opening)
    editor.generate("Branch")
    editor.press_keys("2")
    reply = subprocess.check_output(["sh", "-c", editor.copy_request_as("curl")])
    assert json.loads(reply)["prediction"] == editor.text.removeprefix(opening).strip()


def test_copy_as_python_reproduces_a_stopped_generation(editor):
    editor.start_streaming()
    editor.press_keys("Escape")
    command = [sys.executable, "-X", "utf8", "-c", editor.copy_request_as("Python")]
    printed = subprocess.check_output(command, encoding="utf-8")
    assert printed.strip() == editor.text.removeprefix(OPENING).strip()
    expect(editor.page.locator("#code-steered")).to_have_attribute("hidden", "")


def test_copy_as_warns_of_steering(editor):
    editor.start_streaming()
    editor.get_slider("Temperature").press("End")
    editor.press_keys("Escape")
    assert '"temp": 0.7' in editor.copy_request_as("curl")
    expect(editor.page.locator("#code-steered")).not_to_have_attribute("hidden", "")

    editor.create_document()
    expect(editor.get_button("Copy as curl")).to_be_disabled()


def test_server_stall_is_reported_and_restart_preserves_the_text(open_editor):
    with Server("austen") as server:
        editor = open_editor(server.url)
        editor.page.clock.install()
        editor.reload()
        editor.start_streaming()
        server.process.send_signal(signal.SIGSTOP)
        editor.page.clock.run_for(10_000)
        expect(editor.page.locator("#connection")).to_have_text("Not responding")
        server.process.send_signal(signal.SIGCONT)
        expect(editor.page.locator("#connection")).to_have_text("Connected")
        editor.wait_for_more_text()

        seen = editor.text
        server.kill()
        expect(editor.notice).to_contain_text("cannot be reached")
        expect(editor.get_button("Write")).to_be_disabled()
        editor.type_text(" offline")
        kept = editor.text
        assert kept.startswith(seen)
        assert kept.endswith(" offline")

        server.start()
        expect(editor.page.locator("#connection")).to_have_text("Connected")
        expect(editor.notice).to_be_empty()
        editor.get_button("Write").click()
        editor.wait_for_more_text()
        assert editor.text.startswith(kept)
        editor.page.close()
