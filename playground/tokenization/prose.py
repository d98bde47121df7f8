"""Detokenize a word-level vocabulary: restore capitals, and the spacing of punctuation."""

import functools
import re
from collections.abc import Sequence
from typing import Self

import msgspec

from playground.tokenization import markup, punctuation
from playground.tokenization.sentences import expects_capital
from playground.tokenization.style import IN_UPPER_WORD, Style
from playground.tokenization.tokenizer import Prompt, Tokenizer
from playground.tokenization.word_tokenizer import WordTokenizer

_SPLIT_WORD = re.compile(r"\b(can not|gon na|got ta)\Z", re.IGNORECASE)  # Split by spaCy.
_BEFORE_APOSTROPHE = re.compile(r"(s|\win|\bo)\Z", re.IGNORECASE)  # As in boys', goin', o'.
_TAIL_LENGTH = 12


class ProseState(msgspec.Struct):
    """The detokenizer state between the tokens of a word vocabulary."""

    tokenizer: WordTokenizer
    skipped_prefix: str  # Already emitted text. A space suppresses the next token's space.
    tail: str  # The last `_TAIL_LENGTH` characters of the text.
    closing_quotes: str  # The closing quotation mark of each open quotation.
    case: str = ""  # A pending xxmaj or xxup marker.
    is_upper_case: bool = False  # fastai 2's xxup lasts until the next space.
    # A pending xxrep or xxwrep, followed by a count and a character or word.
    repeat_marker: str = ""
    repeat_count: int = 0
    partial: bytes = b""  # Always empty: a word has only whole characters.

    @classmethod
    def from_prompt(cls, prompt: Prompt, tokenizer: WordTokenizer) -> Self:
        text, closing_quotes = prompt.paragraph, punctuation.find_closing_quotes(prompt.paragraph)
        last_tokens = re.findall(r"\w+['’]\Z|\S\Z", text[-_TAIL_LENGTH:])
        is_open = last_tokens and _joins_next_token(
            last_tokens[0], closing_quotes, tokenizer.language
        )
        skipped_prefix = prompt.healed_prefix or (" " if is_open else "")
        case = markup.UPPER if prompt.is_upper_case else ""
        return cls(tokenizer, skipped_prefix, text[-_TAIL_LENGTH:], closing_quotes, case)

    def decode_token(self, _: Tokenizer, token_id: int) -> str:
        spellings = self.tokenizer.spellings
        if marker := spellings.markers.get(token_id):
            if marker in (markup.CAPITAL, markup.UPPER):
                self.case = marker
            elif marker != markup.START:
                self.repeat_marker, self.repeat_count = marker, 0
            return ""
        text = spellings.texts[token_id]
        word = text.lstrip(" ")
        if self.repeat_marker and not self.repeat_count and word.isdecimal():
            self.repeat_count = max(1, min(int(word[:3]), markup.MAX_REPEATS))
            return ""
        if text.isspace():
            text = self._decode_white_space(text)
        elif self.skipped_prefix.strip(" "):  # The prompt ends with a prefix of this word.
            text = self._apply_case(word)[len(self.skipped_prefix.strip(" ")) :]
            self.skipped_prefix = ""
        elif text:
            text = self._decode_word(word, has_space=text != word)
        self.tail = (self.tail + text)[-_TAIL_LENGTH:]
        return text

    def flush(self) -> str:
        return ""

    def get_style(self) -> Style:
        if self.is_upper_case and self.case != markup.UPPER:
            return Style(self.skipped_prefix, IN_UPPER_WORD)
        is_unmarked = self.tokenizer.has_capitals and self._follows_punctuation()
        starts_sentence = is_unmarked and expects_capital(self.tail)
        return Style(self.skipped_prefix, self.case or (markup.CAPITAL if starts_sentence else ""))

    def get_irregular_ids(self) -> Sequence[int]:
        return _list_irregular_ids(self.tokenizer)

    def insert(self, text: str) -> None:
        self.skipped_prefix, self.case, self.is_upper_case = " ", "", False
        self.tail = (self.tail + text)[-_TAIL_LENGTH:]

    def _follows_punctuation(self) -> bool:
        return bool(
            self.skipped_prefix and not self.tokenizer.marks_tokens and self.tail[-1:].strip()
        )

    def _decode_white_space(self, text: str) -> str:
        text = "" if text == self.skipped_prefix else text
        self.skipped_prefix, self.is_upper_case = " ", False
        self.closing_quotes = "" if (self.tail + text).endswith("\n\n") else self.closing_quotes
        return text

    def _decode_word(self, word: str, has_space: bool) -> str:
        if len(word) == 1 and word in self.closing_quotes and not self.tail.endswith("\n"):
            self.closing_quotes, has_space = self.closing_quotes.replace(word, ""), False
            joins_next = False
        else:
            is_apostrophe = word == "'" and _BEFORE_APOSTROPHE.search(self.tail)
            if word in punctuation.QUOTES and not is_apostrophe:
                closer = punctuation.QUOTES[word]
                self.closing_quotes = self.closing_quotes.replace(closer, "") + closer
                has_space = True
            joins_next = _joins_next_token(word, self.closing_quotes, self.tokenizer.language)
        if self.tokenizer.is_english and _SPLIT_WORD.search(f"{self.tail} {word}"):
            has_space = False
        # fastai splits a run of one character from its word, as in "sooo" or "1000".
        is_character_run = self.repeat_count and self.repeat_marker == markup.REPEAT
        has_space = has_space and not (self.skipped_prefix or is_character_run)
        self.is_upper_case &= not has_space
        word = self._apply_repeats(self._apply_case(self._add_unmarked_capital(word)))
        self.skipped_prefix = " " if joins_next else ""
        return " " + word if has_space else word

    def _add_unmarked_capital(self, word: str) -> str:
        """Capitalise where fastai has no marker: one letter, or in fastai 2 after a quote."""
        tokenizer = self.tokenizer
        if not tokenizer.has_capitals or self.repeat_count:
            return word
        is_unmarked = len(word) == 1 or self._follows_punctuation()
        starts_sentence = is_unmarked and expects_capital(self.tail)
        is_pronoun = tokenizer.is_english and word in ("i", "i.")
        return _capitalize_word(word) if starts_sentence or is_pronoun else word

    def _apply_case(self, word: str) -> str:
        case, self.case = self.case, ""
        if case == markup.UPPER or self.is_upper_case:
            self.is_upper_case = not self.tokenizer.marks_tokens
            return word.upper()
        return _capitalize_word(word) if case == markup.CAPITAL else word

    def _apply_repeats(self, word: str) -> str:
        repeat_marker, repeat_count = self.repeat_marker, self.repeat_count
        self.repeat_marker, self.repeat_count = "", 0
        if not repeat_count:
            return word
        if repeat_marker == markup.REPEAT:
            return word[0] * repeat_count + word[1:]
        return " ".join([word] * repeat_count)


@functools.lru_cache(16)
def _list_irregular_ids(tokenizer: WordTokenizer) -> list[int]:
    """Return the ids whose spacing or case has a special rule."""
    irregular_words = ("i.", "not", "na", "ta")  # "I." and the second halves of `_SPLIT_WORD`.
    return [
        token_id
        for token_id, text in enumerate(tokenizer.spellings.texts)
        if text and token_id not in tokenizer.suppressed_ids
        if len(text.strip()) <= 1 or text.strip().lower() in irregular_words
    ]


def _joins_next_token(token: str, closing_quotes: str, language: str) -> bool:
    """Return whether no space separates `token` from the next one."""
    if token in punctuation.QUOTES:
        return punctuation.QUOTES[token] in closing_quotes
    return punctuation.joins_next_token(token, language)


def _capitalize_word(word: str) -> str:
    return word[0].title() + word[1:]
