"""Match banned words and phrases in text, in any letter case and with regular inflections."""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from playground.tokenization.normalization import normalize

_MAX_WORD_BYTES, _MAX_TOTAL_BYTES = 40, 1000
# Matches a letter in the Unicode blocks from Latin to Greek Extended. CJK scripts have higher code
# points and no word spacing, so their phrases match at any offset.
_LETTER = "[A-Za-z\u00c0-\u1fff]"
_CHARACTER_OR_SPACE_RUN = re.compile(r"(\S)|\s+")
# The prefix length in the prefilter regex. Longer prefixes add more compile time than they save in
# search time.
_FILTER_LENGTH = 4


def validate_words(words: Sequence[str], adjective: str = "banned") -> None:
    """Raise ValueError if `words` exceed the size limits."""
    sizes = [len(word.lower().encode()) for word in words]
    if sum(sizes) > _MAX_TOTAL_BYTES or not all(0 < size <= _MAX_WORD_BYTES for size in sizes):
        raise ValueError(
            f"a {adjective} word has 1 to {_MAX_WORD_BYTES} bytes, "
            f"and all at most {_MAX_TOTAL_BYTES}"
        )


def is_letter(character: str) -> bool:
    return bool(re.match(_LETTER, character))


def _fold_text(text: str) -> str:
    """Fold letter case and apostrophes, without changing any offset."""
    return text.replace("İ", "i").lower().replace("’", "'").replace("ς", "σ")


def expand_forms(words: Iterable[str]) -> set[str]:
    """Return `words` with case and whitespace normalized, plus their English inflections."""
    stems = filter(None, (" ".join(_fold_text(normalize(word)).split()) for word in words))
    forms = {form for stem in stems for form in (stem, *_list_inflections(stem))}
    # A word-level vocabulary may put a space after a hyphen.
    return forms | {form.replace("-", "- ").strip() for form in forms}


def _list_inflections(word: str) -> list[str]:
    """Return inflections of `word`. Short words get fewer, so that "car" does not match "cared"."""
    last_word = re.split("[^a-z]", word)[-1]
    if len(last_word) < 3:
        return []
    if re.search("[^aeiou]y$", last_word):
        return [word + "s", word + "ing", word[:-1] + "ies", word[:-1] + "ied"]
    plurals = [word + "s"]
    if re.search("([sxzo]|[cs]h)$", last_word):
        plurals.append(word + "es")
    if last_word.endswith("man"):
        plurals.append(word[:-2] + "en")
    if last_word.endswith("e"):
        stems = [word[:-1]] if len(last_word) > 3 else []
    elif re.search("[^aeiou][aeiou][^aeiouwxy]$", last_word):
        stems = [word + word[-1], word] if len(last_word) > 4 else [word + word[-1]]
    else:
        stems = [word]
    return plurals + [stem + suffix for stem in stems for suffix in ("ed", "ing")]


class ScanResult(NamedTuple):
    match_start: int | None  # The start offset of the earliest-ending banned phrase, or None.
    safe_length: int  # No banned phrase can start before this offset, whatever text follows.


class BanMatcher:
    def __init__(self, words: Iterable[str]) -> None:
        self._forms = expand_forms(words)
        self.first_words = {form.split()[0] for form in self._forms}
        self._prefixes = {form[:size] for form in self._forms for size in range(1, len(form) + 1)}
        heads = sorted({form[:_FILTER_LENGTH] for form in self._forms})
        # A regex prefilter for the offsets where a banned form may start, so that the Python loop
        # in `find_banned_phrase` skips most words.
        self._filter = re.compile(
            f"(?:(?<!{_LETTER})|(?!{_LETTER})){_build_trie_pattern(heads, 0)}" if heads else "(?!)"
        )

    def find_banned_phrase(
        self, text: str, start: int = 0, min_end: int = 0, is_final: bool = True
    ) -> ScanResult:
        """Search `text` from `start`, and ignore phrases that end at or before `min_end`.

        Unless `is_final`, a phrase at the end of `text` is not yet a match, since a letter may
        follow. The first match therefore does not depend on how a stream is split into calls.
        """
        text, safe_length = _fold_text(text), len(text)
        match_start, match_end = None, len(text) + 1
        while (candidate := self._filter.search(text, start)) and candidate.start() < match_end:
            start, prefix = candidate.start() + 1, ""
            for unit in _CHARACTER_OR_SPACE_RUN.finditer(text, candidate.start()):
                prefix, end = prefix + (unit[1] or " "), unit.end()
                if prefix not in self._prefixes:
                    break
                if end == len(text) and not is_final:
                    safe_length = min(safe_length, candidate.start())
                elif prefix in self._forms and min_end < end < match_end:
                    is_inside_word = is_letter(prefix[-1]) and is_letter(text[end : end + 1])
                    if not is_inside_word:
                        match_start, match_end = candidate.start(), end
        return ScanResult(match_start, safe_length)


get_matcher = functools.lru_cache(64)(BanMatcher)


def contains_phrase(text: str, *phrases: str) -> bool:
    """Return whether any form of `phrases` occurs in `text` as whole words."""
    matcher, folded_text = get_matcher(phrases), _fold_text(text)
    # On a long `text`, a substring search is much faster than `BanMatcher.find_banned_phrase`.
    may_match = any(word in folded_text for word in matcher.first_words)
    return may_match and matcher.find_banned_phrase(text).match_start is not None


def _build_trie_pattern(strings: list[str], depth: int) -> str:
    """Return a regex for the sorted `strings` from offset `depth`, or a prefix at end of text."""
    branches = [r"\Z"] if depth else []
    for character, group in itertools.groupby(strings, key=lambda text: text[depth : depth + 1]):
        if not character:
            return ""
        atom = r"\s+" if character == " " else re.escape(character)
        branches.append(atom + _build_trie_pattern(list(group), depth + 1))
    return f"(?:{'|'.join(branches)})"
