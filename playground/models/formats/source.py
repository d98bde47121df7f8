"""The contracts of a model on disk. A format implements them, and is listed in sources.py."""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, Protocol, Self

import msgspec

from playground.architectures.operations import Activation
from playground.architectures.registry import ModelConfig
from playground.architectures.transformer_config import LowRank, TransformerConfig
from playground.architectures.transformer_xl import MAX_MEMORY
from playground.models.formats.voice_card import VoiceCard
from playground.protocol.errors import BadModel
from playground.protocol.options import Precision
from playground.tokenization.tokenizer import Tokenizer
lazy from playground.backends.cpu.weights import PackedWeights
lazy from playground.backends.network import Network

type BaseOpener = Callable[[str], NetworkSource]  # Opens a base model by its reference.


class ImportOptions(msgspec.Struct, frozen=True, kw_only=True):
    """Settings that a checkpoint does not store. None keeps the detected or default value."""

    tokenizer: str | Path | None = None
    vocab: str | Path | None = None
    mem_len: int | None = None
    activation: Activation | None = None
    start: str | None = None
    newline: str | None = None
    end: str | None = None
    language: str | None = None  # spaCy's language code, for a word vocabulary.
    max_length: int | None = None  # The context window of a transformers model.

    def __post_init__(self) -> None:
        if self.mem_len is not None and not 0 <= self.mem_len <= MAX_MEMORY:
            raise BadModel(f"--mem-len must be from 0 to {MAX_MEMORY}, not {self.mem_len}.")


class ModelSource(Protocol):
    """Anything that a MODEL argument can name. Opening one reads only its metadata."""

    marker: ClassVar[str]  # The file that identifies a directory of this format, or a suffix.
    path: Path
    name: str
    card: VoiceCard
    base_reference: str | None = None  # For an instant voice, the reference to its base.

    @classmethod
    def matches_path(cls, path: Path) -> bool:
        return (path / cls.marker).is_file()

    @classmethod
    def needs_download(cls, path: Path) -> bool:
        """Return whether `from_path` would download files."""
        return False

    @classmethod
    def from_path(
        cls, path: Path, name: str, options: ImportOptions, open_base: BaseOpener
    ) -> Self: ...

    @property
    def network_source(self) -> NetworkSource:
        """The source that supplies the network: an instant voice's base, or else `self`."""

    def read_voice_text(self) -> str:
        """Return the text of an instant voice, which for other sources is empty."""
        return ""


class NetworkSource(ModelSource, Protocol):
    """A model with weights: those of `base_weights`, and possibly a LoRA on them."""

    architecture: str
    parameters: int
    # The model that `self` was fine-tuned from, which is the baseline of its offset.
    reference: str | None = None
    original_path: Path | None = None  # The user's file, if `path` holds its conversion.

    @property
    def network_source(self) -> NetworkSource:
        return self

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def weights_key(self) -> str:
        """A digest of everything that determines the network's output."""

    @property
    def base_weights(self) -> WeightsSource: ...

    def read_updates(self) -> dict[str, LowRank] | None:
        """Return the LoRA's matrices by transformers' module names, or None without a LoRA."""
        return None


class WeightsSource(NetworkSource, Protocol):
    """A model that holds all its weights. It can be pickled, for packing in a subprocess."""

    native_config: ModelConfig | TransformerConfig | None  # None if only torch can run it.
    window: int | None = None
    is_seq2seq: bool = False

    @property
    def base_weights(self) -> WeightsSource:
        return self

    @property
    def identity(self) -> object:
        """A key that is equal for sources which can share one loaded network."""
        return self

    def resolve_precision(self, requested: Precision) -> Precision:
        """Return the precision in which to pack, which is never "auto"."""
        return "float32" if requested == "float32" else "int8"

    def pack_weights(self, precision: Precision, entry: Path) -> PackedWeights:
        """Pack for the CPU kernels, into the disk cache's `entry`. Requires `native_config`."""

    def load_torch_network(self, device: str, precision: Precision) -> Network: ...
