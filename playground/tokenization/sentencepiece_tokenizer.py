"""A SentencePiece tokenizer, with fastai's text rules and those in the manifest."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property

from sentencepiece import SentencePieceProcessor

from playground.protocol.errors import BadModel
from playground.tokenization import edits, markup, normalization
from playground.tokenization.native_tokenizer import NativeTokenizer, TextRules
from playground.tokenization.spellings import SPACE, UNKNOWN_TEXT, Spellings
from playground.tokenization.tokenizer import Prompt

# A noncharacter with the same UTF-8 length as SPACE; see _restore_space_signs.
_PLACEHOLDER = "\ufdd0"


def load_processor(model: bytes) -> SentencePieceProcessor:
    processor = SentencePieceProcessor()
    try:
        processor.load_from_serialized_proto(model)
        list_pieces(processor)  # Raises for a piece that is not UTF-8, which loading does not.
    except (RuntimeError, ValueError) as error:
        raise BadModel("The tokenizer is cut off, or is not a SentencePiece .model.") from error
    return processor


def list_pieces(processor: SentencePieceProcessor) -> list[str]:
    return list(processor.id_to_piece(list(range(len(processor)))))


def _make_piece_encodable(piece: str | None, model: bytes) -> bytes:
    """Change `piece` from a control piece, which is never encoded, to a user-defined one."""
    if not piece:
        return model
    # In protobuf's encoding: the piece, its score of 0, and the tag of its type.
    start = b"\n" + bytes([len(piece.encode()) % 256]) + piece.encode() + b"\x15\0\0\0\0\x18"
    control, user_defined = b"\x03", b"\x04"
    return model.replace(start + control, start + user_defined, 1)


class SentencePieceTokenizer(NativeTokenizer):
    """Wraps the serialized `model`. `pieces` overrides its id order with the network's."""

    _rules: list[edits.Rule]

    def __init__(
        self,
        model: bytes,
        pieces: Sequence[str] | None = None,
        rules: TextRules = TextRules(),  # noqa: B008 (it is frozen)
    ) -> None:
        self.model, self.rules = model, rules
        self._processor = load_processor(_make_piece_encodable(rules.newline, model))
        model_pieces = list_pieces(self._processor)
        super().__init__(model_pieces if pieces is None else list(pieces))
        self.is_reordered = self.pieces != model_pieces
        self.keeps_spaces = self._processor.normalize("a ") != self._processor.normalize("a")
        self._has_space_suffix = self._processor.normalize("a").endswith(SPACE)

        markers = self._find_markers()
        # If the marker pieces have no leading space, a space token precedes each.
        self.has_bare_markers = any(
            model_pieces[token_id][0] != SPACE for token_id in markers.values()
        )
        unknown, ends, padding_ids = self._find_special_ids(has_markers=bool(markers))
        self.spellings = self._build_spellings(markers, unknown, ends | padding_ids)
        self._unknown = self._index.get(markup.UNKNOWN, min(unknown, default=0))
        # Pieces such as [UNK] or <0x0A> have no score, and are excluded from case detection.
        scores = self._processor.get_score(list(range(len(model_pieces))))
        names = {
            p for p, score in zip(model_pieces, scores, strict=True) if len(p) > 1 and not score
        }
        self._cased_piece_pattern = self._compile_cased_piece_pattern(names)
        letters = "".join(piece for piece in model_pieces if piece not in names and piece[0] != "<")
        self._uncased = markup.CAPITAL in markers or letters == letters.lower()

        # A fastai model must get fastai's normalization only, or SentencePiece's own.
        plain, unnormalized = map(self._processor.normalize, ("a \u00e9", "a\u00a0e\u0301"))
        has_normalizer = bool(markers) or plain == unnormalized
        self._rules = [*(normalization.BASIC_RULES if has_normalizer else normalization.RULES)]
        self._rules += self._configure_newline()
        self._rules += markup.build_fastai_rules(markers)
        # İ is the only letter whose lowercase form is longer, which would shift offsets.
        if self._uncased:
            self._rules.append(edits.make_regex_rule("İ", str.lower))
        self._set_special_ids(markers, ends, unknown | padding_ids)

    def encode_prompt(self, text: str, heal: bool) -> Prompt:
        if not self._has_space_suffix or not text.strip():
            return super().encode_prompt(text, heal)
        # With treat_whitespace_as_suffix, SentencePiece ends every text with a space.
        ids, texts = self.encode(text), self.spellings.texts
        if normalization.ends_in_space(text) or len(ids) == len(self.start_ids):
            return Prompt(ids or [self._fallback_id], " ")
        if text[-1].isspace() and self.newline_id is None and not self.keeps_spaces:
            return Prompt(ids, " ")
        # `text` has no trailing space, so its last piece is resampled.
        if texts[ids[-1]] == " ":
            ids.pop()
        stem = texts[ids[-1]].removesuffix(" ") if ids else ""
        allowed = self._remove_suppressed_ids(self.spellings.find_ids_with_prefix(stem))
        allowed = [i for i in allowed if heal or texts[i] == stem + " "]
        if not stem.strip() or not allowed:
            return Prompt(ids or [self._fallback_id])
        return Prompt(ids[:-1] or [self._fallback_id], stem, allowed)

    def _split_with_offsets(self, text: str) -> tuple[list[int], list[int]]:
        encoding = self._processor.encode_as_offset_mapping(self._preprocess_text(text))
        ids = self._split_ids(text) if self.is_reordered or SPACE in text else encoding["ids"]
        return ids, [end for _, end in encoding["offsets"]]

    def _find_special_ids(self, has_markers: bool) -> tuple[set[int], set[int], set[int]]:
        """Return the unknown ids, the EOS ids, and the padding and control ids."""
        processor = self._processor

        def map_to_network_ids(*processor_ids: int) -> set[int]:
            pieces = [processor.id_to_piece(i) for i in processor_ids if i >= 0]
            return {self._index[piece] for piece in pieces if piece in self._index}

        unknown = map_to_network_ids(processor.unk_id()) | self._find_named_ids(markup.UNKNOWN)
        ends = map_to_network_ids(processor.eos_id()) | self._find_named_ids(markup.START)
        if has_markers:
            ends |= self._find_named_ids(markup.END)
        is_control = processor.is_control(list(range(len(processor))))
        padding_ids = map_to_network_ids(*(i for i, control in enumerate(is_control) if control))
        return unknown, ends, padding_ids | self._find_padding_ids()

    def _build_spellings(
        self, markers: Collection[str], unknown: set[int], empty_ids: set[int]
    ) -> Spellings:
        single_bytes = {
            self._index[piece]: bytes([value])
            for value in range(256)
            if (piece := f"<0x{value:02X}>") in self._index
        }
        marker_ids = {
            token_id: marker for marker in markers for token_id in self._find_named_ids(marker)
        }
        fields = self._find_named_ids(markup.FIELD) if markers else set()
        texts = [piece.replace(SPACE, " ") for piece in self.pieces]
        for token_id in (*marker_ids, *empty_ids, *fields):
            texts[token_id] = ""
        for token_id, byte in single_bytes.items():
            texts[token_id] = byte.decode(errors="ignore")
        for token_id in unknown:
            texts[token_id] = UNKNOWN_TEXT
        return Spellings(texts, single_bytes, marker_ids)

    def _find_markers(self) -> dict[str, int]:
        """Return the SentencePiece id of each fastai marker that is a single piece."""
        return {
            marker: token_id
            for marker in markup.MARKERS
            for piece in (marker, SPACE + marker)
            if (token_id := self._processor.piece_to_id(piece)) != self._processor.unk_id()
        }

    def _compile_cased_piece_pattern(self, names: Collection[str]) -> re.Pattern[str]:
        """Return a pattern for the user-defined pieces that lower-casing would break, as <NL>."""
        processor, patterns = self._processor, []
        for name in sorted(names, key=len, reverse=True):
            text = name.strip(SPACE)
            if text != text.lower() and name in processor.encode_as_pieces(text):
                patterns.append(re.escape(text))
        return re.compile(f"({'|'.join(patterns) or '(?!)'})")

    def _preprocess_text(self, text: str) -> str:
        if self._uncased:
            parts = self._cased_piece_pattern.split(text)
            text = "".join(part if i % 2 else part.lower() for i, part in enumerate(parts))
        return text.replace(SPACE, _PLACEHOLDER) if self._has_byte_fallback else text

    @cached_property
    def _has_byte_fallback(self) -> bool:
        return self.keeps_spaces and len(self.spellings.bytes) == 256

    def _split_ids(self, text: str) -> list[int]:
        ids: list[int]
        # Map pieces to ids as fastai does, since its vocabulary may lack some pieces.
        if self.is_reordered:
            pieces = self._processor.encode_as_pieces(self._preprocess_text(text))
            ids = [self._index.get(piece, self._unknown) for piece in pieces]
        else:
            ids = self._processor.encode_as_ids(self._preprocess_text(text))
        if self._has_byte_fallback and SPACE in text:
            self._restore_space_signs(text, ids)
        return ids

    def _restore_space_signs(self, text: str, ids: list[int]) -> None:
        """Replace the placeholder's bytes in `ids` with those of each literal ▁ in `text`."""
        placeholder_ids, sign_ids = (
            [self._index[f"<0x{byte:02X}>"] for byte in character.encode()]
            for character in (_PLACEHOLDER, SPACE)
        )
        indexes = [i for i, first in enumerate(ids) if first == placeholder_ids[0]]
        indexes = [i for i in indexes if ids[i : i + 3] == placeholder_ids]
        characters = re.findall(f"[{SPACE}{_PLACEHOLDER}]", text)
        for index, character in zip(indexes, characters, strict=False):
            if character == SPACE:
                ids[index : index + 3] = sign_ids
