"""The cache on disk: compiled kernels, converted checkpoints, packed weights and checksums.

An entry is a directory, named by a hash of its inputs. It lists the checksums of
its files, and is rebuilt if they do not match. Any number of processes may share the cache.
"""

import functools
import hashlib
import logging
import math
import mmap
import os
import re
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args
lazy import fcntl  # Unix only.

import msgspec
lazy import filelock

from playground.runtime import paths

Kind = Literal["kernels", "converted", "packed", "checksums"]
MAX_BYTES = 4 << 30
# Entries and resumable builds used within `RETENTION_SECONDS` are kept, even above `MAX_BYTES`.
RETENTION_SECONDS = 30 * 86400
_GRACE_SECONDS = 3600  # The age at which an incomplete, non-resumable build is deleted.
MIN_MEMOIZED_BYTES = 16 << 20  # Checksums of smaller files are recomputed at every start.
_CHECKSUMS, _LOCK, _PARTIAL = "checksums.json", "lock", "partial"
# PLAYGROUND_CACHE may hold unrelated files, so only directories with these names are deleted.
_ENTRY_NAME = re.compile(r"[0-9a-f]{24}|tmp[a-z0-9_]{8}")


def get_entry_path(kind: Kind, *inputs: object) -> Path:
    """Return the directory for the result of `inputs`, which must be JSON-serializable."""
    key = hashlib.sha256(msgspec.json.encode(inputs)).hexdigest()[:24]
    return paths.get_cache_directory() / kind / key


def is_complete(entry: Path) -> bool:
    """Return whether a build of `entry` finished. Unlike `is_intact`, this reads no file."""
    return (entry / _CHECKSUMS).exists()


def is_intact(entry: Path, warn: bool = True) -> bool:
    """Verify the checksums of `entry`, and mark it as just used."""
    _prune_incomplete_entries_once(paths.get_cache_directory())
    if not is_complete(entry):
        return False
    with suppress(OSError):  # Another user's entry is still readable.
        os.utime(entry)
    with suppress(OSError, ValueError, msgspec.DecodeError):
        checksums = msgspec.json.decode((entry / _CHECKSUMS).read_bytes(), type=dict[str, bytes])
        if checksums and all(
            compute_checksum(entry / name) == value for name, value in checksums.items()
        ):
            return True
    if warn:
        logging.getLogger("playground").warning("%s is damaged, and is being rebuilt.", entry)
    return False


def build_entry(entry: Path, write: Callable[[Path], object]) -> None:
    """Call `write` with an empty directory, and move its files into `entry`.

    Another process may be reading the entry, so each file is replaced atomically.
    """
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
        staging = Path(scratch) / "entry"
        staging.mkdir()
        write(staging)
        _publish_entry(staging, entry)


def resume_entry(entry: Path, write: Callable[[Path, int], object]) -> None:
    """Like `build_entry`, but the directory keeps the files of an interrupted `write`.

    `write` also receives the disk space available for all its files, in bytes. One process at a
    time builds an entry, and the others wait for it.
    """
    staging = entry / _PARTIAL
    entry.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(entry / _LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        logging.getLogger("playground").info("Waiting for another process to build %s.", entry)
        lock.acquire()
    try:
        if not is_intact(entry, warn=False):
            (entry / _CHECKSUMS).unlink(missing_ok=True)
            staging.mkdir(exist_ok=True)
            os.utime(entry)
            _prune_entries(paths.get_cache_directory(), MAX_BYTES)
            write(staging, shutil.disk_usage(staging).free + _count_bytes(staging))
            _publish_entry(staging, entry)
            shutil.rmtree(staging)
    finally:
        lock.release()


def map_file(path: Path) -> mmap.mmap:
    """Map an entry's file. The entry is not pruned while the mapping exists."""
    with path.open("rb") as file:
        if sys.platform != "win32":
            with suppress(OSError):  # Some network file systems have no locks.
                # `mmap` keeps the lock through a duplicate descriptor.
                fcntl.flock(file, fcntl.LOCK_SH)
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if sys.platform == "linux":
        with suppress(OSError):  # Huge pages save 15% of a decode step, but Linux may lack them.
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def get_file_version(path: Path) -> tuple[int, ...]:
    """Return a key that changes when `path` is written or replaced."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def compute_checksum(path: Path) -> bytes:
    """Return a CRC-32 per MiB of `path`. Large files' results are cached by `get_file_version`.

    A cached checksum is recomputed after `RETENTION_SECONDS`, since a failing disk changes no
    timestamp.
    """
    size, _, change_ns, _ = version = get_file_version(path)
    if size < MIN_MEMOIZED_BYTES:
        return _read_checksum(path)
    entry = get_entry_path("checksums", os.fsencode(path.resolve()), version)
    if is_intact(entry) and _get_age(entry / "crc") < RETENTION_SECONDS:
        return (entry / "crc").read_bytes()
    # Sleep for one timestamp resolution (2 s on FAT), so that a later write changes the version.
    resolution = 0.02 if change_ns % 10**9 else 2
    time.sleep(min(max(resolution - (time.time() - change_ns / 1e9), 0), resolution))
    checksum = _read_checksum(path)
    with suppress(OSError):  # If the disk is full, the checksum is not cached.
        build_entry(entry, lambda staging: (staging / "crc").write_bytes(checksum))
    return checksum


def _read_checksum(path: Path) -> bytes:
    with path.open("rb", buffering=0) as file:
        blocks = iter(lambda: file.read(1 << 20), b"")
        return b"".join(zlib.crc32(block).to_bytes(4) for block in blocks)


def _publish_entry(staging: Path, entry: Path) -> None:
    checksums = {}
    (staging / _CHECKSUMS).unlink(missing_ok=True)  # An interrupted call may have left it.
    for path in _list_files(staging):
        checksums[path.relative_to(staging).as_posix()] = _read_checksum(path)
        # A memoized checksum cannot detect unflushed data lost in a power failure.
        if path.stat().st_size >= MIN_MEMOIZED_BYTES:
            with path.open("r+b") as file:
                os.fsync(file.fileno())
    (staging / _CHECKSUMS).write_bytes(msgspec.json.encode(checksums))
    for name in [*checksums, _CHECKSUMS]:
        (entry / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(entry / name)
    for name in checksums:
        compute_checksum(entry / name)  # Memoize the checksum under the renamed file's new version.
        if sys.platform == "linux":  # Evict the small pages, so that `map_file` reads huge ones.
            with (entry / name).open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    _prune_entries(paths.get_cache_directory(), MAX_BYTES)


@functools.cache
def _prune_incomplete_entries_once(root: Path) -> None:
    _prune_entries(root, math.inf)


def _prune_entries(root: Path, max_bytes: float) -> None:
    """Remove incomplete entries, then the least recently used ones down to `max_bytes`."""
    entries = []
    for path in (path for kind in get_args(Kind) for path in root.glob(f"{kind}/*")):
        with suppress(OSError):  # Another process may be pruning too.
            if _ENTRY_NAME.fullmatch(path.name) and path.is_dir():
                entries.append((is_complete(path), path.stat().st_mtime, _count_bytes(path), path))
    total_bytes = sum(size for _, _, size, _ in entries)
    for complete, _, size, path in sorted(entries):
        if complete and total_bytes <= max_bytes:
            break
        is_retained = complete or (path / _PARTIAL).exists()
        with suppress(OSError):
            if _get_age(path) > (RETENTION_SECONDS if is_retained else _GRACE_SECONDS):
                _check_entry_is_unmapped(path)
                (path / _CHECKSUMS).unlink(missing_ok=True)  # Marks the entry as incomplete.
                shutil.rmtree(path)
                total_bytes -= size


def _check_entry_is_unmapped(entry: Path) -> None:
    """Raise OSError if any process has mapped a file of `entry` with `map_file`."""
    for path in _list_files(entry):
        if sys.platform == "win32":
            path.rename(path)  # On Windows, renaming an open file fails.
        else:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _get_age(path: Path) -> float:
    return time.time() - path.stat().st_mtime


def _count_bytes(directory: Path) -> int:
    return sum(file.stat().st_size for file in _list_files(directory))


def _list_files(path: Path) -> list[Path]:
    return [file for file in path.rglob("*") if file.is_file()]
