"""fastai's default tokenizer: whole words, as spaCy splits them, with fastai's markers."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from msgspec.structs import replace

from playground.tokenization import edits, markup, normalization, punctuation
from playground.tokenization.native_tokenizer import NativeTokenizer, TextRules
from playground.tokenization.spellings import SPACE, UNKNOWN_TEXT, Spellings
from playground.tokenization.tokenizer import Prompt
from playground.tokenization.word_splitter import get_splitter, is_english

_LAST_WORD = re.compile(r"(?<![\w'’])[^\W\d_]{1,64}\Z")


class WordTokenizer(NativeTokenizer):
    """A word-level tokenizer. `spellings` has default spacing, which the detokenizer adjusts."""

    keeps_spaces = False

    def __init__(self, pieces: Sequence[str], rules: TextRules) -> None:
        super().__init__(list(pieces))
        self.rules, self.language = rules, str(rules.language)
        self.is_english = is_english(self.pieces)
        self._splitter = get_splitter(self.language)
        markers = {name: self._index[name] for name in markup.MARKERS if name in self._index}
        # fastai 1 marks the case of each token, and fastai 2 of each space-delimited word.
        self.marks_tokens = markup.is_fastai_1(markers)
        self.has_capitals = markup.CAPITAL in markers
        self._uncased = self.has_capitals or all(piece == piece.lower() for piece in self.pieces)
        self._unknown = self._index.get(markup.UNKNOWN, 0)  # fastai gives unknown words id 0.

        ends = self._find_named_ids(markup.START, markup.END)
        padding_ids = self._find_padding_ids() | self._find_named_ids(markup.FIELD, "_pad_")
        texts = [punctuation.format_token(piece, self.language) for piece in self.pieces]
        for token_id in (*markers.values(), *ends, *padding_ids):
            texts[token_id] = ""
        texts[self._unknown] = " " + UNKNOWN_TEXT
        self.spellings = Spellings(texts, {}, {i: name for name, i in markers.items()})

        self._rules = [*normalization.RULES, *self._configure_newline()]
        self._rules += markup.build_fastai_rules(markers, words=True)
        # İ is the only letter whose lowercase form is longer, which would shift offsets.
        if self._uncased and not self.marks_tokens:
            self._rules.append(edits.make_regex_rule("İ", str.lower))
        self._set_special_ids(markers, ends, padding_ids | {self._unknown})

    def encode_prompt(self, text: str, heal: bool) -> Prompt:
        context = normalization.strip_trailing_spaces(text)
        # fastai 2 strips a trailing line break, so append `markup.END` and then drop its id.
        has_line_break = context[-1:].isspace()
        ids = self.encode(context + markup.END)[:-1] if has_line_break else self.encode(context)
        paragraph = punctuation.get_last_paragraph(text)
        prompt = Prompt(ids or [self._fallback_id], paragraph=paragraph)
        if not paragraph or paragraph[-1].isspace():
            after_word = heal and paragraph.rstrip(" ")[-1:].strip()
            return replace(
                prompt, healed_prefix=" ", allowed_ids=self.word_start_ids if after_word else None
            )
        if not heal or not (word := _LAST_WORD.search(paragraph[-65:])):
            return prompt

        prefix = punctuation.format_token(
            word[0].lower() if self._uncased else word[0], self.language
        )
        allowed = self._remove_suppressed_ids(self.spellings.find_ids_with_prefix(prefix))
        # An unknown lower-case word may be incomplete. A capitalized one is probably a name.
        is_incomplete = ids[-1] == self._unknown and word[0].islower()
        if not allowed or not (is_incomplete or self.spellings.texts[ids[-1]] == prefix):
            return prompt
        upper = len(word[0]) > 1 and word[0].isupper()
        return Prompt(ids[:-1] or [self._fallback_id], prefix, allowed, upper, paragraph)

    @cached_property
    def plain_texts(self) -> list[str | None]:
        return [None] * len(self.pieces)

    @cached_property
    def word_start_ids(self) -> list[int]:
        ids = [i for i, text in enumerate(self.spellings.texts) if text.startswith(" ")]
        return self._remove_suppressed_ids(
            ids + sorted(self._find_named_ids(markup.CAPITAL, markup.UPPER))
        )

    def _convert_piece_to_text(self, piece: str) -> str:
        return f" {piece}"

    def _split_ids(self, text: str) -> list[int]:
        return [token_id for token_id, _ in self._iterate_tokens(text)]

    def _split_with_offsets(self, text: str) -> tuple[list[int], list[int]]:
        tokens = list(self._iterate_tokens(text))
        return [token_id for token_id, _ in tokens], [end for _, end in tokens]

    def _iterate_tokens(self, text: str) -> Iterator[tuple[int, int]]:
        """Yield the id and end offset of each token of `text`."""
        if self._uncased and not self.marks_tokens:
            text = text.lower()
        for start, end in self._splitter.iterate_spans(text, unsplit_word=self.rules.newline):
            word = text[start:end]
            if self.marks_tokens and (marker := markup.get_case_marker(word)) in self._index:
                yield self._index[marker], start
            word = word.lower() if self._uncased else word
            if word not in self._index:
                word = word.replace(" ", SPACE)  # fastai 2 stores spaces as ▁.
            yield self._index.get(word, self._unknown), end
