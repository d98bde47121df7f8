"""A model directory: model.json, weights.safetensors and the tokenizer. It holds no pickle."""

import hashlib
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from playground.architectures.native_config import Tensors
from playground.architectures.registry import ModelConfig
from playground.architectures.transformer_xl import TransformerXlConfig
from playground.models.formats import weights_file
from playground.models.formats.json_files import read_file, read_json, read_versioned_json
from playground.models.formats.source import BaseOpener, ImportOptions, WeightsSource
from playground.models.formats.voice_card import VoiceCard
from playground.models.formats.weights_file import Storage
from playground.protocol.errors import BadModel
from playground.protocol.options import Precision
from playground.runtime import atomic_files
from playground.tokenization.native_tokenizer import NativeTokenizer, TextRules
from playground.tokenization.sentencepiece_tokenizer import SentencePieceTokenizer
from playground.tokenization.word_tokenizer import WordTokenizer
lazy from playground.backends.cpu.mixed_precision import quantize_to_4_bits
lazy from playground.backends.cpu.packing import pack_tensors
lazy from playground.backends.cpu.weights import PackedWeights
lazy from playground.backends.network import Network
lazy from playground.backends.torch.loading import load_native_network
lazy from playground.models.packed_cache import cache_weights

FORMAT = 3  # The latest version. 2 adds QRNNs and word vocabularies, and 3 adds `reference`.
MANIFEST = "model.json"
WEIGHTS = "weights.safetensors"
TOKENIZER = "tokenizer.model"
PIECES = "pieces.json"  # The words, or pieces whose id order is not SentencePiece's.

_tokenizers: weakref.WeakValueDictionary[tuple[bytes, tuple[str, ...], TextRules], NativeTokenizer]
_tokenizers = weakref.WeakValueDictionary()


class Manifest(VoiceCard, frozen=True, kw_only=True):
    network: ModelConfig
    text: TextRules = TextRules()
    reference: str | UnsetType = UNSET  # An installed model's name, or an absolute path.

    def with_options(self, options: ImportOptions) -> Self:
        def drop_none(**values: object) -> dict[str, object]:
            return {name: value for name, value in values.items() if value is not None}

        network, text = self.network, self.text
        if isinstance(network, TransformerXlConfig):
            overrides = drop_none(memory=options.mem_len, activation=options.activation)
            network = replace(network, **overrides)
        overrides = drop_none(start=options.start, newline=options.newline, end=options.end)
        if text.language and options.language:
            overrides["language"] = options.language
        return replace(self, network=network, text=replace(text, **overrides))


class ModelDirectory(WeightsSource):
    """Reads its tokenizer and weights on first use."""

    marker = MANIFEST

    def __init__(self, path: Path, name: str, manifest: Manifest) -> None:
        self.path, self.name, self.manifest = path, name, manifest
        self.card, self.native_config = manifest, manifest.network
        self.architecture = manifest.network.architecture
        self.parameters = manifest.network.count_parameters()
        self.reference = manifest.reference or None

    def __reduce__(self) -> tuple[object, ...]:
        return ModelDirectory, (self.path, self.name, self.manifest)

    @classmethod
    def from_path(
        cls, path: Path, name: str, options: ImportOptions, open_base: BaseOpener
    ) -> Self:
        return cls(path, name, cls.open(path).manifest.with_options(options))

    @classmethod
    def open(cls, path: Path | str, name: str | None = None) -> Self:
        path = Path(path)
        manifest = read_versioned_json(path / MANIFEST, Manifest, FORMAT)
        weights_file.check_file(path / WEIGHTS, manifest.network.get_tensor_shapes())
        return cls(path, name or get_directory_name(path), manifest)

    @cached_property
    def tokenizer(self) -> NativeTokenizer:
        rules = self.manifest.text
        model = b"" if rules.language else read_file(self.path / TOKENIZER)
        has_piece_file = rules.language or (self.path / PIECES).exists()
        pieces = read_json(self.path / PIECES, list[str] | None) if has_piece_file else None
        key = model, tuple(pieces or ()), rules
        try:
            if (tokenizer := _tokenizers.get(key)) is None:
                tokenizer = _tokenizers[key] = make_tokenizer(model, pieces, rules)
            _check_vocab_size(tokenizer, self.manifest.network)
        except BadModel as error:
            raise BadModel(f"{self.name}: {error}") from error
        return tokenizer

    def read_tensors(self) -> Tensors:
        """Return every tensor in float32, whatever its storage type."""
        shapes = self.manifest.network.get_tensor_shapes()
        return weights_file.load_tensors(self.path / WEIGHTS, shapes)

    def pack_weights(self, precision: Precision, entry: Path) -> PackedWeights:
        config, tensors = self.manifest.network, self.read_tensors()
        if precision == "float32":
            return cache_weights(self.name, entry, pack_tensors(config, tensors, 32))
        weights = quantize_to_4_bits(config, tensors, pack_tensors(config, tensors, 8))
        return cache_weights(self.name, entry, weights)

    def load_torch_network(self, device: str, precision: Precision) -> Network:
        return load_native_network(self.manifest.network, self.read_tensors(), device)

    @cached_property
    def weights_key(self) -> str:
        checksum = weights_file.compute_checksum(self.path / WEIGHTS)
        config = msgspec.json.encode(self.manifest.network)
        return hashlib.sha256(checksum + config).hexdigest()[:24]


def make_tokenizer(model: bytes, pieces: list[str] | None, rules: TextRules) -> NativeTokenizer:
    if not rules.language:
        return SentencePieceTokenizer(model, pieces, rules)
    if not pieces:
        raise BadModel("The vocabulary has no words.")
    return WordTokenizer(pieces, rules)


def get_directory_name(path: Path) -> str:
    """Return the name of `path`, resolving "." and ".." but not a symlink."""
    return (path.resolve() if path.name in ("", "..") else path).name


def check_destination(path: Path, force: bool, files: Sequence[str] = (MANIFEST, WEIGHTS)) -> None:
    """Raise unless a model made of `files` may be written to `path`. Call it before long work."""
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not all((path / name).is_file() for name in files):
        raise BadModel(f"{path} exists and is not a model directory of this kind. Choose another.")
    if not force:
        raise BadModel(f"{path} already holds a model. Choose another name, or add --force.")


def validate_model(config: ModelConfig, tensors: Tensors, tokenizer: NativeTokenizer) -> None:
    _check_vocab_size(tokenizer, config)
    weights_file.validate_tensors(tensors, config.get_tensor_shapes())


def write_directory(
    path: Path | str,
    manifest: Manifest,
    tensors: Tensors,
    tokenizer: NativeTokenizer,
    storage: Storage = "float32",
    force: bool = False,
) -> None:
    """Writes under a temporary name and then renames, so that no reader sees a partial model."""
    path = Path(path).resolve()
    check_destination(path, force)
    validate_model(manifest.network, tensors, tokenizer)
    manifest = replace(manifest, format=_get_min_format(manifest))
    with (
        BadModel.wrap_os_errors(f"Cannot write {path}"),
        atomic_files.write_directory(path, MANIFEST, obsolete=(TOKENIZER, PIECES)) as staging,
    ):
        weights_file.save_tensors(staging / WEIGHTS, tensors, storage)
        if tokenizer.model:
            (staging / TOKENIZER).write_bytes(tokenizer.model)
        if tokenizer.is_reordered:
            (staging / PIECES).write_bytes(msgspec.json.encode(tokenizer.pieces))
        encoded = msgspec.json.format(msgspec.json.encode(manifest))
        (staging / MANIFEST).write_bytes(encoded + b"\n")


def _get_min_format(manifest: Manifest) -> int:
    """Return the lowest format version that can hold the model, for older releases to open."""
    if manifest.reference:
        return 3
    return 2 if manifest.network.architecture == "qrnn" or manifest.text.language else 1


def _check_vocab_size(tokenizer: NativeTokenizer, network: ModelConfig) -> None:
    if len(tokenizer.pieces) != network.vocab_size:
        raise BadModel(
            f"The tokenizer has {len(tokenizer.pieces):,} pieces and the network has "
            f"{network.vocab_size:,}, so they do not belong together."
        )
