"""Splits a chat reply, as it is generated, into reasoning, content and tool calls."""

from collections.abc import Generator, Sequence
from typing import Literal, NamedTuple

from playground.tokenization.stops import StopMatcher
from playground.tokenization.tool_calls import HERMES, CallFormat

THINK_START, THINK_END = "<think>", "</think>"
REPLY_TAGS = (THINK_START, THINK_END, HERMES.start_tag, HERMES.end_tag)
# Whether a reply has no reasoning, may start with THINK_START, or starts after it.
type Thinking = Literal["none", "optional", "started"]
type Field = Literal["reasoning", "content", "name", "arguments"]  # A name starts a tool call.
type _Reader[Result] = Generator[None, None, Result]  # Yields when it needs more text.


class ReplySyntax(NamedTuple):
    """A reply has reasoning, then content, then calls. Each of them may be absent."""

    thinking: Thinking = "none"
    tool_names: Sequence[str] = ()
    call_format: CallFormat = HERMES
    content: Literal["free", "constrained", "none"] = "free"  # Only free content precedes a call.
    allows_parallel_calls: bool = True

    @property
    def is_plain(self) -> bool:
        return self.thinking == "none" and not self.tool_names


class ReplyParser:
    """Parses one sample, whose calls follow `syntax`. `stops` apply only to free content."""

    def __init__(self, syntax: ReplySyntax, stops: Sequence[str]) -> None:
        self.has_stopped = False  # Whether one of `stops` has matched.
        self.call_count = 0
        self._syntax, self._stops = syntax, stops
        self._buffer, self._is_closed = "", False
        self._deltas: list[tuple[Field, str]] = []
        self._reader = self._read_reply()

    def feed_text(self, text: str) -> None:
        self._buffer += text
        next(self._reader, None)

    def close(self, is_complete: bool) -> None:
        """End the text. `is_complete` is false if a length limit has cut it."""
        self._is_closed = True
        self.feed_text("\n" if is_complete and self.call_count else "")

    def take_deltas(self) -> list[tuple[Field, str]]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def _read_reply(self) -> _Reader[None]:
        syntax, call_format = self._syntax, self._syntax.call_format
        yield from self._read_reasoning()
        triggers = list(dict.fromkeys(map(call_format.get_trigger, syntax.tool_names)))
        if syntax.content == "free":
            markers = _add_separators(triggers)
            marker = yield from self._read_until([*markers, *self._stops], "content")
            if marker not in markers:
                self.has_stopped = bool(marker)
                return
        elif syntax.content == "constrained" and not (yield from self._match_prefix(triggers)):
            yield from self._read_until([], "content")
            return
        names = {call_format.get_header(name): name for name in syntax.tool_names}
        while header := (yield from self._read_until(list(names), None)):
            self._buffer = self._buffer.removeprefix(header)
            self._deltas.append(("name", names[header]))
            self.call_count += 1
            yield from self._read_until(["}\n"], "arguments")  # A call is a single line.

    def _read_reasoning(self) -> _Reader[None]:
        if self._syntax.thinking == "none":
            return
        if self._syntax.thinking == "optional":
            if not (tag := (yield from self._match_prefix([THINK_START, "\n" + THINK_START]))):
                return
            self._buffer = self._buffer.removeprefix(tag)
        yield from self._skip_newlines()
        tag = yield from self._read_until(_add_separators([THINK_END]), "reasoning")
        self._buffer = self._buffer.removeprefix(tag)
        yield from self._skip_newlines()

    def _read_until(self, markers: Sequence[str], field: Field | None) -> _Reader[str]:
        """Consume the text before the first of `markers`. Return that marker, or "" at the end."""
        matcher = StopMatcher(markers)
        while True:
            text = matcher.feed_text(self._buffer)
            held_text = matcher.flush()
            # In arguments, the held brace may be the one that closes the call.
            text += held_text if self._is_closed and field != "arguments" else ""
            self._buffer = self._buffer[len(text) :]
            if field and text:
                self._deltas.append((field, text))
            if matcher.has_matched or self._is_closed:
                return next(filter(self._buffer.startswith, markers), "")
            yield

    def _match_prefix(self, prefixes: Sequence[str]) -> _Reader[str]:
        """Return the one of `prefixes` that the unconsumed text starts with, or ""."""
        while not (match := next(filter(self._buffer.startswith, prefixes), "")):
            if self._is_closed or not any(prefix.startswith(self._buffer) for prefix in prefixes):
                break
            yield
        return match

    def _skip_newlines(self) -> _Reader[None]:
        while not (text := self._buffer.lstrip("\n")) and not self._is_closed:
            self._buffer = ""
            yield
        self._buffer = text


def _add_separators(markers: Sequence[str]) -> list[str]:
    """Return `markers` with each run of newlines that is dropped before one of them."""
    return [separator + marker for separator in ("\n\n", "\n", "") for marker in markers]
