"""A model in one GGUF file."""

import math
from pathlib import Path

from playground.models.formats.transformer_source import TransformerSource
from playground.models.formats.voice_card import VoiceCard
from playground.models.hub import GGUF_SUFFIX
from playground.protocol.errors import BadModel
from playground.protocol.options import Precision
from playground.tokenization.hub_tokenizer import HubTokenizer
lazy from playground.models.formats.gguf.config import read_config
lazy from playground.models.formats.gguf.header import read_header
lazy from playground.models.formats.gguf.tokenizer import read_tokenizer
lazy from playground.models.formats.gguf.weights import GgufWeights


class GgufFile(TransformerSource):
    marker = GGUF_SUFFIX
    weights: GgufWeights

    def __init__(self, path: Path, name: str, max_length: int | None) -> None:
        self.path, self.name, self._key_files = path, name, [path]
        self.card = VoiceCard(description="A GGUF model.")
        with self._wrap_errors():
            self._header = header = read_header(path)
            self.native_config = read_config(header)
            self.weights = GgufWeights(header, self.native_config, name)
        self.architecture = header.metadata["general.architecture"]
        self.parameters = sum(math.prod(tensor.shape) for tensor in header.tensors.values())
        self._set_window(self.native_config, max_length)

    @classmethod
    def matches_path(cls, path: Path) -> bool:
        return path.suffix == cls.marker and path.is_file()

    def resolve_precision(self, requested: Precision) -> Precision:
        """Resolve "auto" to "int8" for quantized weights, to avoid requantizing to 4 bits."""
        is_kept = requested == "auto" and self.weights.is_quantized
        return "int8" if is_kept else super().resolve_precision(requested)

    def read_tokenizer(self, adapter_path: Path | None = None) -> HubTokenizer:
        if adapter_path:
            raise BadModel("an adapter on a GGUF file cannot have tokenizer files. Remove them.")
        with self._wrap_errors():
            tokenizer = read_tokenizer(self._header, self.name)
        row_count = self._header.tensors["token_embd.weight"].shape[0]
        if len(tokenizer.pieces) > row_count:
            raise BadModel(f"{self.name} has more tokens than its {row_count:,} embeddings.")
        return tokenizer
