"""Parsing of JSON, query strings and flags into the schemas of `options.py`."""

import functools
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from playground.protocol.errors import BadRequest, TooLarge, attribute_errors_to
from playground.protocol.json_depth import (
    MAX_JSON_CONTAINERS,
    exceeds_json_containers,
    exceeds_json_depth,
)
from playground.protocol.options import Request, Trait, get_option_traits


def _collect_option_traits(schema: type[Request]) -> dict[str, Trait]:
    """Return the traits of the options of `schema` and of all its subclasses."""
    inherited = map(_collect_option_traits, schema.__subclasses__())
    return functools.reduce(dict.__or__, inherited, get_option_traits(schema))


_ALL_OPTION_TRAITS = _collect_option_traits(Request)


def parse_options[Options: Request](schema: type[Options], fields: Mapping[str, Any]) -> Options:
    """Validate `fields` against `schema`. Numbers may be given as strings."""
    traits, values = get_option_traits(schema), dict(fields)
    for name, value in fields.items():
        if name not in traits:
            known = ", ".join(sorted(traits))
            raise BadRequest(
                f"Unknown option {name[:80]!r}. The options are: {known}.",
                _escape_option_name(name),
            )
        try:
            msgspec.json.encode(value)
        except UnicodeEncodeError:
            raise BadRequest.for_option(name, "it holds half of a surrogate pair.") from None
        except TypeError, RecursionError:
            raise BadRequest.for_option(name, "JSON cannot hold its value.") from None
        if (
            type(value) is str
            and Trait.NUMERIC in traits[name]
            and Trait.STRING not in traits[name]
        ):
            values[name] = _parse_number(value)
    try:
        return msgspec.convert(values, schema, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise _convert_validation_error(error) from None


def _escape_option_name(name: str) -> str:
    """Return a client's option name, truncated and with lone surrogates escaped."""
    return name[:80].encode(errors="backslashreplace").decode()


def _convert_validation_error(error: msgspec.ValidationError) -> BadRequest:
    """msgspec gives the path of the invalid value only in its message."""
    reason, _, path = str(error).replace("`", "").partition(" - at $.")
    reason, missing_count = re.subn("^Object missing required field", "Missing option", reason)
    if not path:
        return BadRequest(f"{reason}.", reason.split()[-1] if missing_count else None)
    converted = BadRequest.for_option(path, f"{reason}.")
    converted.param = re.split(r"\W", path)[0]
    return converted


def _parse_number(text: str) -> float | str:
    """Parse `text` by Python's rules, since JSON's reject .5 and 02. Return it as is on failure."""
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return text


def merge_options[Options: Request](options: Options, changes: Mapping[str, Any]) -> Options:
    return parse_options(type(options), {**msgspec.structs.asdict(options), **changes})


def read_json(text: str | bytes, subject: str) -> Any:
    """Parse `text`. An error's message begins with `subject`."""
    try:
        if isinstance(text, bytes):
            text = text.decode(json.detect_encoding(text), "surrogatepass")
        if exceeds_json_containers(text):
            raise TooLarge(f"{subject} has over {MAX_JSON_CONTAINERS:,} lists and objects.")
        if exceeds_json_depth(text):
            raise TooLarge(f"Over the limit 'depth': {subject.lower()} is nested too deeply.")
        return json.loads(text)
    except ValueError as error:
        raise BadRequest(f"{subject} is not valid JSON: {error}.") from None


def decode_string_fields(fields: Mapping[str, str]) -> dict[str, Any]:
    """Parse the JSON of the structured options in a query string, a form or flags."""
    values: dict[str, Any] = dict(fields)
    for name, text in fields.items():
        traits = _ALL_OPTION_TRAITS.get(name, Trait.NONE)
        may_be_string = Trait.STRING in traits and not re.match(r'\s*\[\s*["\]]', text)
        if Trait.STRUCTURED in traits and not may_be_string:
            with attribute_errors_to(name):
                values[name] = read_json(text, f"The option {name}")
    return values


def parse_model_weight(member: str) -> tuple[float, str]:
    """Parse NAME[:WEIGHT]. The name may contain colons."""
    name, _, weight = member.rpartition(":")
    try:
        return (float(weight), name) if name else (1, member)
    except ValueError:
        return 1, member


def parse_model_weights(blend: str) -> list[tuple[float, str]]:
    """Parse a blend such as austen:0.3,holmes:0.7."""
    return [parse_model_weight(member.strip()) for member in blend.split(",")]
