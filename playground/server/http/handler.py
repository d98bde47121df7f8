"""One HTTP request: reading its options, running its task, and writing its reply."""

import codecs
from collections.abc import Iterator
from typing import Any

import flask
import gevent.queue
import msgspec
from flask import Response, g
from werkzeug.datastructures import Headers, MultiDict

from playground.protocol.errors import BadRequest
from playground.protocol.events import Event, Failed, Finished, Tokens, get_reply
from playground.protocol.parsing import decode_string_fields, read_json
from playground.server.access import get_access
from playground.server.request_context import DISCONNECT_POLL_SECONDS, resolve_proxy
from playground.server.service import get_service
from playground.tasks.task import Task

# At this many queued events, `HttpJob` pauses its job until the queue is empty.
_MAX_UNREAD_EVENTS = 8


class _JsonResponse(Response):
    def get_wsgi_headers(self, environ: Any) -> Headers:
        return self.headers  # Werkzeug would copy them, to adjust a redirect or an empty response.


def make_json_response(body: Any, status: int = 200) -> Response:
    return _JsonResponse(msgspec.json.encode(body) + b"\n", status, content_type="application/json")


def may_manage() -> bool:
    return get_access().may_manage(flask.request)


def read_request_fields(with_files: bool = False) -> dict[str, Any]:
    """Return the options of the query string, overridden by those of the form or JSON body."""
    request, context, service = (
        resolve_proxy(flask.request),
        resolve_proxy(g).context,
        get_service(),
    )
    limits, limit = service.limits, "message"
    if with_files:
        g.body_limit = limit = "upload"
        request.max_content_length = request.max_form_memory_size = limits.upload + 1
    body = request.get_data()
    # Werkzeug truncates a chunked body at `max_content_length`, one byte over the limit.
    limits.check(limit, len(body))
    context.size = len(body) + len(request.query_string)
    fields: dict[str, Any]
    # Detect JSON by its content: `curl -d '{...}'` sends a form Content-Type, and `fetch` sends
    # text/plain.
    starts_with_brace = body.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")
    if body and (starts_with_brace or request.is_json or not (request.form or request.files)):
        fields = read_json(body, "The body")
        if not isinstance(fields, dict):
            raise BadRequest("The body must be a JSON object of options.")
    else:
        for name in () if with_files else request.files:
            raise BadRequest.for_option(name[:80], "send it as a field, not as a file.")
        fields = _parse_form_fields(request.form)
    try:
        fields = _parse_form_fields(request.args) | fields if request.query_string else fields
    except UnicodeDecodeError:
        raise BadRequest("The query string is not UTF-8.") from None
    service.check_depth(context, fields)
    return fields


def _parse_form_fields(strings: MultiDict[str, str]) -> dict[str, Any]:
    for name, values in strings.lists():
        if len(values) > 1:
            raise BadRequest.for_option(name[:80], "give it once, and a list as JSON.")
    return decode_string_fields(strings)


class HttpJob:
    """Runs a task and yields its events. A client disconnect cancels the job."""

    def __init__(
        self, task: Task[Any], streaming: bool = False, buffers_reply: bool = True
    ) -> None:
        self._events, self._has_ended = gevent.queue.SimpleQueue(), False
        self._context = context = resolve_proxy(g).context
        self._job = get_service().create_job(
            context, task, self._enqueue_event, streaming, buffers_reply=buffers_reply
        )
        context.cleanups.append(self.cancel)
        self._job.start()

    def __iter__(self) -> Iterator[Tokens | Finished]:
        event: Event = Tokens([])
        while isinstance(event, Tokens):
            # Poll for a disconnect on every iteration, since a buffered reply has no write to fail.
            if self._context.is_disconnected():
                self._job.cancel()
            if self._job.paused and self._events.empty():
                self._job.pause(False)
            try:
                event = self._events.get(timeout=DISCONNECT_POLL_SECONDS)
            except gevent.queue.Empty:
                continue
            if isinstance(event, Failed):
                raise event.error
            yield event

    def wait_for_result(self) -> Any:
        return get_reply(self)

    def _enqueue_event(self, event: Event) -> None:
        self._events.put(event)
        self._has_ended = not isinstance(event, Tokens)
        if self._events.qsize() == _MAX_UNREAD_EVENTS:
            self._job.pause(True)

    def cancel(self) -> None:
        # Skip a finished job, since `cancel` preempts the engine's current step.
        if not self._has_ended:
            self._job.cancel()
