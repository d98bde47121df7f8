"""Reads and runs the commands that a client sends to /predictws."""

import functools
from collections.abc import Callable
from typing import Any

import gevent
from wsproto.frame_protocol import CloseReason

from playground.engine.job import Job
from playground.protocol.errors import BadRequest, Busy, PlaygroundError, to_public_error
from playground.protocol.events import Failed, Finished
from playground.protocol.options import Blending, Request, Sampling, Trait, get_option_names
from playground.protocol.parsing import parse_options, read_json
from playground.sdk.commands import COMMANDS
from playground.server.access import check_may_manage
from playground.server.quotas import Reservation
from playground.server.request_context import RequestContext
from playground.server.service import Service
from playground.server.websocket.command_queue import CommandQueue, Fields, OpenCommand
from playground.server.websocket.transport import Transport
from playground.tasks.ensembles import create_ensemble
from playground.tasks.session_store import SessionStore
from playground.tasks.task import Task


class Connection:
    """One client's state: its open commands, its sessions and the models that it has selected."""

    def __init__(
        self, transport: Transport, service: Service, handshake: RequestContext, may_manage: bool
    ) -> None:
        self._transport, self._service = transport, service
        self._address, self._socket = handshake.address, handshake.connection
        self._may_manage = may_manage
        self._registry, self._limits = service.playground.registry, service.limits
        self._queue = CommandQueue(transport.writer, service)
        self._selection: Any = None  # The selected models, or the last selection's error.
        self._sessions = SessionStore(self._registry)
        self._session_quotas: dict[str, Reservation] = {}

    def serve(self) -> None:
        """Handle messages until the websocket closes."""
        self._service.stop_callbacks.add(self._on_server_stop)
        try:
            for message in self._transport.iter_messages():
                self._handle_message(message)
        finally:
            for command in self._queue.open:
                if command.job:
                    command.job.cancel()
            for name in list(self._session_quotas):
                self._discard_session(name)
            self._transport.disconnect()
            self._service.stop_callbacks.remove(self._on_server_stop)

    def _on_server_stop(self) -> None:
        self._transport.disconnect(CloseReason.GOING_AWAY, "The server is stopping.")

    def _handle_message(self, message: bytes) -> None:
        command = OpenCommand(RequestContext(self._address, self._socket, len(message)))
        is_full = len(self._queue.open) >= self._limits.requests
        try:
            fields = self._parse_message(command, message)
            if is_full and command.name not in _UNQUEUED:
                raise Busy(self._limits.format_limit_error("requests"))
            _HANDLERS[command.name](self, command, fields)
        except Exception as error:
            command.outcome = Failed(to_public_error(error))
        if command.outcome and (is_full or command.name in ("cancel", "steer")):
            self._queue.finish_command(command, command.outcome)  # These errors bypass the queue.
        elif command.job or command.outcome:
            self._queue.add_command(command)

    def _parse_message(self, command: OpenCommand, message: bytes) -> Fields:
        """Set the name and id of `command` before validating, so that an error carries them."""
        fields = read_json(message, "The message")
        if not isinstance(fields, dict) or not isinstance(fields.get("command"), str):
            raise BadRequest('A message must be a JSON object with a "command".')
        name = fields.pop("command")
        if name in _HANDLERS:
            command.name = name
        if "id" in fields:
            command.id = parse_options(Request, {"id": fields["id"]}).id
        if name not in _HANDLERS:
            names = ", ".join(_HANDLERS)
            raise BadRequest(f"Unknown command {name[:80]!r}. The commands are: {names}.")
        is_upload = name == "make-voice" and self._may_manage
        self._limits.check("upload" if is_upload else "message", len(message))
        self._service.check_depth(command.context, fields)
        return fields

    def _run_command(self, command: OpenCommand, fields: Fields) -> None:
        """Prepare a command from `COMMANDS`, and create its job."""
        options = fields
        if fields.get("session") in self._sessions:
            command.sessions.append(fields["session"])
            options = self._sessions.get_session(fields["session"]).get_sampling_options() | fields
        elif "session" not in fields and issubclass(COMMANDS[command.name].options, Blending):
            self._default_to_selection(fields)
        task, reply, session = self._service.prepare(
            command.context,
            options,
            lambda: self._service.playground.prepare_command(command.name, fields, self._sessions),
        )
        if session and session not in self._sessions:  # The command closed `session`.
            self._discard_session(session)
        elif session and session not in command.sessions:  # The command opened `session`.
            command.sessions.append(session)
            command.on_failure = functools.partial(self._discard_session, session)
            self._session_quotas[session] = self._service.quotas.reserve(
                self._address, sessions=1, memory=0
            )
        if session:
            command.on_finish = functools.partial(self._charge_session, session)
        if task is None:
            self._charge_session(session)  # `set` takes effect at once.
            command.outcome = Finished(reply)
            return
        self._service.finish_preparing(command.context, task)
        self._queue.create_job(command, task)

    def _change_voices(self, command: OpenCommand, fields: Fields) -> None:
        check_may_manage(self._may_manage)
        command.outcome = Finished(self._service.change_voices(command.name, fields))

    def _charge_session(self, name: str | None) -> None:
        """Record the memory that session `name` retains. A running command reserves its own."""
        if name and name in self._session_quotas:
            retained_bytes = self._sessions.get_session(name).estimate_bytes()
            self._session_quotas[name].record_usage("memory", retained_bytes)

    def _discard_session(self, name: str) -> None:
        self._sessions.discard_session(name)
        if name in self._session_quotas:
            self._session_quotas.pop(name).release()

    def _default_to_selection(self, fields: Fields) -> None:
        if fields.get("models") is None and fields.get("base") is None:
            if isinstance(self._selection, PlaygroundError):
                raise type(self._selection)(
                    f"The last selection failed. {self._selection}", "models"
                )
            fields["models"] = self._selection

    def _list_models(self, command: OpenCommand, fields: Fields) -> None:
        parse_options(Request, fields)
        command.outcome = Finished(self._service.list_models(self._may_manage))

    def _select_models(self, command: OpenCommand, fields: Fields) -> None:
        key = "model-name" if command.name == "select-model" else "models"
        try:
            value = fields.pop(key, None)
            parse_options(Request, fields)
            if value is None or (key == "model-name" and not isinstance(value, str)):
                raise BadRequest(f"{command.name} needs the option {key}.")
            members = parse_options(
                Blending, {"models": value if key == "models" else [[1, value]]}
            ).models
            # Checked as a product, which allows negative weights: `generate` may ask for one.
            product = Blending(models=members, blend="product")
            check = functools.partial(create_ensemble, self._registry, product, allow_seq2seq=True)
            self._service.prepare(command.context, {}, check)
            self._selection = members
        except PlaygroundError as error:
            self._selection = error
            raise

    def _cancel_jobs(self, command: OpenCommand, fields: Fields) -> None:
        parse_options(Request, fields)
        for job, _ in self._find_target_jobs(command):
            job.cancel()

    def _steer_jobs(self, command: OpenCommand, fields: Fields) -> None:
        fields.pop("id", None)
        steerable = get_option_names(Trait.STEERABLE)
        for name in fields.keys() - steerable:
            message = f"Cannot steer {name[:80]!r}. These can be: {', '.join(steerable)}."
            raise BadRequest(message, name if name in Sampling.__struct_fields__ else None)
        parse_options(Sampling, fields)
        for _, task in self._find_target_jobs(command):
            changes = dict(fields)
            if "models" in changes and getattr(task.options, "base", None) is None:
                self._default_to_selection(changes)
            if not self._service.steer(command.context, task, changes) and command.id is not None:
                raise BadRequest("Only a generate can be steered.")
            gevent.sleep(0)  # There may be hundreds of jobs, so yield to other clients.

    def _find_target_jobs(self, command: OpenCommand) -> list[tuple[Job, Task[Any]]]:
        """Return the jobs that a `cancel` or `steer` applies to: none if the request has ended."""
        matching = (target for target in self._queue.open if command.id in (None, target.id))
        return [(target.job, target.task) for target in matching if target.job and target.task]


# These commands run immediately and reply only with errors, so `limits.requests` does not apply.
_UNQUEUED = {
    "select-model": Connection._select_models,
    "select-models": Connection._select_models,
    "cancel": Connection._cancel_jobs,
    "steer": Connection._steer_jobs,
}
_HANDLERS: dict[str, Callable[[Connection, OpenCommand, Fields], None]] = {
    **{
        name: Connection._change_voices if command.voice_method else Connection._run_command
        for name, command in COMMANDS.items()
    },
    **_UNQUEUED,
    "models": Connection._list_models,
}
