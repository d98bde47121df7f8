"""Loads the models and runs a server. Import it only after gevent has patched the process."""

import functools
import logging
import os
import socket
import stat
import sys
from collections.abc import Callable
from dataclasses import dataclass

from flask import Flask

from playground.models import bases
from playground.models.formats.source import ImportOptions, ModelSource
from playground.models.sources import list_bundled_adapters
from playground.models.versions import scan_versions
from playground.protocol.errors import PlaygroundError
from playground.protocol.limits import Limits
from playground.protocol.options import Compute
from playground.runtime import process
from playground.sdk.local import Playground
from playground.sdk.warm_up import warm_up
from playground.server.access import Access
from playground.server.app import create_app
from playground.server.base_installer import BaseInstaller
from playground.server.listener import serve
from playground.server.model_watcher import ModelWatcher
from playground.server.service import Service
from playground.server.startup import StartupResponder


@dataclass(frozen=True)
class Launcher:
    access: Access
    find_sources: Callable[[], list[ModelSource]]
    watches_user_models: bool
    import_options: ImportOptions
    compute: Compute
    cache_size: int | None
    limits: Limits

    def load_app(self, on_status: Callable[[str], None] = lambda message: None) -> Flask:
        versions, sources = scan_versions(), self.find_sources()
        default_base = bases.read_default_base() if list_bundled_adapters() else None
        if default_base and default_base.is_on_hub and self.watches_user_models:
            self._add_base(sources, default_base)
        # /health needs no key, so it must not name the models of a server that has one.
        names = "the models" if self.access.api_key else ", ".join(s.name for s in sources)
        on_status(f"Preparing {names}. A first start compiles code for this CPU and packs weights.")
        warm_up(sources, self.compute, lambda text, _: on_status(f"Preparing {names}. {text}"))
        playground = Playground(
            sources, self.compute, self.cache_size, self.limits, skip_broken=True
        )
        options = self.import_options
        watcher = ModelWatcher(playground, versions, options) if self.watches_user_models else None
        service = Service(playground, watcher, default_base.name if default_base else None)
        app = create_app(service, self.access, BaseInstaller(service, options, self.compute))
        process.tune_for_serving()
        return app

    def run_server(self, listener: socket.socket, url: str) -> None:
        """Serve on `listener` until SIGINT or SIGTERM."""
        startup = StartupResponder(self.access)
        with startup.run(listener):
            if sys.stdout.isatty():  # A parent process treats the first line as the ready signal.
                self._print_address("starting at", url)
            app = self.load_app(startup.set_message)
        on_ready = functools.partial(self._print_address, "at", url)
        serve(app, app.extensions["playground"], listener, startup.deferred, on_ready)

    def _add_base(self, sources: list[ModelSource], base: bases.Base) -> None:
        """Append `base`, so that the first model, which requests default to, stays the same."""
        try:
            if all(source.name != base.name for source in sources):
                sources.append(bases.open_cached_base(base, self.import_options))
        except PlaygroundError as error:
            logging.getLogger("playground").warning("Skipping %s: %s", base.name, error)

    def _print_address(self, state: str, url: str) -> None:
        """Include the token, unless standard output is a log that others may read."""
        if url.startswith("http") and not _is_stdout_shared():
            url += f"/#token={self.access.token}"
        elif url.startswith("http"):
            print("The address omits the owner's token. See: playground token -h", file=sys.stderr)
        print(f"Playground is {state} {url}", flush=True)


def _is_stdout_shared() -> bool:
    """Return whether stdout is a file that others can read, or systemd's journal."""
    status = os.fstat(1)
    if stat.S_ISREG(status.st_mode):
        return bool(status.st_mode & (stat.S_IRGRP | stat.S_IROTH))
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"
