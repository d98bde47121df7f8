"""A model in transformers' format. transformers is imported only if there is no native support."""

import importlib.util
import logging
from pathlib import Path
from typing import Any

lazy import transformers

from playground.architectures.registry import TRANSFORMER_CONFIGS
from playground.architectures.transformer_config import Unsupported
from playground.models import hub
from playground.models.capacity import check_memory
from playground.models.formats.json_files import read_json
from playground.models.formats.transformer_source import TransformerSource
from playground.models.formats.transformers_tokenizer import (
    GenerationConfig,
    TokenizerSettings,
    has_incidental_fim_tokens,
)
from playground.models.formats.transformers_weights import (
    TransformersWeights,
    count_parameters,
    list_tensors,
    list_weight_files,
)
from playground.models.formats.voice_card import read_voice_card
from playground.protocol.errors import BadModel
from playground.protocol.options import Precision
from playground.tokenization.hub_tokenizer import HubTokenizer
lazy from playground.backends.network import Network
lazy from playground.backends.torch.transformers_network import TransformersNetwork

log = logging.getLogger("playground")


class TransformersDirectory(TransformerSource):
    marker = hub.CONFIG

    def __init__(self, path: Path, name: str, max_length: int | None) -> None:
        self.path, self.name = path, name
        self._files = list_weight_files(path)
        if not any(file.exists() for file in self._files):
            raise BadModel(f"{name} has no safetensors weights. Other formats can run code.")
        self._key_files = [*self._files, path / hub.CONFIG]
        self.card = read_voice_card(path, "A transformers model.")
        options = self._config = read_json(path / hub.CONFIG, dict[str, Any])
        self.architecture = str(options.get("model_type"))
        self.unsupported = f"the architecture {self.architecture}"  # Why `native_config` is None.
        if config_type := TRANSFORMER_CONFIGS.get(self.architecture):
            try:
                config = config_type.from_options(options)
                self.weights = TransformersWeights(list_tensors(self._files), config, name)
                self.native_config = config
            except Unsupported as error:
                self.unsupported = str(error)
        sizes = self.native_config or self._load_torch_config().get_text_config(decoder=True)
        self.is_seq2seq = not self.native_config and self._load_torch_config().is_encoder_decoder
        self.parameters = count_parameters(list_tensors(self._files))
        self._set_window(sizes, max_length)

    @property
    def decoder_start(self) -> list[int]:
        """The ids with which a sequence-to-sequence model's decoder starts."""
        configs = _read_generation_configs(self.path)
        starts = [config.decoder_start_token_id for config in configs]
        starts += [config.bos_token_id for config in configs]
        if (start := next((token_id for token_id in starts if token_id is not None), None)) is None:
            raise BadModel(f"{self.name} does not state its decoder_start_token_id.")
        forced = configs[0].forced_bos_token_id
        return [start] if forced is None else [start, forced]

    def load_torch_network(self, device: str, precision: Precision) -> Network:
        if self.native_config:
            return super().load_torch_network(device, precision)
        check_memory(self.name, 4 * self.parameters)
        log.info("%s runs through transformers, since it has %s.", self.name, self.unsupported)
        return TransformersNetwork(self, self.load_module(), device)

    def load_module(self) -> Any:
        """Return the model as a transformers module, in float32."""
        self._require_transformers()
        transformers.logging.disable_progress_bar()
        model_class = transformers.AutoModelForCausalLM
        model_class = transformers.AutoModelForSeq2SeqLM if self.is_seq2seq else model_class
        with self._wrap_errors():
            module, report = model_class.from_pretrained(
                self.path,
                dtype="float32",
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        if missing := report["missing_keys"]:  # transformers would initialize them randomly.
            raise BadModel(f"{self.name} is no text generator: it lacks {min(missing)}.")
        return module.eval().requires_grad_(False)

    def read_tokenizer(self, adapter_path: Path | None = None) -> HubTokenizer:
        if not hub.has_tokenizer(self.path):
            raise BadModel(f"{self.name} has no tokenizer. Save one in {self.path}.")
        directories = [self.path, adapter_path] if adapter_path else [self.path]
        source = [directory for directory in directories if hub.has_tokenizer(directory)][-1]
        with self._wrap_errors():
            settings = TokenizerSettings(directories)
            backend, start, end = self._read_backend(source, settings)
            configs = _read_generation_configs(*reversed(directories))
            valid_ids = range(backend.get_vocab_size())
            ends = [end, *(token_id for config in configs for token_id in config.end_ids)]
            end_ids = [token_id for token_id in ends if token_id in valid_ids]
            starts = [start, *(config.bos_token_id for config in configs), *end_ids, 0]
            first_id = next(i for i in starts if i is not None and i in valid_ids)
            vocab_size = len(self.tokenizer.pieces) if adapter_path else None
            tokenizer = HubTokenizer(
                backend, end_ids, first_id, self.is_seq2seq, settings.chat_template, vocab_size
            )
        names = [self.name, str(self._config.get("_name_or_path")).rpartition("/")[2]]
        tokenizer.prefers_fim = not has_incidental_fim_tokens(backend, self.architecture, names)
        return tokenizer

    def _read_backend(self, directory: Path, settings: TokenizerSettings) -> tuple[Any, Any, Any]:
        """Return a `tokenizers.Tokenizer`, and its BOS and EOS ids, either of which may be None."""
        if self.native_config and (directory / hub.TOKENIZER).exists():
            backend = settings.read_backend(directory / hub.TOKENIZER)
            bos, eos = map(settings.special_tokens.get, ("bos_token", "eos_token"))
            return backend, bos and backend.token_to_id(bos), eos and backend.token_to_id(eos)
        self._require_transformers("it has no tokenizer.json" if self.native_config else None)
        loaded = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        return loaded.backend_tokenizer, loaded.bos_token_id, loaded.eos_token_id

    def _load_torch_config(self) -> Any:
        self._require_transformers()
        with self._wrap_errors():
            return transformers.AutoConfig.from_pretrained(self.path, trust_remote_code=False)

    def _require_transformers(self, reason: str | None = None) -> None:
        if not (importlib.util.find_spec("transformers") and importlib.util.find_spec("torch")):
            reason = reason or f"Playground's own kernels do not implement {self.unsupported}"
            raise BadModel(
                f"{self.name} needs the hub extra, since {reason}. "
                "In a checkout: pip install '.[hub]'"
            )


def _read_generation_configs(*directories: Path) -> list[GenerationConfig]:
    names = hub.GENERATION_CONFIG, hub.CONFIG
    paths = (directory / name for directory in directories for name in names)
    return [read_json(path, GenerationConfig) for path in paths if path.exists()]
