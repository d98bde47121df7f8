import pytest

from playground.protocol import options
from playground.protocol.errors import TooLarge
from playground.protocol.options import Trait, get_option_names
from playground.protocol.parsing import decode_string_fields, parse_options, read_json


def test_traits_are_derived_from_types():
    assert get_option_names(Trait.STRUCTURED) == ("models", "bias", "ban", "json_schema", "stop")
    assert get_option_names(Trait.STRUCTURED | Trait.STRING) == ("ban", "stop")
    assert get_option_names(Trait.NUMERIC, options.FitOptions) == ("id", "recall")


def test_only_numeric_options_are_parsed_from_strings():
    fields = {"id": "02", "prompt": "02", "n": "02", "temp": ".5", "prompt_window": "016"}
    parsed = parse_options(options.GenerateOptions, fields)
    assert [getattr(parsed, name) for name in fields] == ["02", "02", 2, 0.5, 16]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("stop", "[1]", "[1]"),
        ("stop", '["a"]', ["a"]),
        ("prompt", '["a"]', '["a"]'),
        ("models", '["a"]', ["a"]),
        ("ids", "[1]", [1]),
        ("input", "[]", []),
        ("slots", "{}", {}),
    ],
)
def test_only_structured_options_are_decoded_as_json(name, text, expected):
    assert decode_string_fields({name: text}) == {name: expected}


def test_container_limit_ignores_brackets_in_strings():
    with pytest.raises(TooLarge, match="over 200,000 lists and objects"):
        read_json("[" + "[]," * 200_000 + "1]", "The body")
    assert len(read_json('"' + "[" * 300_000 + '"', "The body")) == 300_000
