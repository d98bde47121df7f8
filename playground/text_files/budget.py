"""Bounds the time and memory that reading the files of one request may take."""

import sys
from dataclasses import dataclass
from typing import Self

from playground.protocol.errors import TooLarge
from playground.protocol.limits import Limits

CHUNK_SIZE = 1 << 20
# The cost in markup items of a table row, Markdown line or delimiter. An XML tag costs 1.
ROW_COST = 8
# The minimum scale in characters, so that a low limit still admits a document's styles and fonts.
_MIN_SCALE = 1_000_000
_MAX_TRAINING_FILE_BYTES = 256_000_000


@dataclass
class Counter:
    """A running total that raises TooLarge with `message` once it exceeds `limit`."""

    limit: int = sys.maxsize
    message: str = ""
    total: int = 0

    def add_amount(self, amount: int, name: str) -> None:
        self.total += amount
        self.check_limit(self.total, name)

    def check_limit(self, amount: int, name: str) -> None:
        """Raise if `amount`, which was measured in the file `name`, exceeds the limit."""
        if amount > self.limit:
            raise TooLarge(f"{name}: {self.message}")


@dataclass
class ReadBudget:
    """Resource counters, which readers increment from fast scans of raw bytes before parsing."""

    characters: Counter  # The text length; an estimate for DOCX and RTF files.
    parsed_characters: Counter  # The exact text length of DOCX and RTF files, after parsing.
    decompressed_bytes: Counter  # Bytes decompressed from .gz and .xz files.
    bzip2_bytes: Counter  # Bytes decompressed from .bz2 files, which are several times slower.
    markup_bytes: Counter  # Bytes of DOCX XML, RTF and table files.
    markup_items: Counter  # The count of XML tags, RTF control words and braces, cells and rows.

    @classmethod
    def from_limit(cls, limits: Limits, limit_name: str) -> Self:
        """Scale every bound to the limit on characters that `limit_name` names."""
        max_characters: int = getattr(limits, limit_name)
        scale = max(max_characters, _MIN_SCALE)
        message = "The markup is over the limit of {:,} items (tags, control words or cells)."
        return cls(
            Counter(max_characters, limits.format_limit_error(limit_name)),
            Counter(max_characters, limits.format_limit_error(limit_name)),
            _create_byte_counter(4 * scale),
            _create_byte_counter(3 * scale // 2),
            _create_byte_counter(20 * scale),
            Counter(scale // 2, message.format(scale // 2) + " Save it as plain text."),
        )

    @classmethod
    def for_training_file(cls, suffix: str) -> Self:
        """Limit only one file's decompressed size, since a training text may have any length."""
        expansion = _create_byte_counter(_MAX_TRAINING_FILE_BYTES)
        markup = _create_byte_counter(_MAX_TRAINING_FILE_BYTES) if suffix == ".docx" else Counter()
        return cls(Counter(), Counter(), expansion, expansion, markup, Counter())


def _create_byte_counter(limit: int) -> Counter:
    return Counter(limit, f"The content expands to more than the limit of {limit:,} bytes.")
