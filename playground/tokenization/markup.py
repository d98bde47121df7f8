"""fastai's markers, and the rules by which fastai 1 and 2 write them into a text."""

import html
import re
from collections.abc import Iterator, Mapping

from playground.tokenization.edits import Edit, Rule, make_regex_rule

START, CAPITAL, UPPER, REPEAT, REPEAT_WORD = "xxbos", "xxmaj", "xxup", "xxrep", "xxwrep"
MARKERS = (START, CAPITAL, UPPER, REPEAT, REPEAT_WORD)
END, UNKNOWN, FIELD = "xxeos", "xxunk", "xxfld"
PADDING_MARKERS = ("xxpad", "xxfake")
MAX_REPEATS = 50  # Caps a sampled repeat count when decoding.

# Applied in fastai's order, since one replacement can create a match for the next.
_HTML_REPLACEMENTS = {
    "#39;": "'",
    "amp;": "&",
    "#146;": "'",
    "nbsp;": " ",
    "#36;": "$",
    "\\n": "\n",
    "quot;": "'",
    "<br />": "\n",
    '\\"': '"',
    "<unk>": UNKNOWN,
    " @.@ ": ".",
    " @-@ ": "-",
}
_COLLAPSE_SPACES = make_regex_rule(" {2,}", " ")
_Rules = list[tuple[str | None, Rule]]  # Each rule with the marker that enables it, if any.


def is_fastai_1(markers: Mapping[str, int]) -> bool:
    """Detect the version from the order of `markers`, which differs between fastai 1 and 2."""
    return markers.get(CAPITAL, 0) < markers.get(REPEAT, 0)


def build_fastai_rules(markers: Mapping[str, int], words: bool = False) -> list[Rule]:
    """Return the rules that precede lower-casing, given the tokenizer's `markers` and ids.

    Each marker enables its rule, and the full set also enables fastai's other preprocessing.
    With `words`, fastai 1 keeps line breaks, and marks case only after spaCy has split the text.
    """
    has_all_markers = all(marker in markers for marker in MARKERS)
    rules: _Rules
    if is_fastai_1(markers):
        rules = [
            # fastai 1 prepends xxbos and a space before it applies its rules.
            (None, lambda text: [(0, 0, " "), (len(text.rstrip(" ")), len(text), "")]),
            *((None, rule) for rule in _build_html_rules({" @,@ ": ",", "\\": " \\ "})),
            (None, _COLLAPSE_SPACES),
            (REPEAT, lambda text: _mark_repeats(text, min_count=4)),
            (REPEAT_WORD, _mark_word_repeats_v1),
        ]
        for_words: _Rules = [
            (None, lambda text: _pad_matches(text, "[/#\n]")),
            (None, _COLLAPSE_SPACES),
        ]
        for_sentencepiece: _Rules = [
            (None, lambda text: _pad_matches(text, "[/#]")),
            (None, make_regex_rule(r"\s+", " ")),
            (UPPER, lambda text: _mark_case_v1(text, UPPER)),
            (CAPITAL, lambda text: _mark_case_v1(text, CAPITAL)),
            (None, _strip_whitespace),
        ]
        rules += for_words if words else for_sentencepiece
    else:
        rules = [
            *((None, rule) for rule in _build_html_rules({"...": " …"})),
            (REPEAT, lambda text: _mark_repeats(text, min_count=3)),
            (REPEAT_WORD, _mark_word_repeats_v2),
            (None, lambda text: _pad_matches(text, r"[/#\\]")),
            (None, _COLLAPSE_SPACES),
            (UPPER, lambda text: _mark_case_v2(text, UPPER, r"[A-Z][^a-z\s]++")),
            (CAPITAL, lambda text: _mark_case_v2(text, CAPITAL, r"[A-Z](?=\S*[a-z])[^A-Z\s]++")),
            (None, _strip_whitespace),
        ]
    return [rule for marker, rule in rules if has_all_markers or marker in markers]


def _build_html_rules(extra_replacements: dict[str, str]) -> list[Rule]:
    rules = [
        make_regex_rule(re.escape(old), new)
        for old, new in (_HTML_REPLACEMENTS | extra_replacements).items()
    ]
    return [*rules, make_regex_rule("&[^& ;]{1,40};?", html.unescape)]


def _strip_whitespace(text: str) -> Iterator[Edit]:
    end = len(text.rstrip())
    yield 0, min(end, len(text) - len(text.lstrip())), ""
    yield end, len(text), ""


def _pad_matches(text: str, pattern: str) -> Iterator[Edit]:
    for match in re.finditer(pattern, text):
        yield match.start(), match.start(), " "
        yield match.end(), match.end(), " "


def _mark_repeats(text: str, min_count: int) -> Iterator[Edit]:
    for match in re.finditer(rf"(\S)\1{{{min_count - 1},}}", text):
        yield match.start(), match.end(), f" {REPEAT} {len(match[0])} {match[1]}"
        yield match.end(), match.end(), " "


def _mark_word_repeats_v1(text: str) -> Iterator[Edit]:
    for match in re.finditer(r"(\b\w+\W+)(\1{3,})", text):
        yield match.start(), match.start(), f" {REPEAT_WORD} {len(match[2].split()) + 1} "
        yield match.start(2), match.end(), " "


def _mark_word_repeats_v2(text: str) -> Iterator[Edit]:
    for match in re.finditer(r"(?:\s|^)(\w+)\s+((?:\1\s+)+)\1(\W|$)", text):
        yield match.start(), match.start(1), f" {REPEAT_WORD} {len(match[2].split()) + 2} "
        yield match.end(1), match.start(3), ""
        yield match.start(3), match.start(3), " "


def get_case_marker(token: str) -> str:
    """Return the case marker that fastai 1 inserts before `token`, or an empty string."""
    if len(token) > 1 and token.isupper():
        return UPPER
    return CAPITAL if token[0].isupper() and token[1:].islower() else ""


def _mark_case_v1(text: str, marker: str) -> Iterator[Edit]:
    for match in re.finditer(r"\S{2,}", text):
        if get_case_marker(match[0]) == marker:
            yield match.start(), match.start(), f"{marker} "


def _mark_case_v2(text: str, marker: str, word: str) -> Iterator[Edit]:
    for match in re.finditer(rf"(?<!\S){word}(?!\S)", text):
        yield match.start(), match.start(), f"{marker} "
