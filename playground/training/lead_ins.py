"""Lead-ins: unrelated prose that precedes the training text in a row, excluded from the loss.

A network trained on one style alone imitates the style of any prompt. A network trained with varied
lead-ins keeps the training text's style after any prompt.
"""

import random
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from playground.tokenization.sentences import find_sentence_ends

# Matches a splice point: after a sentence, a comma or a common word.
_SPLICE_POINT = re.compile(
    r'[.?!,]["”]?(?=\s)'
    r"|\b(?:and|but|that|the|to|of|with|was|had|he|she|I|said)(?= )"
)
_MIN_LEAD_IN_LENGTH = 100  # In characters, as are `_OVERLAP_WINDOW` and `_PROBE_LENGTH`.
_OVERLAP_WINDOW = 300  # Characters on each side of a splice for measuring word overlap.
_PROBE_COUNT, _PROBE_LENGTH = 8, 1000


class LeadIn(msgspec.Struct, frozen=True):
    text: str
    women: tuple[str, ...] = ()  # The names that occur in `text`.
    men: tuple[str, ...] = ()


class Splice(NamedTuple):
    """`lead_in.text[:cut] + text[start:]` reads as one text."""

    cut: int
    start: int


class _SpliceContext(NamedTuple):
    previous_token: str
    in_quotation: bool


@cache
def load_lead_ins() -> list[LeadIn]:
    data = Path(__file__).with_suffix(".toml").read_bytes()
    return msgspec.toml.decode(data, type=dict[str, list[LeadIn]])["passage"]


def choose_splice(lead_in: str, text: str) -> Splice:
    """Choose a random offset in `lead_in`, and an offset in `text` that can follow it.

    Both offsets follow the same word or punctuation mark, and both or neither are inside a
    quotation. Among the candidates in `text`, the one with the largest word overlap with the
    lead-in is chosen. If the lead-in were uninformative, the network would learn to ignore its
    prompt.
    """
    starts = defaultdict(list)
    for _ in range(_PROBE_COUNT):
        probe_offset = random.randrange(max(len(text) - _PROBE_LENGTH, 1))
        line_start = max(text.rfind("\n", 0, probe_offset), probe_offset - _PROBE_LENGTH, 0)
        probe = text[line_start : probe_offset + _PROBE_LENGTH // 2]
        for context, offset in _find_splice_points(probe):
            starts[context].append(line_start + offset)
    cuts = [
        (context, cut)
        for context, cut in _find_splice_points(lead_in)
        if context in starts and cut >= _MIN_LEAD_IN_LENGTH
    ]
    if not cuts:  # The text has no English words or punctuation.
        return Splice(len(lead_in), random.randrange(len(text) // 2))
    # Most prompts end with a sentence, and a splice there is always grammatical.
    weights = [15 if context.previous_token[0] in ".?!" else 1 for context, _ in cuts]
    ((context, cut),) = random.choices(cuts, weights)
    lead_in_words = _extract_words(lead_in[:cut][-_OVERLAP_WINDOW:])

    def count_overlap(start: int) -> int:
        return len(lead_in_words & _extract_words(text[start : start + _OVERLAP_WINDOW]))

    return Splice(cut, max(starts[context], key=count_overlap))


def _find_splice_points(text: str) -> Iterator[tuple[_SpliceContext, int]]:
    sentence_ends = set(find_sentence_ends(text))
    for match in _SPLICE_POINT.finditer(text):
        if match[0].startswith(".") and match.end() not in sentence_ends:
            continue
        line = text[text.rfind("\n", 0, match.end()) + 1 : match.end()]
        quote_count = sum(map(line.count, '"“”'))
        # Treat "." alike with or without a closing quotation mark.
        previous_token = "." if match[0].startswith(".") else match[0]
        yield _SpliceContext(previous_token, in_quotation=quote_count % 2 == 1), match.end()


def _extract_words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))
