"""A LoRA in peft's format: adapter_config.json and adapter_model.safetensors."""

import hashlib
import math
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from playground.architectures.transformer_config import LowRank
from playground.models import hub
from playground.models.formats.gguf.file import GgufFile
from playground.models.formats.json_files import read_json
from playground.models.formats.source import BaseOpener, ImportOptions, NetworkSource
from playground.models.formats.transformer_source import TransformerSource
from playground.models.formats.transformers_directory import TransformersDirectory
from playground.models.formats.transformers_tokenizer import TOKENIZER_FILES
from playground.models.formats.transformers_weights import (
    FLOAT_TYPES,
    Array,
    count_parameters,
    list_tensors,
    read_tensor_file,
)
from playground.models.formats.voice_card import read_voice_card
from playground.models.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from playground.protocol.errors import BadModel, PlaygroundError
from playground.runtime import disk_cache
from playground.tokenization.hub_tokenizer import HubTokenizer

# Options that affect only training, or that the tensor names and shapes also encode.
_IGNORED_OPTIONS = re.compile(
    r"""task_type | auto_mapping | peft_version | inference_mode | lora_dropout | fan_in_fan_out
    | target_modules | exclude_modules | layers_to_transform | layers_pattern
    | megatron_core | qalora_group_size | eva_config""",
    re.VERBOSE,
)
# Other ways to initialise a LoRA, such as PiSSA, change the base's weights too.
_SUPPORTED_VALUES: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "revision": ["main"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}
_TENSOR_KEY = re.compile(r"base_model\.model\..+\.lora_[AB]\.weight")
_VOCABULARY_MODULE = re.compile(r"\.(lm_head|embed_tokens|wte|embed_in|embed_out)\.")
_MERGE_HINT = "Merge it into its base with peft's merge_and_unload, and load that."


class _AdapterConfig(msgspec.Struct):
    base_model_name_or_path: str
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None


class AdapterDirectory(NetworkSource):
    """Downloads its base model when it is opened, unless that is cached."""

    marker = ADAPTER_CONFIG

    def __init__(self, path: Path, name: str, max_length: int | None) -> None:
        self.path, self.name = path, name
        _check_options(name, read_json(path / ADAPTER_CONFIG, dict[str, Any]))
        self._options: _AdapterConfig = read_json(path / ADAPTER_CONFIG, _AdapterConfig)
        if not (path / ADAPTER_WEIGHTS).exists():
            raise BadModel(f"{name} has no {ADAPTER_WEIGHTS}. Other formats can run code.")
        self._tensors = list_tensors([path / ADAPTER_WEIGHTS])
        source = _resolve_base(path, self._options)
        self.repository = None if isinstance(source, Path) else source  # The base's Hub id.
        base_name = Path(self._options.base_model_name_or_path).name
        self.card = read_voice_card(path, f"A LoRA on {base_name}.")
        try:
            base_path = source if isinstance(source, Path) else hub.download(source)
            base_type = GgufFile if GgufFile.matches_path(base_path) else TransformersDirectory
            self.base: TransformerSource = base_type(base_path, base_name, max_length)
        except PlaygroundError as error:
            raise type(error)(f"{name} needs its base model. {error}") from error
        self.architecture, self.reference = self.base.architecture, self.base.name
        self.parameters = self.base.parameters + count_parameters(self._tensors)

    @classmethod
    def from_path(
        cls, path: Path, name: str, options: ImportOptions, open_base: BaseOpener
    ) -> Self:
        return cls(path, name, options.max_length)

    @classmethod
    def needs_download(cls, path: Path) -> bool:
        base = _resolve_base(path, read_json(path / ADAPTER_CONFIG, _AdapterConfig))
        return not (isinstance(base, Path) or hub.is_usable_offline(base))

    @property
    def base_weights(self) -> TransformerSource:
        return self.base

    @cached_property
    def tokenizer(self) -> HubTokenizer:
        """The base's tokenizer, overridden by any tokenizer files that the adapter has."""
        base_tokenizer = self.base.tokenizer
        if not any((self.path / name).exists() for name in TOKENIZER_FILES):
            return base_tokenizer
        try:
            tokenizer = self.base.read_tokenizer(self.path)
        except BadModel as error:
            raise BadModel(f"Cannot load {self.name}: {error}") from error
        return base_tokenizer if tokenizer == base_tokenizer else tokenizer

    @cached_property
    def weights_key(self) -> str:
        checksum = disk_cache.compute_checksum(self.path / ADAPTER_WEIGHTS)
        inputs = (self.base.weights_key, self._options, checksum)
        return hashlib.sha256(msgspec.json.encode(inputs)).hexdigest()[:24]

    def read_updates(self) -> dict[str, LowRank]:
        """Return the scaled matrices of each adapted module, by transformers' module name."""
        pairs: dict[str, dict[str, Array]] = defaultdict(dict)
        for key, tensor in self._tensors.items():
            if match := _VOCABULARY_MODULE.search(key):
                raise BadModel(
                    f"it adapts {match[1]}, and Playground applies a LoRA only to the layers' "
                    f"linear modules. {_MERGE_HINT} Or train it without {match[1]} in "
                    "target_modules."
                )
            is_float_matrix = len(tensor.shape) == 2 and tensor.dtype in FLOAT_TYPES
            if not (is_float_matrix and _TENSOR_KEY.fullmatch(key)):
                raise BadModel(f"its tensor {key} is not a plain LoRA's matrix. {_MERGE_HINT}")
        for key, values in read_tensor_file(self.path / ADAPTER_WEIGHTS).items():
            module, _, letter = key.removesuffix(".weight").rpartition(".lora_")
            pairs[module.removeprefix("base_model.model.")][letter] = values
        if not pairs:
            raise BadModel("it has no weights.")
        return {module: self._build_update(module, pair) for module, pair in pairs.items()}

    def _build_update(self, module: str, pair: dict[str, Array]) -> LowRank:
        options = self._options
        rank = _get_pattern_value(options.rank_pattern, module, options.r)
        if len(pair) < 2 or not 0 < rank == pair["A"].shape[0] == pair["B"].shape[1]:
            raise BadModel(f"its {module} does not have two matrices of rank {rank}.")
        alpha = _get_pattern_value(options.alpha_pattern, module, options.lora_alpha)
        scaling = alpha / (math.sqrt(rank) if options.use_rslora else rank)
        down, up = (pair[letter].astype(np.float32) for letter in "AB")
        if not (np.isfinite(down).all() and np.isfinite(up).all()):
            raise BadModel(f"its {module} has NaN or infinity.")
        return LowRank(down, up * np.float32(scaling))


def _check_options(name: str, options: dict[str, Any]) -> None:
    for option, value in options.items():
        is_known = option in _AdapterConfig.__struct_fields__ or _IGNORED_OPTIONS.fullmatch(option)
        if value and not is_known and value not in _SUPPORTED_VALUES.get(option, []):
            raise BadModel(
                f"{name} sets peft's option {option} to {str(value)[:80]}, which Playground does "
                f"not implement. {_MERGE_HINT}"
            )


def _get_pattern_value(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    """Return the value of the first of `patterns` that matches the end of `module`."""
    for pattern, value in (patterns or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        except re.error as error:
            raise BadModel(f"its pattern {pattern!r} is not valid: {error}.") from None
    return default


def _resolve_base(path: Path, options: _AdapterConfig) -> Path | str:
    """Return the base's path, relative to `path` or the working directory, or its Hub id."""
    reference = options.base_model_name_or_path
    for directory in (path / reference, Path(reference)):
        if (directory / hub.CONFIG).is_file() or GgufFile.matches_path(directory):
            return directory
    return reference.removeprefix(hub.PREFIX)
