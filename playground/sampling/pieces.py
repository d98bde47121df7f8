"""Resolve the options `allow`, `bias` and `end` to token ids."""

import functools
import re
import unicodedata

import numpy as np
import re2
from numpy.typing import NDArray

from playground.protocol.errors import BadRequest
from playground.sampling import utf8
from playground.tokenization.spellings import SPACE
from playground.tokenization.tokenizer import Tokenizer

_PARTIAL_CHARACTER = "\ufffd"  # Represents an incomplete UTF-8 sequence in `Tokenizer.piece_names`.
# Matches a pattern that may distinguish one non-ASCII character from another.
_NON_ASCII_SYNTAX = re.compile(rf"[^\0-\x7f{SPACE}Ġ]|\\[pP]|\\x[89a-fA-F{{]|\\[23][0-7][0-7]")


def is_word(tokenizer: Tokenizer, key: str) -> bool:
    """Return whether the `bias` key `key` is a word or phrase, rather than a piece's name."""
    return key not in _index_names(tokenizer) and SPACE not in key


def find_piece_ids(tokenizer: Tokenizer, option: str, name: str) -> list[int]:
    """Return the ids of the piece `name` and of any equal byte piece, or raise BadRequest."""
    index = _index_names(tokenizer)
    if name in index:
        return index[name]
    spaced_name = SPACE + name.lstrip(" ")
    hint = f" Did you mean {spaced_name!r}?" if spaced_name in index else ""
    raise BadRequest.for_option(option, f"{name[:80]!r} is not a piece of the vocabulary.{hint}")


@functools.lru_cache(16)
def _index_names(tokenizer: Tokenizer) -> dict[str, list[int]]:
    index: dict[str, list[int]] = {}
    for token_id, name in enumerate(tokenizer.piece_names):
        if _PARTIAL_CHARACTER not in name:
            index.setdefault(name, []).append(token_id)
    for token_id, piece in enumerate(tokenizer.pieces):
        # Also index encoded pieces such as <0x31> and Ġthe. Skip other non-ASCII pieces: byte-level
        # BPE encodes bytes as letters such as é and ł, and such a key must mean the letter.
        is_name = piece.isascii() or re.search("[ĠĊ]", piece)
        if is_name and token_id not in index.get(piece, ()):
            index[piece] = [token_id]
    return index


def find_allowed_ids(
    tokenizer: Tokenizer, pattern: str, healed_prefix: str = ""
) -> NDArray[np.intp]:
    """Return the token ids that match `pattern`, the value of the option `allow`.

    A token that starts with `healed_prefix` is also allowed if its remaining text matches.
    """
    is_allowed = _match_vocabulary(tokenizer, pattern).copy()
    if healed_prefix:
        matcher, space = _compile_pattern(pattern), _get_space_symbol(tokenizer, pattern)
        for token_id in tokenizer.spellings.find_ids_with_prefix(healed_prefix):
            text = tokenizer.piece_names[token_id].replace(SPACE, space)[len(healed_prefix) :]
            if not (_PARTIAL_CHARACTER in text and _NON_ASCII_SYNTAX.search(pattern)):
                is_allowed[token_id] |= not text or bool(matcher.Match(text))
    return np.flatnonzero(is_allowed)


def _get_space_symbol(tokenizer: Tokenizer, pattern: str) -> str:
    """Return the space symbol of `pattern`: "Ġ" if written for byte-level BPE, or else `SPACE`."""
    return "Ġ" if "Ġ" in pattern and tokenizer.get_piece_id("Ġ") is not None else SPACE


# The cache fits a pattern per template slot, so that the engine's thread never has a cache miss.
@functools.lru_cache(256)
def _match_vocabulary(tokenizer: Tokenizer, pattern: str) -> NDArray[np.bool]:
    matcher, space = _compile_pattern(pattern), _get_space_symbol(tokenizer, pattern)
    names = [name.replace(SPACE, space) for name in tokenizer.piece_names]
    is_allowed = np.array([bool(matcher.Match(name)) for name in names])
    if _NON_ASCII_SYNTAX.search(pattern):  # A partial character cannot be matched by itself.
        is_allowed[[i for i in tokenizer.spellings.bytes if _PARTIAL_CHARACTER in names[i]]] = False
    if build_allow_automaton(tokenizer, pattern) is not None:
        is_allowed[list(utf8.get_high_byte_ids(tokenizer).values())] = True
    return is_allowed


@functools.lru_cache(8)
def build_allow_automaton(tokenizer: Tokenizer, pattern: str) -> utf8.Transitions | None:
    """Return a UTF-8 automaton whose byte tokens encode only characters that match `pattern`.

    Return None if `pattern` treats all non-ASCII characters alike, or matches none of them.
    """
    byte_ids = utf8.get_high_byte_ids(tokenizer)
    if not (_NON_ASCII_SYNTAX.search(pattern) and byte_ids):
        return None
    spellable = (data for data in _list_non_ascii_characters() if data[0] in byte_ids)
    characters = tuple(filter(_compile_pattern(pattern).Match, spellable))
    return utf8.build_character_automaton(tokenizer, characters) if characters else None


@functools.cache
def _list_non_ascii_characters() -> list[bytes]:
    """Encode the assigned characters of Unicode's first two planes, which include the emoji."""
    characters = map(chr, range(0x80, 0x20000))
    return [c.encode() for c in characters if unicodedata.category(c) not in ("Cn", "Co", "Cs")]


def _compile_pattern(pattern: str) -> re2.Set:
    """Compile with RE2, which matches any `pattern` in linear time."""
    settings = re2.Options()
    settings.log_errors, settings.never_capture, settings.max_mem = False, True, 1 << 20
    try:
        # Compiled separately, since `re2.Set` omits the cause of a syntax error.
        re2.compile(pattern, settings)
        matcher = re2.Set.SearchSet(settings)
        matcher.Add(pattern)
        matcher.Compile()
    except re2.error as error:
        reason = error.args[0].decode(errors="replace") if type(error.args[0]) is bytes else error
        raise BadRequest.for_option("allow", f"{reason}.") from None
    return matcher
