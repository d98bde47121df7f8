"""Extracts text-processing metadata from an exported learner or a pickled vocabulary."""

import re
from dataclasses import dataclass
from typing import Any

from playground.models.formats.fastai import pickles
from playground.models.formats.fastai.pickles import Stub


@dataclass(frozen=True)
class TextMetadata:
    """The text-processing metadata of an exported learner. A .pth file has none."""

    pieces: list[str] | None
    sentencepiece: bytes | None
    splitter: str | None  # The name of the class that split the text into tokens.
    language: str | None  # spaCy's language code.
    backwards: bool


def extract_text_metadata(content: Any) -> TextMetadata:
    sentencepiece = splitter = language = None
    backwards = False
    for item in pickles.iterate_stubs(content):
        if item.class_name == "SentencePieceProcessor":  # The pickled form varies by version.
            model = item.get_field("model_proto") or item.state
            sentencepiece = sentencepiece or (model if isinstance(model, bytes) else None)
        elif item.class_name == "Tokenizer" and (
            inner := item.get_field("tok") or item.get_field("tok_func")
        ):
            splitter = getattr(inner, "class_name", None)
            language = language or item.get_field("lang")  # Only fastai 1 stores `lang` here.
        elif match := re.fullmatch(r"spacy\.lang\.([a-z]{2,3})", item.module):
            language = language or match[1]
        elif item.class_name == "reverse_text":
            backwards = True
    language = language if isinstance(language, str) else None
    return TextMetadata(extract_vocabulary(content), sentencepiece, splitter, language, backwards)


def extract_vocabulary(content: Any) -> list[str] | None:
    """Return the pieces in a pickled list, fastai 1's Vocab or fastai 2's Numericalize."""
    candidates = [content]
    for item in pickles.iterate_stubs(content):
        if item.class_name in ("Vocab", "Numericalize"):
            candidates.append(item.get_field("itos") or item.get_field("vocab"))
    for value in candidates:
        items = _unwrap_list(value)
        # A classifier's dls.vocab is the text's vocabulary, and then the labels.
        pieces = _unwrap_list(items[0]) if len(items) == 2 and _unwrap_list(items[0]) else items
        if pieces and all(isinstance(piece, str) for piece in pieces):
            return pieces
    return None


def _unwrap_list(value: Any) -> list[Any]:
    # Unwraps fastcore's `L`.
    items = value.get_field("items") if isinstance(value, Stub) else value
    return items if isinstance(items, list) else []
