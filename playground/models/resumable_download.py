"""A download from the Hub that can be stopped at any byte, and resumed from there.

huggingface_hub discards an unfinished file. So each file is fetched into the `blobs` directory
of its cache, where `snapshot_download` finds it and only creates the symlink.
"""

import functools
import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import httpx2
import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    WeakFileLock,
    build_hf_headers,
    disable_progress_bars,
    filter_repo_objects,
)

from playground.models import hub
from playground.protocol.errors import PlaygroundError

_PARTIAL_SUFFIX = ".part"
_TIMEOUT_SECONDS = 20
_BLOCK_BYTES = 1 << 18
Progress = Callable[[int, int], None]  # Receives the downloaded and the total byte count.


class _RemoteFile(NamedTuple):
    name: str
    revision: str
    etag: str  # For a large file, its SHA-256.
    size: int


def count_stored_bytes(repository: str) -> int:
    """Return the size of the complete and partial blobs, without using the network."""
    total = 0
    for blob in _get_blob_directory(repository).glob("*"):
        with suppress(OSError):
            total += blob.stat().st_size
    return total


def download(repository: str, progress: Progress) -> None:
    """Download `repository`. `progress` is called after each block, and may raise to cancel."""
    try:
        files = _list_remote_files(repository)
        total = sum(file.size for file in files)

        def report_progress(completed_bytes: int, file_bytes: int) -> None:
            progress(completed_bytes + file_bytes, total)

        missing = [file for file in files if not _is_stored(repository, file)]
        hub.check_free_space(repository, total - count_stored_bytes(repository))
        for index, file in enumerate(missing):
            completed_bytes = total - sum(pending.size for pending in missing[index:])
            _fetch_file(repository, file, functools.partial(report_progress, completed_bytes))
        progress(total, total)
    except OfflineModeIsEnabled as error:
        raise PlaygroundError("HF_HUB_OFFLINE is set, so nothing can be downloaded.") from error
    except httpx2.TransportError as error:
        raise PlaygroundError(
            f"Cannot reach {httpx2.URL(constants.ENDPOINT).host}. Check that you are online, and "
            "try again. What has arrived is kept."
        ) from error
    except (httpx2.HTTPError, OSError) as error:
        raise PlaygroundError(hub.format_download_error(repository, error)) from error
    with disable_progress_bars():  # Only symlinks remain to be created.
        hub.download(repository)


def _list_remote_files(repository: str) -> list[_RemoteFile]:
    info = huggingface_hub.model_info(repository, timeout=_TIMEOUT_SECONDS)
    names = [sibling.rfilename for sibling in info.siblings or ()]
    files = []
    for name in filter_repo_objects(names, **hub.FILE_PATTERNS):
        url = huggingface_hub.hf_hub_url(repository, name, revision=info.sha)
        metadata = huggingface_hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
        if not (info.sha and metadata.etag and metadata.etag.isalnum()) or metadata.size is None:
            raise PlaygroundError(f"Cannot fetch {repository}: the Hub does not describe {name}.")
        files.append(_RemoteFile(name, info.sha, metadata.etag, metadata.size))
    return files


def _is_stored(repository: str, file: _RemoteFile) -> bool:
    """Check the snapshot too, since without symlinks a file has no blob."""
    linked = huggingface_hub.try_to_load_from_cache(repository, file.name, revision=file.revision)
    return isinstance(linked, str) or (_get_blob_directory(repository) / file.etag).exists()


def _fetch_file(repository: str, file: _RemoteFile, progress: Callable[[int], None]) -> None:
    directory = hub.get_cache_directory(repository)
    partial_path = _get_blob_directory(repository) / (file.etag + _PARTIAL_SUFFIX)
    # huggingface_hub takes the same lock.
    lock = directory.parent / ".locks" / directory.name / f"{file.etag}.lock"
    for path in (partial_path, lock):
        path.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        if _is_stored(repository, file):  # Another process fetched it meanwhile.
            return
        partial_path.touch()
        if partial_path.stat().st_size < file.size:
            url = huggingface_hub.hf_hub_url(repository, file.name, revision=file.revision)
            _append_remainder(url, partial_path, progress)
        is_complete = partial_path.stat().st_size == file.size
        if not (is_complete and _matches_checksum(partial_path, file, progress)):
            partial_path.unlink()
            raise PlaygroundError(f"{file.name} arrived damaged. Try again.")
        partial_path.replace(partial_path.with_name(file.etag))


def _append_remainder(url: str, partial_path: Path, progress: Callable[[int], None]) -> None:
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if size := partial_path.stat().st_size:
        headers["Range"] = f"bytes={size}-"
    progress(size)
    with huggingface_hub.get_session().stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
    ) as response:
        response.raise_for_status()
        is_partial_response = response.status_code == 206  # A server may ignore Range.
        with partial_path.open("ab" if is_partial_response else "wb") as output:
            for block in response.iter_bytes():
                output.write(block)
                progress(output.tell())


def _matches_checksum(
    partial_path: Path, file: _RemoteFile, progress: Callable[[int], None]
) -> bool:
    if not re.fullmatch("[0-9a-f]{64}", file.etag):
        return True
    digest = hashlib.sha256()
    with partial_path.open("rb") as source:
        while block := source.read(_BLOCK_BYTES):
            digest.update(block)
            progress(file.size)
    return digest.hexdigest() == file.etag


def _get_blob_directory(repository: str) -> Path:
    return hub.get_cache_directory(repository) / "blobs"
