import json

from hypothesis import given
from hypothesis import strategies as st

from playground.protocol.json_depth import MAX_JSON_DEPTH, exceeds_json_depth


@given(st.text('[]{}"\\\n é'), st.integers(MAX_JSON_DEPTH - 2, MAX_JSON_DEPTH + 2))
def test_depth_counts_only_brackets_outside_strings(string, depth):
    value = string * 300
    for level in range(depth):
        value = [string, value] if level % 2 else {string: value}
    assert exceeds_json_depth(json.dumps(value)) == (depth > MAX_JSON_DEPTH)


def test_depth_check_handles_wide_and_unterminated_json():
    assert not exceeds_json_depth(json.dumps([[1]] * 10_000))
    assert not exceeds_json_depth('"' + "[" * 10_000 + "\\")
    assert exceeds_json_depth('{"a":' + "[" * 10_000)
