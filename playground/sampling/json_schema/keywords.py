"""Narrow the keywords that hold no subschema, and validate a schema with llguidance."""

import json
import re
from typing import Any

from llguidance import LLMatcher

from playground.protocol.errors import BadRequest

type Schema = dict[str, Any]

_BOUND_SIGNS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_SIMPLE_KEYWORDS = {
    *("type", "const", "enum", "pattern", "format", "multipleOf", *_BOUND_SIGNS),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
}
_BUILT_IN_FORMATS = {"duration", "email", "hostname", "ipv4", "ipv6", "uri"}
_DATE = (
    r"(?:[1-9]\d{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    r"|(?:0[13578]|1[02])-31)|(?:[1-9]\d(?:0[48]|[2468][048]|[13579][26])|2000)-02-29)"
)
_TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{1,9})?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)"
_UUID = "^H{8}-H{4}-VH{3}-[89abAB]H{3}-H{12}$".replace("H", "[0-9a-fA-F]")
# llguidance's own dates and times include year 0, February 29 of any year, and second 60.
FORMAT_PATTERNS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "uuid": _UUID.replace("V", "[1-8]"),
    **{f"uuid{version}": _UUID.replace("V", str(version)) for version in range(1, 9)},
}
_LEADING_LOOKAHEAD = re.compile(r"\^\(\?=((?:\\.|\[(?:\\.|[^\]\\])*+\]|[^()\[\\])*+)\)(?![?*{])")
# `\w` and `\d` are ASCII in JavaScript and Unicode in Python. A negation excludes the larger set.
_NEGATED_CLASSES = {r"\W": r"[^\p{L}\p{M}\p{N}\p{Pc}]", r"\D": r"\P{Nd}"}
_UNICODE_CLASSES = {r"\w": r"\p{L}\p{M}\p{N}\p{Pc}", r"\d": r"\p{Nd}"}
_MAX_EXACT_INTEGER = 2**53  # llguidance reads every number as a float64.


def create_schema_error(path: str, reason: str) -> BadRequest:
    return BadRequest.for_option("json_schema", f"at {path[-200:]}, {reason[:300].rstrip('.')}.")


def find_compile_error(schema: Schema) -> str:
    """Return llguidance's error for `schema`, or "" if it compiles."""
    return LLMatcher.validate_grammar(f"start: %json {json.dumps(schema)}")


def select_simple_keywords(schema: Schema) -> Schema:
    return {key: value for key, value in schema.items() if key in _SIMPLE_KEYWORDS}


def narrow_simple_keywords(schema: Schema, path: str) -> list[Schema]:
    """Return schemas whose intersection satisfies the simple keywords of `schema`."""
    narrowed = select_simple_keywords(schema)
    patterns = []
    if pattern := narrowed.pop("pattern", ""):
        while lookahead := _LEADING_LOOKAHEAD.match(pattern):
            patterns.append(f"^(?:{lookahead[1]})")
            pattern = f"^{pattern[lookahead.end() :]}"
        patterns.append(pattern)
    if narrowed.get("format") not in _BUILT_IN_FORMATS:
        patterns += filter(None, [FORMAT_PATTERNS.get(narrowed.pop("format", ""))])
    for value in (narrowed.get("const", ""), *narrowed.get("enum", ())):
        if type(value) in (int, float) and not _is_exact_number(value):
            raise create_schema_error(path, f"the constant {value} has too many digits")
    for key in narrowed.keys() & _BOUND_SIGNS.keys():
        bound, sign = narrowed[key], _BOUND_SIGNS[key]
        if type(bound) not in (int, float):  # In draft 4, an exclusive bound is a boolean.
            continue
        if sign * bound >= _MAX_EXACT_INTEGER:
            raise create_schema_error(path, f"{key} is beyond 2^53")
        narrowed[key] = bound = sign * max(sign * bound, -_MAX_EXACT_INTEGER)
        # A parser would round 0.99999999999999999 to the excluded bound 1.
        if key.startswith("exclusive") or not _is_exact_number(bound):
            narrowed[key] = float(f"{bound + sign * abs(bound) * 1e-14:.15g}")
    return [narrowed, *({"pattern": narrow_pattern(pattern)} for pattern in patterns)]


def _is_exact_number(value: float) -> bool:
    """Return whether llguidance parses `value` without a rounding error."""
    digits = repr(abs(value)).removesuffix(".0").partition("e")[0].replace(".", "")
    return digits.isdigit() and int(digits) <= _MAX_EXACT_INTEGER


def narrow_pattern(pattern: str) -> str:
    """Replace negated character classes by subsets that JavaScript and Python both match."""

    def replace_class(match: re.Match[str]) -> str:
        classes = _UNICODE_CLASSES if match[0].startswith("[") else _NEGATED_CLASSES
        return re.sub(r"\\.", lambda escape: classes.get(escape[0], escape[0]), match[0])

    return re.sub(r"\[\^(?:\\.|[^\]\\])*+\]?|\\.", replace_class, pattern)
