"""Chooses a run's initial model and hyperparameters from its text and its time limit."""

import math
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch

from playground.architectures.lstm import LstmConfig
from playground.architectures.native_config import Tensors
from playground.architectures.registry import ModelConfig
from playground.architectures.transformer_xl import TransformerXlConfig
from playground.models import hub
from playground.models.formats.adapter_directory import AdapterDirectory
from playground.models.formats.model_directory import ModelDirectory
from playground.models.formats.source import ImportOptions, NetworkSource
from playground.models.formats.transformers_directory import TransformersDirectory
from playground.models.sources import find_model, get_reference
from playground.protocol.errors import BadRequest, PlaygroundError
from playground.runtime import paths
from playground.sampling import bans
from playground.tokenization.native_tokenizer import NativeTokenizer
from playground.tokenization.sentencepiece_tokenizer import SentencePieceTokenizer
from playground.tokenization.tokenizer import Tokenizer
from playground.training.hardware import get_device
from playground.training.lead_ins import load_lead_ins
from playground.training.settings import Hyperparameters, Settings
from playground.training.trainable_adapter import AdapterSpec, convert_adapter_weights
from playground.training.trainable_network import NetworkSpec
from playground.training.vocabulary import estimate_token_count, train_vocabulary

_BASE_BY_ARCHITECTURE = {"awd-lstm": "general", "transformer-xl": "general-xl"}
# The bundled vocabulary gives English 3 to 4 bytes a token, and Finnish about 2.
_MIN_BYTES_PER_TOKEN = 2.5
_THROUGHPUT_PER_CORE = 4e10  # Parameters times tokens per second, measured in bfloat16.
_CORES_PER_GPU = 100
_LEAD_IN_FRACTION = 0.5

Reporter = Callable[[str], None]


def choose_initial_state(
    settings: Settings, text: str, report: Reporter
) -> tuple[NetworkSpec | AdapterSpec, Hyperparameters, Tensors]:
    """Return the spec, hyperparameters and initial weights. Empty weights mean a random start."""
    source = _open_model(settings.source, settings.tokenizer) if settings.source else None
    if source is not None and not isinstance(source, ModelDirectory):
        spec = _create_adapter_spec(settings, source)
        report(f"Training a LoRA from {source.name} ({source.parameters:,} parameters).")
        weights = convert_adapter_weights(source) if isinstance(source, AdapterDirectory) else {}
        return spec, _choose_adapter_hyperparameters(settings), weights

    if settings.examples:
        raise BadRequest("--examples is for adapters. Add --from with a transformers model.")
    config, tokenizer, base = _choose_network(settings, source, text, report)
    # A banned word that occurs in the training text is not inherited.
    base_bans = base.manifest.banned if base else ()
    banned = tuple(word for word in base_bans if not bans.contains_phrase(text, word))
    references = tuple(filter(None, (get_reference(base), base.reference))) if base else ()
    return (
        NetworkSpec(config, tokenizer.model, tokenizer.pieces, tokenizer.rules, banned, references),
        _choose_network_hyperparameters(settings, config, tokenizer, text, base is not None),
        base.read_tensors() if base else {},
    )


def _create_adapter_spec(settings: Settings, source: NetworkSource) -> AdapterSpec:
    assert settings.source
    if isinstance(source, AdapterDirectory) and isinstance(source.base, TransformersDirectory):
        base, repository = source.base, source.repository
    elif not isinstance(source, TransformersDirectory):
        raise BadRequest(f"Cannot train on {source.name}: its format does not support that.")
    else:
        is_repository = settings.source.startswith(hub.PREFIX)
        base = source
        repository = settings.source.removeprefix(hub.PREFIX) if is_repository else None
    if not base.native_config:  # Packed rows need plain attention, and serving needs the kernels.
        raise BadRequest(f"Cannot train on {base.name}: Playground lacks {base.unsupported}.")
    if settings.architecture:
        raise BadRequest(f"{base.name} is not {settings.architecture}. Leave out --architecture.")
    if not (find_spec("peft") and find_spec("transformers")):
        raise PlaygroundError(
            "Training an adapter needs peft. In Playground's checkout, run: pip install '.[train]'"
        )
    directory = str(base.path.resolve())
    return AdapterSpec(directory, repository or directory, settings.examples)


def _choose_adapter_hyperparameters(settings: Settings) -> Hyperparameters:
    lead_in = 0 if settings.examples else _LEAD_IN_FRACTION  # Examples supersede lead-ins.
    return Hyperparameters(
        rows=1,
        learning_rate=settings.learning_rate or 0.003,
        dropout=settings.dropout or 0,
        passes=settings.passes or 2,
        lead_in=lead_in if settings.lead_in is None else settings.lead_in,
    )


def _choose_network(
    settings: Settings, base: ModelDirectory | None, text: str, report: Reporter
) -> tuple[ModelConfig, NativeTokenizer, ModelDirectory | None]:
    """Return the config, the tokenizer, and the model to fine-tune or None."""
    architecture, tokenizer = settings.architecture or "awd-lstm", None
    if base:
        if settings.architecture not in (None, base.manifest.network.architecture):
            raise BadRequest(
                f"{base.name} is not {settings.architecture}. Leave out --architecture."
            )
        if not _is_vocabulary_efficient(base.tokenizer, text):
            report(f"The vocabulary of {base.name} suits this text badly; --scratch may do better.")
    elif settings.tokenizer:
        tokenizer = _reuse_tokenizer(settings.tokenizer)
    elif not (settings.scratch or settings.pieces):
        directories = filter(ModelDirectory.matches_path, sorted(paths.BUNDLED_MODELS.glob("*")))
        bundled = {path.name: ModelDirectory.open(path) for path in directories}
        tokenizer = next((model.tokenizer for model in bundled.values()), None)
        if tokenizer and not _is_vocabulary_efficient(tokenizer, text):
            report("The bundled vocabulary suits this text badly, so it gets one of its own.")
            tokenizer = None
        elif not settings.size:
            base = bundled.get(_BASE_BY_ARCHITECTURE[architecture])
    if base:
        report(f"Fine-tuning {base.name} ({base.parameters:,} parameters).")
        return base.manifest.network, base.tokenizer, base

    if tokenizer is None:
        vocab_size = settings.pieces or min(max(len(text) // 500, 512), 4000)
        tokenizer = SentencePieceTokenizer(train_vocabulary(text, vocab_size))
        report(
            f"Made a vocabulary of {len(tokenizer.pieces):,} pieces, which no other model shares."
        )
    # About ten tokens per parameter is compute-optimal.
    optimal_size = min(math.sqrt(_estimate_compute_budget(settings) / 10), 2 * len(text))
    target_size = settings.size * 1e6 if settings.size else optimal_size
    configs = [
        _create_config(architecture, len(tokenizer.pieces), hidden_size)
        for hidden_size in range(64, 1025, 32)
    ]
    config = min(configs, key=lambda config: abs(config.count_parameters() - target_size))
    report(f"Training a new {architecture} of {config.count_parameters():,} parameters.")
    return config, tokenizer, None


def _choose_network_hyperparameters(
    settings: Settings, config: ModelConfig, tokenizer: Tokenizer, text: str, is_fine_tuning: bool
) -> Hyperparameters:
    """Choose the hyperparameters. Dropout grows with the expected number of epochs."""
    token_count = estimate_token_count(tokenizer, text)
    passes = settings.passes or (8 if is_fine_tuning else 40)
    total_tokens = min(
        _estimate_compute_budget(settings) / config.count_parameters(), passes * token_count
    )
    dropout = min(max(0.06 * math.log2(total_tokens / token_count / 1.5), 0), 0.3)
    learning_rate = 0.012 if isinstance(config, LstmConfig) else 0.006
    learning_rate *= math.sqrt(192 / config.hidden_size)
    if is_fine_tuning:  # A higher rate forgets the base, and a lower one underfits the style.
        learning_rate /= 8
    # A new network has learned no competing style, and the lead-ins are in English.
    uses_lead_ins = is_fine_tuning and _is_vocabulary_efficient(tokenizer, load_lead_ins()[0].text)
    lead_in = _LEAD_IN_FRACTION if uses_lead_ins else 0
    return Hyperparameters(
        rows=min(max(8 * round(math.sqrt(total_tokens) / 300), 8), 128),
        learning_rate=settings.learning_rate or learning_rate,
        dropout=dropout if settings.dropout is None else settings.dropout,
        passes=passes,
        lead_in=lead_in if settings.lead_in is None else settings.lead_in,
    )


def _estimate_compute_budget(settings: Settings) -> float:
    cores = torch.get_num_threads() if get_device().type == "cpu" else _CORES_PER_GPU
    return settings.minutes * 60 * _THROUGHPUT_PER_CORE * cores


def _create_config(architecture: str, vocab_size: int, hidden_size: int) -> ModelConfig:
    if architecture == "awd-lstm":
        layer_sizes = (3 * hidden_size // 2, hidden_size)
        return LstmConfig(vocab_size=vocab_size, hidden_size=hidden_size, layer_sizes=layer_sizes)
    return TransformerXlConfig(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        layer_count=min(1 + hidden_size // 64, 12),
        head_count=4,
        head_size=hidden_size // 4,
        intermediate_size=3 * hidden_size,
        memory=128,
    )


def _is_vocabulary_efficient(tokenizer: Tokenizer, text: str) -> bool:
    words = " ".join(text.split())  # Indentation would inflate the token count.
    return len(words.encode()) / estimate_token_count(tokenizer, words) >= _MIN_BYTES_PER_TOKEN


def _open_model(source: str, tokenizer: str | None = None) -> NetworkSource:
    model = find_model(source, ImportOptions(tokenizer=tokenizer))
    if (base := model.base_reference) is not None:
        raise BadRequest(f"{source} is an instant voice, with no weights. Its base is {base}.")
    return model.network_source


def _reuse_tokenizer(source: str) -> NativeTokenizer:
    for file in (Path(source), Path(f"{source}.model")):
        if file.suffix == ".model" and file.is_file():
            return SentencePieceTokenizer(file.read_bytes())
    model = _open_model(source)
    if not isinstance(model, ModelDirectory):
        raise BadRequest(f"{source} has no SentencePiece vocabulary to train a new network on.")
    return model.tokenizer
