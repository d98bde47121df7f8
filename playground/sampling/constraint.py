"""Constrain one sample to a grammar: compute the token mask, and detect the end of the text."""

import codecs
import copy
import string
from collections.abc import Collection
from typing import Self

import numpy as np

from playground.sampling.grammar import Bits, Grammar
from playground.tokenization.detokenizer import IncrementalDetokenizer

# In an accepting state, an invalid token that starts with one of these bytes ends the text.
_SEPARATORS = np.frombuffer((" \n" + string.punctuation).encode(), np.uint8)
# The order in which `take_forced_text` tries bytes when no token is valid. Closing JSON delimiters
# come first, so that the output terminates.
_FORCED_BYTE_ORDER = [*b']}"', *range(0x20, 0xFF), *range(0x20)]


class Constraint:
    """Tracks one sample's grammar state, with its own detokenizer, which runs ahead of the output.

    Unless `is_blocked`, `mask` has a set bit for each token that is valid next.
    """

    def __init__(
        self, grammar: Grammar, decoder: IncrementalDetokenizer, end_ids: Collection[int]
    ) -> None:
        """Tokens in `end_ids` end the text in an accepting state, and are ordinary otherwise."""
        self.grammar, self._vocabulary = grammar, grammar.vocabulary
        self._matcher, self._decoder = grammar.create_matcher(), decoder.create_continuation()
        self._end_ids, self._end_bits = end_ids, self._vocabulary.pack_ids(end_ids)
        self._bits = np.zeros(-(-len(self._vocabulary.tokens) // 32) * 4, np.uint8)
        self._buffer = self._bits.ctypes.data, self._bits.nbytes
        self._plain_bits = self._valid_bits = self._bits[: self._vocabulary.mask_bytes]
        self._separators = np.array(self._vocabulary.single_bytes)[_SEPARATORS]
        self._may_end = self._after_blank = self._after_insert = False
        self.mask = np.zeros_like(self._plain_bits)
        self.is_complete = False
        self.has_overrun = False  # True if the last token ended the text and is excluded from it.
        # True if the text is complete, the matcher failed, or `take_forced_text` must be called.
        self.is_blocked = False
        self._update_mask()
        # Word tokens have a leading space. If the grammar forbids one, block so that
        # `take_forced_text` strips it from the first token.
        self.is_blocked |= (
            not self._allows_byte(ord(" ")) and not decoder.get_style().skipped_prefix
        )

    def fork(self) -> Self:
        other = copy.copy(self)
        other._matcher, other._decoder = self._matcher.deep_copy(), self._decoder.fork()
        other._bits, other._valid_bits = self._bits.copy(), self._valid_bits.copy()
        other._buffer = other._bits.ctypes.data, other._bits.nbytes
        other._plain_bits, other.mask = other._bits[: len(self._plain_bits)], self.mask.copy()
        return other

    def is_complete_at(self, length: int) -> bool:
        """Return whether the text is complete and has `length` characters."""
        return self.is_complete and length == self._decoder.length

    def accept_token(self, token_id: int) -> None:
        """Advance by the sampled `token_id`. `take_forced_text` raises any resulting error."""
        if self._may_end and (
            token_id in self._end_ids or not _test_bit(self._valid_bits, token_id)
        ):
            self.is_complete = self.has_overrun = self.is_blocked = True
            return
        decoder = self._decoder
        partial_length = len(decoder.partial)
        data = (decoder.push(token_id).encode() + decoder.partial)[partial_length:]
        self._after_blank = not data and token_id not in self._vocabulary.markers
        self._after_insert = False
        self._matcher.consume_tokens(self._vocabulary(data))
        self._update_mask()

    def take_forced_text(self) -> str:
        """Return the text to insert when the constraint is blocked and not complete.

        The first call returns "", which strips the next token's leading space. Each consecutive
        call returns one character.
        """
        if self._matcher.is_error():
            raise self.grammar.create_error(self._matcher)
        text, utf8_decoder = "", codecs.getincrementaldecoder("utf-8")()
        while self._after_insert and not text:
            byte = next(filter(self._allows_byte, _FORCED_BYTE_ORDER))
            self._matcher.consume_token(self._vocabulary.single_bytes[byte])
            self._matcher.unsafe_compute_mask_ptr(*self._buffer)
            text = utf8_decoder.decode(bytes([byte]))
        self._decoder.insert(text)
        self._after_insert = True
        self._update_mask()
        return text

    def _allows_byte(self, byte: int) -> bool:
        return _test_bit(self._bits, self._vocabulary.single_bytes[byte])

    def _update_mask(self) -> None:
        matcher, decoder = self._matcher, self._decoder
        matcher.unsafe_compute_mask_ptr(*self._buffer)
        if matcher.is_stopped():
            self.is_complete, self.is_blocked = not matcher.is_error(), True
            return
        is_plain = decoder.is_plain and not self._vocabulary.case_markers
        self.mask[:] = self._valid_bits = (
            self._plain_bits if is_plain else self._compute_styled_mask()
        )
        is_accepting = matcher.is_accepting()
        self.is_blocked = not np.count_nonzero(self._valid_bits)
        self.is_complete = self.is_blocked and is_accepting
        self._may_end = is_accepting and decoder.length > 0
        if self._may_end:
            separator_bits = self._bits[self._separators >> 3] >> (self._separators & 7) & 1
            self.mask |= self._vocabulary.select_tokens_by_first_byte(
                _SEPARATORS[separator_bits == 0].tobytes()
            )
            self.mask |= self._end_bits

    def _compute_styled_mask(self) -> Bits:
        """Compute the mask when the detokenizer changes a token's case, space or healed prefix."""
        vocabulary, decoder, style = self._vocabulary, self._decoder, self._decoder.get_style()
        allowed = np.unpackbits(self._bits, bitorder="little")
        is_valid_token = np.zeros(8 * vocabulary.mask_bytes, np.uint8)
        healing_ids = decoder.allowed_ids
        if style in vocabulary.by_style:
            styled_tokens = vocabulary.by_style[style]
            # A token that decodes to "" is valid only if a valid token can follow it.
            has_continuation = healing_ids is not None or allowed[styled_tokens].any()
            allowed[vocabulary.blank_token] = has_continuation and not self._after_blank
            is_valid_token[: len(styled_tokens)] = allowed[styled_tokens]
            for token_id in () if style.case else vocabulary.case_markers:
                marked_decoder = decoder.create_continuation()
                marked_decoder.push(token_id)
                recased_tokens = vocabulary.recased[marked_decoder.get_style()]
                is_valid_token[token_id] = allowed[recased_tokens].any()
        irregular_ids = decoder.get_irregular_ids() if style in vocabulary.by_style else healing_ids
        for token_id in irregular_ids or ():
            tokens = vocabulary(decoder.peek(token_id).encode())
            is_valid = self._matcher.validate_tokens(tokens) == len(tokens)
            is_valid_token[token_id] = is_valid and (bool(tokens) or not self._after_blank)
        bits = np.packbits(is_valid_token, bitorder="little")
        return bits if healing_ids is None else bits & vocabulary.pack_ids(healing_ids)


def _test_bit(bits: Bits, index: int) -> bool:
    return bool(bits.item(index >> 3) >> (index & 7) & 1)
