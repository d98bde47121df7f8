"""Converts between paragraphs and a manuscript's Markdown.

The dialect is the page's: `#` headings, and CommonMark's emphasis and backslash escapes within one
line. Any other syntax is plain text.
"""

import bisect
import functools
import itertools
import operator
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator

lazy from markdown_it import MarkdownIt
lazy from markdown_it.rules_inline import StateInline

from playground.text_files.paragraphs import BOLD, ITALIC, Paragraph

_HEADING = re.compile(r"(#{1,6}) +(\S.*)")
_HEADING_START = re.compile(r"^(?=#{1,6}(?: |$))", re.MULTILINE)
_PLAIN_TEXT = re.compile(r"[^*_\\]+")
# Group 1 matches characters that cannot be a delimiter or an escape, which are left unescaped.
_SPECIAL = re.compile(
    r"((?<=[ \n])(?:\*++|_++)(?=[ \n])|(?<=[^\W_])_++(?=[^\W_])|\\(?=[^\W_]|[ \n]))|\*+|_+|\\"
)
_STYLE_BY_TAG = {"em": ITALIC, "strong": BOLD}
_ASTERISK_COUNT_BY_STYLE = {0: 0, ITALIC: 1, BOLD: 2, ITALIC | BOLD: 3}
# The maximum length of a verse or hard-wrapped line. Longer lines are separate paragraphs.
_MAX_WRAPPED_LINE_LENGTH = 120

type _Span = tuple[int, int]


def escape_text(text: str) -> str:
    """Return the Markdown that displays `text` literally."""
    return _HEADING_START.sub(r"\\", _escape_inline(f"\n{text}\n")[1:-1])


def format_paragraph(paragraph: Paragraph) -> str:
    """Return `paragraph` as Markdown. Punctuation at the edge of a span may lose its style."""
    text, styles, level = paragraph
    if level:
        return f"{'#' * level} {_format_line(text.replace('\n', ' '), styles)}"
    lines = re.finditer("^.*$", text, re.MULTILINE)
    markdown = "\n".join(_format_line(line[0], styles[slice(*line.span())]) for line in lines)
    return _HEADING_START.sub(r"\\", markdown)


def parse_paragraphs(markdown: str) -> Iterator[Paragraph]:
    """Yield each heading, and each block of lines between blank lines."""
    lines = map(_parse_line, markdown.split("\n"))
    for is_body, group in itertools.groupby(lines, _is_body_line):
        block = [line for line in group if line.text.strip()]
        if is_body and all(len(line.text) <= _MAX_WRAPPED_LINE_LENGTH for line in block):
            texts, styles, _ = zip(*block, strict=True)
            yield Paragraph("\n".join(texts), b"\0".join(styles))
        else:
            yield from block


def _escape_inline(text: str) -> str:
    return _SPECIAL.sub(lambda match: match[1] or f"\\{match[0][0]}" * len(match[0]), text)


def _format_line(text: str, styles: bytes) -> str:
    if not any(styles):
        return _escape_inline(f"\n{text}\n")[1:-1]
    bold_spans = _shrink_spans(text, _find_spans(styles, BOLD))
    italic_spans = _shrink_spans(text, _split_spans(_find_spans(styles, ITALIC), bold_spans))
    markdown = _insert_delimiters(text, [*italic_spans, *bold_spans, *bold_spans])
    # CommonMark cannot express every direct change between italics and bold.
    if bold_spans and italic_spans and not _is_equivalent(_parse_inline(markdown), text, styles):
        return _insert_delimiters(text, _find_word_spans(text, styles))
    return markdown


def _insert_delimiters(text: str, spans: Iterable[_Span]) -> str:
    """Escape `text`, and put one asterisk at both ends of each of `spans`."""
    counts = Counter(itertools.chain(*spans))
    offsets = itertools.pairwise(sorted({0, *counts, len(text)}))
    parts = ("*" * counts[start] + _escape_inline(text[start:end]) for start, end in offsets)
    return "".join(parts) + "*" * counts[len(text)]


def _find_word_spans(text: str, styles: bytes) -> Iterator[_Span]:
    """Yield non-adjacent spans. A word's style is the union of its letters' styles."""

    def get_word_style(word: re.Match[str]) -> int:
        return functools.reduce(operator.or_, styles[word.start() : word.end()])

    for style, group in itertools.groupby(re.finditer(r"[^\W_]+", text), get_word_style):
        words = list(group)
        yield from [(words[0].start(), words[-1].end())] * _ASTERISK_COUNT_BY_STYLE[style]


def _is_equivalent(parsed: Paragraph, text: str, styles: bytes) -> bool:
    return parsed.text == text and all(
        actual == expected or not character.isalnum()
        for character, actual, expected in zip(text, parsed.styles, styles, strict=True)
    )


def _find_spans(styles: bytes, style: int) -> list[_Span]:
    return [run.span() for run in re.finditer(b"[%c%c]+" % (style, ITALIC | BOLD), styles)]


def _split_spans(spans: list[_Span], bold_spans: list[_Span]) -> Iterator[_Span]:
    """Split each span where it crosses one end of a bold span, since emphasis must nest."""
    edges = list(itertools.chain(*bold_spans))
    for start, end in spans:
        first, last = bisect.bisect_right(edges, start), bisect.bisect_left(edges, end)
        # An odd index is the end of a bold span, so the offset lies within that span.
        cuts = [edges[first]] if first % 2 and first < last and edges[first - 1] < start else []
        cuts += [edges[last - 1]] if last % 2 and first < last and edges[last] > end else []
        yield from itertools.pairwise([start, *cuts, end])


def _shrink_spans(text: str, spans: Iterable[_Span]) -> list[_Span]:
    """Shrink each span until CommonMark's flanking rules accept a delimiter at both ends."""
    shrunk = []
    for start, end in spans:
        while start < end and not _is_valid_edge(text[start], text[start - 1 : start]):
            start += 1
        while start < end and not _is_valid_edge(text[end - 1], text[end : end + 1]):
            end -= 1
        if start < end:
            shrunk.append((start, end))
    return shrunk


def _is_valid_edge(inner: str, outer: str) -> bool:
    if inner.isspace():
        return False
    category = unicodedata.category(outer) if outer not in ("", "\t") else "Zs"
    return unicodedata.category(inner)[0] not in "PS" or category[0] in "PS" or category == "Zs"


def _is_body_line(line: Paragraph) -> bool:
    return bool(line.text.strip()) and not line.heading_level


def _parse_line(line: str) -> Paragraph:
    if heading := _HEADING.fullmatch(line):
        return _parse_inline(heading[2])._replace(heading_level=len(heading[1]))
    return _parse_inline(line)


def _parse_inline(line: str) -> Paragraph:
    if not line or _PLAIN_TEXT.fullmatch(line):
        return Paragraph(line, bytes(len(line)))
    parts, styles, depths = [], bytearray(), Counter[int]()
    for token in _create_parser().parseInline(line)[0].children or ():
        if token.tag in _STYLE_BY_TAG:
            depths[_STYLE_BY_TAG[token.tag]] += token.nesting
        else:
            parts.append(token.content)
            styles += sum(+depths).to_bytes() * len(token.content)
    return Paragraph("".join(parts), bytes(styles))


@functools.cache
def _create_parser() -> MarkdownIt:
    """Return an inline parser without markdown-it's text joining, which takes quadratic time."""
    parser = MarkdownIt("zero").enable(["emphasis", "escape"])
    parser.disable(["fragments_join", "text_join"])
    parser.inline.ruler.at("text", _consume_plain_text)
    return parser


def _consume_plain_text(state: StateInline, silent: bool) -> bool:
    if match := _PLAIN_TEXT.match(state.src, state.pos, state.posMax):
        state.pending += "" if silent else match[0]
        state.pos = match.end()
    return bool(match)
