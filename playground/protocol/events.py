"""A job's events: any number of `Tokens`, then `Finished` or `Failed`."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

from msgspec import Struct

from playground.protocol.errors import PlaygroundError
from playground.protocol.replies import Token


class Tokens(Struct):
    """The tokens that a streaming job has generated since its last event."""

    tokens: list[Token]


class Finished(Struct):
    reply: Any


class Failed(Struct):
    error: PlaygroundError


Event = Tokens | Finished | Failed


def get_reply(events: Iterable[Tokens | Finished]) -> Any:
    """Return the reply in the `events` of a non-streaming command."""
    (finished,) = events
    assert isinstance(finished, Finished)
    return finished.reply


def iterate_tokens(events: Generator[Tokens | Finished]) -> Iterator[Token]:
    """Yield the tokens in `events`. Closing this iterator cancels the job."""
    with closing(events):
        for event in events:
            yield from event.tokens if isinstance(event, Tokens) else ()
