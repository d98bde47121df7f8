"""The detokenizer state that changes the text of the next token."""

from typing import NamedTuple

IN_UPPER_WORD = "in a word after xxup"


class Style(NamedTuple):
    skipped_prefix: str = ""  # Already emitted text, stripped from the start of the next token.
    case: str = ""  # One of fastai's case markers, or IN_UPPER_WORD.


PLAIN = Style()
