"""The options of `playground train`. This module does not import torch."""

from pathlib import Path

import msgspec

from playground.models.formats.voice_card import VoiceCard
from playground.models.formats.weights_file import Storage
from playground.protocol.errors import BadRequest
from playground.training.examples import Example


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The command's help documents each field. None selects a default in `defaults.py`."""

    minutes: float = 3
    source: str | None = None
    scratch: bool = False
    tokenizer: str | None = None
    architecture: str | None = None
    size: float | None = None
    pieces: int | None = None
    dropout: float | None = None
    learning_rate: float | None = None
    passes: float | None = None
    lead_in: float | None = None
    examples: tuple[Example, ...] = ()


class Hyperparameters(msgspec.Struct, frozen=True, kw_only=True):
    """The resolved settings of one run. Resume files store these field names."""

    rows: int
    learning_rate: float
    dropout: float
    passes: float  # Maximum epochs. The time limit can end the schedule sooner.
    lead_in: float  # The fraction of rows that have lead-ins.


class Output(msgspec.Struct, frozen=True, kw_only=True):
    """The output path and metadata. Changing them does not prevent resuming a run."""

    path: Path
    force: bool = False
    storage: Storage = "float16"
    description: str = ""
    prompts: tuple[str, ...] = ()
    credit: str = ""
    banned: tuple[str, ...] = ()

    def create_card(self, inherited_bans: tuple[str, ...] = ()) -> VoiceCard:
        banned = tuple(dict.fromkeys(inherited_bans + self.banned))
        try:
            return VoiceCard(
                description=self.description,
                prompts=self.prompts,
                credit=self.credit,
                banned=banned,
            )
        except ValueError as error:
            raise BadRequest(f"Bad --ban: {error}.") from error
