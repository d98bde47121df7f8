"""One client's open sessions, and the handlers of the session commands."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from playground.models.registry import ModelRegistry, PinnedRegistry
from playground.protocol.errors import BadRequest, Busy
from playground.protocol.options import Request
from playground.protocol.parsing import parse_options
from playground.tasks.sessions import Fork, Session, Start
from playground.tasks.task import Fields, Task

type SessionTaskFactory = Callable[[ModelRegistry, Session, Fields], Task[Any]]


class PreparedCommand(NamedTuple):
    """A validated command: a task to run or, if it needs none, its reply."""

    task: Task[Any] | None = None
    reply: Any = None
    session: str | None = None  # The name of the session that the command opens, uses or closes.


class SessionStore:
    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._sessions: dict[str, tuple[Session, PinnedRegistry]] = {}
        self._names = (f"s{number}" for number in itertools.count(1))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._sessions

    def get_session(self, name: str) -> Session:
        return self._sessions[name][0]

    def discard_session(self, name: str) -> None:
        self._sessions.pop(name, None)

    def start_session(self, fields: Fields) -> PreparedCommand:
        registry = PinnedRegistry(self._registry)
        return self._add_session(Start(registry, self._allocate_name(), fields), registry)

    def fork_session(self, fields: Fields) -> PreparedCommand:
        parent, registry, options = self._find_session(fields)
        return self._add_session(
            Fork(registry, self._allocate_name(), parent, options), registry.copy()
        )

    def prepare_task(self, create_task: SessionTaskFactory, fields: Fields) -> PreparedCommand:
        session, registry, options = self._find_session(fields)
        return PreparedCommand(create_task(registry, session, options), session=session.name)

    def set_options(self, fields: Fields) -> PreparedCommand:
        session, registry, options = self._find_session(fields)
        session.set_options(registry, options)
        return PreparedCommand(reply={"session": session.name}, session=session.name)

    def close_session(self, fields: Fields) -> PreparedCommand:
        session, _, options = self._find_session(fields)
        parse_options(Request, options)
        self.discard_session(session.name)
        return PreparedCommand(reply={"session": session.name}, session=session.name)

    def _allocate_name(self) -> str:
        self._registry.limits.check("sessions", len(self._sessions) + 1, Busy)
        return next(self._names)

    def _add_session(self, task: Start | Fork, registry: PinnedRegistry) -> PreparedCommand:
        self._sessions[task.session.name] = task.session, registry
        return PreparedCommand(task, session=task.session.name)

    def _find_session(self, fields: Fields) -> tuple[Session, PinnedRegistry, Fields]:
        """Return the session that `fields` names, its registry, and the remaining fields."""
        options = dict(fields)
        name = options.pop("session", None)
        if name not in self:
            known = ", ".join(self._sessions) or "none"
            raise BadRequest.for_option("session", f"those open on this connection are: {known}.")
        return *self._sessions[name], options
