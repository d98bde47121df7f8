"""Tiny random models in transformers' format, and helpers that compare their logits."""

import numpy as np
import peft
import tokenizers
import torch
import transformers

from playground.backends.cpu.network import CpuNetwork
from playground.models.formats.source import ImportOptions
from playground.models.network_loader import NetworkLoader
from playground.models.sources import find_models

PIECES = 257  # A piece for each byte, and the end token.
_LLAMA = {
    "vocab_size": PIECES,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1200,
}
_GPT2 = {"vocab_size": PIECES, "n_embd": 72, "n_layer": 2, "n_head": 3, "n_positions": 1200}


def make_config(model_type, **options):
    """Return a config whose sizes are multiples of neither the SIMD width nor the panel size."""
    sizes = _GPT2 if model_type == "gpt2" else _LLAMA
    ends = {"bos_token_id": PIECES - 1, "eos_token_id": PIECES - 1}
    return transformers.AutoConfig.for_model(model_type, **sizes | ends | options)


def save_tokenizer(path):
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    pieces = {piece: number for number, piece in enumerate(sorted(byte_level.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, []))
    backend.pre_tokenizer, backend.decoder = byte_level, tokenizers.decoders.ByteLevel()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
    fast.save_pretrained(path)


def save_model(path, config, model_class=transformers.AutoModelForCausalLM, **save_options):
    """Save a random model, with noise added so that attention and biases affect the logits."""
    torch.manual_seed(0)
    model = model_class.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(path, **save_options)
    save_tokenizer(path)
    return model


def save_adapter(path, base, seed=0, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    torch.manual_seed(seed)
    defaults = {"target_modules": "all-linear", "init_lora_weights": False}
    defaults["fan_in_fan_out"] = model.config.model_type == "gpt2"
    adapted = peft.get_peft_model(model, peft.LoraConfig(**defaults | options)).eval()
    adapted.save_pretrained(path)
    return adapted


def load_networks(*sources, precision="float32", device="cpu"):
    loader = NetworkLoader(precision, device)
    return [loader.load(source) for source in find_models([*map(str, sources)], ImportOptions())]


def make_random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, PIECES, count, np.int32)


def compute_logits(pool, network, ids, chunk=128, state=None):
    """Return the logits after each of `ids`, prefilled `chunk` tokens at a time."""
    state, rows = state or network.create_cache(), []
    for start in range(0, len(ids), chunk):
        part = np.array([ids[start : start + chunk]], np.int32)
        pool_argument = [pool] if isinstance(network, CpuNetwork) else []
        network.base.forward(*pool_argument, [state], part, with_logits=True)
        rows.append(network.logits[: part.size].copy())
    return np.concatenate(rows)


@torch.no_grad()
def measure_max_error(actual, reference, ids):
    """Return the maximum log-probability error, in nats, against the torch model `reference`."""
    expected = reference(input_ids=torch.tensor(ids).long()[None]).logits[0].log_softmax(-1)
    actual = torch.from_numpy(actual).log_softmax(-1)[:, : expected.shape[1]]
    return float((actual - expected).abs().max())


def save_chat_model(path, **options):
    """Save a Llama with a chat template."""
    model = save_model(path, make_config("llama", **options))
    (path / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}reply: "
    )
    return model
