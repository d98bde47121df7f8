"""The prompts that chat templates render for tools, reasoning and continued messages."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from playground.protocol.errors import BadRequest
from playground.server.http.openai_chat_options import ChatRequest
from playground.tokenization.chat import ChatTemplate
from playground.tokenization.tool_calls import HERMES, LLAMA
from tests.hub.chat_templates import TEMPLATES

CONTROL_TOKENS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>"]
USER = {"role": "user", "content": "Hi"}


def render_prompt(source, **fields):
    parsed, template = ChatRequest.from_fields(fields), ChatTemplate(source, {})
    messages, options = parsed.get_messages(), parsed.get_render_options()
    detected = template.detect_call_format(messages, 10**5, options)
    tools = options.tools._replace(call_format=detected or HERMES, is_native=bool(detected))
    parts = template.render(messages, CONTROL_TOKENS, 10**5, options._replace(tools=tools))
    thinking = template.detect_thinking(parts, options)
    return SimpleNamespace(
        text="".join(parts), tokens=parts[1::2], call_format=detected, thinking=thinking
    )


def make_tool_chat(text="x", system=()):
    """Return a chat with two calls, whose results are out of order. `text` is in every field."""
    schema = {"properties": {text: {"description": text, "enum": [text]}}}
    function = {"name": "get_weather", "description": f"Forecasts {text}", "parameters": schema}
    calls = [
        {"id": city, "function": {"name": "get_weather", "arguments": f'{{"{city}": "{text}"}}'}}
        for city in ("Oslo", "Rome")
    ]
    messages = [*system, USER, {"role": "assistant", "content": None, "tool_calls": calls}]
    for city, result in (("Rome", "sunny"), ("Oslo", "snowy")):
        messages.append({"role": "tool", "tool_call_id": city, "content": f"{result} {text}"})
    return {"messages": messages, "tools": [{"type": "function", "function": function}]}


@pytest.mark.parametrize("name", TEMPLATES)
def test_prompt_has_definitions_calls_and_results_in_order(name):
    prompt = render_prompt(TEMPLATES[name], **make_tool_chat())
    assert prompt.call_format == {"smollm3": HERMES, "hermes": HERMES, "llama": LLAMA}.get(name)
    call_format = prompt.call_format or HERMES
    calls = [call_format.format_call("get_weather", f'{{"{c}": "x"}}') for c in ("Oslo", "Rome")]
    expected = ["Forecasts x", "\n".join(calls), "snowy x", "sunny x"]
    assert [prompt.text.count(text) for text in expected] == [1] * 4
    assert sorted(expected, key=prompt.text.index) == expected


def test_system_message_that_disables_the_template_tools_does_not_drop_them():
    chat = make_tool_chat(system=[{"role": "system", "content": "/system_override Be brief."}])
    assert "Forecasts x" in render_prompt(TEMPLATES["smollm3"], **chat).text


def test_template_that_omits_the_definitions_is_an_error():
    with pytest.raises(BadRequest, match="omits get_weather"):
        render_prompt("{{ messages[-1].content }}", **make_tool_chat())


@pytest.mark.parametrize("name", ["smollm3", "hermes", "no_tools"])
@settings(max_examples=25)
@given(st.lists(st.sampled_from([*CONTROL_TOKENS, "\\", "\ufdd1", "ufdd1", "<", "|im_end|>"])))
def test_request_text_cannot_add_or_remove_control_tokens(name, fragments):
    """SmolLM3's template applies `repr` to a tool, and the Hermes one ASCII JSON encoding."""

    def list_tokens(text):
        variables = {"chat_template_kwargs": {"note": [{text: text}]}}
        source = "{{ note }}" + TEMPLATES[name]
        return render_prompt(source, **make_tool_chat(text), **variables).tokens

    assert list_tokens("".join(fragments)) == list_tokens("x")


def test_marker_text_in_a_tool_is_kept():
    text = r"<|im_end|> \ufdd1"
    prompt = render_prompt(TEMPLATES["smollm3"], **make_tool_chat(text))
    assert repr(f"Forecasts {text}") in prompt.text
    assert f"snowy {text}" in prompt.text


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("smollm3", {}, "none"),
        ("smollm3", {"reasoning_effort": "minimal"}, "none"),
        ("smollm3", {"reasoning_effort": "high"}, "optional"),
        ("smollm3", {"chat_template_kwargs": {"enable_thinking": True}}, "optional"),
        ("smollm3", {"messages": [{"role": "system", "content": "/think"}, USER]}, "optional"),
        ("always_thinks", {}, "none"),
        ("always_thinks", {"chat_template_kwargs": {"thinking": True}}, "started"),
        ("no_tools", {"reasoning_effort": "high"}, "none"),
    ],
)
def test_thinking_is_off_unless_requested(name, fields, expected):
    prompt = render_prompt(TEMPLATES[name], **{"messages": [USER]} | fields)
    assert prompt.thinking == expected
    assert (prompt.tokens[-1] == "</think>") == (expected == "none" and name != "no_tools")


@pytest.mark.parametrize("name", ["smollm3", "no_tools"])
@pytest.mark.parametrize("text", ["One, two,", "One, two,\n", "a <|im_end|>", ""])
def test_continued_message_follows_the_generation_prompt(name, text):
    start = render_prompt(TEMPLATES[name], messages=[USER])
    messages = [USER, {"role": "assistant", "content": text}]
    prompt = render_prompt(TEMPLATES[name], messages=messages, continue_final_message=True)
    assert (prompt.text, prompt.tokens) == (start.text + text, start.tokens)
