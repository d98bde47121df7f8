"""Converts a fastai checkpoint to a model directory, and caches the conversions."""

import dataclasses
import logging
from pathlib import Path
from typing import Self

import msgspec
from msgspec.structs import replace

from playground import __version__
from playground.architectures.transformer_xl import TransformerXlConfig
from playground.models.formats import weights_file
from playground.models.formats.fastai.checkpoint import Checkpoint, read_checkpoint
from playground.models.formats.fastai.mismatch import find_mismatch
from playground.models.formats.fastai.pairing import (
    Candidates,
    find_tokenizer_file,
    read_pieces,
    read_vocabulary,
)
from playground.models.formats.model_directory import (
    FORMAT,
    Manifest,
    ModelDirectory,
    check_destination,
    make_tokenizer,
    validate_model,
    write_directory,
)
from playground.models.formats.source import ImportOptions
from playground.protocol.errors import BadModel, UnknownModel
from playground.runtime import disk_cache
from playground.tokenization.native_tokenizer import TextRules
from playground.tokenization.word_splitter import guess_language

log = logging.getLogger("playground")
_NOTES = "notes.json"
_NO_DECODER = (
    "the file holds an encoder alone, so its embedding serves as the decoder. The decoder's bias "
    "is missing, so rare words are too likely, and perplexity rises by an eighth or more. "
    "learn.save keeps the whole language model"
)


class ConvertedCheckpoint(ModelDirectory):
    """A fastai checkpoint, converted once to a model directory in the cache."""

    @classmethod
    def matches_path(cls, path: Path) -> bool:
        return path.is_file()

    @classmethod
    def from_path(
        cls, path: Path, name: str, options: ImportOptions, open_base: object = None
    ) -> Self:
        """Convert `path` unless its conversion is cached, and log the conversion's assumptions."""
        files = {"": path} | Candidates(path, options.tokenizer, options.vocab).list_files()
        checksums = {role: weights_file.compute_checksum(file) for role, file in files.items()}
        flags = replace(options, tokenizer=None, vocab=None)
        key = __version__, FORMAT, path.name, checksums, flags
        entry = disk_cache.get_entry_path("converted", *key)

        def write_entry(directory: Path) -> None:
            notes = convert_checkpoint(path, directory, options)
            (directory / _NOTES).write_bytes(msgspec.json.encode(notes))

        if not disk_cache.is_intact(entry):
            try:
                disk_cache.build_entry(entry, write_entry)
            except OSError as error:
                raise BadModel(
                    f"Cannot write to {entry.parent}: {error.strerror}. "
                    "Set PLAYGROUND_CACHE to a directory that can be written."
                ) from error
        for note in msgspec.json.decode((entry / _NOTES).read_bytes(), type=list[str]):
            log.info("%s: %s", name, note)
        source = cls.open(entry, name)
        source.original_path = path
        return source


def open_classic_model(
    vocab_prefix: str, model_file: str, transformerxl: bool, options: ImportOptions
) -> ModelDirectory:
    """Open the model of `serve PORT VOCAB_PREFIX MODEL_FILE [--transformerxl]`."""
    path, name = Path("models") / f"{model_file}.pth", model_file
    if not path.is_file():
        if not Path(model_file).is_file():
            raise UnknownModel(f"There is no checkpoint {path} or {model_file}.")
        path, name = Path(model_file), Path(model_file).stem
    tokenizer_path = find_tokenizer_file(vocab_prefix)
    options = replace(options, tokenizer=options.tokenizer or tokenizer_path)
    vocab_path = tokenizer_path.with_suffix(".vocab")
    # Ignore a .vocab file in the tokenizer's own order, so that fastai 2's vocab.pkl is found.
    is_candidate = not options.vocab and vocab_path.is_file()
    if is_candidate and read_vocabulary(vocab_path) != read_pieces(tokenizer_path):
        options = replace(options, vocab=vocab_path)
    model = ConvertedCheckpoint.from_path(path, name, options)
    if transformerxl and not isinstance(model.manifest.network, TransformerXlConfig):
        log.warning("%s: ignoring --transformerxl, since the file holds an AWD-LSTM", name)
    return model


def convert_checkpoint(
    path: Path, target: Path, options: ImportOptions, description: str = "", force: bool = False
) -> list[str]:
    """Write the checkpoint at `path` to the directory `target`, and return the assumptions made."""
    check_destination(target, force)
    checkpoint = read_checkpoint(path)
    pairing = Candidates(path, options.tokenizer, options.vocab).find_pairing(checkpoint)
    notes = list(pairing.notes) + ([] if checkpoint.has_decoder else [_NO_DECODER])
    text = TextRules()
    if pairing.pieces and not pairing.model:
        language = options.language or _get_recorded_language(path, checkpoint)
        text = TextRules(language=language or guess_language(pairing.pieces))
        notes += [] if language else [f"assuming spaCy's language {text.language} (set --language)"]
    manifest = Manifest(network=checkpoint.config, text=text, description=description)
    manifest = manifest.with_options(options)
    if isinstance(network := manifest.network, TransformerXlConfig):
        if options.mem_len is None and "memory" not in checkpoint.settings:
            notes.append(f"assuming a memory length of {network.memory} (set --mem-len)")
        if options.activation is None and "activation" not in checkpoint.settings:
            notes.append(f"assuming the activation {network.activation} (set --activation)")
    storage: weights_file.Storage = "float16" if checkpoint.float16 else "float32"
    try:
        tokenizer = make_tokenizer(pairing.model, pairing.pieces, manifest.text)
        validate_model(network, checkpoint.tensors, tokenizer)
    except BadModel as error:
        raise BadModel(f"{path}: {error}") from error
    if mismatch := find_mismatch(
        dataclasses.replace(checkpoint, config=network), tokenizer, path.stem
    ):
        raise BadModel(" ".join([f"{path} {mismatch}", *(f"({note})" for note in pairing.notes)]))
    write_directory(target, manifest, checkpoint.tensors, tokenizer, storage, force)
    return notes


def _get_recorded_language(path: Path, checkpoint: Checkpoint) -> str | None:
    if (splitter := checkpoint.text.splitter) not in (None, "SpacyTokenizer"):
        raise BadModel(
            f"{path} splits its words with {splitter}, and Playground splits them with spaCy. "
            "If the two agree, name spaCy's language with --language."
        )
    return checkpoint.text.language
