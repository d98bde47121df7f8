"""The spacing of punctuation tokens, which spaCy's tokenization discards."""

import re
import unicodedata

from playground.tokenization.normalization import normalize
from playground.tokenization.spellings import SPACE

# Maps an opening quotation mark to its closing one. “ also closes German's „.
QUOTES = {'"': '"', "'": "'", "„": "“"}
_CLOSING_QUOTES = QUOTES | {"“": "”", "‘": "’", "«": "»", "”": "”", "’": "’"}
_STRAIGHT_QUOTES = str.maketrans("“”‘’", "\"\"''")
_LEADING_ELISION = re.compile(
    r"(?<!\w)['‘’](?=(t|tis|twas|twere|twill|twould|em|cause|till?|n|gainst|\d\ds?)\b)", re.I
)
_CLOSERS = ".,;:!?%…°、。，！？،؛؟।"
_SPACED_IN_FRENCH = (";", ":", "!", "?", "«", "»")
_OPENERS = "$£¥#¿¡"
_JOINERS = ("-", "--", "–", "—", "/", "’")
_CONTRACTION = re.compile(r"n['’]?t|['’](s|d|ll|m|re|ve)", re.IGNORECASE)
_ELISION = re.compile(r"\w+['’]")  # As in l'homme.
_ELIDING_LANGUAGES = ("ca", "fr", "it")
_UNSPACED_LANGUAGES = ("ja", "th", "zh")  # No spaces between words.
_MAX_PARAGRAPH_LENGTH = 4000  # The number of characters searched for an open quotation.


def format_token(piece: str, language: str) -> str:
    """Return the text of `piece`, with a leading space unless it joins the previous token."""
    if piece.replace(SPACE, " ").isspace():
        return "\n" * piece.count("\n") or " "
    if language == "fr" and piece in _SPACED_IN_FRENCH:
        return " " + piece
    is_closer = all(c in _CLOSERS or unicodedata.category(c) in ("Pe", "Pf") for c in piece)
    if is_closer or piece in ('"', "'", *_JOINERS) or _CONTRACTION.fullmatch(piece):
        return piece
    return piece if language in _UNSPACED_LANGUAGES else " " + piece


def is_opener(token: str, language: str) -> bool:
    """Return whether `token` is an opening bracket, curly quotation mark or similar prefix."""
    if len(token) != 1 or (language == "fr" and token in _SPACED_IN_FRENCH):
        return False
    return token in _OPENERS or unicodedata.category(token) in ("Ps", "Pi")


def joins_next_token(token: str, language: str) -> bool:
    is_elision = language in _ELIDING_LANGUAGES and _ELISION.fullmatch(token)
    return bool(is_elision) or token in _JOINERS[:-1] or is_opener(token, language)


def get_last_paragraph(text: str) -> str:
    return normalize(text[-_MAX_PARAGRAPH_LENGTH:]).rpartition("\n\n")[2]


def find_closing_quotes(paragraph: str) -> str:
    """Return the `QUOTES` that would close the quotations open at the end of `paragraph`."""
    offsets = {closer: _find_open_quote(paragraph, mark, closer) for mark, closer in QUOTES.items()}
    return "".join(closer for closer, offset in offsets.items() if offset >= 0)


def find_missing_quotes(prompt: str, continuation: str) -> str:
    """Return the marks that close the last paragraph's open quotations, the innermost first."""
    line = (prompt[-_MAX_PARAGRAPH_LENGTH:] + continuation)[-_MAX_PARAGRAPH_LENGTH:]
    line = _LEADING_ELISION.sub("", get_last_paragraph(line))
    # A quotation may open with a curly mark and close with a straight one, or the reverse.
    straightened = line.translate(_STRAIGHT_QUOTES) if "„" not in line else line
    offsets = [_find_open_quote(straightened, *pair) for pair in (*QUOTES.items(), "«»")]
    return "".join(_CLOSING_QUOTES[line[i]] for i in sorted(offsets, reverse=True) if i >= 0)


def _find_open_quote(paragraph: str, opener: str, closer: str) -> int:
    """Return the offset of the last `opener` if no `closer` follows it, and otherwise -1."""
    # An opening mark follows a space or another opener. A mark inside a word is neither.
    pattern = rf"""((?<![^\s(\["'“‘]){opener}(?!\s)|(?<=[—–]){opener}(?=\w))|{closer}(?!\w)"""
    marks = list(re.finditer(pattern, paragraph))
    return marks[-1].start() if marks and marks[-1][1] else -1
