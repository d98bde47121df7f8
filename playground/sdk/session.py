"""The Python API of a session, on loaded models or on a server."""

import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, suppress
from typing import Any, Self, Unpack

from playground.protocol.errors import BadRequest
from playground.protocol.events import Finished, Tokens, get_reply, iterate_tokens
from playground.protocol.replies import Filled, Generated, SavedSession, Stepped, Token
from playground.sdk.arguments import Arguments, to_fields

Events = Callable[[str, Mapping[str, Any], bool], Generator[Tokens | Finished]]
_SESSION_COUNT_CHANGES = {"start": 1, "fork": 1, "close": -1}


class Channel:
    """Runs the commands of a session and its forks, one at a time."""

    def __init__(self, events: Events, close: Callable[[], None] = lambda: None) -> None:
        """`close` is called when the channel's last session closes."""
        self._events, self._close = events, close
        self._lock = threading.Lock()  # Not an RLock, since a stream may finish on another thread.
        # The threads that started or iterated the running command. They would deadlock on `_lock`.
        self._readers: set[threading.Thread] = set()
        self._session_count = 0

    def stream_events(
        self, command: str, fields: Mapping[str, Any], streaming: bool
    ) -> Generator[Tokens | Finished]:
        return self._run_command_exclusively(threading.current_thread(), command, fields, streaming)

    def _run_command_exclusively(
        self, caller: threading.Thread, command: str, fields: Mapping[str, Any], streaming: bool
    ) -> Generator[Tokens | Finished]:
        if threading.current_thread() in self._readers:
            raise BadRequest("This session is streaming. Finish or close that stream first.")
        with self._lock:
            if command != "start" and not self._session_count:
                raise BadRequest("This session is closed.")
            self._readers = {caller}
            try:
                with closing(self._events(command, fields, streaming)) as events:
                    for event in events:
                        self._readers.add(threading.current_thread())
                        yield event
                self._session_count += _SESSION_COUNT_CHANGES.get(command, 0)
            finally:
                self._readers = set()
                if not self._session_count:
                    self._close()


class Session:
    """A persistent text with its options. A method's own options apply to that call only."""

    def __init__(self, channel: Channel, command: str, fields: Mapping[str, Any]) -> None:
        """Open the session with `command`, which is `start` or `fork`."""
        self._channel = channel
        self._name = get_reply(channel.stream_events(command, fields, False))["session"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Either error means that the session is already closed.
        with suppress(BadRequest, ConnectionError):
            self.close()

    def generate(self, prompt: str = "", **options: Unpack[Arguments]) -> Generated:
        """Append `prompt` to the text, and then the generated continuation."""
        reply: Generated = self._call_command("generate", prompt=prompt, **options)
        return reply

    def stream(self, prompt: str = "", **options: Unpack[Arguments]) -> Iterator[Token]:
        """Yield tokens. Closing the iterator cancels the generation, which may have run ahead."""
        fields = to_fields(session=self._name, prompt=prompt, **options)
        return iterate_tokens(self._channel.stream_events("generate", fields, True))

    def fill(
        self, template: str, slots: Mapping[str, Any] | None = None, **options: Unpack[Arguments]
    ) -> Filled:
        """Append the filled `template` to the text."""
        reply: Filled = self._call_command("fill", template=template, slots=slots or {}, **options)
        return reply

    def step(
        self, text: str | None = None, token_id: int | None = None, alternatives: int | None = None
    ) -> Stepped:
        """Append `text`, `token_id` or nothing, and return the most probable next tokens."""
        reply: Stepped = self._call_command(
            "step", text=text, token_id=token_id, alternatives=alternatives
        )
        return reply

    def fork(self) -> Self:
        return type(self)(self._channel, "fork", {"session": self._name})

    def set(self, **options: Unpack[Arguments]) -> None:
        self._call_command("set", **options)

    def get(self) -> SavedSession:
        """Return the text and options, which `session(saved.text, **saved.options)` restores."""
        reply: SavedSession = self._call_command("get")
        return reply

    def close(self) -> None:
        self._call_command("close")

    def _call_command(self, command: str, **options: Any) -> Any:
        fields = to_fields(session=self._name, **options)
        return get_reply(self._channel.stream_events(command, fields, False))
