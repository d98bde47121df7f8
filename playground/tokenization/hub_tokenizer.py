"""Adapts a tokenizer of Hugging Face's `tokenizers` library to the `Tokenizer` contract."""

import copy
import itertools
import json
import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import Any

lazy from tokenizers import AddedToken

from playground.protocol.errors import BadModel
from playground.tokenization import edits, normalization
from playground.tokenization.chat import ChatTemplate
from playground.tokenization.reply_parser import REPLY_TAGS
from playground.tokenization.spellings import SPACE, Spellings
from playground.tokenization.tokenizer import Prompt, Tokenizer

# Byte-level BPE encodes a printable byte as itself, and the others as code points from U+0100.
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHER_BYTES = sorted({*range(256)} - {*_PRINTABLE_BYTES})
_LATIN_1_TABLE = dict.fromkeys(_OTHER_BYTES, ord("?")) | dict(enumerate(_OTHER_BYTES, 256))
# An added token such as <think> or [INST] is a control token even if it is not marked special.
_CONTROL_TOKEN = re.compile(r"<\S+>|\[\S+\]")
_ALIAS_NONCE = secrets.token_hex(8)


class TableTokenizer(Tokenizer):
    """A tokenizer defined by `token_bytes`. A special token has empty bytes."""

    def __init__(self, pieces: list[str], token_bytes: list[bytes], end_ids: Iterable[int]) -> None:
        super().__init__(pieces)
        self.end_ids = frozenset(end_ids)
        self.spellings = Spellings.from_bytes(token_bytes)
        self.suppressed_ids = (
            frozenset(i for i, data in enumerate(token_bytes) if not data) - self.end_ids
        )
        self.line_break_ids = frozenset(
            i for i, data in enumerate(token_bytes) if b"\n" in data and data.isspace()
        )
        self.start_ids = []

    def _get_definition(self) -> object:
        return self.spellings, sorted(self.end_ids)

    def _get_encoded_pieces(self) -> dict[int, bytes]:
        return {i: data for i, data in enumerate(self.spellings.token_bytes) if data}


class HubTokenizer(TableTokenizer):
    """Encodes special token names, and control token names in chat messages, as plain text.

    The backend never matches a special token's name, so control tokens are passed to it as aliases.
    """

    _is_verbatim = False

    def __init__(
        self,
        backend: Any,
        end_ids: list[int],
        empty_prompt_id: int,
        is_seq2seq: bool,
        chat_template: ChatTemplate | None,
        vocab_size: int | None = None,
    ) -> None:
        """`vocab_size` is the size of the network's vocabulary, if another tokenizer defines it."""
        decoder = str(backend.decoder)
        if not re.search("ByteLevel|Metaspace|ByteFallback", decoder):
            raise BadModel("Only byte-level BPE and SentencePiece tokenizers are supported.")
        added = backend.get_added_tokens_decoder()
        pieces = [
            backend.id_to_token(i) or "" for i in range(max(backend.get_vocab().values()) + 1)
        ]
        token_bytes = [
            _decode_piece(piece, added.get(token_id), "ByteLevel" in decoder)
            for token_id, piece in enumerate(pieces)
        ]
        template_source = chat_template.source if chat_template else ""
        for token_id in added.keys() - end_ids:
            # A reply tag gets its text even if it is special, so that it is sampled and parsed.
            if (tag := pieces[token_id]) in REPLY_TAGS and tag in template_source:
                token_bytes[token_id] = tag.encode()
        for token_id in range(vocab_size or len(pieces), len(pieces)):
            # A padding token that was added for training is never encoded, and can be dropped.
            is_in_template = chat_template and pieces[token_id] in template_source
            if token_bytes[token_id] or token_id in end_ids or is_in_template:
                raise BadModel(f"The base model has no embedding for {pieces[token_id]!r}.")
        if len(pieces) < (vocab_size or 0):
            raise BadModel(
                f"The tokenizer has {len(pieces):,} of the base's {vocab_size:,} tokens."
            )
        super().__init__(pieces[:vocab_size], token_bytes[:vocab_size], end_ids)
        self._backend, self._fallback_id, self._is_seq2seq = (backend, empty_prompt_id, is_seq2seq)
        self.chat_template = chat_template
        self._protect_control_tokens({i: added[i] for i in added if i < len(self.pieces)})
        backend.no_truncation()
        backend.no_padding()
        probe = backend.encode("a")
        self.start_ids = probe.ids[: probe.special_tokens_mask.index(0)]
        self.keeps_spaces = self.encode("a ") != self.encode("a")

    def _protect_control_tokens(self, added: dict[int, Any]) -> None:
        backend = self._backend
        backend.encode_special_tokens = True
        control = {
            token_id: token
            for token_id, token in added.items()
            if token.special or (self.chat_template and _CONTROL_TOKEN.fullmatch(token.content))
        }
        if unmarked := [token.content for token in control.values() if not token.special]:
            backend.add_special_tokens(unmarked)
            # The model generates `unmarked` tokens as text, so a prompt must re-encode them as ids.
            self._rules = [*self._rules, _make_alias_rule(unmarked)]
        _mask_unigram_pieces(backend, set(control))
        self.control_tokens = [token.content for token in control.values()]
        self._ids_by_alias_id = _add_aliases(backend, control)

    @cached_property
    def verbatim(self) -> Tokenizer:
        variant = copy.copy(self)
        variant._is_verbatim = True
        variant._rules = [normalization.SURROGATE_RULE, _make_alias_rule(self.control_tokens)]
        return variant

    def encode_chat(self, parts: list[str]) -> list[int]:
        aliased = (
            _make_alias(part) if index % 2 else normalization.normalize(part)
            for index, part in enumerate(parts)
        )
        return self._split_ids("".join(aliased))

    def _split_ids(self, text: str) -> list[int]:
        # The batch method releases the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=False)
        return self._resolve_aliases(encoding.ids)

    def _split_with_offsets(self, text: str) -> tuple[list[int], list[int]]:
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        ends = itertools.accumulate((end for _, end in encoding.offsets), max)
        return self._resolve_aliases(encoding.ids), list(ends)

    def _resolve_aliases(self, ids: list[int]) -> list[int]:
        return [self._ids_by_alias_id.get(token_id, token_id) for token_id in ids]

    def encode_prompt(self, text: str, heal: bool) -> Prompt:
        if self._is_seq2seq:  # The end token terminates the encoder's input.
            return Prompt([*self.encode(text), min(self.end_ids)], " ")
        if self._is_verbatim and normalization.strip_trailing_spaces(text) != text.rstrip(" "):
            # Healing would replace the last characters, such as a no-break space.
            return Prompt(self.encode(text) or [self._fallback_id])
        return super().encode_prompt(text, heal)

    def _get_definition(self) -> object:
        settings = sorted(self.end_ids), self._fallback_id, self._is_seq2seq
        return self._backend.to_str(), settings, self.chat_template


def _decode_piece(piece: str, added_token: Any, is_byte_level: bool) -> bytes:
    """Return the bytes that `piece` decodes to, which for a special token are none."""
    if added_token is not None:
        return b"" if added_token.special else piece.replace(SPACE, " ").encode()
    if is_byte_level:
        return piece.translate(_LATIN_1_TABLE).encode("latin-1", "replace")
    if re.fullmatch("<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace(SPACE, " ").encode()


def _make_alias(name: str) -> str:
    """Return an alias for the token `name`, which a user's text cannot contain.

    Normalized text has no CR. Verbatim text may have one, but not `_ALIAS_NONCE`.
    """
    return f"\r{_ALIAS_NONCE}{name.encode().hex()}\r"


def _make_alias_rule(names: Iterable[str]) -> edits.Rule:
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return edits.make_regex_rule(pattern or "(?!)", _make_alias)


def _add_aliases(backend: Any, control_tokens: dict[int, Any]) -> dict[int, int]:
    """Add an alias for each token to `backend`, and return the token ids by alias id."""
    aliases = {
        AddedToken(
            _make_alias(token.content), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
        ): token_id
        for token_id, token in control_tokens.items()
    }
    backend.add_tokens(list(aliases))
    return {backend.token_to_id(alias.content): token_id for alias, token_id in aliases.items()}


def _mask_unigram_pieces(backend: Any, control_tokens: set[int]) -> None:
    """Stop a unigram model, such as T5's, from matching control tokens as ordinary pieces.

    Each control piece gets a CR prefix, which normalized text never contains.
    """
    if type(backend.model).__name__ == "Unigram":
        model = json.loads(backend.to_str())["model"]
        scored_pieces = [
            ("\r" + piece if token_id in control_tokens else piece, score)
            for token_id, (piece, score) in enumerate(model["vocab"])
        ]
        backend.model = type(backend.model)(scored_pieces, model["unk_id"], model["byte_fallback"])
