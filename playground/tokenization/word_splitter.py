"""Splits text into words with spaCy's blank tokenizer for a language, as fastai does."""

import functools
import importlib
import pkgutil
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from playground.protocol.errors import BadModel
from playground.runtime.threads import create_native_lock

ENGLISH = "en"
# Matches the runs that spaCy tokenizes independently: non-whitespace, and whitespace other than the
# single space after a word. spaCy is quadratic in run length, so runs are cut at 64 characters.
_RUN = re.compile(r"\S{1,64}|(?!(?<!\s) )\s+")
_CHECKED_WORD_COUNT = 3000  # The number of words that `guess_language` tokenizes.


class WordSplitter:
    def __init__(self, language: str) -> None:
        try:
            self._nlp = _import_spacy().blank(language)
        except ImportError as error:  # Some languages need an additional package.
            raise BadModel(f"spaCy cannot split the language {language!r}: {error}") from error
        self._lock = create_native_lock()  # Guards `_nlp`, which native threads share.
        self._get_token_lengths = functools.lru_cache(1 << 16)(self._measure_tokens)

    def iterate_spans(
        self, text: str, unsplit_word: str | None = None
    ) -> Iterator[tuple[int, int]]:
        """Yield the start and end offsets of each token, keeping `unsplit_word` intact."""
        for run in _RUN.finditer(text):
            start, word = run.start(), run[0]
            for length in [len(word)] if word == unsplit_word else self._get_token_lengths(word):
                yield start, start + length
                start += length

    def _measure_tokens(self, run: str) -> tuple[int, ...]:
        if run.isspace():
            return (len(run),)
        # Outside a memory zone, spaCy interns every word of every request.
        with self._lock, self._nlp.memory_zone():
            return tuple(len(token) for token in self._nlp.tokenizer(run))


get_splitter = functools.cache(WordSplitter)


def is_english(words: list[str]) -> bool:
    return "the" in words[:50]


def guess_language(words: list[str]) -> str:
    """Return the code of the language whose spaCy tokenizer produced `words`.

    fastai's default of English is often used for other languages, so another is chosen only if its
    stop words match and its tokenizer splits fewer of `words`.
    """
    if is_english(words):
        return ENGLISH
    _import_spacy()
    common, frequent = set(words[:200]), words[:_CHECKED_WORD_COUNT]
    directories = importlib.import_module("spacy.lang").__path__
    languages = [module.name for module in pkgutil.iter_modules(directories) if module.ispkg]
    text_language = max(languages, key=lambda language: len(common & _load_stop_words(language)))

    def count_split_words(language: str) -> int:
        iterate_spans = get_splitter(language).iterate_spans
        # spaCy splits off French l' only before a letter, so also test `word + "a"`.
        return sum(
            (0, len(word)) not in [*iterate_spans(word), *iterate_spans(word + "a")]
            for word in frequent
        )

    with suppress(BadModel):
        return min(ENGLISH, text_language, key=count_split_words)
    return ENGLISH


def _load_stop_words(language: str) -> set[str]:
    try:
        return set(importlib.import_module(f"spacy.lang.{language}.stop_words").STOP_WORDS)
    except ImportError:
        return set()


def _import_spacy() -> Any:
    try:
        return importlib.import_module("spacy")
    except ImportError as error:
        raise BadModel(
            "A vocabulary of words needs the words extra. In a checkout: pip install '.[words]'"
        ) from error
