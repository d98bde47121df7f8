"""A websocket's open commands: when each may start, and how its replies are sent."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from playground.engine.job import Job
from playground.protocol.events import Event, Failed, Finished, Tokens
from playground.sdk.commands import COMMANDS
from playground.server.bridge import wrap_for_event_loop
from playground.server.request_context import RequestContext
from playground.server.service import Service
from playground.server.websocket.frame_writer import FrameWriter
from playground.tasks.task import Task

Fields = dict[str, Any]
_encode = msgspec.json.Encoder().encode


@dataclass(eq=False)
class OpenCommand:
    """The state of one websocket command, from its receipt to its last reply."""

    context: RequestContext
    name: str = "unknown"
    id: str | int | None = None
    # The names of the sessions that the command reads or modifies.
    sessions: list[str] = field(default_factory=list)
    task: Task[Any] | None = None
    job: Job | None = None
    outcome: Finished | Failed | None = None  # The result of a command that needs no job.
    on_failure: Callable[[], None] | None = None
    on_finish: Callable[[], None] | None = None
    has_started: bool = False

    @property
    def end_fields(self) -> tuple[str, ...]:
        """The reply fields of the command's `end` message, or () for a non-streaming command."""
        return COMMANDS[self.name].end_fields if self.name in COMMANDS else ()

    def get_ordering_keys(self) -> set[str | None]:
        """Return `sessions`, plus None if `id` is None. Commands that share a key run in order."""
        return {*self.sessions} if self.id is not None else {None, *self.sessions}

    def encode_message(self, message_type: str, fields: Fields) -> bytes:
        id_field = {} if self.id is None else {"id": self.id}
        return _encode({"command": message_type, **id_field, **fields})

    def encode_final_messages(self, outcome: Finished | Failed) -> list[bytes]:
        if isinstance(outcome, Failed):
            error = self.encode_message("error", outcome.error.to_fields())
            end = self.encode_message("end", {"finish": "error", "seed": None})
            return [error, end] if self.end_fields else [error]
        reply = outcome.reply
        fields = reply if isinstance(reply, dict) else msgspec.structs.asdict(reply)
        fields = {name: value for name, value in fields.items() if value is not False}
        if not self.end_fields:
            return [self.encode_message(self.name, fields)]
        present_fields = [name for name in self.end_fields if fields.get(name) is not None]
        return [self.encode_message("end", {name: fields[name] for name in present_fields})]


class CommandQueue:
    def __init__(self, writer: FrameWriter, service: Service) -> None:
        self._writer, self._service = writer, service
        self.open: list[OpenCommand] = []
        writer.on_backpressure = self._pause_jobs

    def create_job(self, command: OpenCommand, task: Task[Any]) -> None:
        command.job = self._service.create_job(
            command.context,
            task,
            functools.partial(self._deliver_event, command),
            streaming=bool(command.end_fields),
            has_open_requests=bool(self.open),
        )
        command.task = task

    def add_command(self, command: OpenCommand) -> None:
        self.open.append(command)
        self._start_unblocked_commands()

    def finish_command(self, command: OpenCommand, outcome: Finished | Failed) -> None:
        """Send the final messages of `command`, and log it."""
        self._writer.send_text(command.encode_final_messages(outcome))
        if isinstance(outcome, Failed):
            summary = outcome.error.code
            if command.on_failure:
                command.on_failure()
        else:
            summary = outcome.reply.finish if command.end_fields else "ok"
        if command.on_finish:
            command.on_finish()
        self._service.record_request(command.context, command.name, summary)

    def _start_unblocked_commands(self) -> None:
        """Start every command that shares no ordering key with an earlier one."""
        earlier: set[str | None] = set()
        for command in self.open:
            keys = command.get_ordering_keys()
            if not command.has_started and earlier.isdisjoint(keys):
                command.has_started = True
                if command.job:
                    command.job.paused = self._writer.backpressure
                    command.job.start()
                else:  # Defer `_deliver_event`, since it mutates `self.open` during this loop.
                    deliver = wrap_for_event_loop(functools.partial(self._deliver_event, command))
                    deliver(command.outcome)
            earlier |= keys

    def _deliver_event(self, command: OpenCommand, event: Event) -> None:
        if isinstance(event, Tokens):
            # Each token's JSON is spliced onto the envelope's, which is faster than merging dicts.
            envelope = command.encode_message("append", {})[:-1] + b","
            self._writer.send_text([envelope + _encode(token)[1:] for token in event.tokens])
        else:
            self.open.remove(command)
            self.finish_command(command, event)
            self._start_unblocked_commands()

    def _pause_jobs(self, paused: bool) -> None:
        for command in self.open:
            if command.job:
                command.job.pause(paused)
