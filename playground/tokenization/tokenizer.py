"""The contract of a tokenizer, independent of the library that implements it."""

import hashlib
from collections.abc import Collection, Sequence
from functools import cached_property

import msgspec

from playground.tokenization import edits, markup, normalization
from playground.tokenization.chat import ChatTemplate
from playground.tokenization.spellings import SPACE, Spellings


class Prompt(msgspec.Struct, frozen=True):
    """A prompt's ids, and the detokenizer's initial state for its continuation."""

    ids: list[int]
    healed_prefix: str = ""  # Text already in the prompt, which the next token may repeat.
    allowed_ids: list[int] | None = None  # When healing, the ids that begin with `healed_prefix`.
    is_upper_case: bool = False  # The prompt ends inside a word marked as upper case.
    paragraph: str = ""  # The last paragraph, for detokenizers that match quotation marks.


class Tokenizer:
    """Encodes text as a model's token ids, and holds the text of each id.

    Two tokenizers are equal if they encode and decode identically. Tokenizers with equal `pieces`
    have the same `vocabulary_hash`.
    """

    spellings: Spellings
    end_ids: frozenset[int]  # EOS tokens.
    suppressed_ids: frozenset[int]  # Ids that are never sampled: padding, unknown and control.
    line_break_ids: frozenset[int]
    newline_id: int | None = None  # A piece such as ▁br, which encodes a line break.
    keeps_spaces = True  # False if runs of whitespace collapse to one space.
    has_bare_markers = False  # True if a space token precedes each of fastai's markers.
    prefers_fim = True  # False if its fill-in-the-middle tokens are probably untrained.
    chat_template: ChatTemplate | None = None
    control_tokens: Collection[str] = ()  # Names of tokens that only a chat template may emit.
    _rules: Sequence[edits.Rule] = normalization.RULES  # Text rewrites before tokenizing.
    start_ids: list[int]  # The BOS ids, which precede every text.
    _fallback_id = 0  # Encodes an empty prompt if `start_ids` is empty.

    def __init__(self, pieces: list[str]) -> None:
        self.pieces = pieces
        self.vocabulary_hash = hashlib.sha256(msgspec.json.encode(pieces)).hexdigest()[:12]
        self._index = {piece: token_id for token_id, piece in enumerate(pieces)}

    def encode(self, text: str) -> list[int]:
        """Return `start_ids` followed by the ids of `text`."""
        return self.start_ids + self._split_ids(edits.apply_rules(text, self._rules))

    @cached_property
    def verbatim(self) -> Tokenizer:
        """A Hub tokenizer's variant that matches special tokens and does not normalize the text.

        Use it only to encode: it is equal to `self`, so it must not become a cache's key.
        """
        return self

    def is_chat_prompt(self, ids: Sequence[int]) -> bool:
        """Return whether `ids` have a special token besides `start_ids`, as a rendered chat has."""
        special_ids = self.suppressed_ids | self.end_ids
        return bool(self.chat_template) and not special_ids.isdisjoint(ids[len(self.start_ids) :])

    def encode_chat(self, parts: list[str]) -> list[int]:
        """Return the ids of the `parts` that `ChatTemplate.render` returned."""
        raise NotImplementedError

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Return `encode`'s ids, and the span of `text` for each. A marker's span is empty."""
        rewritten, edit_history = text, []
        for rule in self._rules:
            edit_history.append(list(rule(rewritten)))
            rewritten = edits.apply_edits(rewritten, edit_history[-1])
        ids, ends = self._split_with_offsets(rewritten)
        for rule_edits in filter(None, reversed(edit_history)):
            ends = list(edits.map_to_source_offsets(ends, rule_edits))

        spans, start = [(0, 0)] * len(self.start_ids), 0
        for token_id, end in zip(ids, ends, strict=True):
            if token_id in self.spellings.markers and text[start:end].isspace():
                end = start  # The space belongs to the word after the marker.
            spans.append((start, end))
            start = end
        return self.start_ids + ids, spans

    def _split_ids(self, text: str) -> list[int]:
        """Return the ids of `text`, to which `_rules` have been applied."""
        raise NotImplementedError

    def _split_with_offsets(self, text: str) -> tuple[list[int], list[int]]:
        """Return `_split_ids`'s ids, and the end offset of each in `text`."""
        raise NotImplementedError

    def _get_definition(self) -> object:
        """Return everything besides `pieces` that determines encoding and decoding."""
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and (self is other or self._digest == other._digest)

    def __hash__(self) -> int:
        return hash(self.vocabulary_hash)

    @cached_property
    def _digest(self) -> bytes:
        definition = msgspec.msgpack.encode((self.pieces, self._get_definition()))
        return hashlib.sha256(definition).digest()

    def get_piece_id(self, piece: str) -> int | None:
        return self._index.get(piece)

    def encode_prompt(self, text: str, heal: bool) -> Prompt:
        """Encode `text` for continuation. With `heal`, the last token is sampled again."""
        # A trailing space belongs to the next token, so it is not encoded separately.
        context = normalization.strip_trailing_spaces(text, keep_indent=heal)
        ids = self.encode(context)
        texts = self.spellings.texts
        if heal and ids and texts[ids[-1]].endswith("\n\n"):
            # GPT-2 merges two newlines only if a third follows, which the model would add.
            *context_ids, word_id = self.encode(context + "a")
            ids = context_ids if texts[word_id] == "a" else ids
        last_id = ids[-1] if len(ids) > len(self.start_ids) else None
        has_trailing_space = normalization.ends_in_space(text) or (
            context[-1:].isspace() and not self.keeps_spaces
        )
        if last_id is None or has_trailing_space or last_id == self.newline_id:
            after_word = heal and last_id is not None and last_id != self.newline_id
            return Prompt(
                ids or [self._fallback_id], " ", (after_word and self.word_start_ids) or None
            )

        upper = self._ends_in_upper_case(ids)
        is_text = texts[last_id] and last_id not in self.spellings.bytes
        if not heal or not is_text or last_id in self.suppressed_ids or last_id in self.end_ids:
            return Prompt(ids, is_upper_case=upper)
        allowed = self._remove_suppressed_ids(self.spellings.find_ids_with_prefix(texts[last_id]))
        return Prompt(ids[:-1] or [self._fallback_id], texts[last_id], allowed, upper)

    @cached_property
    def adds_space(self) -> bool:
        """Whether `encode` prepends a space to the first word of a text."""
        return "".join(self.spellings.texts[i] for i in self.encode("a")).startswith(" ")

    @cached_property
    def plain_texts(self) -> list[str | None]:
        """The text of each id, or None if it changes how the next token is decoded."""
        texts: list[str | None] = [text or None for text in self.spellings.texts]
        if self.newline_id is not None:
            texts[self.newline_id] = None
        return texts

    @cached_property
    def piece_names(self) -> list[str]:
        """The piece names that options use: bytes are decoded, and a space is ▁."""
        names = list(self.pieces)
        for token_id, data in self._get_encoded_pieces().items():
            names[token_id] = data.decode(errors="replace").replace(" ", SPACE)
        return names

    def _get_encoded_pieces(self) -> dict[int, bytes]:
        """Return the bytes of each piece that is stored escaped, such as <0x31> or Ã©."""
        return self.spellings.bytes

    @cached_property
    def word_start_ids(self) -> list[int]:
        starts = [i for i, piece in enumerate(self.pieces) if piece.startswith((SPACE, "Ġ"))]
        return self._remove_suppressed_ids(starts)

    def _remove_suppressed_ids(self, ids: list[int]) -> list[int]:
        return [token_id for token_id in ids if token_id not in self.suppressed_ids]

    def _ends_in_upper_case(self, ids: list[int]) -> bool:
        for index in range(len(ids) - 1, 0, -1):
            if self.pieces[ids[index]].startswith(SPACE) or not self.spellings.markers:
                return self.spellings.markers.get(ids[index - 1]) == markup.UPPER
        return False
