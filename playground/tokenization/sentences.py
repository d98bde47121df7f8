"""The rule for where a sentence ends."""

import re

TERMINATORS = ".!?…。！？"
TERMINATOR_OR_NEWLINE = re.compile(f"[{TERMINATORS}\n]")
_CLOSERS = "[\"'”’»)\\]*_」』]*"
_OPENERS = "\"'“‘„«("
_ENDING = re.compile(rf"[{TERMINATORS}]{_CLOSERS}\Z")
_UNSPACED_ENDING = re.compile(rf"[。！？]{_CLOSERS}\Z")
# Matches titles and initials, except the word "I".
_TITLE = re.compile(r"\b(Mrs?|Ms|Dr|St|Prof|Capt|Col|Rev|Messrs|Mme|[A-HJ-Z])\.\Z")
_ABBREVIATION = re.compile(rf"{_TITLE.pattern}|\b(vs|e\.g|i\.e)\.\Z")
# Endings after which only the next word's case shows whether the sentence continues.
_AMBIGUOUS_ENDING = re.compile(r"(…|[!?][”’»)])\Z")
_CANDIDATE = re.compile(rf"[{TERMINATORS}]+{_CLOSERS}")
_CONTEXT_LENGTH = 24  # Characters of context on each side of a candidate sentence end.


def ends_sentence(text: str, following: str) -> bool:
    """Return whether a sentence ends between `text` and `following`.

    `following` is needed to include a closing quotation mark in the sentence, and to distinguish
    `"Who?" she said` from `"Who?" She`.
    """
    if _UNSPACED_ENDING.search(text):
        return not re.match(rf"[{TERMINATORS}]*{_CLOSERS}\Z", following)
    if following[:1].strip() or following.lstrip()[:1].islower():
        return False
    return bool(_ENDING.search(text)) and not _ABBREVIATION.search(text)


def find_sentence_ends(text: str) -> list[int]:
    """Return the offset after each sentence of `text`."""
    text += "\n"
    ends = []
    for match in _CANDIDATE.finditer(text):
        end = match.end()
        before = text[max(end - _CONTEXT_LENGTH, 0) : end]
        if ends_sentence(before, text[end : end + _CONTEXT_LENGTH]):
            ends.append(end)
    return ends


def expects_capital(text: str) -> bool:
    """Return whether the word after `text` starts a line or a sentence, or follows a title."""
    text = text.rstrip(_OPENERS).rstrip(" ")
    if text[-1:] in ("", "\n") or _TITLE.search(text):
        return True
    return ends_sentence(text, " ") and not _AMBIGUOUS_ENDING.search(text)
