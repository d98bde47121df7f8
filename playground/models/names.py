"""Validates and suggests the names of user models."""

import itertools
import re
import unicodedata
from pathlib import Path

from playground.protocol.errors import BadRequest
from playground.runtime import paths

_MAX_LENGTH = 60  # File systems allow 255 bytes, and a character takes up to 4.
_PUNCTUATION = "-_.'()+=&@"
_ALLOWED = f" \u2019{_PUNCTUATION}"  # Includes the typographic apostrophe, U+2019.
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com[\d¹²³]|lpt[\d¹²³]) *(\..*)?", re.IGNORECASE)


def validate_name(name: str) -> str:
    """Return `name` normalized, if it is safe as a directory, in a URL and in a blend."""
    name = unicodedata.normalize("NFC", name.strip()[: 4 * _MAX_LENGTH])
    is_plain = all(
        unicodedata.category(character)[0] in "LMN" or character in _ALLOWED for character in name
    )
    if not (is_plain and name[:1].isalnum() and len(name) <= _MAX_LENGTH) or name[-1] == ".":
        raise BadRequest.for_option(
            "name",
            f"it has 1 to {_MAX_LENGTH} letters, digits, spaces and {' '.join(_PUNCTUATION)}, "
            "begins with a letter or digit, and does not end with a dot.",
        )
    if _WINDOWS_DEVICE.fullmatch(name):
        raise BadRequest.for_option("name", f"Windows keeps {name} for a device. Choose another.")
    return name


def suggest_name(checkpoint: Path) -> str:
    """Return an unused model name, based on the project directory that holds `checkpoint`."""
    directories = [parent.name.lstrip(".") for parent in checkpoint.resolve().parents]
    project = next((name for name in directories if name not in ("", "models")), "export")
    names = itertools.chain([project], (f"{project}-{number}" for number in itertools.count(2)))
    roots = (paths.get_user_models_directory(), paths.BUNDLED_MODELS)
    return next(name for name in names if not any((root / name).exists() for root in roots))
