"""Normalizes visually identical texts to one form, for both prompts and training text."""

import re
import unicodedata
from collections.abc import Iterator

from playground.tokenization import edits

# The ASCII space, the no-break spaces, and the typographic spaces U+2000 to U+200A.
SPACES = " \u00a0\u202f\u205f" + "".join(map(chr, range(0x2000, 0x200B)))
# The byte-order mark, soft hyphen, zero-width space and word joiner.
_INVISIBLE = "\ufeff\u00ad\u200b\u2060"
# The maximum code points per cluster, since sorting combining marks takes quadratic time.
_MAX_CLUSTER_LENGTH = 32
# An ASCII character never composes with the preceding character.
_NON_ASCII_RUN = re.compile(r"[\0-\x7f]?[^\0-\x7f]+")


def _compose_clusters(text: str) -> Iterator[edits.Edit]:
    """Yield NFC normalization as one edit per cluster, so that offsets stay exact."""
    if unicodedata.is_normalized("NFC", text):
        return
    for run in _NON_ASCII_RUN.finditer(text):
        start = run.start()
        for end in range(start + 1, run.end() + 1):
            cluster = text[start:end]
            if (
                end < run.end()
                and len(cluster) < _MAX_CLUSTER_LENGTH
                and _extends_cluster(cluster, text[end])
            ):
                continue
            if (composed := _normalize_to_nfc(cluster)) != cluster:
                yield start, end, composed
            start = end


def _extends_cluster(cluster: str, character: str) -> bool:
    is_mark = unicodedata.combining(unicodedata.normalize("NFD", character)[0]) > 0
    return is_mark or _normalize_to_nfc(cluster + character) != _normalize_to_nfc(
        cluster
    ) + _normalize_to_nfc(character)


def _normalize_to_nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


# Rules that apply to every model. JSON may contain a lone surrogate, which UTF-8 cannot encode.
SURROGATE_RULE = edits.make_regex_rule("[\ud800-\udfff]", "\ufffd")
BASIC_RULES = (SURROGATE_RULE, edits.make_regex_rule("\r\n?", "\n"))
RULES = (
    *BASIC_RULES,
    edits.make_regex_rule("[\x85\u2028\u2029]", "\n"),
    edits.make_regex_rule(f"[{SPACES[1:]}]", " "),
    edits.make_regex_rule(f"[{_INVISIBLE}]", ""),
    _compose_clusters,
)


def normalize(text: str) -> str:
    """Return `text` with LF line ends, plain spaces, NFC and no invisible characters."""
    return text if text.isascii() and "\r" not in text else edits.apply_rules(text, RULES)


def ends_in_space(text: str) -> bool:
    return text.rstrip(_INVISIBLE).endswith(tuple(SPACES))


def strip_trailing_spaces(text: str, keep_indent: bool = False) -> str:
    """Strip trailing spaces. With `keep_indent`, an indent loses only its last space."""
    stripped = text.rstrip(SPACES + _INVISIBLE)
    if keep_indent and stripped.endswith(("\n", "\r")) and ends_in_space(text):
        return text.rstrip(_INVISIBLE)[:-1]
    return stripped
