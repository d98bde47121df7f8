"""Downloads, packs and loads a base and the larger voices, while the server runs."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass

import gevent
from msgspec.structs import asdict

from playground.models import bases, hub
from playground.models.bases import VOICE_BASE, Base
from playground.models.capacity import PROCESS_BYTES, check_memory
from playground.models.formats.adapter_directory import AdapterDirectory
from playground.models.formats.source import ImportOptions, NetworkSource
from playground.models.sources import list_bundled_adapters
from playground.protocol.errors import BadRequest, PlaygroundError, to_public_error
from playground.protocol.options import Compute
from playground.protocol.replies import BaseStatus, InstallStatus, LargerVoicesStatus
from playground.runtime import cpu_info
from playground.sdk.warm_up import warm_up
from playground.server.bridge import run_in_thread
from playground.server.service import Service
lazy from playground.models import resumable_download


@dataclass
class _Installation:
    base: Base | None  # None for the larger voices alone.
    progress: InstallStatus
    greenlet: gevent.Greenlet | None = None  # Truthy while the installation runs.


class BaseInstaller:
    """Installs bases in a greenlet on gevent's loop, so that cancellation is immediate.

    A `base_id` of None stands for the larger voices alone.
    """

    def __init__(self, service: Service, options: ImportOptions, compute: Compute) -> None:
        self._service, self._options, self._compute = service, options, compute
        self._latest: _Installation | None = None
        self._download_bytes = {base.id: base.download_bytes for base in bases.CATALOG}

    def get_status(self, base_id: str | None) -> LargerVoicesStatus:
        if not (voices := list(list_bundled_adapters())):
            progress = InstallStatus("unavailable", 0, VOICE_BASE.download_bytes)
            return LargerVoicesStatus(**asdict(progress), base=VOICE_BASE.id, voices=[], bases=[])

        def read_status() -> LargerVoicesStatus:
            offered = self._list_bases()
            base = _find_base(offered, base_id)
            return LargerVoicesStatus(
                **asdict(self._get_progress(base)),
                base=(base or VOICE_BASE).id,
                voices=voices,
                bases=[self._describe_base(other) for other in offered],
            )

        return run_in_thread(read_status)

    def start_installation(self, base_id: str | None) -> None:
        if not list_bundled_adapters():
            raise BadRequest("This server has no larger voices to offer.")
        base = run_in_thread(lambda: _find_base(self._list_bases(), base_id))
        progress = run_in_thread(lambda: self._get_progress(base))
        if progress.state == "ready":
            self._set_default_base(base)
        elif not (self._latest and self._latest.greenlet):
            is_stored = progress.received_bytes == progress.total_bytes
            progress.state, progress.error = "loading" if is_stored else "downloading", None
            self._latest = _Installation(base, progress)
            self._latest.greenlet = gevent.spawn(self._install_base, base, progress)
        elif self._latest.base != base:
            name = (self._latest.base or VOICE_BASE).name
            raise BadRequest.for_option("base", f"{name} is being installed. Cancel that first.")

    def cancel_installation(self, base_id: str | None) -> None:
        """Cancel the installation of `base_id` or, if that is None, whichever is running."""
        latest = self._latest
        if latest and latest.greenlet:
            base = latest.base or VOICE_BASE
            if base_id in (None, base.id, base.name):
                latest.greenlet.kill()

    def _list_bases(self) -> list[Base]:
        models = self._service.playground.registry.models.values()
        return bases.list_bases(list(filter(bases.is_offered_as_base, models)))

    def _describe_base(self, base: Base) -> BaseStatus:
        precision, is_cpu = self._compute.precision, self._compute.device in ("cpu", "auto")
        memory_bytes = base.estimate_model_bytes(precision) + PROCESS_BYTES
        return BaseStatus(
            **asdict(self._get_progress(base)),
            base=base.id,
            name=base.name,
            description=base.description,
            recommended=base is bases.RECOMMENDED,
            has_chat_template=base.has_chat_template,
            memory_bytes=memory_bytes,
            fits_memory=memory_bytes <= cpu_info.get_memory_limit(),
            tokens_per_second=round(base.estimate_tokens_per_second(precision), 1)
            if is_cpu
            else None,
        )

    def _get_progress(self, base: Base | None) -> InstallStatus:
        """Return the running installation's progress, or else derive it from the disk cache."""
        latest = self._latest if self._latest and self._latest.base == base else None
        if latest and latest.greenlet:
            return latest.progress
        sizes, own_id = self._download_bytes, (base or VOICE_BASE).id
        if not self._list_unserved_names(base):
            return InstallStatus("ready", sizes.get(own_id, 0), sizes.get(own_id, 0))
        stored = self._count_stored_bytes(_list_missing_repositories(base))
        received, total = sum(stored.values()), sum(map(sizes.__getitem__, stored))
        if not stored:
            received = total = sizes.get(own_id, 0)
        elif not latest and (not stored[own_id] or (base is VOICE_BASE and self._latest)):
            received, total = 0, total - received  # Another installation fetched these bytes.
        error = latest.progress.error if latest else None
        return InstallStatus("failed" if error else "missing", received, total, error)

    def _count_stored_bytes(self, repositories: list[str]) -> dict[str, int]:
        return {
            name: min(resumable_download.count_stored_bytes(name), self._download_bytes[name])
            for name in repositories
        }

    def _list_unserved_names(self, base: Base | None) -> list[str]:
        names = [base.name] if base else list_bundled_adapters()
        return [name for name in names if name not in self._service.playground.registry.models]

    def _install_base(self, base: Base | None, progress: InstallStatus) -> None:
        try:
            if base and self._compute.device == "cpu":
                check_memory(base.name, base.estimate_model_bytes(self._compute.precision))
            self._download_repositories(
                run_in_thread(lambda: _list_missing_repositories(base)), progress
            )
            progress.state, progress.received_bytes = "loading", progress.total_bytes
            if run_in_thread(lambda: hub.is_usable_offline(VOICE_BASE.id)):
                self._load_adapters(progress if base in (None, VOICE_BASE) else None)
            if base:
                open_source = functools.partial(bases.open_cached_base, base, self._options)
                self._load_model(open_source, progress)
            self._set_default_base(base)
        except PlaygroundError as error:
            logging.getLogger("playground").warning("%s", error)
            progress.error = str(error)
        except Exception as error:
            progress.error = str(to_public_error(error))

    def _download_repositories(self, repositories: list[str], progress: InstallStatus) -> None:
        sizes = self._download_bytes
        received = run_in_thread(lambda: self._count_stored_bytes(repositories))

        def report_progress(repository: str, received_bytes: int, total_bytes: int) -> None:
            received[repository], sizes[repository] = received_bytes, total_bytes
            progress.received_bytes = sum(received.values())
            progress.total_bytes = sum(sizes[name] for name in received)
            gevent.sleep(0)  # On a fast network no read blocks, so other clients would starve.

        for repository in repositories:
            resumable_download.download(repository, functools.partial(report_progress, repository))

    def _load_adapters(self, progress: InstallStatus | None) -> None:
        for name in self._list_unserved_names(None):
            path, max_length = list_bundled_adapters()[name], self._options.max_length
            self._load_model(functools.partial(AdapterDirectory, path, name, max_length), progress)
        if self._service.watcher:  # The user's models may depend on the voices or their base.
            self._service.watcher.retry_skipped()

    def _load_model(
        self, open_source: Callable[[], NetworkSource], progress: InstallStatus | None
    ) -> None:
        def report_packing(_: str, fraction: float) -> None:
            if progress:
                progress.packed_fraction = fraction

        source = run_in_thread(open_source)
        run_in_thread(lambda: source.weights_key)  # Hashing the weights would block the loop.
        warm_up([source], self._compute, report_packing)
        playground = self._service.playground
        model = run_in_thread(functools.partial(playground.load_model, source))
        if model.name not in playground.registry.models:
            playground.put_model(model)

    def _set_default_base(self, base: Base | None) -> None:
        if base:
            self._service.default_base = base.name
            bases.save_default_base(base)


def _find_base(offered: list[Base], base_id: str | None) -> Base | None:
    if base_id is None:
        return None
    if base := next((base for base in offered if base_id in (base.id, base.name)), None):
        return base
    ids = ", ".join(base.id for base in offered)
    raise BadRequest.for_option("base", f"{base_id[:80]!r} is not offered. These are: {ids}.")


def _list_missing_repositories(base: Base | None) -> list[str]:
    """Return the repositories to download, `VOICE_BASE` first, or none if `base` is cached."""
    if base and (base not in bases.CATALOG or hub.is_downloaded(base.id)):
        return []
    repositories = dict.fromkeys([VOICE_BASE.id, (base or VOICE_BASE).id])
    return [repository for repository in repositories if not hub.is_downloaded(repository)]
