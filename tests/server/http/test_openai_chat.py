"""OpenAI's chat protocol, with models that have no chat template."""

import openai
import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

import playground

MESSAGES = [
    {"role": "developer", "content": "A quiet room."},
    {"role": "user", "name": "Watson", "content": [{"type": "text", "text": "Who was it?"}]},
    {"role": "assistant", "content": "A tall man.", "refusal": None},
    {"role": "user", "content": "And then?"},
]
TOOL = {"type": "function", "function": {"name": "f"}}
# A value that has no effect, for each option of the openai package that has one.
NEUTRAL_OPTIONS = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "function_call": "none",
    "functions": [],
    "logit_bias": {},
    "metadata": {"run": "1"},
    "modalities": ["text"],
    "n": 1,
    "parallel_tool_calls": False,
    "prediction": {"type": "content", "content": "a"},
    "presence_penalty": 0,
    "prompt_cache_key": "a",
    "prompt_cache_options": {"mode": "implicit"},
    "prompt_cache_retention": "24h",
    "reasoning_effort": "high",
    "response_format": {"type": "text"},
    "safety_identifier": "a",
    "service_tier": "auto",
    "stop": [],
    "store": False,
    "stream_options": {},
    "temperature": 1,
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "top_p": 1,
    "user": "a",
    "verbosity": "low",
}
TRANSCRIPT = (
    "A quiet room.\n\nWatson: Who was it?\n\nAssistant: A tall man.\n\n"
    "User: And then?\n\nAssistant: "
)


def create_client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")


@pytest.fixture
def create_chat(server):
    with create_client(server) as client:
        defaults = {"model": "holmes:2,shakespeare:1", "messages": MESSAGES, "seed": 1}
        yield lambda **options: client.chat.completions.create(**defaults | options)


def test_model_without_template_continues_a_transcript(create_chat, server):
    reply = create_chat(n=3)
    options = {"temp": 1, "repetition_penalty": 0, "heal": True, "stop": "\n\n", "n": 1024}
    with playground.Client(server.url) as client:
        expected = client.generate(
            TRANSCRIPT, models="holmes:2,shakespeare:1", seed=1, samples=3, **options
        )
    assert [choice.message.content for choice in reply.choices] == expected.predictions
    assert {(choice.message.role, choice.finish_reason) for choice in reply.choices} == {
        ("assistant", "stop")
    }
    assert reply.usage.completion_tokens == expected.generated


def test_stream_matches_non_streaming_text_and_logprobs(create_chat):
    options = {"max_completion_tokens": 3, "logprobs": True, "top_logprobs": 2}
    (whole,) = create_chat(**options).choices
    *chunks, last = create_chat(**options, stream=True, stream_options={"include_usage": True})
    parts = [chunk.choices[0] for chunk in chunks]
    assert "".join(part.delta.content for part in parts) == whole.message.content
    assert [part.delta.role for part in parts] == ["assistant", None, None, None]
    assert parts[-1].finish_reason == whole.finish_reason == "length"
    assert [entry for part in parts for entry in part.logprobs.content] == whole.logprobs.content
    assert [len(entry.top_logprobs) for entry in whole.logprobs.content] == [2, 2, 2]
    assert last.usage.completion_tokens == 3


def test_model_without_newline_token_stops_at_the_next_speaker(reference_server, fast):
    pieces = fast.registry.get_model("lstm_austen").tokenizer.pieces
    options = {"logit_bias": {pieces.index("▁he"): 8, pieces.index(":"): 10}, "max_tokens": 50}
    with create_client(reference_server) as client:

        def get_finish_reason(name):
            messages = [{"role": "user", "name": name, "content": "so"}]
            reply = client.chat.completions.create(
                model="lstm_austen", messages=messages, seed=1, **options
            )
            return reply.choices[0].finish_reason, " he:" in reply.choices[0].message.content

        assert (get_finish_reason("He"), get_finish_reason("Anne")) == (
            ("stop", False),
            ("length", True),
        )


@pytest.mark.parametrize(
    "option",
    [
        {"messages": []},
        {"messages": [{"role": "tool", "content": "x"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
        {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
        {"messages": [{"role": "user", "content": None}]},
        {"tools": [TOOL, TOOL]},
        {"tools": [TOOL | {"function": {"name": 'f"'}}]},
        {"tools": [TOOL | {"function": {"name": "f\n"}}]},
        {"tools": [TOOL | {"function": {"name": "f", "parameters": {"type": "string"}}}]},
        {"tools": [TOOL | {"function": {"name": "f", "parameters": {"$ref": "#/missing"}}}]},
        {"tool_choice": "required"},
        {"tool_choice": TOOL},
        {"chat_template_kwargs": {"messages": []}},
        {"continue_final_message": True, "add_generation_prompt": True},
        {"functions": [{"name": "f"}]},
        {"modalities": ["audio"]},
        {"audio": {}},
        {"moderation": {}},
        {"web_search_options": {}},
    ],
)
def test_unsupported_option_is_rejected_by_name(create_chat, option):
    with pytest.raises(openai.BadRequestError, match=next(iter(option))) as error_info:
        create_chat(extra_body=option)
    assert error_info.value.param == next(iter(option))


def test_every_option_of_the_openai_package_is_accepted_or_known_to_be_rejected(server):
    tested_names = {"model", "messages", "prompt", "suffix", "seed", "logprobs"}
    tested_names |= {"max_tokens", "max_completion_tokens", "audio", "moderation"}
    with create_client(server) as client:
        for resource, types, options in (
            (client.chat.completions, chat_create_params, {"messages": MESSAGES}),
            (client.completions, completion_create_params, {"prompt": "It was"}),
        ):
            names = types.CompletionCreateParamsBase.__annotations__.keys() - tested_names
            neutral = {name: NEUTRAL_OPTIONS[name] for name in names - {"web_search_options"}}
            options |= {"model": "holmes", "seed": 1, "max_tokens": 5}
            assert (
                resource.create(**options, **neutral).choices == resource.create(**options).choices
            )


def test_tools_whose_schemas_expand_exponentially_are_refused(create_chat):
    unions = [{"anyOf": [{"required": [f"{key}{index}"]} for key in "ab"]} for index in range(8)]
    functions = [{"name": f"f{index}", "parameters": {"allOf": unions}} for index in range(64)]
    with pytest.raises(openai.BadRequestError, match="their subschemas have too many combinations"):
        create_chat(tools=[TOOL | {"function": function} for function in functions])


def test_function_without_parameters_gets_empty_arguments(create_chat):
    (call,) = create_chat(tools=[TOOL], tool_choice=TOOL).choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("f", "{}")


def test_final_message_of_a_transcript_is_continued(create_chat):
    messages = [*MESSAGES, {"role": "assistant", "content": "I do not kn"}]
    reply = create_chat(messages=messages, extra_body={"continue_final_message": True})
    assert reply.choices[0].message.content.startswith("ow")


def test_suffix_returns_the_best_infill_candidates(reference_server, fast):
    gap = {"prompt": "it was a ", "suffix": "of the house", "seed": 1}
    best = fast.infill("it was a ", "of the house", seed=1, n=16, temp=1, repetition_penalty=0)
    with create_client(reference_server) as client:
        reply = client.completions.create(model="", n=2, **gap)
        (chunk,) = client.completions.create(model="", stream=True, **gap)
    assert [choice.text for choice in reply.choices] == [
        candidate.text for candidate in best.candidates[:2]
    ]
    assert chunk.choices[0] == reply.choices[0]
