"""The base class of transformer formats: the window, the precision and packing."""

import hashlib
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec

from playground.architectures.transformer_config import Checkpoint, TransformerConfig, Unsupported
from playground.models.formats.source import BaseOpener, ImportOptions, WeightsSource
from playground.protocol.errors import BadModel, get_first_line
from playground.protocol.options import Precision
from playground.runtime import disk_cache
from playground.tokenization.hub_tokenizer import HubTokenizer
lazy from playground.backends.cpu.transformer_packing import CALIBRATION_TEXT, TransformerPacker
lazy from playground.backends.cpu.weights import PackedWeights
lazy from playground.backends.network import Network
lazy from playground.backends.torch.loading import load_transformer_network
lazy from playground.models.packed_cache import stream_weights

_MAX_INT8_PARAMETERS = 1_000_000_000  # "auto" is int4 above this count. Smaller models degrade.
DEFAULT_LENGTH = 4096  # The default window, which bounds the KV cache of each sequence.
_DEFAULT_UNDESCRIBED_LENGTH = 2048  # transformers' caches are float32, and forks share nothing.
# The config keys under which architectures state their context length.
_MAX_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")

_tokenizers: weakref.WeakValueDictionary[object, HubTokenizer] = weakref.WeakValueDictionary()


class TransformerSource(WeightsSource):
    native_config: TransformerConfig | None = None
    weights: Checkpoint  # Set only if `native_config` is not None.
    window: int
    _key_files: list[Path]  # The files that `weights_key` hashes.

    def __init__(self, path: Path, name: str, max_length: int | None) -> None:
        raise NotImplementedError

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.path, self.name, self.window)

    @classmethod
    def from_path(
        cls, path: Path, name: str, options: ImportOptions, open_base: BaseOpener
    ) -> Self:
        return cls(path, name, options.max_length)

    @cached_property
    def identity(self) -> object:
        """The resolved paths and versions of the files, which is computed without reading them."""
        files = sorted(filter(Path.is_file, [self.path, *self.path.glob("*")]))
        return tuple((file.resolve(), disk_cache.get_file_version(file)) for file in files)

    @cached_property
    def weights_key(self) -> str:
        """A digest of the weights, the config and the vocabulary."""
        sources = [disk_cache.compute_checksum(file) for file in self._key_files]
        inputs = (sources, self.tokenizer.vocabulary_hash)
        return hashlib.sha256(msgspec.json.encode(inputs)).hexdigest()[:24]

    @cached_property
    def tokenizer(self) -> HubTokenizer:
        if (tokenizer := _tokenizers.get(self.identity)) is None:
            tokenizer = _tokenizers[self.identity] = self.read_tokenizer()
        return tokenizer

    def read_tokenizer(self, adapter_path: Path | None = None) -> HubTokenizer:
        """Read the tokenizer, with the overrides in the adapter at `adapter_path`."""
        raise NotImplementedError

    def resolve_precision(self, requested: Precision) -> Precision:
        return get_default_precision(self.parameters) if requested == "auto" else requested

    def pack_weights(self, precision: Precision, entry: Path) -> PackedWeights:
        assert self.native_config
        ids = self.tokenizer.encode(CALIBRATION_TEXT.read_text("utf-8"))
        vocab_size, ids = len(self.tokenizer.pieces), ids[: min([512, *self.length_limits])] or [0]
        packer = TransformerPacker(self.native_config, self.weights, vocab_size, precision, ids)
        return stream_weights(self.name, entry, packer, self.window)

    def load_torch_network(self, device: str, precision: Precision) -> Network:
        config = self.native_config
        assert config
        sizes = len(self.tokenizer.pieces), self.window
        return load_transformer_network(config, self.weights.read, *sizes, device, precision)

    def _set_window(self, config: Any, max_length: int | None) -> None:
        self.length_limits = _get_length_limits(config)
        default_length = DEFAULT_LENGTH if self.native_config else _DEFAULT_UNDESCRIBED_LENGTH
        self.window = min([max_length or default_length, *self.length_limits])

    @contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except BadModel:
            raise
        except Unsupported as error:
            message = f"Cannot load {self.name}: Playground does not implement {error}."
            raise BadModel(message) from None
        except Exception as error:  # The libraries raise many exception types for a bad file.
            raise BadModel(f"Cannot load {self.name}: {get_first_line(error)}") from error


def get_default_precision(parameters: int) -> Precision:
    return "int4" if parameters > _MAX_INT8_PARAMETERS else "int8"


def _get_length_limits(config: Any) -> list[int]:
    limits = [getattr(config, key, None) for key in _MAX_LENGTH_KEYS]
    rope = getattr(config, "rope_parameters", None)
    if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
        # Beyond this length every position's rotation changes, which invalidates the cache.
        limits.append(rope.get("original_max_position_embeddings"))
    return [limit for limit in limits if isinstance(limit, int) and limit > 0]
