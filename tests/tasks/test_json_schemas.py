"""Schemas as pydantic and zod write them are enforced, or refused with the property's path."""

import datetime
import enum
import json
import pathlib
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import assume, given, reject, settings
from hypothesis import strategies as st
from pydantic import Field

from playground.protocol.errors import BadRequest
from playground.sampling.grammar import Grammar

STRING, INTEGER, NULL = ({"type": name} for name in ("string", "integer", "null"))
Colour = enum.StrEnum("Colour", ["red", "green", "blue"])
Key = Annotated[str, Field(pattern="^[a-c]{1,2}$")]


class Tree(pydantic.BaseModel):
    children: list[Tree] = Field([], max_length=1)


def create_model(fields, **extra_fields):
    """Create a model from `fields`, which maps each name to its type and whether it is required."""
    return pydantic.create_model(
        "Model",
        **{name: (kind, ... if is_required else None) for name, (kind, is_required) in fields},
        **extra_fields,
    )


def create_tagged_union(field_lists, has_default_tags):
    first, second = (
        create_model(fields, kind=(Literal[tag], tag if has_default_tags else ...))
        for tag, fields in zip(("cat", "dog"), field_lists, strict=True)
    )
    return Annotated[first | second, Field(discriminator="kind")]


def generate_fields(types):
    names = st.sampled_from(["a", "name", "items", "properties", "é"])
    return st.dictionaries(names, st.tuples(types, st.booleans()), min_size=1, max_size=3).map(
        dict.items
    )


def extend_types(types):
    fields = generate_fields(types)
    keys = st.sampled_from(
        [Key, Colour, Literal["x", "y"], uuid.UUID, pydantic.constr(max_length=2)]
    )
    return st.one_of(
        fields.map(create_model),
        st.builds(create_tagged_union, st.tuples(fields, fields), st.booleans()),
        st.builds(lambda key, value: Annotated[dict[key, value], Field(max_length=2)], keys, types),
        st.builds(lambda item: Annotated[list[item], Field(min_length=1, max_length=2)], types),
        st.builds(lambda first, second: tuple[first, second], types, types),
        st.builds(lambda first, second: first | second | None, types, types),
    )


leaf_types = st.sampled_from(
    [
        *(bool, Colour, set[Colour], Key, Tree, Literal[1, "a", None], pydantic.UUID4),
        *(datetime.date, datetime.datetime, datetime.time, pathlib.Path),
        Annotated[int, Field(gt=-3, le=2**63, multiple_of=3)],
        Annotated[float, Field(gt=0, lt=1)],
        Annotated[bytes, Field(max_length=0)],
        Annotated[str, Field(min_length=1, max_length=6)],
        Annotated[str, Field(pattern=r"^\W\D[^\w]$")],
    ]
)
models = generate_fields(st.recursive(leaf_types, extend_types, max_leaves=4)).map(create_model)


def generate_finished_texts(served, schema, seed):
    options = {"samples": 3, "n": 200, "temp": 2, "bias": {'"': 8, ",": 3, "}": 4, "]": 4}}
    reply = served.generate(json_schema=schema, seed=seed, **options)
    pairs = zip(reply.predictions, reply.finishes, strict=True)
    return [text for text, finish in pairs if finish == "stop"]


@pytest.mark.filterwarnings("ignore:Generating overly large repr")
@settings(max_examples=40)
@given(models, st.integers(0, 1000))
def test_outputs_validate_against_generated_pydantic_models(served, model, seed):
    schema = model.model_json_schema()
    texts = generate_finished_texts(served, schema, seed)
    assume(texts)
    for text in texts:
        jsonschema.Draft202012Validator(schema).validate(json.loads(text))
        model.model_validate_json(text)


def extend_schemas(schemas):
    names, members = st.sampled_from("abc"), st.lists(schemas, min_size=2, max_size=3)
    keywords = {
        "properties": st.dictionaries(names, schemas, min_size=1),
        "required": st.lists(names, max_size=2, unique=True),
        "patternProperties": st.dictionaries(st.sampled_from(["^a", "^[bc]$"]), schemas),
        "additionalProperties": schemas,
        "propertyNames": st.sampled_from([{"enum": ["a", "b"]}, {"pattern": "^[b-d]$"}]),
        "minProperties": st.integers(0, 2),
    }
    objects = st.fixed_dictionaries({"type": st.just("object")}, optional=keywords)
    combined = st.dictionaries(st.sampled_from(["allOf", "anyOf", "oneOf"]), members, max_size=1)
    arrays = st.fixed_dictionaries(
        {"items": schemas, "prefixItems": members, "maxItems": st.just(3)}
    )
    return objects | combined | st.builds(dict.__or__, objects | arrays, combined)


leaf_schemas = st.sampled_from(
    [
        *(True, False, NULL, {"const": 1}, {"enum": [1.0, "a", True]}, {"required": ["a"]}),
        *({"type": "boolean"}, {"type": "string", "maxLength": 1}, {"minimum": 1, "maximum": 2}),
    ]
)


@settings(max_examples=30)
@given(extend_schemas(st.recursive(leaf_schemas, extend_schemas, max_leaves=5)))
def test_outputs_validate_against_generated_combinations_of_keywords(served, schema):
    try:
        texts = generate_finished_texts(served, schema, 1)
    except BadRequest as error:
        if not re.search(r"at \$|Unsatisfiable", str(error)):  # A failure while decoding is a bug.
            raise
        reject()
    for text in texts:
        jsonschema.Draft202012Validator(schema).validate(json.loads(text))


def create_object(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def create_record(keys):
    """Return what zod 4.7 writes for `z.record(keys, z.null())`."""
    return {"type": "object", "propertyNames": STRING | keys, "additionalProperties": NULL}


BASE = {"$defs": {"Base": create_object("a", a=NULL)}}
BASE_REFERENCE = {"$ref": "#/$defs/Base"}
TAGGED = [create_object(kind={"const": tag}, **{tag: NULL}) for tag in "ab"]
CASES = {
    "record": (create_record({}), ['{"x": null, "y": null}'], ['{"x": 1}']),
    "enum keys": (create_record({"enum": ["a", "b"]}), ['{"b": null}'], ['{"c": null}']),
    "pattern keys": (create_record({"pattern": r"^\d+$"}), ['{"12": null}'], ['{"a": null}']),
    "length keys": (create_record({"maxLength": 1}), ['{"a": null}'], ['{"ab": null}']),
    "declared and free keys": (
        create_record({"maxLength": 1}) | create_object(a=INTEGER, long=INTEGER),
        ['{"a": 1}'],
        ['{"long": 1}'],
    ),
    "default tags": (
        {"oneOf": TAGGED},
        ['{"kind": "a"}', '{"kind": "b", "b": null}'],
        ["{}", '{"a": null}', '{"kind": "a", "x": 1}'],
    ),
    "oneOf elsewhere": (
        create_object(a={"oneOf": [STRING, NULL]}),
        ['{"a": null}'],
        ['{"a": null, "x": 1}'],
    ),
    "oneOf of required": (
        create_object(a=NULL, b=NULL) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        ['{"a": null}', '{"b": null}'],
        ["{}", '{"a": null, "b": null}'],
    ),
    "oneOf of ranges": (
        INTEGER | {"oneOf": [{"maximum": 1}, {"minimum": 3}]},
        ["1", "3"],
        ["2"],
    ),
    "unknown format": (STRING | {"format": "base64"}, ['"?"'], ["1"]),
    "date": ({"format": "date"}, ['"2024-02-29"'], ['"2023-02-29"', '"0000-01-01"']),
    "time": ({"format": "time"}, ['"23:59:59Z"'], ['"23:59:60Z"']),
    "lookahead": ({"pattern": r"^(?=.*[A-Z])(?=.*\d).{3}$"}, ['"a1B"'], ['"a1b"', '"aaB"']),
    "float64": ({"minimum": -1.7976931348623157e308, "maximum": 1.79e308}, ["-2.5"], []),
    "exclusive bound": ({"exclusiveMaximum": 1}, ["0.999"], ["0.99999999999999999999"]),
    "duplicates": ({"type": "array", "uniqueItems": False}, ["[1, 1]"], []),
    "set": ({"items": {"enum": [1, 2]}, "uniqueItems": True}, ["[]", "[1, 2]"], ["[1, 1]"]),
    "counted keys": (
        create_object(a=NULL, b=NULL, c=NULL) | {"minProperties": 2, "maxProperties": 2},
        ['{"a": null, "c": null}', '{"b": null, "c": null}'],
        ['{"a": null}', '{"a": null, "b": null, "c": null}'],
    ),
    "never": (create_object(a={"not": {}}), ["{}"], ['{"a": 1}']),
    "draft 7 tuple": ({"items": [NULL], "additionalItems": INTEGER}, ["[null, 1]"], ["[1]"]),
    "required and pattern": (
        create_object("a", a=create_object("x", x=NULL))
        | {"patternProperties": {"^a": create_object("y", y=NULL)}},
        ['{"a": {"x": null, "y": null}}'],
        ['{"a": {"x": null}}'],
    ),
    "required by pattern": (
        create_object("ab", c=NULL) | {"patternProperties": {"^a": INTEGER}},
        ['{"ab": 1, "ac": 2}'],
        ['{"ab": null}', '{"ab": 1, "d": 2}'],
    ),
    "pattern with no other key": (
        create_object("a", a=INTEGER) | {"patternProperties": {"^a$": {"minimum": 1}}},
        ['{"a": 1}'],
        ['{"a": 0}'],
    ),
    "escaped key": (
        create_object(a=NULL) | {"additionalProperties": True},
        ['{"b": 1}'],
        [r'{"\u0061": 1}'],
    ),
    "many optional": (
        create_object(**{f"p{index}": NULL for index in range(1000)}),
        ['{"p1": null, "p999": null}'],
        ['{"p1000": null}'],
    ),
    "allOf": (
        BASE | {"allOf": [BASE_REFERENCE, create_object(b=NULL)]},
        ['{"a": null, "b": null}'],
        ['{"a": null, "c": null}'],
    ),
    "nested allOf": (
        {"allOf": [create_object(x=create_object(**{name: NULL})) for name in "ab"]},
        ['{"x": {"a": null, "b": null}}'],
        ['{"x": {"c": null}}'],
    ),
    "beside $ref": (BASE | BASE_REFERENCE | create_object(b=NULL), ['{"a": null, "b": null}'], []),
    "recursion with siblings": (
        create_object(a={"$ref": "#", "required": ["b"]}, b=NULL),
        ['{"a": {"a": {"b": null}, "b": null}}'],
        ['{"a": {}}'],
    ),
    "$id and $anchor": (
        create_object(a={"$ref": "Item"}, b={"$ref": "#b"})
        | {"$defs": {"A": {"$id": "Item", "items": {"$ref": "#"}, "type": "array"}}}
        | {"definitions": {"B": {"$anchor": "b"} | NULL}},
        ['{"a": [[]], "b": null}'],
        ['{"a": [{}]}'],
    ),
}


@pytest.mark.parametrize(("schema", "accepted", "rejected"), CASES.values(), ids=CASES)
def test_grammar_accepts_expected_texts(served, schema, accepted, rejected):
    grammar = Grammar(served.registry.default_model.tokenizer, "json_schema", json.dumps(schema))

    def accepts_text(text):
        matcher = grammar.create_matcher()
        return matcher.consume_tokens(grammar.vocabulary(text.encode())) and matcher.is_accepting()

    assert list(filter(accepts_text, accepted + rejected)) == accepted


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"contains": NULL}, "contains"),
        ({"properties": {f"p{index}": NULL for index in range(1001)}}, "1,000 optional"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [create_object(a=NULL), create_object(b=NULL)]}, "oneOf"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        (create_record({"pattern": "a", "maxLength": 3}), "propertyNames"),
        ({"pattern": "^(?!a)"}, "look-around"),
        (STRING | {"minLength": 2, "maxLength": 1}, "minLength"),
        ({"const": 2**53 + 1}, "digits"),
        ({"minimum": 2**62 + 1}, "beyond"),
        ({"type": "str"}, "str"),
        (create_record({"maxLength": 1e300}), "maxLength"),
        ({"minimum": "1"}, "minimum"),
        ({"$ref": "#/$defs/Missing"}, "Missing"),
        ({"allOf": [{"anyOf": [{"minimum": 1}, {"minimum": 2}]}] * 30}, "too many"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unenforceable_schema_is_refused_with_its_path(served, schema, cause):
    pets = {"type": "array", "items": {"$ref": "#/$defs/Pet"}, "minItems": 1}
    root = create_object("pets", pets=pets) | {"$defs": {"Pet": create_object("tags", tags=schema)}}
    with pytest.raises(BadRequest, match=f"{re.escape('at $.pets[*].tags,')}.*{cause}") as raised:
        served.generate(json_schema=root)
    assert raised.value.param == "json_schema"


def test_union_of_large_objects_fails_before_its_masks_delay_the_engine(served):
    objects = [create_object(**{f"{key}{index}": {} for index in range(600)}) for key in "ab"]
    with pytest.raises(BadRequest, match="too many alternatives"):
        served.generate(json_schema={"anyOf": objects})


def test_no_comma_is_allowed_after_the_last_key_of_a_pattern(served):
    schema = create_object("a", a=NULL) | {"patternProperties": {"^a$": NULL}}
    assert served.generate(json_schema=schema, bias={",": 100}).text == '{"a": null}'
