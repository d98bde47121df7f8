"""The locations of the bundled files, the user's data and the cache."""

import atexit
import functools
import logging
import os
import shutil
import tempfile
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).parents[1]
# static/ and models/ are under bundled/ in a wheel, and beside the package in a checkout.
_BUNDLE_ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
STATIC = _BUNDLE_ROOT / "static"
BUNDLED_MODELS = _BUNDLE_ROOT / "models"


def get_data_directory() -> Path:
    default = platformdirs.user_data_path("playground", appauthor=False)
    return Path(os.environ.get("PLAYGROUND_DATA") or default)


def get_user_models_directory() -> Path:
    return Path(os.environ.get("PLAYGROUND_MODELS") or get_data_directory() / "models")


def get_documents_directory() -> Path:
    default = get_data_directory() / "documents"
    return expand_user(os.environ.get("PLAYGROUND_DOCUMENTS") or default).absolute()


def expand_user(name: str | Path) -> Path:
    """Expand ~ in `name`. Unlike `Path.expanduser`, do not raise for an unknown user."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def get_cache_directory() -> Path:
    default = platformdirs.user_cache_path("playground", appauthor=False)
    return _ensure_writable_directory(Path(os.environ.get("PLAYGROUND_CACHE") or default))


@functools.cache
def _ensure_writable_directory(directory: Path) -> Path:
    """Return `directory` or, if it is read-only or full, a temporary one for this process."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory, buffering=0) as probe:
            probe.write(b"\0")
    except OSError as error:
        logging.getLogger("playground").warning(
            "Cannot write to the cache %s: %s. Every start will be slow until PLAYGROUND_CACHE "
            "names a directory that can be written.",
            *(directory, error.strerror),
        )
        directory = Path(tempfile.mkdtemp(prefix="playground-"))
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory
