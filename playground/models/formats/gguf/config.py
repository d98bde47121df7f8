"""Translates a GGUF file's metadata to the config of an architecture."""

from typing import Any

import msgspec
import numpy as np
from msgspec import field

from playground.architectures.native_config import LayerCount, Size
from playground.architectures.registry import TRANSFORMER_CONFIGS
from playground.architectures.transformer_config import TransformerConfig, Unsupported
from playground.models.formats.gguf.header import Header

ROPE_DIVISORS = "rope_freqs.weight"
_GEMMA_27B_LAYER_COUNT = 62


class _Metadata(msgspec.Struct):
    """The keys under an architecture's name, with llama.cpp's defaults."""

    block_count: LayerCount
    context_length: Size
    embedding_length: Size
    feed_forward_length: Size
    head_count: Size = field(name="attention.head_count")
    kv_head_count: Size | None = field(default=None, name="attention.head_count_kv")
    key_length: Size | None = field(default=None, name="attention.key_length")
    value_length: Size | None = field(default=None, name="attention.value_length")
    is_causal: bool = field(default=True, name="attention.causal")
    epsilon: float | None = field(default=None, name="attention.layer_norm_epsilon")
    rms_epsilon: float | None = field(default=None, name="attention.layer_norm_rms_epsilon")
    rope_length: Size | None = field(default=None, name="rope.dimension_count")
    rope_theta: float = field(default=10000, name="rope.freq_base")
    rope_type: str = field(default="linear", name="rope.scaling.type")
    rope_factor: float = field(default=1, name="rope.scaling.factor")
    # The fields below are accepted but do not affect the forward pass.
    vocab_size: Any = None
    original_length: Any = field(default=None, name="rope.scaling.original_context_length")
    is_finetuned: Any = field(default=None, name="rope.scaling.finetuned")


class _SmolLm3Metadata(_Metadata):
    rope_pattern: list[bool] | None = field(default=None, name="attention.rope_pattern")


class _Gemma3Metadata(_Metadata):
    sliding_window: int = field(default=0, name="attention.sliding_window")
    sliding_pattern: Size | list[bool] = field(default=6, name="attention.sliding_window_pattern")
    sliding_rope_theta: float = field(default=10000, name="rope.freq_base_swa")


_METADATA_TYPES: dict[str, type[_Metadata]] = {
    **dict.fromkeys(["llama", "qwen2", "qwen3", "gpt2"], _Metadata),  # Mistral uses "llama".
    "smollm3": _SmolLm3Metadata,
    "gemma3": _Gemma3Metadata,
}


def read_config(header: Header) -> TransformerConfig:
    """Return the config in `header`. Raise `Unsupported` if results would differ from llama.cpp."""
    if (architecture := str(header.metadata.get("general.architecture"))) not in _METADATA_TYPES:
        raise Unsupported(f"the architecture {architecture[:80]}")
    if (file_type := header.metadata.get("general.type", "model")) != "model":
        raise Unsupported(f"files of the type {str(file_type)[:80]}")
    if header.metadata.get("split.count", 0) not in (0, 1):
        raise Unsupported("split files, which llama-gguf-split --merge joins")
    metadata = header.read_section(f"{architecture}.", _METADATA_TYPES[architecture])
    head_size = metadata.key_length or metadata.embedding_length // metadata.head_count
    if {metadata.value_length, metadata.rope_length} - {None, head_size}:
        raise Unsupported(f"a value_length or rope.dimension_count other than {head_size}")
    if metadata.rope_type not in ("none", "linear"):
        raise Unsupported(f"the rope.scaling.type {metadata.rope_type[:80]}")
    embedding = header.tensors.get("token_embd.weight")
    options: dict[str, Any] = {
        "vocab_size": embedding.shape[0] if embedding and embedding.shape else 1,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "is_causal": metadata.is_causal,
    }
    if architecture == "gpt2":
        options |= {
            "n_positions": metadata.context_length,
            "n_embd": metadata.embedding_length,
            "n_layer": metadata.block_count,
            "n_head": metadata.head_count,
            "n_inner": metadata.feed_forward_length,
            "layer_norm_epsilon": metadata.epsilon,
        }
    else:
        options |= _get_llama_options(header, metadata, head_size)
    return TRANSFORMER_CONFIGS[architecture].from_options(options)


def _get_llama_options(header: Header, metadata: _Metadata, head_size: int) -> dict[str, Any]:
    factor = metadata.rope_factor or 1 if metadata.rope_type == "linear" else 1
    rope: dict[str, Any] = {"rope_type": "linear", "factor": factor}
    if divisors := header.tensors.get(ROPE_DIVISORS):  # Present in Llama 3.1 and later.
        if (divisors.type.name, divisors.shape) != ("F32", (head_size // 2,)):
            raise Unsupported(f"this type or shape of {ROPE_DIVISORS}")
        rope["divisors"] = divisors.map_rows().view(np.float32).ravel().tolist()
    options: dict[str, Any] = {
        "hidden_size": metadata.embedding_length,
        "intermediate_size": metadata.feed_forward_length,
        "num_hidden_layers": metadata.block_count,
        "num_attention_heads": metadata.head_count,
        "num_key_value_heads": metadata.kv_head_count or metadata.head_count,
        "head_dim": head_size,
        "rms_norm_eps": metadata.rms_epsilon,
        "max_position_embeddings": metadata.context_length,
        "rope_theta": metadata.rope_theta,
        "rope_scaling": rope,
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
    }
    if isinstance(metadata, _SmolLm3Metadata) and metadata.rope_pattern:
        options["no_rope_layers"] = list(map(int, metadata.rope_pattern))
    if isinstance(metadata, _Gemma3Metadata):
        # GGUF has no key for `query_pre_attn_scalar`, so llama.cpp detects 27B by `block_count`.
        is_27b = metadata.block_count == _GEMMA_27B_LAYER_COUNT
        scalar = metadata.embedding_length // metadata.head_count if is_27b else head_size
        options["query_pre_attn_scalar"] = scalar
        options["rope_local_base_freq"] = metadata.sliding_rope_theta
        options["sliding_window"] = metadata.sliding_window or 1
        pattern = metadata.sliding_pattern if metadata.sliding_window else 1
        if isinstance(pattern, int):
            options["sliding_window_pattern"] = pattern
        else:
            options["layer_types"] = [f"{'sliding' if s else 'full'}_attention" for s in pattern]
    return options
