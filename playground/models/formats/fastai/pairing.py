"""Finds the tokenizer and the vocabulary that a checkpoint was trained with."""

import itertools
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from playground.models.formats.fastai import pickles
from playground.models.formats.fastai.checkpoint import Checkpoint
from playground.models.formats.fastai.exports import extract_vocabulary
from playground.protocol.errors import BadModel
from playground.runtime.paths import expand_user
from playground.tokenization import markup
from playground.tokenization.sentencepiece_tokenizer import list_pieces, load_processor

_MAX_FILE_BYTES = 32 << 20  # Skips the large .model files of other tools.
# fastai's vocabulary also has a few characters that SentencePiece maps to unknown.
_MIN_SHARED_FRACTION = 0.9
_TEXT_SUFFIXES = (".vocab", ".txt", ".tsv")  # A vocabulary with any other suffix is a pickle.
_SPECIAL = {*markup.MARKERS, *markup.PADDING_MARKERS, markup.END, markup.UNKNOWN, markup.FIELD}
_SUBWORD_PIECE = re.compile(r"(▁|Ġ|##)\w.*|.*\w▁")  # Matches a piece with a subword marker.


@dataclass(frozen=True)
class Pairing:
    model: bytes  # The serialized SentencePiece model, or empty for a word vocabulary.
    pieces: list[str] | None
    notes: list[str]  # Messages on what was detected or assumed.


class Candidates:
    """The `tokenizer` and `vocab` files, or else matching files near `checkpoint`."""

    def __init__(
        self, checkpoint: Path, tokenizer: str | Path | None, vocab: str | Path | None
    ) -> None:
        self._checkpoint = checkpoint
        self._tokenizer = find_tokenizer_file(str(tokenizer)) if tokenizer else None
        self._vocab = expand_user(vocab) if vocab else None
        self._models = self._list_candidates(self._tokenizer, r".*\.model")
        self._vocabs = self._list_candidates(self._vocab, r".*(vocab|itos).*\.pkl")

    def list_files(self) -> dict[str, Path]:
        """Return every file that `find_pairing` may read, by its display name."""
        paths = itertools.chain(*self._models, *self._vocabs)
        return {self._get_display_name(path): path for path in paths}

    def find_pairing(self, checkpoint: Checkpoint) -> Pairing:
        vocab_size, notes = checkpoint.config.vocab_size, []
        if pieces := checkpoint.text.pieces:
            notes += ["--vocab is not used: the file holds its own"] if self._vocab else []
        elif vocabulary := self._find_vocabulary(vocab_size):
            path, pieces = vocabulary
            if (
                is_word_vocabulary(pieces)
                and not self._vocab
                and (tokenizer_path := self._find_tokenizer_by_size(vocab_size))
            ):
                raise self._make_ambiguity_error([path, tokenizer_path], "--vocab or --tokenizer")
            notes += [] if self._vocab else [f"found the vocabulary {self._get_display_name(path)}"]
        if model := checkpoint.text.sentencepiece:
            notes += ["--tokenizer is not used: the file holds its own"] if self._tokenizer else []
            return Pairing(model, pieces, notes)
        if pieces and is_word_vocabulary(pieces):
            notes += ["--tokenizer is not used: the model reads words"] if self._tokenizer else []
            return Pairing(b"", pieces, notes)

        try:
            path = self._find_tokenizer(vocab_size, pieces)
        except BadModel as error:
            if pieces or not checkpoint.from_fastai_2:
                raise
            raise BadModel(
                f"{self._checkpoint} lacks its vocabulary, which fastai 2 does not save in a .pth. "
                'Save it with pickle.dump(dls.vocab, open("vocab.pkl", "wb")), or name the '
                f"model's export.pkl with --vocab. {error}"
            ) from error
        notes += [] if self._tokenizer else [f"found the tokenizer {self._get_display_name(path)}"]
        if pieces is None and read_pieces(path)[5:6] == ["▁" + markup.REPEAT]:
            notes.append("assuming the tokenizer's id order; fastai 2 has its own (set --vocab)")
        return Pairing(path.read_bytes(), pieces, notes)

    def _list_candidates(self, named_path: Path | None, pattern: str) -> list[list[Path]]:
        """Return `named_path`, or the matches in the checkpoint's directory, then in its parent."""
        if named_path:
            return [[named_path]]
        checkpoint_directory = Path(os.path.normpath(self._checkpoint.absolute())).parent
        return [
            [
                path
                for path in sorted([*directory.glob("*"), *directory.glob("tmp/*")])
                if re.fullmatch(pattern, path.name)
                and os.access(path, os.R_OK)
                and path.is_file()
                and path.stat().st_size < _MAX_FILE_BYTES
            ]
            for directory in (checkpoint_directory, checkpoint_directory.parent)
        ]

    def _get_display_name(self, path: Path) -> str:
        flags = {self._tokenizer: "--tokenizer", self._vocab: "--vocab"}
        return flags.get(path) or os.path.relpath(path, self._checkpoint.parent)

    def _find_vocabulary(self, vocab_size: int) -> tuple[Path, list[str]] | None:
        for group in self._vocabs:
            matches = {}
            for path in group:
                try:
                    pieces = read_vocabulary(path)
                    if len(pieces) != vocab_size:
                        raise BadModel(self._format_size_error(path, len(pieces), vocab_size))
                    if self._vocab or not (self._tokenizer and is_word_vocabulary(pieces)):
                        matches[tuple(pieces)] = path, pieces
                except BadModel:
                    if self._vocab:
                        raise
            if len(matches) > 1:
                raise self._make_ambiguity_error([path for path, _ in matches.values()], "--vocab")
            if matches:
                return matches.popitem()[1]
        return None

    def _find_tokenizer_by_size(self, vocab_size: int) -> Path | None:
        for path in itertools.chain(*self._models):
            with suppress(BadModel):
                self._check_tokenizer(path, vocab_size, None)
                return path
        return None

    def _find_tokenizer(self, vocab_size: int, pieces: list[str] | None) -> Path:
        errors = []
        for group in self._models:
            matches = {}
            for path in group:
                try:
                    self._check_tokenizer(path, vocab_size, pieces)
                    matches[path.read_bytes()] = path  # Deduplicates identical files.
                except BadModel as error:
                    errors.append(str(error))
            if len(matches) > 1:
                raise self._make_ambiguity_error(list(matches.values()), "--tokenizer")
            if matches:
                return matches.popitem()[1]
        if self._tokenizer:
            raise BadModel(errors[0])
        advice = (
            f"Found no tokenizer for {self._checkpoint} beside it or in the directory above. "
            "Give its SentencePiece .model with --tokenizer, or its list of words with --vocab."
        )
        raise BadModel(" ".join([advice, *errors[:3]]))

    def _check_tokenizer(self, path: Path, vocab_size: int, pieces: list[str] | None) -> None:
        model_pieces = read_pieces(path)
        if pieces is None:
            if len(model_pieces) != vocab_size:
                raise BadModel(
                    f"{self._format_size_error(path, len(model_pieces), vocab_size)} If it is the "
                    "right tokenizer, add --vocab with fastai's pickled vocabulary (dls.vocab) or "
                    "its export.pkl."
                )
            return
        known = _SPECIAL.union(model_pieces)
        missing = [piece for piece in pieces if piece not in known]
        is_text_file = self._vocab is not None and self._vocab.suffix in _TEXT_SUFFIXES
        if len(missing) > (0 if is_text_file else (1 - _MIN_SHARED_FRACTION) * vocab_size):
            raise BadModel(
                f"{path} is the wrong tokenizer for {self._vocab or self._checkpoint}: it lacks "
                f"{len(missing):,} of that vocabulary's pieces, such as {missing[0]!r:.40}."
            )

    def _format_size_error(self, path: Path, count: int, vocab_size: int) -> str:
        return (
            f"{path} has {count:,} pieces, but {self._checkpoint} was trained with {vocab_size:,}: "
            "it is the wrong tokenizer or vocabulary."
        )

    def _make_ambiguity_error(self, paths: list[Path], flag: str) -> BadModel:
        names = ", ".join(map(str, paths))
        return BadModel(f"Several files fit {self._checkpoint}: {names}. Choose one with {flag}.")


def is_word_vocabulary(pieces: list[str]) -> bool:
    """Return whether `pieces` are fastai's whole words, and not subwords or characters."""
    subword_count = sum(1 for piece in pieces if _SUBWORD_PIECE.fullmatch(piece))
    character_count = sum(1 for piece in pieces if len(piece) == 1)
    has_fastai_unknown = pieces[0] in (markup.UNKNOWN, "_unk_")
    return (
        has_fastai_unknown
        and subword_count < 0.01 * len(pieces)
        and character_count < 0.7 * len(pieces)
    )


def find_tokenizer_file(name: str) -> Path:
    """Return the SentencePiece model that has `name` as its path or prefix."""
    for form in (f"{name}.model", re.sub(r"\.vocab$", ".model", name)):
        if (path := expand_user(form)).is_file():
            return path
    raise BadModel(f"There is no tokenizer {name} or {name}.model.")


def read_pieces(path: Path) -> list[str]:
    with pickles.wrap_errors(path):
        try:
            return list_pieces(load_processor(path.read_bytes()))
        except BadModel as error:
            raise BadModel("is cut off, or is not a SentencePiece .model.") from error


def read_vocabulary(path: Path) -> list[str]:
    """Return the pieces of fastai's pickled vocabulary, an exported learner or a .vocab file."""
    with pickles.wrap_errors(path):
        if path.suffix in _TEXT_SUFFIXES:
            return _read_text_vocabulary(path)
        if pieces := extract_vocabulary(pickles.load_pickle(path)):
            return pieces
        raise BadModel("holds no vocabulary. Save one with pickle.dump(dls.vocab, file).")


def _read_text_vocabulary(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig").rstrip("\n")
    except UnicodeDecodeError as error:
        raise BadModel("is not UTF-8 text. Use the file as SentencePiece wrote it.") from error
    # In a .vocab file, a tab and a score follow each piece, so a piece can be a line break.
    return re.findall(r"([^\t]+)\t.*\n?", text) if "\t" in text else text.split()
