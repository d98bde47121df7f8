"""Compares the native architectures with transformers, on tiny random models."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import playground
from playground.backends.cpu.network import CpuNetwork
from playground.protocol.errors import BadModel
from tests.hub import tiny

LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
SLIDING = {"use_sliding_window": True, "sliding_window": 70}
GEMMA_3 = {"sliding_window": 70, "sliding_window_pattern": 2, "query_pre_attn_scalar": 200}
GEMMA_3_SCALED = GEMMA_3 | {"head_dim": 10, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
VARIANTS = {
    "llama": ("llama", {}),
    "llama 3": ("llama", {"rope_parameters": LLAMA_3, "tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "relu"}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "wide heads": ("llama", {"head_dim": 80, "num_key_value_heads": 1, "rms_norm_eps": 0.1}),
    "mistral": ("mistral", {"sliding_window": 100}),
    "short window": ("mistral", {"sliding_window": 3, "num_key_value_heads": 6}),
    "qwen2": ("qwen2", {}),
    "qwen2 sliding": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "qwen3": ("qwen3", SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}),
    "qwen3 biases": ("qwen3", {"head_dim": 10, "attention_bias": True}),
    "smollm3": ("smollm3", {"pad_token_id": None, "num_hidden_layers": 4}),
    "smollm3 sliding": ("smollm3", SLIDING | {"pad_token_id": None, "no_rope_layers": [0, 1]}),
    "gemma3": ("gemma3_text", GEMMA_3 | {"head_dim": 256, "num_key_value_heads": 1}),
    "gemma3 scaled": ("gemma3_text", GEMMA_3_SCALED | {"rms_norm_eps": 0.1}),
    "gpt2": ("gpt2", {}),
    "gpt2 by depth": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50}),
    "gpt2 unscaled": ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}),
}


def copy_with_options(source, target, **options):
    shutil.copytree(source, target)
    path = target / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))
    return target


def load_reference(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype="float32")


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_at_each_precision_match_transformers(pool, tmp_path, variant):
    model_type, options = VARIANTS[variant]
    model, ids = (
        tiny.save_model(tmp_path, tiny.make_config(model_type, **options)),
        tiny.make_random_ids(1100),
    )
    (exact,), (fast,) = tiny.load_networks(tmp_path), tiny.load_networks(tmp_path, precision="int8")
    assert isinstance(exact, CpuNetwork)
    expected = tiny.compute_logits(pool, exact, ids)
    assert tiny.measure_max_error(expected, model, ids) < 0.001
    errors = tiny.compute_logits(pool, fast, ids[:200]) - expected[:200]
    assert 0 < np.abs(errors).mean() < 0.08
    (grouped,) = tiny.load_networks(tmp_path, precision="int4")
    grouped_errors = tiny.compute_logits(pool, grouped, ids[:200]) - expected[:200]
    # The int4 rounding error is about 16 times the int8 error.
    assert 3 < np.abs(grouped_errors).mean() / np.abs(errors).mean() < 24


def test_transformers_4_config_keys_are_supported(pool, llama, tmp_path):
    scaling = {"type": "linear", "factor": 2.0}
    path = copy_with_options(
        llama, tmp_path / "old", rope_parameters=None, rope_theta=500, rope_scaling=scaling
    )
    (network,), ids = tiny.load_networks(path), tiny.make_random_ids(50)
    assert isinstance(network, CpuNetwork)
    assert (
        tiny.measure_max_error(tiny.compute_logits(pool, network, ids), load_reference(path), ids)
        < 0.001
    )


def test_gemma_3_config_of_transformers_4_is_read(pool, tmp_path):
    model = tiny.save_model(tmp_path / "new", tiny.make_config("gemma3_text", **GEMMA_3_SCALED))
    options = GEMMA_3_SCALED | {"rope_parameters": None, "layer_types": None}
    (network,), ids = (
        tiny.load_networks(copy_with_options(tmp_path / "new", tmp_path / "old", **options)),
        tiny.make_random_ids(100),
    )
    assert isinstance(network, CpuNetwork)
    assert tiny.measure_max_error(tiny.compute_logits(pool, network, ids), model, ids) < 0.001


def test_multimodal_gemma_3_runs_its_text_model_and_an_adapter(pool, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=tiny.make_config("gemma3_text", **GEMMA_3_SCALED),
        vision_config=vision | {"num_attention_heads": 1},
        mm_tokens_per_image=4,
    )
    model, ids = tiny.save_model(tmp_path / "base", config), tiny.make_random_ids(100)
    adapted = tiny.save_adapter(tmp_path / "adapter", tmp_path / "base")
    networks = tiny.load_networks(tmp_path / "base", tmp_path / "adapter")
    for network, expected in zip(networks, (model, adapted), strict=True):
        assert isinstance(network, CpuNetwork)
        assert (
            tiny.measure_max_error(tiny.compute_logits(pool, network, ids), expected, ids) < 0.001
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_shards_are_loaded(pool, llama, tmp_path, dtype):
    load_reference(llama).to(dtype).save_pretrained(tmp_path, max_shard_size="50kB")
    tiny.save_tokenizer(tmp_path)
    (network,), ids = tiny.load_networks(tmp_path), tiny.make_random_ids(50)
    assert (
        tiny.measure_max_error(
            tiny.compute_logits(pool, network, ids), load_reference(tmp_path), ids
        )
        < 0.001
    )
    next(tmp_path.glob("model-00002-*")).unlink()
    with pytest.raises(BadModel, match="model-00002"):
        tiny.load_networks(tmp_path)


def test_ids_beyond_vocabulary_are_never_sampled(tmp_path):
    tiny.save_model(tmp_path, tiny.make_config("qwen2", vocab_size=400))
    with playground.load(tmp_path) as served:
        reply = served.generate("a", n=60, temp=5, seed=1, alternatives=1)
    assert max(token.token_id for token in reply.tokens) < tiny.PIECES


UNSUPPORTED = {
    "yarn": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}},
    "hidden_act": {"hidden_act": "gelu"},
    "an_option_of_tomorrow": {"an_option_of_tomorrow": 2},
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_unsupported_option_falls_back_to_torch_or_raises(pool, llama, tmp_path, monkeypatch, name):
    path = copy_with_options(llama, tmp_path / "edited", **UNSUPPORTED[name])
    (network,), ids = tiny.load_networks(path), tiny.make_random_ids(50)
    assert not isinstance(network, CpuNetwork)
    assert (
        tiny.measure_max_error(
            tiny.compute_logits(pool, network, ids, 20), load_reference(path), ids
        )
        < 0.001
    )
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(BadModel, match=f"hub extra.*{name}"):
        tiny.load_networks(path)


def test_shape_mismatch_is_rejected(llama, tmp_path):
    with pytest.raises(BadModel, match=r"gate_proj.weight has the shape \(100, 72\)"):
        tiny.load_networks(copy_with_options(llama, tmp_path / "wider", intermediate_size=128))
    with pytest.raises(BadModel, match=r"lacks layers\.2"):
        tiny.load_networks(copy_with_options(llama, tmp_path / "deeper", num_hidden_layers=3))
    path = copy_with_options(llama, tmp_path / "cut") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(BadModel, match=r"model\.safetensors is missing, cut off or damaged"):
        tiny.load_networks(path.parent)


def test_unexpected_tensor_is_reported(llama, tmp_path, monkeypatch):
    path = copy_with_options(llama, tmp_path / "scaled") / "model.safetensors"
    tensors = safetensors.torch.load_file(llama / "model.safetensors")
    safetensors.torch.save_file(tensors | {"lm_head.weight_scale": torch.ones(1)}, path)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(BadModel, match="weight_scale"):
        tiny.load_networks(path.parent)


def test_model_and_adapter_load_without_torch(llama, tmp_path):
    tiny.save_adapter(tmp_path, llama)
    program = f"""
import sys
sys.modules.update(torch=None, transformers=None, peft=None)
import playground
print(playground.load({str(tmp_path)!r}).generate("a", n=3, seed=1).generated)
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout == "3\n", run.stderr
