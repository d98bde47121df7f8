"""Every finished output matches its regex, or validates against its schema."""

import json
import re

import jsonschema
import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import playground
from playground.protocol.errors import BadRequest, TooLarge
from tests.cli.test_commands import run_cli
from tests.references import CHECKPOINTS, COMMON

MODELS = [
    "austen:1,holmes:2",
    "lstm",  # This vocabulary has case markers, and no braces.
    "txl_holmes",  # This vocabulary has no uppercase letters or digits.
    "lm",  # "lm" and "export" have word-level vocabularies, from fastai 1 and 2.
    "export",
    "lstm:1,austen:1",  # A byte-level ensemble.
    "hf:HuggingFaceTB/SmolLM2-135M",
]
PROMPTS = ["", "It was", "She said: ", 'He cried, "', "It was a ver", "THE END.\n", "a caf\u00e9"]

atoms = st.sampled_from(
    ["yes", "No", "OK", " ", r"\n", "[a-z]", "[A-Z]", r"\d", "[α-ω]", "é", "🙂", '"', r"\.", "[^e]"]
)
patterns = st.recursive(
    atoms,
    lambda inner: (
        st.lists(inner, min_size=2, max_size=3).map("".join)
        | st.tuples(inner, inner).map("({0[0]}|{0[1]})".format)
        | st.tuples(inner, st.sampled_from(["?", "{2}", "{1,3}"])).map("({0[0]}){0[1]}".format)
    ),
    max_leaves=5,
)
leaves = st.sampled_from(
    [
        {"type": "boolean"},
        {"type": "integer", "minimum": -3, "maximum": 120},
        {"type": ["string", "null"], "minLength": 1, "maxLength": 6},
        {"type": "string", "pattern": "^[A-Z][a-z]{1,4}$"},
        {"enum": ["Mr Darcy", "é\n", 1.5, None]},
    ]
)
schemas = st.recursive(
    leaves,
    lambda inner: (
        inner.map(lambda items: {"type": "array", "items": items, "maxItems": 2})
        | st.dictionaries(st.sampled_from(["a", "Id", "é"]), inner, min_size=1).map(
            lambda properties: {
                "type": "object",
                "properties": properties,
                "required": list(properties)[:1],
            }
        )
    ),
    max_leaves=3,
)
sampling = st.fixed_dictionaries(
    {
        "prompt": st.sampled_from(PROMPTS),
        "heal": st.booleans(),
        "temp": st.sampled_from([0, 0.7, 2]),
        "seed": st.integers(0, 1000),
    }
)


@pytest.fixture(scope="module")
def served():
    words = [COMMON["fastai1-words-models-lm"], COMMON["export"]]
    sources = ["austen", "holmes", CHECKPOINTS["lstm"], CHECKPOINTS["txl_holmes"], *words]
    with playground.load(*sources, MODELS[-1]) as loaded:
        yield loaded


def resolve_model_name(served, models):
    return list(served.registry.models)[-1] if models.startswith("hf:") else models


@pytest.mark.parametrize("models", MODELS)
@settings(max_examples=25)
@given(patterns, sampling)
def test_outputs_match_their_pattern(served, models, pattern, options):
    reply = served.generate(
        models=resolve_model_name(served, models), regex=pattern, n=300, **options
    )
    assert reply.finish == "stop"
    assert re.fullmatch(pattern, reply.text)


@pytest.mark.parametrize("models", MODELS)
@settings(max_examples=12)
@given(schemas, sampling)
def test_outputs_validate_against_their_schema(served, models, schema, options):
    reply = served.generate(
        models=resolve_model_name(served, models), json_schema=schema, n=300, **options
    )
    assert reply.finish == "stop"
    jsonschema.validate(json.loads(reply.text), schema)


@pytest.mark.parametrize("models", MODELS[:6])
def test_finish_is_stop_only_for_full_match(served, models):
    finishes = set()
    for n in range(1, 18):
        reply = served.generate("It", models=models, regex="Yes é[.!]", n=n, samples=2, seed=n)
        for text, finish in zip(reply.predictions, reply.finishes, strict=True):
            assert (finish == "stop") == bool(re.fullmatch("Yes é[.!]", text))
            finishes.add(finish)
    assert finishes == {"stop", "length"}


@pytest.mark.parametrize("models", MODELS[:6])
def test_model_selects_alternative_and_ends_unbounded_pattern(served, models):
    options = {"models": models, "temp": 0}
    assert served.generate("one of", regex="and|the|was", **options).text == "the"
    reply = served.generate("It was", regex="[a-z]+", **options)
    assert (reply.finish, 0 < len(reply.text) < 12) == ("stop", True)


def test_regex_overrides_word_model_capitalization(served):
    assert served.generate("It ended.", models="export", regex="zq", n=5).text == "zq"


@pytest.mark.parametrize(
    ("pattern", "biased_piece"),
    [(r"\w", "\u0301"), (r"[\w-]", "‿"), (r"\D", "٣"), (r"\S", "<0x1C>")],
)
def test_character_classes_match_python_semantics(served, pattern, biased_piece):
    options = {"bias": {biased_piece: 100}, "seed": 1}
    assert not re.fullmatch(f"a{pattern}+", served.generate(regex="a.{3}", **options).text)
    assert re.fullmatch(f"a{pattern}+", served.generate(regex=f"a{pattern}{{3}}", **options).text)


def test_fastai_model_uses_case_markers_under_regex(served):
    reply = served.generate("said", models="lstm", regex=" [A-Z][a-z]+", seed=1, alternatives=1)
    pieces = served.registry.get_model("lstm").tokenizer.pieces
    assert "▁xxmaj" in [pieces[token.token_id] for token in reply.tokens]


def test_constrained_sample_is_invariant_to_streaming_and_batching(served):
    options = {"regex": r"([a-z]+ ){20}\d", "seed": 3, "recall": 1, "ban": ["the"], "n": 200}
    text = served.generate("It was ", **options).text
    assert "".join(token.token for token in served.stream("It was ", **options)) == text
    assert served.generate("It was ", samples=5, **options).text == text
    assert "the" not in text.split()


@pytest.mark.parametrize("models", MODELS[:6])
def test_filled_json_template_is_valid_json(served, models):
    template = '{"name": "${name}", "age": ${age}, "tags": ${tags}, "mood": "${mood}"}'
    slots = {
        "name": {"regex": "[A-Z][a-z]{1,8}"},
        "age": {"regex": "[1-9][0-9]?"},
        "tags": {"json_schema": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
        "mood": ["glad", "sad"],
    }
    for seed in range(4):
        filled = served.fill(template, slots, models=models, seed=seed, stop=["a"])
        assert filled.finish == "stop"
        assert json.loads(filled.text)["age"] == int(filled.slots["age"])
    assert served.fill("${x}.", {"x": {"regex": "a{99}", "n": 3}}).finish == "length"


def test_session_text_includes_constrained_output(served):
    session = served.session("Was it? Answer:", models="lstm")
    text = session.generate(json_schema={"enum": [{"a": "Yes"}]}).text + session.generate(n=5).text
    assert session.get().text == "Was it? Answer:" + text


def test_regex_applies_after_partial_utf8_character(served):
    session = served.session("It was")
    session.step(token_id=served.registry.default_model.tokenizer.get_piece_id("<0xC3>"))
    assert session.generate(regex="abc").text == "abc"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regex": "a(?=b)"}, "regex: look-around"),
        ({"regex": "("}, "regex: unclosed group"),
        ({"regex": "a\\"}, "backslash"),
        ({"regex": r"[^\s\S]"}, "no text can match"),
        ({"regex": "a" * 1001}, "limit 'pattern'"),
        ({"regex": "a", "stop": "b"}, "option stop"),
        ({"regex": "a", "json_schema": {}}, "option regex"),
        ({"regex": "the cat", "ban": "cat"}, "banned word"),
        ({"regex": "the cat sat", "ban": "cat"}, "banned word"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema: .*uniqueItems"),
        (
            {"json_schema": {"not": {"const": 1}, "x-guidance": {"lenient": True}}},
            "json_schema: .*not",
        ),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema: .*other.json"),
        ({"json_schema": {"properties": 3}}, "json_schema: .*properties"),
        ({"json_schema": {"enum": list(range(20_000))}}, "limit 'schema'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_constraint_error_names_cause(served, options, cause):
    with pytest.raises((BadRequest, TooLarge), match=cause):
        served.generate("It", **options)


def test_schema_may_require_an_undeclared_property(served):
    schema = {"properties": {"a": {"const": 1}}, "required": ["b"], "type": "object"}
    assert served.generate(json_schema=schema, n=20, seed=1).text.startswith('{"')


def test_cli_accepts_json_schema():
    result = run_cli("generate", "It", "-m", "austen", "--json-schema", '{"const": [1, "a"]}')
    assert result.stdout == '[1, "a"]\n'


def test_openai_client_parses_structured_reply(server):
    class Verdict(pydantic.BaseModel):
        guilty: bool
        reason: str = pydantic.Field(max_length=30)

    request = {"model": "holmes", "messages": [{"role": "user", "content": "Well?"}], "seed": 1}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        reply = client.chat.completions.parse(response_format=Verdict, **request)
        truncated = client.chat.completions.create(
            response_format={"type": "json_object"}, max_tokens=2, **request
        )
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    assert (truncated.choices[0].message.content[:1], truncated.choices[0].finish_reason) == (
        "{",
        "length",
    )


def test_forced_character_counts_against_n(served):
    replies = [served.generate(models="lstm", regex="☃[a-z ]{500}", n=n, seed=1) for n in (1, 2, 3)]
    assert [(reply.generated, reply.finish) for reply in replies] == [
        (n, "length") for n in (1, 2, 3)
    ]
    assert "☃" in [reply.text for reply in replies]
