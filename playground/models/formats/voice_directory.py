"""An instant voice on disk: its text and its base's name. The index is built at load time."""

import unicodedata
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Self

import msgspec

from playground.models import hub
from playground.models.formats.json_files import read_text, read_versioned_json
from playground.models.formats.model_directory import MANIFEST, ModelDirectory
from playground.models.formats.source import BaseOpener, ImportOptions, ModelSource, NetworkSource
from playground.models.formats.voice_card import VoiceCard
from playground.protocol.errors import BadModel, BadRequest, Exists, PlaygroundError, UnknownModel
from playground.protocol.limits import Limits
from playground.runtime import atomic_files, paths
from playground.text_files import reader

FORMAT = 1
VOICE_MANIFEST, VOICE_TEXT = "instant.json", "text.txt"
MIN_CHARACTERS = 2000
# An installed model's directory has one of these files.
MARKERS = (MANIFEST, hub.CONFIG, hub.ADAPTER_CONFIG, VOICE_MANIFEST)


class VoiceManifest(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: int = FORMAT
    base: str  # An installed model's name, hf:OWNER/NAME, or an absolute path.
    description: str = ""


class VoiceDirectory(ModelSource):
    """An instant voice's source. It opens its base model lazily, to reuse a loaded base."""

    marker = VOICE_MANIFEST
    base_reference: str

    def __init__(self, path: Path, name: str, open_base: BaseOpener) -> None:
        self.path, self.name, self._open_base = path, name, open_base
        manifest = read_manifest(path)
        self.base_reference, self.card = manifest.base, VoiceCard(description=manifest.description)

    @classmethod
    def from_path(
        cls, path: Path, name: str, options: ImportOptions, open_base: BaseOpener
    ) -> Self:
        return cls(path, name, open_base)

    @cached_property
    def network_source(self) -> NetworkSource:
        try:
            return self._open_base(self.base_reference)
        except PlaygroundError as error:
            raise type(error)(f"{self.name} needs its base model. {error}") from error

    def read_voice_text(self) -> str:
        """Read the text, and clean it again because users edit the file."""
        text = reader.clean_text(read_text(self.path / VOICE_TEXT))
        try:
            _check_min_length(text)
        except BadRequest as error:
            raise BadModel(f"Cannot load {self.name}: {error}") from error
        return text


def is_voice_directory(path: Path) -> bool:
    return (path / VOICE_MANIFEST).is_file() and not ModelDirectory.matches_path(path)


def read_manifest(directory: Path) -> VoiceManifest:
    return read_versioned_json(directory / VOICE_MANIFEST, VoiceManifest, FORMAT)


def list_user_voices() -> dict[str, Path]:
    manifests = paths.get_user_models_directory().glob(f"*/{VOICE_MANIFEST}")
    directories = sorted(file.parent for file in manifests if file.parent.name[0] != ".")
    return {path.name: path for path in directories if is_voice_directory(path)}


def validate_text(text: str, limits: Limits) -> str:
    """Check the length of `text` against `limits`, and return it cleaned for storage."""
    limits.check("voice", len(text) - text.count("\r\n"))  # Reject before normalizing.
    text = reader.clean_text(text)
    limits.check("voice", len(text))
    _check_min_length(text)
    return text


def check_name_and_storage(name: str, text: str, limits: Limits, replace: bool = False) -> None:
    """Raise if `name` exists or `text` exceeds `limits`. `replace` allows overwriting a voice."""
    voices = list_user_voices()
    if replace and name in voices:
        del voices[name]
    else:
        user_directory = paths.get_user_models_directory()
        for other in (*paths.BUNDLED_MODELS.glob("*"), *user_directory.glob("*")):
            # File names are case-insensitive on macOS and Windows.
            if other.name.casefold() == name.casefold() and not _is_reusable_directory(other):
                raise Exists(f"The name {other.name} is taken. Choose another.")
    limits.check("voices", len(voices) + 1)
    texts = (directory / VOICE_TEXT for directory in voices.values())
    stored_bytes = sum(file.stat().st_size for file in texts if file.is_file())
    limits.check("voice_storage", stored_bytes + len(text.encode()))


def write_voice(name: str, manifest: VoiceManifest, text: str, replace: bool = False) -> Path:
    """Write the voice atomically. `replace` allows overwriting an instant voice."""
    path = paths.get_user_models_directory() / name
    try:
        exist_ok = _is_reusable_directory(path) or (replace and is_voice_directory(path))
        with atomic_files.write_directory(path, VOICE_MANIFEST, exist_ok=exist_ok) as staging:
            (staging / VOICE_TEXT).write_bytes(text.encode() + b"\n")
            encoded = msgspec.json.format(msgspec.json.encode(manifest))
            (staging / VOICE_MANIFEST).write_bytes(encoded)
    except OSError as error:
        if isinstance(error, FileExistsError) and path.exists():
            raise Exists(f"The name {name} is taken. Choose another.") from error
        raise PlaygroundError(f"Cannot write {path}: {error.strerror}.") from error
    return path


def find_voice(name: str, voices: dict[str, Path]) -> Path:
    """Look `name` up in `voices` instead of joining it to a path, which prevents traversal."""
    if path := voices.get(name) or voices.get(unicodedata.normalize("NFC", name[:256])):
        return path
    voice_names = ", ".join(voices) or "none"
    raise UnknownModel(
        f"{name[:80]!r} is not one of your instant voices here, which are: {voice_names}."
    )


def remove_voice(path: Path) -> None:
    """Delete `VOICE_MANIFEST` and `VOICE_TEXT` in `path`. If `path` is a symlink, unlink it."""
    atomic_files.remove_stale_staging(path.parent)
    with PlaygroundError.wrap_os_errors(f"Cannot delete {path}"):
        if path.is_symlink():
            path.unlink()
            return
        (path / VOICE_MANIFEST).unlink(missing_ok=True)
        (path / VOICE_TEXT).unlink(missing_ok=True)
    with suppress(OSError):
        path.rmdir()


def format_base_error(name: str, base: str) -> str:
    return f"{name} is an instant voice, so it cannot be a base. Give both texts to {base}."


def check_causal_base(base: str, is_seq2seq: bool) -> None:
    if is_seq2seq:
        raise BadModel(f"{base} is a sequence-to-sequence model, so it cannot be a base.")


def _is_reusable_directory(path: Path) -> bool:
    """Return whether `path` is a directory with no model files, such as a deleted voice's."""
    if not path.is_dir() or path.is_symlink():
        return False
    names = (file.name.lower() for file in path.iterdir())
    return not any(
        name in (*MARKERS, VOICE_TEXT) or name.endswith(".safetensors") for name in names
    )


def _check_min_length(text: str) -> None:
    if len(text) < MIN_CHARACTERS:
        raise BadRequest(
            f"That is only {len(text):,} characters of text. An instant voice needs at least "
            f"{MIN_CHARACTERS:,}."
        )
