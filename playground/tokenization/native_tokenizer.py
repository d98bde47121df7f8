"""The base of a model directory's tokenizers: text rules and special tokens."""

from collections.abc import Collection

import msgspec
from msgspec import UNSET, UnsetType

from playground.protocol.errors import BadModel
from playground.tokenization import edits, markup
from playground.tokenization.spellings import SPACE
from playground.tokenization.tokenizer import Tokenizer


class TextRules(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Conventions of the text that a model was trained on."""

    start: str | None = None  # The text or piece that precedes every document.
    newline: str | None = None  # The piece that encodes a line break.
    end: str | None = None  # The piece that ends a document.
    language: str | UnsetType = UNSET  # spaCy's language code, for a word vocabulary.


class NativeTokenizer(Tokenizer):
    """Fully determined by `model`, `pieces` and `rules`."""

    model = b""  # The serialized SentencePiece model, if any.
    rules: TextRules
    is_reordered = True  # False if `model` lists the pieces in the network's id order.

    def _get_definition(self) -> object:
        return self.model, self.rules

    def _find_named_ids(self, *names: str) -> set[int]:
        """Return the ids of the pieces `names`, with or without a leading space."""
        pieces = [prefix + name for name in names for prefix in ("", SPACE)]
        return {self._index[piece] for piece in pieces if piece in self._index}

    def _find_padding_ids(self) -> set[int]:
        # xxfake is the one piece that occurs more than once.
        fake_ids = {i for i, piece in enumerate(self.pieces) if piece == markup.PADDING_MARKERS[1]}
        return fake_ids | self._find_named_ids(*markup.PADDING_MARKERS)

    def _get_rule_id(self, flag: str, piece: str | None) -> int | None:
        if piece and piece not in self._index:
            hint = f" Did you mean {SPACE + piece!r}?" if SPACE + piece in self._index else ""
            raise BadModel(f"{flag} {piece!r} is not a piece of this model's vocabulary.{hint}")
        return self._index[piece] if piece else None

    def _configure_newline(self) -> list[edits.Rule]:
        """Decode the --newline piece as a line break, and return the rules that encode one."""
        self.newline_id = self._get_rule_id("--newline", self.rules.newline)
        if self.newline_id is None:
            return []
        newline_text = self._convert_piece_to_text(self.pieces[self.newline_id])
        self.spellings.texts[self.newline_id] = "\n"
        rules = [edits.make_regex_rule("\n", newline_text)]
        # The piece is a word, so a space must separate it from the next.
        if newline_text.startswith(" "):
            rules.insert(0, edits.make_regex_rule(r"(?<=\n)(?=\S)", " "))
        return rules

    def _convert_piece_to_text(self, piece: str) -> str:
        return piece.replace(SPACE, " ")

    def _set_special_ids(
        self, markers: Collection[str], end_ids: set[int], unused_ids: set[int]
    ) -> None:
        """Set the BOS, EOS, line-break and suppressed ids. Requires `_split_ids` to work."""
        self.start_ids = self._encode_start(markup.START if markup.START in markers else "")
        end = self._get_rule_id("--end", self.rules.end)
        self.end_ids = frozenset(end_ids if end is None else end_ids | {end})
        self.line_break_ids = frozenset(
            [i for i, text in enumerate(self.spellings.texts) if "\n" in text and text.isspace()]
            + [i for i, byte in self.spellings.bytes.items() if byte in b"\r\n"]
        )
        # A start marker of several tokens consists of ordinary pieces, which stay enabled.
        start = set(self.start_ids if len(self.start_ids) == 1 else ()) - self.line_break_ids
        self.suppressed_ids = frozenset(unused_ids | start) - self.end_ids

    def _encode_start(self, default: str) -> list[int]:
        start = default if self.rules.start is None else self.rules.start
        # An alphanumeric `start` is encoded as text; a piece such as <s> or ▁br is looked up
        # verbatim.
        if start in self._index and not start.isalnum():
            return [self._index[start]]
        return self._split_ids(start)
