"""Private, atomic and durable writes of files and directories.

Data is written in a hidden staging directory beside its destination, flushed, and renamed. The
writer holds a file lock meanwhile. The operating system releases that lock when the process dies,
which is how `remove_stale_staging` distinguishes an abandoned staging directory from one that is in
use.
"""

import errno
import os
import secrets
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

lazy import filelock

_STAGING_PREFIX = ".playground-staging-"


def write_file(path: Path, data: bytes, *, exist_ok: bool = True) -> None:
    """Write `data` to `path` with mode 0600. A symbolic link at `path` is followed.

    Raise FileExistsError if `path` exists and `exist_ok` is false.
    """
    path = path.resolve()
    with _create_staging(path.parent) as staging:
        staged = staging / path.name
        staged.write_bytes(data)
        _chmod_and_sync_file(staged)
        if exist_ok:
            staged.replace(path)
        else:
            path.hardlink_to(staged)  # Unlike a rename, this fails if `path` exists.
    sync_directory(path.parent)


@contextmanager
def write_directory(
    path: Path, marker: str, *, exist_ok: bool = True, obsolete: Collection[str] = ()
) -> Iterator[Path]:
    """Yield an empty directory, then publish the files written in it at `path` with mode 0600.

    A new directory appears in one rename, with mode 0700. An existing one keeps its other files,
    except those named in `obsolete`, and receives `marker` last: readers detect the directory by
    that file. Raise FileExistsError if `path` is not empty and `exist_ok` is false.
    """
    path = path.resolve()
    with _create_staging(path.parent) as staging:
        yield staging
        names = sorted((file.name for file in staging.iterdir()), key=lambda name: name == marker)
        for name in names:
            _chmod_and_sync_file(staging / name)
        if exist_ok and path.is_dir():
            for name in set(obsolete) - set(names):
                (path / name).unlink(missing_ok=True)
            for name in names:
                (staging / name).replace(path / name)
        else:
            _rename_directory(staging, path)
    sync_directory(path)
    sync_directory(path.parent)


def remove_stale_staging(directory: Path) -> None:
    """Remove the staging directories that killed writers left in `directory`."""
    for staging in directory.glob(f"{_STAGING_PREFIX}*/"):
        with suppress(OSError), _lock_staging(staging):  # filelock.Timeout is an OSError.
            shutil.rmtree(staging)


def sync_directory(directory: Path) -> None:
    """Flush renames in `directory` to disk. Windows and some network file systems cannot."""
    if sys.platform != "win32":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)


@contextmanager
def _create_staging(parent: Path) -> Iterator[Path]:
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    remove_stale_staging(parent)
    staging = parent / f"{_STAGING_PREFIX}{secrets.token_hex(8)}"
    with _lock_staging(staging):  # Lock before `mkdir`, so that `staging` never appears stale.
        staging.mkdir(mode=0o700)
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def _lock_staging(staging: Path) -> Iterator[None]:
    lock_file = staging.with_name(f"{staging.name}.lock")
    lock = filelock.FileLock(lock_file, blocking=False)
    lock.acquire()
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            lock_file.unlink()


def _chmod_and_sync_file(path: Path) -> None:
    """Set mode 0600 on `path` and flush it to disk."""
    with suppress(PermissionError):  # FAT has no permissions.
        path.chmod(0o600)
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _rename_directory(source: Path, destination: Path) -> None:
    try:
        source.rename(destination)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.ENOTDIR):
            raise FileExistsError(errno.EEXIST, error.strerror, str(destination)) from error
        raise
