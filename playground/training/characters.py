"""Detects character names in an English text, and replaces them with a lead-in's names."""

import random
import re
from collections import Counter
from collections.abc import Sequence

_WOMENS_TITLES, _MENS_TITLES = ("Mrs", "Miss", "Ms", "Lady"), ("Mr", "Dr", "Sir")
_TITLE = "|".join(_WOMENS_TITLES + _MENS_TITLES)
_NAME = r"[A-Z][a-z]{2,}\b"
_SPEECH_VERB = "(?:said|asked|cried|replied|answered)"
# A name after a title or "unto", beside a speech verb, or as a play's speaker label.
_PERSON = re.compile(
    rf"\b(?:{_TITLE}|{_SPEECH_VERB}|unto)\.? (?=({_NAME}))"
    rf"|({_NAME}) {_SPEECH_VERB}|^([A-Z]{{3,}})$",
    re.M,
)
_PRONOUN = re.compile(r"\b(?:(she|her)|he|him|his)\b", re.I)


class CharacterRenamer:
    def __init__(self, text: str) -> None:
        words = set(re.findall(r"[A-Za-z]+", text))
        people = {"".join(groups).title() for groups in _PERSON.findall(text)} & words
        # "King" and "God" match too, but they also occur in lower case.
        names = {name for name in people if name.lower() not in words}
        names -= {*_WOMENS_TITLES, *_MENS_TITLES}
        female_scores: Counter[str] = Counter()
        for word in re.finditer(_NAME, text):
            if word[0] in names and (pronoun := _PRONOUN.search(text, word.end(), word.end() + 80)):
                female_scores[word[0]] += 1 if pronoun[1] else -1
        self._women = {name for name, count in female_scores.items() if count > 0}
        any_name = "|".join([*names, *map(str.upper, names)]) or "(?!)"
        self._mention = re.compile(
            rf"\b(?P<prefix>(?P<title>{_TITLE})\.? )?(?P<first>(?:{any_name}) )?"
            rf"(?P<last>{any_name})\b"
        )

    def replace_names(self, passage: str, women: Sequence[str], men: Sequence[str]) -> str:
        """Replace the names in `passage` with `women` and `men`, until the lists are exhausted."""
        unused_names = {True: random.sample(women, len(women)), False: random.sample(men, len(men))}
        replacements: dict[tuple[str, bool], str] = {}

        def replace_mention(mention: re.Match[str]) -> str:
            title, name = mention["title"], mention["last"].title()
            given_name = (mention["first"] or name).strip()
            is_woman = title in _WOMENS_TITLES if title else given_name in self._women
            if (name, is_woman) not in replacements:
                if not unused_names[is_woman]:
                    return mention[0]
                replacements[name, is_woman] = unused_names[is_woman].pop()
            new_name = replacements[name, is_woman]
            prefix = mention["prefix"] or ""
            return prefix + (new_name.upper() if mention["last"].isupper() else new_name)

        return self._mention.sub(replace_mention, passage)
