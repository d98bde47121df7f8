"""Writes tiny GGUF files, in the layout of llama.cpp's converter."""

import gguf
import numpy as np
import tokenizers
from gguf import GGMLQuantizationType as TensorType
from gguf import TokenType

BYTE_TOKENS = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
BYTE_VOCABULARY = {  # The vocabulary of `tiny.save_tokenizer`.
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [*BYTE_TOKENS, "<|end|>"],
    "tokenizer.ggml.token_type": [TokenType.NORMAL] * 256 + [TokenType.CONTROL],
    "tokenizer.ggml.eos_token_id": 256,
}


def write_file(path, architecture, metadata, tensors, **options):
    """Write a GGUF file. A tensor is a float32 array or (bytes, type). None values are omitted."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if tensor is not None:
            data, tensor_type = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert_model(model, architecture):
    """Return the metadata and the tensors of a transformers model."""
    config, is_gpt2, tensors = model.config, architecture == "gpt2", {}
    head_size = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    (architecture_id,) = (i for i, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(architecture_id, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.numpy()
        if is_gpt2 and ".c_" in name:
            values = values.T
        if architecture in ("llama", "smollm3") and ("q_proj" in name or "k_proj" in name):
            heads = values.reshape(-1, 2, head_size // 2, *values.shape[1:])
            values = heads.swapaxes(1, 2).reshape(values.shape)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            values = values + 1
        tensors[names.get_name(name, (".weight", ".bias"))] = values
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": len(tensors["blk.0.ffn_up.weight"]),
        "attention.head_count": config.num_attention_heads,
    }
    if is_gpt2:
        keys["attention.layer_norm_epsilon"] = config.layer_norm_epsilon
    else:
        rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        keys |= {
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": head_size,
            "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
            "rope.freq_base": float(rope["rope_theta"]),
        }
        if rope["rope_type"] == "linear":
            keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope["factor"]}
        if rope["rope_type"] == "llama3":
            plain = rope["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
            tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq.numpy()).astype(
                "f4"
            )
    if architecture == "gemma3":
        keys["attention.sliding_window"] = config.sliding_window
    return {
        f"{architecture}.{key}": value for key, value in keys.items()
    } | BYTE_VOCABULARY, tensors


def quantize_matrix(matrix, type_name):
    """Return (bytes, type). gguf cannot quantize to Q4_K or Q6_K, so those blocks are random."""
    tensor_type = TensorType[type_name]
    if not type_name.endswith("_K"):
        return gguf.quantize(matrix, tensor_type), tensor_type
    random = np.random.default_rng(matrix.view(np.uint32)[0, :4])
    block_bytes = gguf.GGML_QUANT_SIZES[tensor_type][1]
    blocks = random.integers(0, 256, (matrix.size // 256, block_bytes), np.uint8)
    floats = random.uniform(0.5, 1, (len(blocks), 1))
    if type_name == "Q4_K":
        blocks[:, :4] = (floats * [2e-4, 1.5e-3]).astype(np.float16).view(np.uint8)
    else:
        blocks[:, -2:] = (floats * 4e-5).astype(np.float16).view(np.uint8)
    return blocks.reshape(len(matrix), -1), tensor_type
