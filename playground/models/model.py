"""A loaded model: its tokenizer and its network."""

import copy
import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from playground.backends.runner import NgramIndex
from playground.models.draft import Draft
from playground.models.formats.source import NetworkSource
from playground.models.formats.voice_directory import check_causal_base
from playground.models.network_loader import NetworkLoader
from playground.protocol.replies import ModelInfo
from playground.sampling import bans
from playground.tokenization.tokenizer import Tokenizer
lazy from playground.backends.cpu.ngram_index import CpuNgramIndex


class Model:
    locator: str  # The string by which an instant voice's manifest names this model as its base.
    voice_base: Model | None = None  # Set for an instant voice, as is `voice_directory`.
    voice_directory: Path | None = None

    def __init__(self, source: NetworkSource, loader: NetworkLoader) -> None:
        self.name, self.parameters, card = source.name, source.parameters, source.card
        self.tokenizer: Tokenizer = source.tokenizer
        self.network, self.banned = loader.load(source), card.banned
        self.draft: Draft | None = None
        # Equal for two copies of one model, whatever their names.
        self.fingerprint: object = source.weights_key, self.tokenizer
        self.voice_ngrams: NgramIndex | None = None  # The user's text, if this is an instant voice.
        self.voice_text, self._ngrams_by_tokenizer = "", dict[Tokenizer, NgramIndex]()
        # Takes the served models, and returns the reference model for this model's offset.
        self.load_reference: Callable[[Iterable[Model]], Model] | None = None
        identity = (self.name, source.architecture, self.tokenizer.vocabulary_hash, self.parameters)
        self.info = ModelInfo(*identity, card.description, card.prompts, card.credit)
        self.info.can_be_base = is_causal = not self.network.is_seq2seq
        self.info.reference = source.reference if is_causal else None
        self.info.can_be_voice = self.info.reference is not None
        self.info.has_chat_template = self.tokenizer.chat_template is not None

    def without_adapter(self) -> Self:
        model = copy.copy(self)
        model.network = self.network.base
        return model

    def get_voice_ngrams(self, tokenizer: Tokenizer) -> NgramIndex | None:
        """Return the index of an instant voice's text in the tokens of `tokenizer`."""
        if self.voice_text and tokenizer not in self._ngrams_by_tokenizer:
            ids = tokenizer.encode(self.voice_text)
            self._ngrams_by_tokenizer[tokenizer] = CpuNgramIndex(tokenizer, ids)
        return self._ngrams_by_tokenizer.get(tokenizer)

    def with_voice(self, name: str, text: str) -> Self:
        """Return an instant voice: this model's network, mixed with the n-grams of `text`."""
        voice = copy.copy(self)
        voice.voice_text, voice._ngrams_by_tokenizer, voice.load_reference = text, {}, None
        voice.voice_ngrams = voice.get_voice_ngrams(self.tokenizer)
        digest = hashlib.sha256(text.encode(errors="replace")).digest()
        voice.name, voice.fingerprint = name, (self.fingerprint, digest)
        return voice

    def create_voice(self, name: str, path: Path, text: str, description: str) -> Self:
        """Like `with_voice`, with the metadata and bans of the voice that is stored at `path`."""
        check_causal_base(self.name, self.network.is_seq2seq)
        voice = self.with_voice(name, text)
        voice.voice_base, voice.voice_directory = self, path.resolve()
        voice.banned = tuple(word for word in self.banned if not bans.contains_phrase(text, word))
        voice.info = replace(
            self.info, name=name, description=description, prompts=(), credit="", base=self.name
        )
        voice.info.reference, voice.info.can_be_voice, voice.info.can_be_base = None, True, False
        return voice
