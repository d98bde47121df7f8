"""Reads a tokenizer, its special tokens and its chat template, as transformers saves them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
lazy import tokenizers

from playground.models import hub
from playground.models.formats.json_files import read_json
from playground.tokenization.chat import ChatTemplate
from playground.tokenization.spellings import SPACE

_SETTINGS_FILES = ("special_tokens_map.json", hub.TOKENIZER_CONFIG)
# The files with which an adapter can override its base model's tokenizer.
TOKENIZER_FILES = (*_SETTINGS_FILES, hub.TOKENIZER, hub.CHAT_TEMPLATE, hub.GENERATION_CONFIG)
_CODE_MODEL_NAME = re.compile(r"(?<!en)(?<!de)code", re.IGNORECASE)


class GenerationConfig(msgspec.Struct):
    """The token ids in generation_config.json, or in config.json for older models."""

    eos_token_id: int | list[int] | None = None
    bos_token_id: int | None = None
    decoder_start_token_id: int | None = None
    forced_bos_token_id: int | None = None

    @property
    def end_ids(self) -> list[int]:
        return (
            [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []
        )


class TokenizerSettings:
    """The tokenizer configuration of `directories`, of which later ones override earlier ones."""

    def __init__(self, directories: Sequence[Path]) -> None:
        self._values: dict[str, Any] = {}
        self._template_source: str | None = None
        for directory in directories:
            values: dict[str, Any] = {}
            for path in filter(Path.exists, (directory / name for name in _SETTINGS_FILES)):
                values |= read_json(path, dict[str, Any])
            self._values |= values
            self._template_source = _read_template(directory, values) or self._template_source

    @property
    def special_tokens(self) -> dict[str, str]:
        """The text of each named token, such as `bos_token`."""
        return {
            key: token["content"] if isinstance(token, dict) else token
            for key, token in self._values.items()
            if key.endswith("_token") and isinstance(token, dict | str)
        }

    @property
    def chat_template(self) -> ChatTemplate | None:
        source = self._template_source
        return ChatTemplate(source, self.special_tokens) if source else None

    def read_backend(self, path: Path) -> Any:
        """Return the `tokenizers.Tokenizer` in the tokenizer.json at `path`.

        Many Llama and Mistral files prepend a space to the text after every special token. Like
        transformers, this method disables that prefix unless `legacy` is true.
        """
        backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        is_llama = str(self._values.get("tokenizer_class")).startswith("LlamaTokenizer")
        is_sentencepiece = "ByteLevel" not in str(backend.decoder)
        if is_llama and is_sentencepiece and not self._values.get("legacy"):
            scheme = "never" if self._values.get("add_prefix_space") is False else "first"
            backend.normalizer = None
            backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(SPACE, scheme, split=False)
        return backend


def has_incidental_fim_tokens(backend: Any, architecture: str, names: Sequence[str]) -> bool:
    """Return whether a general model merely shares a code model's fill-in-the-middle tokens.

    Qwen, OLMo, Phi and Granite use the same vocabulary and config for general and code models, so
    only the model's `names` distinguish them.
    """
    is_shared = backend.token_to_id("<|fim_prefix|>") is not None or "granite" in architecture
    return is_shared and not any(map(_CODE_MODEL_NAME.search, names))


def _read_template(directory: Path, settings: dict[str, Any]) -> str | None:
    if (path := directory / hub.CHAT_TEMPLATE).exists():
        return path.read_text("utf-8-sig")
    source: str | list[dict[str, str]] | None = settings.get("chat_template")
    if isinstance(source, list):  # Named templates, such as one for tool use.
        return {entry["name"]: entry["template"] for entry in source}.get("default")
    return source
