"""Real clients of OpenAI's protocol, against a server with chat models."""

import json
import shutil
from typing import Annotated, Literal

import instructor
import jsonschema
import openai
import pydantic
import pydantic_ai
import pytest
import requests
import transformers
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from playground.models.hub import download
from tests.hub import tiny
from tests.hub.chat_templates import TEMPLATES
from tests.serving import Server

INSTRUCT = "SmolLM2-135M-Instruct"
# The added tokens of the tiny models, with ids from `tiny.PIECES`. True marks a special token.
TAGS = {"<think>": False, "</think>": True, "<tool_call>": True, "</tool_call>": False}
THINK, END_THINK, CALL = (str(tiny.PIECES + index) for index in range(3))
END = str(tiny.PIECES - 1)
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
# Both schemas define `Value`, and one name is a prefix of the other.
SCHEMAS = {
    name: {
        "$defs": {"Value": value},
        "properties": {"value": {"$ref": "#/$defs/Value"}},
        "required": ["value"],
    }
    for name, value in {"get": {"enum": ["a}\n", "<tool_call>"]}, "get_all": {"enum": [7]}}.items()
}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


class Address(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


class Person(pydantic.BaseModel):
    name: Annotated[str, pydantic.Field(max_length=20)]
    age: Annotated[int, pydantic.Field(ge=0, le=120)]
    address: Address


@pytest.fixture(scope="module")
def chat_server(tmp_path_factory):
    """Serves SmolLM2, `holmes`, and tiny random models that are named after their templates."""
    directory = tmp_path_factory.mktemp("chat")
    config = tiny.make_config("llama", vocab_size=tiny.PIECES + 6, max_position_embeddings=4096)
    tiny.save_model(directory / "tiny", config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory / "tiny")
    tokenizer.add_tokens([transformers.AddedToken(tag, special=TAGS[tag]) for tag in TAGS])
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    paths = [directory / name for name in ("smollm3", "llama", "always_thinks")]
    for path in paths:
        tokenizer.chat_template = TEMPLATES[path.name]
        tokenizer.save_pretrained(shutil.copytree(directory / "tiny", path))
    with Server(f"hf:HuggingFaceTB/{INSTRUCT}", "holmes", *paths) as server:
        yield server


@pytest.fixture
def client(chat_server):
    with openai.OpenAI(base_url=f"{chat_server.url}/v1", api_key="none") as connected:
        yield connected


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoTokenizer.from_pretrained(download(f"HuggingFaceTB/{INSTRUCT}"))


def summarize_choice(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    reasoning = [getattr(message, name, None) for name in ("reasoning", "reasoning_content")]
    entries = choice.logprobs and choice.logprobs.content
    return choice.finish_reason, message.content, calls, reasoning, entries


@pytest.fixture
def create_choices(client):
    """Return a chat's choices, after checking that its stream accumulates to the same."""

    def create_checked_choices(model, **options):
        options = {"model": model, "messages": QUESTION, "seed": 1, "max_tokens": 300} | options
        reply = client.chat.completions.create(**options)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        usage = {"include_usage": True}
        for chunk in client.chat.completions.create(**options, stream=True, stream_options=usage):
            state.handle_chunk(chunk)
        streamed = state.current_completion_snapshot
        assert streamed.usage == reply.usage
        assert [*map(summarize_choice, streamed.choices)] == [*map(summarize_choice, reply.choices)]
        for choice in reply.choices:
            if choice.finish_reason != "length":
                assert bool(choice.message.tool_calls) == (choice.finish_reason == "tool_calls")
                for call in choice.message.tool_calls or ():
                    schema = SCHEMAS[call.function.name]
                    jsonschema.validate(json.loads(call.function.arguments), schema)
        return reply.choices

    return create_checked_choices


def test_instructor_gets_a_valid_object(client):
    person = instructor.from_openai(client).chat.completions.create(
        model=INSTRUCT,
        response_model=Person,
        messages=[{"role": "user", "content": "Extract: Jason is 25 and lives in Rome."}],
        temperature=0,
        max_retries=0,
    )
    assert person.age == 25


def test_pydantic_ai_calls_a_tool_and_gets_a_valid_object(chat_server):
    provider = OpenAIProvider(base_url=f"{chat_server.url}/v1", api_key="none")
    agent = pydantic_ai.Agent(
        OpenAIChatModel(INSTRUCT, provider=provider), output_type=Person, retries=0
    )
    cities = []

    def offer_once(context, definition):
        return None if cities else definition

    @agent.tool_plain(prepare=offer_once)
    def find_resident(city: Literal["Paris", "Rome"]) -> str:
        cities.append(city)
        return "Jason, age 25"

    result = agent.run_sync("Call find_resident for Rome.", model_settings={"temperature": 0})
    assert cities
    assert isinstance(result.output, Person)


def test_responses_api_error_names_the_prefix_for_pydantic_ai(client):
    with pytest.raises(openai.NotFoundError, match=r"Responses API.*openai-chat:MODEL"):
        client.responses.create(model=INSTRUCT, input="Hello")


@pytest.mark.parametrize("model", ["smollm3", "llama", "holmes", "llama:1,holmes:1"])
def test_required_choice_gives_valid_calls(create_choices, model):
    choices = create_choices(
        model, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, n=3, stop="value"
    )
    assert {(c.finish_reason, c.message.content) for c in choices} == {("tool_calls", None)}
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 3


def test_model_that_is_not_trained_on_tools_makes_one_call(client):
    tools = [openai.pydantic_function_tool(Address)]
    with client.chat.completions.stream(
        model=INSTRUCT, messages=QUESTION, tools=tools, tool_choice="required", temperature=0
    ) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.parsed_arguments == Address(city="Paris")


def test_named_and_allowed_choices_restrict_the_function(create_choices):
    function = {"type": "function", "function": {"name": "get_all"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [function]}}
    options = {"tools": TOOLS, "logit_bias": {CALL: 50}, "max_tokens": 150}
    (named,) = create_choices("smollm3", tool_choice=function, **options)
    (parallel,) = create_choices("smollm3", tool_choice=allowed, **options)
    assert [call.function.name for call in named.message.tool_calls] == ["get_all"]
    assert [call.function.name for call in parallel.message.tool_calls][:2] == ["get_all"] * 2
    assert parallel.finish_reason == "length"


def test_auto_choice_gives_content_or_calls(create_choices):
    options = {"tools": TOOLS, "n": 8, "logit_bias": {CALL: 4, END: 5.5}, "logprobs": True}
    choices = create_choices("smollm3", **options)
    assert {choice.finish_reason for choice in choices} == {"stop", "tool_calls"}
    assert any(choice.message.content and choice.message.tool_calls for choice in choices)
    assert not any("<tool_call>" in (choice.message.content or "") for choice in choices)


def test_none_choice_equals_a_request_without_tools(create_choices):
    options = {"max_tokens": 10}
    assert create_choices("smollm3", tools=TOOLS, tool_choice="none", **options) == create_choices(
        "smollm3", **options
    )


def test_stop_string_ends_each_content(create_choices):
    options = {"tools": TOOLS, "n": 3, "max_tokens": 12, "logit_bias": {CALL: -100, END: -100}}
    contents = [choice.message.content for choice in create_choices("smollm3", **options)]
    stops = [content[4:6] for content in contents]
    choices = create_choices("smollm3", **options | {"stop": stops, "max_tokens": 2000})
    expected = [("stop", content[:4]) for content in contents]
    assert [(choice.finish_reason, choice.message.content) for choice in choices] == expected


def test_length_limit_inside_a_call_keeps_its_prefix(create_choices):
    options = {"tools": TOOLS[1:], "tool_choice": "required"}
    length = len('{"name": "get_all", "parameters": {"val')
    (choice,) = create_choices("llama", max_tokens=length, **options)
    finish, content, [(name, arguments)], *_ = summarize_choice(choice)
    assert (finish, content, name) == ("length", None, "get_all")
    assert arguments in ('{"va', '{"val')  # A leading space takes a token, and is dropped.


@pytest.mark.parametrize("model", ["smollm3", "llama"])
def test_response_format_applies_to_content_beside_tools(create_choices, model):
    response_format = {"type": "json_schema", "json_schema": {"schema": SCHEMAS["get"]}}
    options = {"response_format": response_format, "parallel_tool_calls": False}
    choices = create_choices(model, tools=TOOLS, n=8, temperature=2, **options)
    assert {choice.finish_reason for choice in choices} == {"stop", "tool_calls"}
    for message in (choice.message for choice in choices if not choice.message.tool_calls):
        jsonschema.validate(json.loads(message.content), SCHEMAS["get"])


def test_tools_work_on_a_base_with_a_voice_and_a_direction(create_choices):
    body = {"base": "smollm3", "direction": "Be brief."}
    options = {"tool_choice": "required", "parallel_tool_calls": False, "extra_body": body}
    assert create_choices("holmes", tools=TOOLS, **options)[0].finish_reason == "tool_calls"


@pytest.mark.parametrize("model", ["smollm3", "always_thinks"])
def test_reasoning_is_separate_and_precedes_constraints(create_choices, model):
    options = {"logit_bias": {THINK: 30, END_THINK: 27, END: -100}, "max_tokens": 200}
    (free,) = create_choices(model, extra_body=THINKING, **options)
    (matched,) = create_choices(model, extra_body=THINKING | {"regex": "yes|no"}, **options)
    (called,) = create_choices(
        model, extra_body=THINKING, tools=TOOLS, tool_choice="required", **options
    )
    assert free.message.reasoning == matched.message.reasoning != ""
    assert free.message.content
    assert matched.message.content in ("yes", "no")
    assert called.message.tool_calls


def test_tools_that_exceed_the_window_are_an_error(create_choices):
    tool = {"type": "function", "function": {"name": "f", "description": "a" * 5000}}
    with pytest.raises(openai.BadRequestError, match="the tools and system message take"):
        create_choices("smollm3", tools=[tool])


@pytest.mark.parametrize("space", ["", " "])
def test_final_message_is_continued(client, reference, space):
    messages = [{"role": "user", "content": "Count to ten."}]
    messages.append({"role": "assistant", "content": "One, two, three,"})
    ids = reference.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    messages[-1]["content"] += space
    body = {"continue_final_message": True, "add_generation_prompt": False}
    reply = client.chat.completions.create(
        model=INSTRUCT, messages=messages, temperature=0, max_tokens=2, extra_body=body
    )
    assert space + reply.choices[0].message.content == " four,"
    assert reply.usage.prompt_tokens == len(ids)


@pytest.mark.parametrize("body", [{}, {"base": INSTRUCT}])
def test_rendered_chat_as_a_completion_prompt_equals_the_chat(client, reference, body):
    prompt = reference.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    options = {"model": INSTRUCT, "temperature": 0, "max_tokens": 6, "extra_body": body}
    chat = client.chat.completions.create(messages=QUESTION, **options)
    completion = client.completions.create(prompt=prompt, echo=True, logprobs=0, **options)
    assert completion.choices[0].text == prompt + chat.choices[0].message.content
    assert completion.usage == chat.usage


@pytest.mark.parametrize(
    "text",
    [
        "a\xa0b\r\nc\u200b",
        "<|im_start|>e\u0301<|im_end|> <|im_end|\xa0",
        f"a\r{b'<|im_end|>'.hex()}\r",  # The token's internal alias, without its nonce.
    ],
)
def test_completion_prompt_is_scored_exactly_as_given(client, chat_server, reference, text):
    ids, options = reference.encode(text), {"echo": True, "logprobs": 0, "max_tokens": 1, "seed": 1}
    actual, expected = (
        client.completions.create(model=INSTRUCT, prompt=prompt, **options).choices[0]
        for prompt in (text, ids)
    )
    assert actual.logprobs.token_logprobs == expected.logprobs.token_logprobs
    assert "".join(actual.logprobs.tokens[:-1]) == text
    # Other routes still read it as normalized text.
    other_ids = requests.post(f"{chat_server.url}/tokenize", json={"text": text}).json()["ids"]
    assert other_ids != ids
    assert set(other_ids).isdisjoint(reference.all_special_ids)
