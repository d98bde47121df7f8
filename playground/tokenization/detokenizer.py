"""Convert token ids to text incrementally."""

import codecs
import copy
from collections.abc import Sequence
from typing import Self

import msgspec

from playground.tokenization import markup
from playground.tokenization.prose import ProseState
from playground.tokenization.stops import StopMatcher
from playground.tokenization.style import IN_UPPER_WORD, PLAIN, Style
from playground.tokenization.tokenizer import Prompt, Tokenizer
from playground.tokenization.word_tokenizer import WordTokenizer


class _DecoderState(msgspec.Struct):
    """The detokenizer state between tokens. If every field is empty, tokens decode unchanged."""

    skipped_prefix: str = ""  # Already emitted text, stripped from the start of the next token.
    partial: bytes = b""  # The buffered bytes of an incomplete UTF-8 character.
    case: str = ""  # A case marker, or IN_UPPER_WORD.
    # A pending xxrep or xxwrep, followed by a count and a character or word.
    repeat_marker: str = ""
    repeat_count: str = ""
    repeat_unit: str = ""  # The character or word to repeat.

    def decode_token(self, tokenizer: Tokenizer, token_id: int) -> str:
        spellings = tokenizer.spellings
        if marker := spellings.markers.get(token_id):
            text = self._strip_prefix(self._apply_marker(marker), tokenizer)
            self.skipped_prefix = " " if tokenizer.has_bare_markers else self.skipped_prefix
            return text
        text = spellings.texts[token_id]
        if byte := spellings.bytes.get(token_id):
            data = self.partial + byte
            text, consumed_count = codecs.utf_8_decode(data, "ignore", False)
            self.partial = data[consumed_count:]
        else:
            self.partial = b""  # An incomplete character is dropped.
        if text and self.case:
            text = self._apply_case(text)
        if text and self.repeat_marker:
            text = self._apply_repeats(text)
        text = self._strip_prefix(text, tokenizer)
        if token_id == tokenizer.newline_id and tokenizer.pieces[token_id].startswith("▁"):
            self.skipped_prefix = " "
        return text

    def flush(self) -> str:
        self.partial = b""
        return self._flush_repeats()

    def get_style(self) -> Style:
        return PLAIN if self.partial else Style(self.skipped_prefix, self.case)

    def get_irregular_ids(self) -> Sequence[int]:
        return ()

    def insert(self, text: str) -> None:
        self.skipped_prefix, self.case = " ", ""

    def _strip_prefix(self, text: str, tokenizer: Tokenizer) -> str:
        if not (text and self.skipped_prefix):
            return text
        if text == self.skipped_prefix == " " and not tokenizer.keeps_spaces:
            return ""  # This tokenizer collapses runs of spaces.
        size = len(self.skipped_prefix)
        has_prefix = text[:size].lower() == self.skipped_prefix.lower()
        self.skipped_prefix = ""
        return text[size:] if has_prefix else text

    def _apply_marker(self, marker: str) -> str:
        if marker in (markup.CAPITAL, markup.UPPER):
            self.case = marker
            return self.flush() if self.repeat_unit.strip(" ") else ""
        text = self.flush()
        self.case = "" if self.case == IN_UPPER_WORD else self.case
        self.repeat_marker = "" if marker == markup.START else marker
        return text

    def _apply_case(self, text: str) -> str:
        # The space of a healed token starts the current word, not the next.
        if self.case == IN_UPPER_WORD and text[0].isspace() and not self.skipped_prefix:
            self.case = ""
        word = text.lstrip()
        if not (word and self.case):
            return text
        if self.case == markup.CAPITAL:
            self.case = ""
            return text[: -len(word)] + word[0].title() + word[1:]
        self.case = IN_UPPER_WORD
        return text.upper()

    def _apply_repeats(self, text: str) -> str:
        word = text.lstrip(" ")
        if not self.repeat_unit and not (self.repeat_count and text[0].isspace()):
            if not word or word.isdecimal():
                self.repeat_count = (self.repeat_count + word)[:3]
                return ""
            return self._flush_repeats() + text  # A marker without a count is ignored.
        if self.repeat_marker == markup.REPEAT:
            self.repeat_unit = word[:1] or " "
            return word[0] + self._flush_repeats() + word[1:] if word else ""
        if self.repeat_unit.strip(" ") and text[0].isspace():
            return self._flush_repeats() + text
        self.repeat_unit += text
        return text

    def _flush_repeats(self) -> str:
        """Return the remaining repetitions of `repeat_unit`. The first is already emitted."""
        text = ""
        if self.repeat_unit.strip(" "):
            text = self.repeat_unit * (min(int(self.repeat_count), markup.MAX_REPEATS) - 1)
        self.repeat_marker = self.repeat_count = self.repeat_unit = ""
        return text


_EMPTY_STATE = _DecoderState()


class IncrementalDetokenizer:
    """Decodes one sample. The prompt followed by everything returned forms one text."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, stop: Sequence[str] = ()) -> None:
        self.stopped = False
        self.dropped_last_tokens = False  # Whether `flush` discarded an incomplete character.
        self.length = 0  # The decoded character count, including `held_text`.
        self._tokenizer = tokenizer
        self._plain_texts = tokenizer.plain_texts
        # While healing, the ids that may come next. Samples share the list, so do not mutate it.
        self.allowed_ids = prompt.allowed_ids
        case = IN_UPPER_WORD if prompt.is_upper_case else ""
        self._state = (
            ProseState.from_prompt(prompt, tokenizer)
            if isinstance(tokenizer, WordTokenizer)
            else _DecoderState(prompt.healed_prefix, case=case)
        )
        self.is_plain = False  # Whether `_state` is empty, which enables a table lookup.
        self._stops = StopMatcher(stop) if any(stop) else None

    def create_continuation(self, stop: Sequence[str] = ()) -> IncrementalDetokenizer:
        """Return a detokenizer in the same state, with a length of 0 and the strings in `stop`."""
        prompt = Prompt([], allowed_ids=self.allowed_ids)
        other = IncrementalDetokenizer(self._tokenizer, prompt, stop)
        other._state, other.is_plain = copy.copy(self._state), self.is_plain
        return other

    def fork(self) -> Self:
        """Return an independent copy, with the same length and held text."""
        other = copy.copy(self)
        other._state, other._stops = copy.copy(self._state), copy.copy(self._stops)
        return other

    def with_healed_prefix(self, prefix: str, allowed_ids: list[int]) -> Self:
        """Return a copy whose next token, one of `allowed_ids`, must repeat `prefix`."""
        other = self.fork()
        other._state.skipped_prefix, other.allowed_ids = prefix, allowed_ids
        return other

    def push(self, *ids: int) -> str:
        """Decode `ids`, and return the text that can no longer be part of a stop string."""
        text = ""
        for token_id in ids:
            part = self._plain_texts[token_id] if self.is_plain else None
            if part is None:
                part = self._state.decode_token(self._tokenizer, token_id)
                self.is_plain = self._state == _EMPTY_STATE
                self.allowed_ids = None
            text += part
        return self._filter_stops(text)

    def insert(self, text: str) -> str:
        """Like `push`, for literal `text`. The next token's leading space is stripped."""
        self._state.insert(text)
        self.is_plain, self.allowed_ids = False, None
        return self._filter_stops(text)

    @property
    def partial(self) -> bytes:
        """The buffered bytes of an incomplete UTF-8 character."""
        return self._state.partial

    @property
    def held_text(self) -> str:
        """The end of the text, withheld because it may start a stop string."""
        return self._stops.held_text if self._stops else ""

    def get_style(self) -> Style:
        """Return the style in which `decode_in_style` gives the text of each regular token."""
        return self._state.get_style()

    def get_irregular_ids(self) -> Sequence[int]:
        return self._state.get_irregular_ids()

    def _filter_stops(self, text: str) -> str:
        self.length += len(text)
        if self._stops:
            text = self._stops.feed_text(text)
            self.stopped = self._stops.has_matched
        return text

    def peek(self, token_id: int) -> str:
        """Return the text that `token_id` would add, ignoring stop strings."""
        if self.is_plain and (text := self._plain_texts[token_id]) is not None:
            return text
        return copy.copy(self._state).decode_token(self._tokenizer, token_id)

    def flush(self) -> str:
        """Finish decoding, and return the remaining buffered text."""
        self.dropped_last_tokens |= bool(self._state.partial)
        text = self._state.flush()
        if self._stops:
            text = self._stops.feed_text(text) + self._stops.flush()
            self.stopped = self._stops.has_matched
        return text

    @property
    def healed_prefix(self) -> str:
        """The end of the prompt that the next token must repeat, if any."""
        return "" if self.allowed_ids is None else self._state.skipped_prefix


def decode_tokens(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    """Return the text that each of `ids` adds to an empty text."""
    prompt = Prompt([], healed_prefix=" " if tokenizer.adds_space else "")
    decoder = IncrementalDetokenizer(tokenizer, prompt)
    parts = [decoder.push(token_id) for token_id in ids]
    return [*parts[:-1], "".join(parts[-1:]) + decoder.flush()]


def decode_in_style(tokenizer: Tokenizer, style: Style) -> list[bytes | None]:
    """Return the bytes that each token emits in `style`, or None if they are undefined."""
    token_bytes: list[bytes | None] = []
    for token_id, data in enumerate(tokenizer.spellings.token_bytes):
        if not data or token_id in tokenizer.suppressed_ids:
            token_bytes.append(None)
        elif tokenizer.spellings.texts[token_id]:
            state = _DecoderState(style.skipped_prefix, case=style.case)
            token_bytes.append(state.decode_token(tokenizer, token_id).encode())
        else:  # A partial character, whose case cannot be changed.
            token_bytes.append(
                None if style.case else data.removeprefix(style.skipped_prefix.encode())
            )
    return token_bytes
