"""The decoded form of each token id: text, raw bytes, or one of fastai's markers."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

SPACE = "▁"
UNKNOWN_TEXT = "⁇"  # SentencePiece's text for the unknown token.
Data = bytes  # An alias, since the field `Spellings.bytes` shadows the built-in.


@dataclass
class Spellings:
    texts: list[str]  # Text by token id. Empty for a partial character, marker or special token.
    bytes: dict[int, bytes]  # Raw bytes by token id, for byte pieces and partial characters.
    markers: dict[int, str]

    @classmethod
    def from_bytes(cls, pieces: Sequence[Data]) -> Self:
        """Build from arbitrary bytes. Only `pieces` that are valid UTF-8 have a text."""
        texts = [data.decode(errors="ignore") for data in pieces]
        partial = {i: data for i, data in enumerate(pieces) if texts[i].encode() != data}
        return cls(["" if i in partial else text for i, text in enumerate(texts)], partial, {})

    @cached_property
    def token_bytes(self) -> list[Data]:
        """The decoded bytes of each id."""
        return [self.bytes.get(i) or text.encode() for i, text in enumerate(self.texts)]

    def find_ids_with_prefix(self, text: str) -> list[int]:
        ids, key = self._ids_sorted_by_text, self.texts.__getitem__
        first = bisect.bisect_left(ids, text, key=key)
        return ids[first : bisect.bisect_left(ids, text + "\U0010ffff", key=key)]

    @cached_property
    def _ids_sorted_by_text(self) -> list[int]:
        ids = (i for i in range(len(self.texts)) if i not in self.bytes)
        return sorted(ids, key=self.texts.__getitem__)
