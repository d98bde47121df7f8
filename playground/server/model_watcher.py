"""Synchronizes a server's models with the user's models directory, without a restart."""

import functools
import logging
import time
import weakref

import gevent
import gevent.lock

from playground.models.formats.source import ImportOptions
from playground.models.formats.voice_directory import is_voice_directory
from playground.models.model import Model
from playground.models.sources import list_bundled_models, open_installed_model
from playground.models.versions import (
    Version,
    get_base_name,
    get_user_model_path,
    get_version,
    scan_versions,
)
from playground.protocol.errors import PlaygroundError, UnknownModel
from playground.runtime import paths, process
from playground.sdk.local import Playground
from playground.server.bridge import run_in_thread, wrap_for_event_loop

_POLL_SECONDS = 1
_STALE_SECONDS = 0.1  # A request triggers a directory scan if the last scan is older than this.
_DEBOUNCE_SECONDS = 0.05  # A model is loaded only after its files are unchanged for this interval.
log = logging.getLogger("playground")


class ModelWatcher:
    """Watches the models directory from gevent's loop, and loads models serially on a thread."""

    def __init__(
        self, playground: Playground, versions: dict[str, Version], options: ImportOptions
    ) -> None:
        """Read `versions` before loading the models, so that no file change is missed."""
        self._playground, self._options = playground, options
        # The version of each model's last load attempt, whether or not it succeeded.
        self._known_versions: dict[str, Version] = versions
        self._loads: dict[str, gevent.Greenlet] = {}
        self._load_lock = gevent.lock.Semaphore()
        self._last_scan_time = time.monotonic()
        gevent.spawn(self._poll_directory)

    def refresh_model(self, name: str) -> None:
        """Scan the directory, and wait until the model `name` is loaded, skipped or removed."""
        self.scan_directory()
        self.wait_for_model(name)

    def retry_skipped(self) -> None:
        """Retry the models that failed to load, even if their files have not changed."""
        for name in self._known_versions.keys() - self._playground.registry.models.keys():
            self._known_versions[name] = frozenset()
        self.scan_directory()

    def wait_for_model(self, name: str) -> None:
        if load := self._loads.get(name):
            load.join()

    def scan_if_stale(self) -> None:
        if time.monotonic() - self._last_scan_time > _STALE_SECONDS:
            self.scan_directory()

    def scan_directory(self) -> None:
        """Unload the models that were deleted, and start loading those that changed."""
        self._last_scan_time, versions = time.monotonic(), scan_versions()
        for name in self._known_versions | versions:
            if name in self._loads or versions.get(name) == self._known_versions.get(name):
                continue
            if name in versions or name in list_bundled_models():
                self._playground.registry.loading |= {name}
                self._loads[name] = gevent.spawn(self._load_model, name)
            else:
                self._untrack_model(name)

    def _poll_directory(self) -> None:
        while True:
            gevent.sleep(_POLL_SECONDS)
            self.scan_if_stale()

    def _load_model(self, name: str) -> None:
        """Load the model `name`, and retry while its files keep changing."""
        try:
            while (version := get_version(name)) != self._known_versions.get(name):
                gevent.sleep(_DEBOUNCE_SECONDS)
                if version == get_version(name):
                    self._load_version(name, version)
        finally:
            del self._loads[name]
            self._playground.registry.loading -= {name}

    def _load_version(self, name: str, version: Version | None) -> None:
        """Load the user's model `name` or, if `version` is None, a bundled model of that name."""
        if version:
            self._known_versions[name] = version
            path, options = get_user_model_path(name), self._options
            self._wait_for_base(name)
        elif bundled := list_bundled_models().get(name):
            del self._known_versions[name]
            path, options = bundled, ImportOptions()
        else:
            self._untrack_model(name)
            return
        try:
            with self._load_lock:
                model = run_in_thread(
                    lambda: self._playground.load_model(open_installed_model(path, options))
                )
        except (PlaygroundError, OSError) as error:
            # Any previously loaded version stays registered.
            log.warning("Skipping %s: %s", name, error)
            if isinstance(error, UnknownModel):  # `name` is a voice whose base model was deleted.
                self._unload_model(name)
            return
        # If the version changed, `model` may mix old and new files.
        if version == get_version(name):
            old_model = self._playground.registry.models.get(name)
            self._playground.put_model(model)
            self._schedule_garbage_collection(old_model)

    def _wait_for_base(self, name: str) -> None:
        if base := get_base_name(name):
            self.scan_directory()
            # Two voices that name each other as their base would deadlock.
            if not is_voice_directory(paths.get_user_models_directory() / base):
                self.wait_for_model(base)

    def _untrack_model(self, name: str) -> None:
        del self._known_versions[name]
        self._unload_model(name)

    def _unload_model(self, name: str) -> None:
        old_model = self._playground.registry.models.get(name)
        self._playground.remove_model(name)
        self._schedule_garbage_collection(old_model)

    def _schedule_garbage_collection(self, model: Model | None) -> None:
        """Collect garbage after `model` is finalized, since its network has reference cycles."""
        if model and not self._playground.uses_network(model.network):
            # Delay the collection, since the finalizer runs before `model` releases its network.
            schedule_collection = wrap_for_event_loop(
                functools.partial(gevent.spawn_later, 0.1, process.collect_garbage)
            )
            weakref.finalize(model, schedule_collection, weakref.ref(model.network))
