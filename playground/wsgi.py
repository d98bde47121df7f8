"""The app factory: gunicorn --worker-class gevent 'playground.wsgi:create_app()'"""

import atexit
import signal
from typing import Any

import gevent
from flask import Flask
from gevent import monkey

from playground.cli.serve import APP_ONLY, serve_models
from playground.runtime.console import log_to_stderr


def create_app(*arguments: str) -> Flask:
    """Create the app from the `arguments` of `playground serve`. gunicorn binds the address."""
    if not monkey.is_module_patched("socket"):
        raise RuntimeError("Playground needs gunicorn's --worker-class gevent, and no --preload.")
    log_to_stderr()
    app: Flask = serve_models.main(list(arguments), standalone_mode=False, obj=APP_ONLY)
    service = app.extensions["playground"]
    atexit.register(service.monitor.flush)
    # Drain on SIGTERM. Otherwise gunicorn would wait for open websockets until its timeout, and
    # then close them without an `end` message.
    stop_worker: Any = signal.getsignal(signal.SIGTERM)

    def drain_and_stop_worker(*details: Any) -> None:
        draining = gevent.spawn(service.drain)
        draining.link(lambda _: stop_worker(*details))

    if callable(stop_worker):
        signal.signal(signal.SIGTERM, drain_and_stop_worker)
    return app
