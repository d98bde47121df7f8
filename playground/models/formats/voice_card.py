"""A model's user-facing metadata, stored in model.json or, for other formats, voice.json."""

from pathlib import Path

import msgspec

from playground.models.formats.json_files import read_versioned_json
from playground.sampling import bans

FORMAT = 1
VOICE_CARD = "voice.json"


class VoiceCard(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: int = 1
    description: str = ""
    prompts: tuple[str, ...] = ()  # Starter prompts that suit the model.
    credit: str = ""
    banned: tuple[str, ...] = ()  # Words that the model never generates.

    def __post_init__(self) -> None:
        bans.validate_words(self.banned)


def read_voice_card(directory: Path, description: str) -> VoiceCard:
    """Read the card in `directory`, or return one with only `description` if it has none."""
    path = directory / VOICE_CARD
    if not path.exists():
        return VoiceCard(description=description)
    return read_versioned_json(path, VoiceCard, FORMAT)
