"""Parses replies that are assembled from known parts, in chunks of any size."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from playground.tokenization.reply_parser import ReplyParser, ReplySyntax
from playground.tokenization.tool_calls import HERMES, LLAMA

NAMES = ["get", "get_all"]
FRAGMENTS = ["a", " ", "\n", "}", "{", '"', "<", "<tool", "</think", '{"name": "ge', "é"]
texts = st.lists(st.sampled_from(FRAGMENTS)).map(lambda parts: "".join(parts).strip("\n"))
values = st.sampled_from(["}\n", "<tool_call>", "</tool_call>", "STOP", {"a": {}}, 1])
arguments = st.dictionaries(st.sampled_from("ab"), values).map(json.dumps)


def parse_reply(syntax, text, chunk_size=1, stops=(), is_complete=True):
    """Return the reply's (field, text) pairs, with consecutive deltas of a field joined."""
    parser = ReplyParser(syntax, stops)
    for start in range(0, len(text), chunk_size):
        parser.feed_text(text[start : start + chunk_size])
    parser.close(is_complete)
    groups = itertools.groupby(parser.take_deltas(), lambda delta: delta[0])
    return [(field, "".join(text for _, text in group)) for field, group in groups]


@given(
    st.sampled_from([HERMES, LLAMA]),
    st.sampled_from(["none", "optional", "started"]),
    texts,
    texts,
    st.lists(st.tuples(st.sampled_from(NAMES), arguments), max_size=3),
    st.integers(1, 30),
)
def test_parts_are_recovered(call_format, thinking, reasoning, content, calls, chunk_size):
    text, expected = "", []
    if thinking != "none":
        text = "<think>\n" * (thinking == "optional") + f"{reasoning}STOP\n</think>\n\n"
        expected.append(("reasoning", reasoning + "STOP"))
    text += "\n".join(filter(None, [content, *itertools.starmap(call_format.format_call, calls)]))
    expected += [("content", content)] if content else []
    for name, value in calls:
        expected += [("name", name), ("arguments", value)]
    syntax = ReplySyntax(thinking, NAMES, call_format)
    assert parse_reply(syntax, text, chunk_size, ["STOP"]) == expected


@pytest.mark.parametrize("call_format", [HERMES, LLAMA])
def test_cut_call_has_a_prefix_of_its_arguments(call_format):
    value = '{"a": {"b": "}"}}'
    text, syntax = call_format.format_call("get", value), ReplySyntax("none", NAMES, call_format)
    for length in range(len(call_format.get_header("get")), len(text) + 1):
        fields = dict(parse_reply(syntax, text[:length], is_complete=False))
        assert fields.keys() <= {"name", "arguments"}
        assert value.startswith(fields.get("arguments", ""))


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        (ReplySyntax("optional"), "<thin"),
        (ReplySyntax("optional"), "\nSay <think>a</think>.\n"),
        (ReplySyntax("none", NAMES), "a <tool_ca"),
        (ReplySyntax("none", NAMES, LLAMA), '{"name": "getty"}'),
        (ReplySyntax("none", NAMES, content="constrained"), '{"a": "<tool_call>"}'),
    ],
)
def test_text_that_resembles_a_marker_is_content(syntax, text):
    assert parse_reply(syntax, text) == [("content", text)]
