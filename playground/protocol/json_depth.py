"""Limits on JSON nesting depth and container count, checked before parsing."""

import re
from itertools import accumulate

MAX_JSON_DEPTH = 256
# The maximum number of arrays and objects per request. Each takes 2 bytes as JSON, and about 80
# bytes of memory once parsed.
MAX_JSON_CONTAINERS = 200_000
_STRING = re.compile(r'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)
# Matches runs of JSON strings, possibly unterminated, and of other non-bracket characters.
_NON_BRACKETS = re.compile(r'(?:"(?:[^"\\]++|\\.?)*+"?|[^"\[\]{}]++)++', re.DOTALL)
_DEPTH_CHANGES = {"[": 1, "{": 1, "]": -1, "}": -1}


def exceeds_json_containers(text: str) -> bool:
    """Return whether `text` has more than `MAX_JSON_CONTAINERS` lists and objects."""
    return (
        _count_opening_brackets(text)
        > MAX_JSON_CONTAINERS
        < _count_opening_brackets(_STRING.sub("", text))
    )


def _count_opening_brackets(text: str) -> int:
    return text.count("[") + text.count("{")


def exceeds_json_depth(text: str) -> bool:
    """Return whether `text`, valid JSON or not, nests deeper than `MAX_JSON_DEPTH`."""
    if _count_opening_brackets(text) <= MAX_JSON_DEPTH:
        return False
    depths = accumulate(map(_DEPTH_CHANGES.__getitem__, _NON_BRACKETS.sub("", text)))
    return any(map(MAX_JSON_DEPTH.__lt__, depths))
