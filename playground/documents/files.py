"""Staging of private files, and a cache of values that are computed from files."""

import hashlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from playground.runtime.disk_cache import get_file_version

# The mtime resolution of FAT. A file modified within this interval can change again without
# changing its `stat` result, so `FileCache` does not cache it.
_MTIME_RESOLUTION_NS = 2_000_000_000


class FileCache[Value]:
    """Caches `compute(contents)` for each path, until the file changes."""

    def __init__(self, compute: Callable[[bytes], Value]) -> None:
        self._compute = compute
        self._entries: dict[Path, tuple[tuple[int, ...], Value]] = {}

    def get_value(self, path: Path) -> Value:
        _, mtime_ns, *_ = signature = get_file_version(path)
        if (entry := self._entries.get(path)) and entry[0] == signature:
            return entry[1]
        is_stable = time.time_ns() - mtime_ns > _MTIME_RESOLUTION_NS
        value = self._compute(path.read_bytes())
        if is_stable:
            self._entries[path] = (signature, value)
        return value


def compute_sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def stage_file(path: Path, data: bytes) -> None:
    """Create `path` with mode 0600, write `data`, and flush it to disk."""
    path.unlink(missing_ok=True)
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def list_file_names(directory: Path, suffix: str) -> list[str]:
    """List the non-hidden files in `directory` that end in `suffix`, in any letter case."""
    with os.scandir(directory) as entries:
        names = [entry.name for entry in entries if entry.is_file()]
    return sorted(name for name in names if name.lower().endswith(suffix) and name[0] != ".")
