"""Downloads repositories from the Hugging Face Hub into Hugging Face's cache."""

import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

lazy import huggingface_hub
lazy from huggingface_hub import constants
lazy from huggingface_hub.errors import CachedRepoTreeNotFoundError
lazy from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

from playground.models.capacity import check_disk
from playground.models.formats.json_files import read_json
from playground.models.formats.transformers_weights import list_weight_files
from playground.protocol.errors import BadModel, UnknownModel, get_first_line

PREFIX, GGUF_SUFFIX = "hf:", ".gguf"
BUNDLED_BASE = "HuggingFaceTB/SmolLM2-135M"  # The base model of the bundled adapters.
CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Keyword arguments for huggingface_hub's functions, which select the files to download.
FILE_PATTERNS: dict[str, Any] = {
    "allow_patterns": [
        "*.json",
        "model*.safetensors",
        ADAPTER_WEIGHTS,
        "*.model",
        "merges.txt",
        "*.jinja",
    ],
    "ignore_patterns": ["*/*"],
}
_OPTIONAL_FILES = (TOKENIZER_CONFIG, GENERATION_CONFIG, CHAT_TEMPLATE)
_MAX_TIMEOUT_SECONDS = 86_400
_HTTP_REASONS = {
    401: "the Hub has no such public model. For a private or gated one, set HF_TOKEN.",
    403: "access was refused. A proxy or firewall may block the Hub, or the model may need its "
    "licence accepted and HF_TOKEN set.",
    404: "the Hub has no such model or file.",
    429: "the Hub has had too many requests. Try again in a few minutes.",
    500: "the Hub is failing. Try again later.",
}
log = logging.getLogger("playground")


def download(repository: str) -> Path:
    """Return a snapshot of `repository`. Use the network only if no cached one is complete.

    Here and below, `repository` may be OWNER/NAME/FILE.gguf, whose snapshot is that file.
    """
    if snapshot := find_snapshot(repository):
        return snapshot
    log.info("Fetching %s from Hugging Face.", repository)
    # A very large value, which is set to disable the timeout, overflows httpcore2's call of poll().
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    fetch: Callable[..., Any] = partial(
        huggingface_hub.snapshot_download, repository, **FILE_PATTERNS
    )
    if file := _split_file_reference(repository):
        fetch = partial(huggingface_hub.hf_hub_download, *file)
    _check_disk_space(repository, fetch)
    try:
        snapshot = Path(fetch())
    except Exception as error:  # The library's errors have no common base class.
        raise UnknownModel(format_download_error(repository, error)) from error
    if file:
        return snapshot
    gguf_files = _read_listing(repository, snapshot, {"allow_patterns": f"*{GGUF_SUFFIX}"})
    if gguf_files and not any(snapshot.glob("*.safetensors")):
        raise UnknownModel(
            f"{repository} has GGUF files. Name one, as in {PREFIX}{repository}/{gguf_files[0]}"
        )
    # When the Hub is unreachable, the library returns the cached snapshot without checking it.
    if not _read_listing(repository, snapshot) and _is_unresolved(snapshot, TOKENIZER_CONFIG):
        raise UnknownModel(
            f"Cannot fetch {repository}: the Hub is unreachable, and the cached snapshot "
            f"{snapshot} lacks {TOKENIZER_CONFIG}."
        )
    return snapshot


def format_download_error(repository: str, error: BaseException) -> str:
    """Explain an HTTP status in `error` or its cause, which the library formats as "403: None"."""
    responses = (getattr(source, "response", None) for source in (error, error.__cause__))
    status = next((response.status_code for response in responses if response is not None), 0)
    reason = _HTTP_REASONS.get(min(status, 500))
    explanation = f"{reason} (HTTP {status})" if reason else get_first_line(error)
    return f"Cannot fetch {repository}: {explanation}"


def list_cached_repositories() -> list[str]:
    """Return the cached model repositories, complete or not, and their GGUF files' references."""
    cache = Path(constants.HF_HUB_CACHE).resolve()
    names = [path.name.removeprefix("models--") for path in cache.glob("models--*")]
    files = cache.glob(f"models--*/snapshots/*/**/*{GGUF_SUFFIX}")
    return [name.replace("--", "/") for name in names] + [*filter(None, map(get_repository, files))]


def is_downloaded(repository: str) -> bool:
    """Return whether a complete snapshot is cached, without using the network."""
    return find_snapshot(repository) is not None


def is_usable_offline(repository: str) -> bool:
    """Return whether a cached snapshot lacks only optional files, if any."""
    return find_snapshot(repository, (TOKENIZER_CONFIG,)) is not None


def get_cache_directory(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"))


def find_snapshot(repository: str, optional: tuple[str, ...] = _OPTIONAL_FILES) -> Path | None:
    """Return the latest complete snapshot of the main branch, without using the network."""
    with suppress(OSError, ValueError):  # The repository is not cached, or its name is invalid.
        if file := _split_file_reference(repository):
            snapshots = _list_main_snapshots(get_cache_directory(file[0]).resolve())
            return next(filter(Path.is_file, (snapshot / file[1] for snapshot in snapshots)), None)
        for snapshot in _list_main_snapshots(get_cache_directory(repository).resolve()):
            with suppress(BadModel):
                if _is_complete(repository, snapshot, optional):
                    return snapshot
    return None


def get_repository(path: Path) -> str | None:
    """Return the repository for which `download` yields `path`, if there is one."""
    for snapshot in (path, *path.parents) if path.suffix == GGUF_SUFFIX else [path]:
        repository_type, *parts = snapshot.parent.parent.name.split("--")
        if snapshot.parent.name == "snapshots" and repository_type == "models":
            repository = "/".join([*parts, *path.relative_to(snapshot).parts])
            return repository if find_snapshot(repository) == path else None
    return None


def has_tokenizer(directory: Path) -> bool:
    has_bpe_files = (directory / "vocab.json").is_file() and (directory / "merges.txt").is_file()
    return (directory / TOKENIZER).is_file() or has_bpe_files or any(directory.glob("*.model"))


def _split_file_reference(reference: str) -> tuple[str, str] | None:
    """Return the repository and the file's path in it, if `reference` is OWNER/NAME/FILE.gguf."""
    parts = reference.split("/", 2)
    is_file = len(parts) == 3 and reference.endswith(GGUF_SUFFIX)
    return ("/".join(parts[:2]), parts[2]) if is_file else None


def _check_disk_space(repository: str, fetch: Callable[..., Any]) -> None:
    byte_count = 0
    with suppress(Exception):  # The download itself reports the error.
        files = fetch(dry_run=True)
        files = files if isinstance(files, list) else [files]
        byte_count = sum(file.file_size for file in files if file.will_download)
    check_free_space(repository, byte_count)


def check_free_space(repository: str, byte_count: int) -> None:
    cache = Path(constants.HF_HUB_CACHE).absolute()
    free_count = shutil.disk_usage(next(filter(Path.exists, [cache, *cache.parents]))).free
    check_disk(repository, byte_count, cache, free_count, "HF_HOME")


def _list_main_snapshots(directory: Path) -> list[Path]:
    """Return the snapshot at refs/main, then those that no other ref names, newest first.

    Any program that requests one file of a newer commit moves refs/main to that commit.
    """
    refs, snapshots = directory / "refs", directory / "snapshots"
    head = snapshots / (refs / "main").read_text("ascii")
    named = {ref.read_text("ascii") for ref in refs.rglob("*") if ref.is_file()}
    earlier = [snapshot for snapshot in snapshots.iterdir() if snapshot.name not in named]
    return [head, *sorted(earlier, key=os.path.getmtime, reverse=True)]


def _is_complete(repository: str, snapshot: Path, optional: tuple[str, ...]) -> bool:
    """Return whether `snapshot` lacks no file, although another program may have fetched it."""
    is_adapter = (snapshot / ADAPTER_CONFIG).is_file()
    required = [snapshot / ADAPTER_WEIGHTS] if is_adapter else list_weight_files(snapshot)
    has_metadata = is_adapter or ((snapshot / CONFIG).is_file() and has_tokenizer(snapshot))
    if not has_metadata or not all(path.is_file() for path in required):
        return False
    if listing := _read_listing(repository, snapshot):
        return all((snapshot / name).is_file() for name in listing)
    settings = snapshot / TOKENIZER_CONFIG
    has_inline_template = settings.is_file() and "chat_template" in read_json(settings, dict)
    names = set(optional) - ({CHAT_TEMPLATE} if has_inline_template else set())
    return not any(_is_unresolved(snapshot, name) for name in names)


def _read_listing(
    repository: str, snapshot: Path, patterns: dict[str, Any] = FILE_PATTERNS
) -> list[str]:
    """Return the commit's files that match `patterns`. Only `snapshot_download` caches them."""
    try:
        files = huggingface_hub.get_cached_repo_tree(repository, revision=snapshot.name)
    except CachedRepoTreeNotFoundError:
        return []
    return list(filter_repo_objects([file.path for file in files], **patterns))


def _is_unresolved(snapshot: Path, name: str) -> bool:
    """Return whether the file `name` is neither cached nor recorded as absent from the commit."""
    absence_marker = snapshot.parents[1] / ".no_exist" / snapshot.name / name
    return not ((snapshot / name).is_file() or absence_marker.exists())
