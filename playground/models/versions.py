"""Detects changes to the user's models from the sizes and timestamps of their files."""

import functools
import os
from contextlib import suppress
from pathlib import Path

from playground.models.formats.gguf.file import GgufFile
from playground.models.formats.voice_directory import (
    MARKERS,
    VOICE_MANIFEST,
    VOICE_TEXT,
    read_manifest,
)
from playground.models.hub import GGUF_SUFFIX
from playground.protocol.errors import BadModel
from playground.runtime import paths

# Other files in a model directory, such as the user's notes, do not affect its version.
_MODEL_SUFFIXES = (".json", ".model", ".safetensors", ".jinja", "merges.txt", VOICE_TEXT)

Version = frozenset[tuple[str, int, int, int]]  # Each file's name, size, mtime and ctime.


def get_model_name(path: Path) -> str:
    return path.stem if GgufFile.matches_path(path) else path.name


def get_user_model_path(name: str) -> Path:
    """Return the directory `name` if it has a model, or else the GGUF file if there is one."""
    directory = paths.get_user_models_directory() / name
    file = paths.get_user_models_directory() / f"{name}{GGUF_SUFFIX}"
    is_file = file.is_file() and not any((directory / marker).is_file() for marker in MARKERS)
    return file if is_file else directory


def scan_versions() -> dict[str, Version]:
    """Return the version of every user model. A name that begins with a dot is temporary."""
    names = []
    with suppress(OSError):
        names = sorted(map(get_model_name, paths.get_user_models_directory().iterdir()))
    versions = {name: get_version(name) for name in names if not name.startswith(".")}
    return {name: version for name, version in versions.items() if version}


def get_version(name: str) -> Version | None:
    """Return the version of `name`. An instant voice's includes its base model's version."""
    version = _stat_model_files(name)
    if version and (base := _read_base_name(name, version)):
        return version | (_stat_model_files(base) or frozenset())
    return version


def get_base_name(name: str) -> str | None:
    """Return the name of the base of the instant voice `name`, or None for any other model."""
    return _read_base_name(name, _stat_model_files(name) or frozenset())


@functools.lru_cache(1024)
def _read_base_name(name: str, version: Version) -> str | None:
    if any(file == VOICE_MANIFEST for file, *_ in version):
        with suppress(BadModel):
            base = read_manifest(paths.get_user_models_directory() / name).base
            return base if Path(base).name == base else None
    return None


def _stat_model_files(name: str) -> Version | None:
    try:
        if GgufFile.matches_path(path := get_user_model_path(name)):
            files = {path.name: path.stat()}
        else:
            with os.scandir(path) as entries:
                model_files = (entry for entry in entries if entry.name.endswith(_MODEL_SUFFIXES))
                files = {entry.name: entry.stat() for entry in model_files}
            if files.keys().isdisjoint(MARKERS):
                return None
    except OSError, ValueError:
        return None
    return frozenset(
        (file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in files.items()
    )
