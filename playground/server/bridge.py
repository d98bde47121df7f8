"""Calls between gevent's event loop and native threads."""

import functools
from collections.abc import Callable
from typing import Any

import gevent

from playground.protocol.errors import PlaygroundError


def wrap_for_event_loop(callback: Callable[[Any], None]) -> Callable[[Any], None]:
    """Return a thread-safe function that schedules `callback`, which must not block."""
    return functools.partial(gevent.get_hub().loop.run_callback_threadsafe, callback)


def run_in_thread[Value](function: Callable[[], Value]) -> Value:
    """Call `function` in the thread pool, blocking only the current greenlet."""

    def call_function() -> Value | PlaygroundError:
        try:
            return function()
        # Return `error`, since gevent's thread pool would print a raised error's traceback.
        except PlaygroundError as error:
            return error

    outcome: Value | PlaygroundError = gevent.get_hub().threadpool.apply(call_function)
    if isinstance(outcome, PlaygroundError):
        raise outcome
    return outcome
