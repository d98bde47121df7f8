"""Filters out degenerate samples, and ranks the rest by mean log-probability."""

import re
from collections import Counter
from collections.abc import Sequence

from playground.engine.job import Job, Work
from playground.models.registry import ModelRegistry
from playground.protocol.options import RankOptions, Sample
from playground.protocol.replies import Ranked
from playground.tasks.completion import Completion
from playground.tasks.task import Task

_WORD = re.compile(r"\w+(?:['’]\w+)*")
# Matches markup, U+FFFD or an unknown token. A match is allowed if the prompt contains it.
_ARTIFACT = re.compile(r"[\ufffd⁇]|</?\w+>|```|\*\*|^#+ |^-{3}", re.MULTILINE)
_PROMPT_CHARACTERS = 20_000
_COPIED_WORDS = 8  # A sample that shares a word n-gram of this length with the prompt is a copy.
_LOOP_WORDS, _LOOP_REPEATS = 3, 3


class Rank(Task[RankOptions]):
    """Ranks samples that separate requests generated."""

    def __init__(self, registry: ModelRegistry, options: RankOptions) -> None:
        super().__init__(registry, options)
        registry.limits.check("prompt", len(options.prompt), param="prompt")
        self._reply = Ranked(rank_samples(options.prompt, options.candidates))

    def run(self, job: Job) -> Work[Ranked]:
        yield from ()
        return self._reply


def rank_samples(prompt: str, completions: Sequence[Completion | Sample]) -> list[int]:
    """Return the indexes of the distinct and unbroken samples, or else of the best one.

    They are ordered by their mean log-probability, which alone would favor loops and copies.
    """
    texts, prompt = [completion.text for completion in completions], prompt[-_PROMPT_CHARACTERS:]
    scores = [completion.logprob / max(completion.token_count, 1) for completion in completions]
    order = sorted(range(len(texts)), key=lambda index: (not texts[index].strip(), -scores[index]))
    prompt_runs = set(list_word_ngrams(split_words(prompt), _COPIED_WORDS))
    indexes_by_words: dict[tuple[str, ...], int] = {}
    for index in order:
        words = split_words(texts[index])
        is_copy = not prompt_runs.isdisjoint(list_word_ngrams(words, _COPIED_WORDS))
        if not (is_copy or is_broken(texts[index], prompt)):
            indexes_by_words.setdefault(words, index)
    return list(indexes_by_words.values()) or order[:1]


def is_broken(text: str, context: str) -> bool:
    """Return whether `text` has no word, repeats an n-gram, or has markup that `context` lacks."""
    words = split_words(text)
    if not words or any(artifact not in context for artifact in _ARTIFACT.findall(text)):
        return True
    # A long text repeats short phrases by chance.
    max_repeats = _LOOP_REPEATS + len(words) // 100
    limits = (_LOOP_WORDS, max_repeats), (_COPIED_WORDS, max_repeats - 1)
    return any(
        max(Counter(list_word_ngrams(words, length)).values(), default=0) >= limit
        for length, limit in limits
    )


def split_words(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(text.lower()))


def list_word_ngrams(words: tuple[str, ...], length: int) -> list[tuple[str, ...]]:
    return [words[start : start + length] for start in range(len(words) - length + 1)]
