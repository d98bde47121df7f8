"""Compile the options `regex` and `json_schema` for a vocabulary, with llguidance."""

import functools
import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from numpy.typing import NDArray

from playground.protocol.errors import BadRequest
from playground.sampling.json_schema.keywords import create_schema_error
from playground.sampling.json_schema.narrowing import MAX_OPTIONAL_PROPERTIES, NarrowedSchema
from playground.tokenization import markup
from playground.tokenization.detokenizer import decode_in_style
from playground.tokenization.style import IN_UPPER_WORD, PLAIN, Style
from playground.tokenization.tokenizer import Tokenizer

Bits = NDArray[np.uint8]  # A bitmask over token ids, in little-endian bit order.
# Each optional property of an object adds 4 items to a row of llguidance's Earley parser. A token's
# mask takes time quadratic in that count, on the engine's thread.
_LIMITS = LLParserLimits(
    max_items_in_row=4 * MAX_OPTIONAL_PROPERTIES + 100,
    step_max_items=200_000,
    max_lexer_states=100_000,
    verbose_errors=False,
)
_CASES = (markup.CAPITAL, markup.UPPER)
# Translates regex character classes to Python's semantics, from which llguidance's Rust syntax
# differs in a few characters.
_CLASSES = {
    r"\w": r"[\p{L}\p{N}_]",
    r"\W": r"[^\p{L}\p{N}_]",
    r"\D": r"\P{Nd}",
    r"\s": r"[\s\x1c-\x1f]",
    r"\S": r"[^\s\x1c-\x1f]",
}
_END = b"\xff<end>"  # llguidance treats a token with the prefix 0xFF as a special token.


class GrammarVocabulary:
    """Every byte string that a tokenizer's tokens can emit, as an llguidance vocabulary.

    The first entries of `tokens` are the tokenizer's tokens in the `PLAIN` style, with the same
    ids. `by_style` maps each id to the llguidance token that it emits in another style, such as
    after a case marker.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        vocab_size, self.markers = len(tokenizer.pieces), tokenizer.spellings.markers
        self.case_markers = [i for i, name in self.markers.items() if name in _CASES]
        cases = ("", *_CASES, IN_UPPER_WORD) if self.case_markers else ("",)
        # The mask size in bytes: one bit per logit, including the padding.
        self.mask_bytes = vocab_size // 256 * 32 + 32
        # Sentinel ids that llguidance never allows, for undecodable and for empty tokens.
        self.invalid_token, self.blank_token = vocab_size, 8 * self.mask_bytes
        self.tokens = [_filter_matchable_bytes(data) for data in decode_in_style(tokenizer, PLAIN)]
        self.tokens += [b""] * (self.blank_token + 1 - vocab_size)
        self.ids = {data: token for token, data in enumerate(self.tokens) if data}
        self.single_bytes = [self._intern_token(bytes([byte])) for byte in range(0xFF)]
        styles = [Style(skipped_prefix, case) for skipped_prefix in ("", " ") for case in cases]
        self.by_style = {
            style: np.array(list(map(self._intern_token, decode_in_style(tokenizer, style))))
            for style in styles
        }
        # For each style, the llguidance tokens that differ from those with no case marker.
        self.recased = {
            style: tokens[tokens != self.by_style[Style(style.skipped_prefix)]]
            for style, tokens in self.by_style.items()
        }
        self._first_bytes = np.array([(data or b"a")[0] for data in self.tokens[:vocab_size]])
        self.select_tokens_by_first_byte = functools.lru_cache(64)(
            self._select_tokens_by_first_byte
        )
        self.tokens.append(_END)
        self.eos_token_id, self.bos_token_id = len(self.tokens) - 1, None
        self.backend = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, data: bytes) -> list[int]:
        """Tokenize `data`. llguidance requires the vocabulary to be callable."""
        return [self.ids[data]] if data in self.ids else [self.single_bytes[byte] for byte in data]

    def pack_ids(self, ids: Iterable[Any]) -> Bits:
        flags = np.zeros(8 * self.mask_bytes, np.uint8)
        flags[np.fromiter(ids, int)] = 1
        return np.packbits(flags, bitorder="little")

    def _select_tokens_by_first_byte(self, first_bytes: bytes) -> Bits:
        return self.pack_ids(np.flatnonzero(np.isin(self._first_bytes, list(first_bytes))))

    def _intern_token(self, data: bytes | None) -> int:
        if not data or not _filter_matchable_bytes(data):
            return self.blank_token if data == b"" else self.invalid_token
        if data not in self.ids:
            self.ids[data] = len(self.tokens)
            self.tokens.append(data)
        return self.ids[data]


def _filter_matchable_bytes(data: bytes | None) -> bytes:
    """Return `data`, or b"" (which llguidance never allows) if it is None or holds 0xFF."""
    return data if data and 0xFF not in data else b""


_get_vocabulary = functools.lru_cache(8)(GrammarVocabulary)


class Grammar:
    """A compiled grammar. `option` is "regex" or "json_schema", and `source` is its value.

    For "tools", `source` is the body of Lark's start rule, followed by the other rules. It may
    embed the `rule` of another grammar, which is such a body too.
    """

    def __init__(self, tokenizer: Tokenizer, option: str, source: str) -> None:
        self.option, self.vocabulary = option, _get_vocabulary(tokenizer)
        schema = NarrowedSchema(json.loads(source)) if option == "json_schema" else None
        if schema:
            self.rule = f"%json {json.dumps(schema.schema)}"
        else:
            self.rule = _build_regex_rule(source) if option == "regex" else source
        # Without `no_forcing`, llguidance would allow only one tokenization of a literal.
        lark = f'%llguidance {{"no_forcing": true}}\nstart: {self.rule}'
        self._matcher = LLMatcher(self.vocabulary.backend, lark, log_level=0, limits=_LIMITS)
        self._matcher.compute_bitmask()
        if self._matcher.is_error():
            for path, error in schema.list_compile_errors() if schema else ():
                if (reason := _extract_reason(error)).split(":")[0] in self._matcher.get_error():
                    raise create_schema_error(path, reason)
            raise self.create_error(self._matcher)

    def create_matcher(self) -> LLMatcher:
        return self._matcher.deep_copy()

    def create_error(self, matcher: LLMatcher) -> BadRequest:
        return BadRequest.for_option(self.option, f"{_extract_reason(matcher.get_error())}.")


def _extract_reason(error: str) -> str:
    # llguidance's error quotes the whole grammar, so extract only the line with the cause.
    match = re.search(r"^error: (.*)", error, re.M) or re.match(r"(?:at \S+: )?(.*)", error)
    reason = re.sub(r'^invalid regex ".*" \(in regex\): ', "", match[1] if match else error)
    reason = "no text can match it" if reason.startswith("NoExtension") else reason
    reason = "it allows too many alternatives at once" if "Current row has" in reason else reason
    reason = reason.removeprefix("failed to compile JSON schema: ")
    return reason.partition("; consider")[0][:300].rstrip(".")  # Drop advice about Lark grammars.


compile_grammar = functools.lru_cache(32)(Grammar)


def _build_regex_rule(pattern: str) -> str:
    # llguidance would silently drop a trailing unescaped backslash.
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise BadRequest.for_option("regex", "it ends in a lone backslash.")
    pattern = re.sub(r"\\.", lambda escape: _CLASSES.get(escape[0], escape[0]), pattern)
    return f"/{regex_to_lark(pattern)}/"
