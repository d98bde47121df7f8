"""A passage to rewrite: its request to a chat model, and the checks on a reply.

The request has the passage in brackets, inside its sentences. The reply starts with their words up
to the opening bracket, so the model writes a replacement that fits, and then the closing bracket.
"""

import difflib
import itertools
import re

from playground.tasks.ranking import is_broken, list_word_ngrams, split_words
from playground.tokenization.chat import Message
from playground.tokenization.normalization import normalize
from playground.tokenization.punctuation import find_missing_quotes
from playground.tokenization.sentences import TERMINATORS, find_sentence_ends

# Spaces inside the brackets give the passage the tokens that it has in the story.
OPENING_BRACKET, CLOSING_BRACKET = "[[", "]]"
DEFAULT_MANNER = "in other plain, everyday words"
_CONTEXT_CHARACTERS = 200  # The maximum context length on each side of the passage.
_VOICE_CHARACTERS = 2000  # The length of the prefix that the voices read.
_PHRASE_WORDS = 4
_NEAR_COPY_RATIO = _RUN_ON_RATIO = 0.8
_NAME = re.compile(r"\b(?!The[nmry]|Th[ai][st]|Wh)[A-Z][a-z]{3,}")
_FUNCTION_WORDS = frozenset(("the", "a", "an", "his", "her", "my", "had", "was"))
_MIN_LENGTH_RATIO, _MAX_LENGTH_RATIO = 0.6, 1.6


class Passage:
    """`left` and `right` are the rest of the first and the last sentence of `text`."""

    def __init__(self, prefix: str, text: str, suffix: str) -> None:
        self.text, self.words = normalize(text).strip(), split_words(normalize(text))
        self.is_phrase = len(self.words) <= _PHRASE_WORDS
        self.outer_spaces = text[: -len(text.lstrip())], text[len(text.rstrip()) :]
        self.prefix = normalize(prefix[-_VOICE_CHARACTERS:] + self.outer_spaces[0])
        before = self.prefix[-_CONTEXT_CHARACTERS:].rpartition("\n")[2]
        after = normalize(self.outer_spaces[1] + suffix[:_CONTEXT_CHARACTERS]).partition("\n")[0]
        line, text_end = before + self.text + after, len(before) + len(self.text)
        ends = find_sentence_ends(line)
        self.left = before[max((end for end in ends if end <= len(before)), default=0) :].lstrip()
        self.right = line[text_end : min((end for end in ends if end >= text_end), default=None)]

    def format_request(self, manner: str) -> str:
        return (
            f"{self.format_reply(self.text)}\n\nRewrite the part in brackets, and keep its "
            f"meaning. Add nothing. How: {manner}"
        )

    def format_reply(self, replacement: str) -> str:
        return f"{self.left}{OPENING_BRACKET} {replacement} {CLOSING_BRACKET}{self.right}".rstrip()

    def extract_replacement(self, reply: str) -> str | None:
        """Return `reply` with the passage's punctuation, or None if it cannot replace it."""
        reply = reply.strip()
        if not re.search('["“”]', self.text):
            reply = reply.strip('"“”').strip()
        if re.search("[“”‘’]", self.prefix + self.text + self.right):
            reply = re.sub(r"""(?<![^\s(—])"(?=\S)""", "“", reply).replace('"', "”")
            reply = re.sub(r"(?<![^\s(—“])'(?=\w)", "‘", reply).replace("'", "’")
        if self.text[0].isupper() and not split_words(self.left):
            reply = reply[:1].upper() + reply[1:]
        if self.text[-1].isalnum():
            reply = reply.rstrip(".,;: ")
        words = split_words(reply)
        has_new_bracket = any(reply.count(mark) > self.text.count(mark) for mark in "[]")
        if words == self.words or has_new_bracket or is_broken(reply, self.text):
            return None
        new_shape, old_shape = (
            (len(find_missing_quotes(self.left, text)), text[-1].isalnum(), text[-1] in ",;:")
            for text in (reply, self.text)
        )
        return reply if new_shape == old_shape and not self._repeats_context(words) else None

    def truncate_run_on(self, reply: str) -> str:
        """End `reply` at a semicolon that the passage lacks, once it is nearly as long.

        A voice of long sentences tends to add clauses of its own there.
        """
        may_cut = self.text[-1] in TERMINATORS and ";" not in self.text
        for match in re.finditer(";", reply) if may_cut else ():
            if len(split_words(reply[: match.start()])) >= _RUN_ON_RATIO * len(self.words):
                return reply[: match.start()] + self.text[-1]
        return reply

    def _repeats_context(self, words: tuple[str, ...]) -> bool:
        """Return whether a replacement of `words` repeats `left`, `right` or `EXAMPLES`."""
        left, right = split_words(self.left), split_words(self.right)
        if words[:1] == left[-1:] != self.words[:1] or words[-1:] == right[:1] != self.words[-1:]:
            return True
        new_runs = {*list_word_ngrams(words, 4)} - {*list_word_ngrams(self.words, 4)}
        if not new_runs.isdisjoint(_EXAMPLE_RUNS):
            return True
        context_pairs = {*itertools.pairwise(left), *itertools.pairwise(right)}
        new_pairs = {*itertools.pairwise(words)} - {*itertools.pairwise(self.words)}
        return any(_FUNCTION_WORDS.isdisjoint(pair[1:]) for pair in new_pairs & context_pairs)

    def compute_penalty(self, replacement: str) -> float:
        """Return a penalty in nats per token, for a near copy, missing name or length change."""
        words = split_words(replacement)
        is_near_copy = difflib.SequenceMatcher(None, self.words, words).ratio() > _NEAR_COPY_RATIO
        length_ratio = (len(words) + 2) / (len(self.words) + 2)
        loses_name = any(name not in replacement for name in _NAME.findall(self.text))
        return (
            is_near_copy
            + loses_name / 2
            + 2 * (not _MIN_LENGTH_RATIO < length_ratio < _MAX_LENGTH_RATIO)
        )


def _format_example(passage: Passage, manner: str, replacement: str) -> tuple[Message, Message]:
    request, reply = passage.format_request(manner), passage.format_reply(replacement)
    return Message("user", request), Message("assistant", reply)


EXAMPLES = (
    *_format_example(Passage("She ", "walked quickly", " to the door."), DEFAULT_MANNER, "hurried"),
    *_format_example(
        Passage("", "I've never been much good at lying, and I knew my sister could tell.", ""),
        "shorter",
        "I'm a bad liar, and my sister could tell.",
    ),
    *_format_example(
        Passage("", "Nobody had told him the shop was shut, so he waited outside for an hour.", ""),
        DEFAULT_MANNER,
        "He stood outside for an hour, because no one had said that the shop was closed.",
    ),
)
_EXAMPLE_RUNS = frozenset(
    list_word_ngrams(split_words(" ".join(message.content for message in EXAMPLES)), 4)
)
