"""Text rewriting whose result offsets can be mapped back to the original text."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

Edit = tuple[int, int, str]  # Start offset, end offset and replacement.
Rule = Callable[[str], Iterable[Edit]]  # Yields sorted edits that do not overlap.


def make_regex_rule(pattern: str, new_text: str | Callable[[str], str]) -> Rule:
    """Return a rule that replaces each match of `pattern` with `new_text` or its result."""
    compiled = re.compile(pattern)

    def find_edits(text: str) -> Iterator[Edit]:
        for match in compiled.finditer(text):
            replacement = new_text if isinstance(new_text, str) else new_text(match[0])
            if replacement != match[0]:
                yield match.start(), match.end(), replacement

    return find_edits


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    parts: list[str] = []
    copied_end = 0
    for start, end, new_text in edits:
        parts += text[copied_end:start], new_text
        copied_end = end
    return "".join(parts) + text[copied_end:]


def apply_rules(text: str, rules: Iterable[Rule]) -> str:
    for rule in rules:
        text = apply_edits(text, rule(text))
    return text


def map_to_source_offsets(offsets: Iterable[int], edits: Sequence[Edit]) -> Iterator[int]:
    """Yield the offset before `edits` of each of the ascending `offsets`.

    An offset inside a replacement maps to the start of the replaced text, so the replacement's last
    token spans that text.
    """
    edit_index = shift = 0
    for offset in offsets:
        while edit_index < len(edits):
            start, end, new_text = edits[edit_index]
            if offset < start + shift + len(new_text):
                yield min(offset - shift, start)
                break
            shift += len(new_text) - (end - start)
            edit_index += 1
        else:
            yield offset - shift
