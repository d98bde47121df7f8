"""A fastai checkpoint's network, under this project's tensor names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from playground.architectures.lstm import LstmConfig
from playground.architectures.native_config import Tensors
from playground.architectures.qrnn import QrnnConfig
from playground.architectures.registry import ModelConfig
from playground.architectures.transformer_xl import TransformerXlConfig
from playground.models.formats.fastai import pickles
from playground.models.formats.fastai.exports import TextMetadata, extract_text_metadata
from playground.models.formats.fastai.pickles import StoredTensor, Stub
from playground.protocol.errors import BadModel

State = dict[str, StoredTensor]


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig  # Uses fastai's defaults for keys missing from `settings`.
    tensors: Tensors
    float16: bool
    has_decoder: bool  # If false, the decoder is tied to the embedding, with zero bias.
    from_fastai_2: bool
    settings: dict[str, Any]  # An exported Transformer-XL's memory and activation.
    text: TextMetadata


def read_checkpoint(path: Path) -> Checkpoint:
    with pickles.wrap_errors(path):
        content = pickles.load_pickle(path)
        model, text = _extract_model(content), extract_text_metadata(content)
        state = _extract_state_dict(model)
        if not state and text.pieces:
            raise BadModel("is a vocabulary. Name the checkpoint, and give this file as --vocab.")
        _check_architecture(state)
        if text.backwards:
            raise BadModel(describe_backwards_model("backwards=True"))
        settings = _extract_settings(model) if "0.u" in state else {}
        try:
            config, tensors = _convert_state_dict(state, settings)
        except KeyError as error:
            raise BadModel(f"is not a standard fastai model: it lacks {error}.") from error
        output_size = getattr(config, "layer_sizes", [config.hidden_size])[-1]
        if config.tied and output_size != config.hidden_size:
            raise BadModel("has no decoder, and its last layer does not fit its embedding.")
        return Checkpoint(
            config,
            tensors,
            float16=state["0.encoder.weight"].is_float16,
            has_decoder="1.decoder.weight" in state,
            # fastai 1 also saves a copy of each recurrent weight with dropout applied.
            from_fastai_2="0.rnns.0.weight_hh_l0_raw" in state
            and "0.rnns.0.module.weight_hh_l0" not in state,
            settings=settings,
            text=text,
        )


def describe_backwards_model(evidence: str) -> str:
    return f"is a backwards model ({evidence}), which would write in reverse. Use the forward one."


def _extract_model(content: Any) -> Any:
    """Return `content["model"]` for an export or a save with an optimizer, or else `content`."""
    if isinstance(content, Stub):
        return content.get_field("model") or content
    return content.get("model", content) if isinstance(content, dict) else None


def _extract_state_dict(model: Any) -> State:
    """Return the state dict with language model keys: "0." is the encoder, "1." the decoder."""
    entries = model.items() if isinstance(model, dict) else _iterate_parameters(model)
    state = {
        # torch.compile and DataParallel each wrap the model, and a classifier wraps its encoder.
        re.sub(r"^(module\.)?(0\.)?(module\.)?", r"\2", name.replace("_orig_mod.", "")): tensor
        for name, tensor in entries
        if isinstance(tensor, StoredTensor)
    }
    if "encoder.weight" in state:  # learn.save_encoder omits the "0." prefix.
        return {f"0.{name}": tensor for name, tensor in state.items()}
    return state


def _iterate_parameters(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(module, Stub) and module.class_name == "OptimizedModule" and module.arguments:
        module = module.arguments[0]  # torch.compile's wrapper.
    if isinstance(module, Stub):
        for name, parameter in (module.get_field("_parameters") or {}).items():
            yield prefix + name, parameter
        for name, child in (module.get_field("_modules") or {}).items():
            yield from _iterate_parameters(child, f"{prefix}{name}.")


def _check_architecture(state: State) -> None:
    if "0.encoder.weight" not in state:
        detail = f"its tensors begin with {next(iter(state))}" if state else "it holds no weights"
        raise BadModel(
            f"is not a fastai language model: {detail}. "
            "Give a file from learn.save or learn.export of a language_model_learner."
        )
    if any(re.match(r"0\.rnns\..*(_reverse|layers_bwd)", name) for name in state):
        raise BadModel(
            "is bidirectional, so it needs the end of a text to read its start. "
            "Train one with bidir=False."
        )
    if "0.layers.0.mhra.attention.weight" in state and "0.u" not in state:
        raise BadModel(
            "is fastai's plain Transformer, which Playground does not run. "
            "Train a Transformer-XL or an AWD-LSTM instead."
        )
    if "0.pos_enc.weight" in state:
        raise BadModel(
            "is a Transformer-XL with learned positions, which Playground does not run. "
            "Train one with learned_pos_enc=False."
        )


def _extract_settings(model: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for module in pickles.iterate_stubs(model):
        if module.class_name in ("ReLU", "GeLU", "Swish"):
            settings["activation"] = module.class_name.lower()
        elif module.get_field("mem_len"):
            settings["memory"] = module.get_field("mem_len")
    return settings


def _convert_state_dict(state: State, settings: dict[str, Any]) -> tuple[ModelConfig, Tensors]:
    tensors = {"embedding": state["0.encoder.weight"].read_array()}
    vocab_size, hidden_size = tensors["embedding"].shape
    if "1.decoder.weight" not in state:
        state = state | {"1.decoder.weight": state["0.encoder.weight"]}
    _convert_linear(state, "1.decoder", tensors, "decoder")
    tied = np.array_equal(tensors["embedding"], tensors["decoder.weight"])
    if tied:
        del tensors["decoder.weight"]
    sizes = {"pieces": vocab_size, "width": hidden_size, "tied": tied}
    if "0.u" in state:
        sizes |= _convert_transformer_xl(state, tensors) | settings
        return msgspec.convert(sizes, TransformerXlConfig), tensors
    if any(name.startswith("0.rnns.0.layers.") for name in state):
        return msgspec.convert(sizes | _convert_qrnn(state, tensors), QrnnConfig), tensors
    return msgspec.convert(sizes | _convert_lstm(state, tensors), LstmConfig), tensors


def _convert_lstm(state: State, tensors: Tensors) -> dict[str, Any]:
    layer_sizes = []
    for index in range(_count_layers(state, "0.rnns.")):
        source, target = f"0.rnns.{index}", f"layers.{index}"
        # Read weight_hh_l0_raw, since module.weight_hh_l0 may have dropout applied.
        tensors[f"{target}.recurrent.weight"] = state[f"{source}.weight_hh_l0_raw"].read_array()
        tensors[f"{target}.input.weight"] = state[f"{source}.module.weight_ih_l0"].read_array()
        tensors[f"{target}.input.bias"] = (
            state[f"{source}.module.bias_ih_l0"].read_array()
            + state[f"{source}.module.bias_hh_l0"].read_array()
        )
        layer_sizes.append(tensors[f"{target}.recurrent.weight"].shape[1])
    return {"hidden": layer_sizes}


def _convert_qrnn(state: State, tensors: Tensors) -> dict[str, Any]:
    layer_sizes = []
    for index in range(_count_layers(state, "0.rnns.")):
        source_key, target_key = f"0.rnns.{index}.layers.0.linear", f"layers.{index}.gates"
        tensors[f"{target_key}.weight"] = state[f"{source_key}.weight_raw"].read_array()
        tensors[f"{target_key}.bias"] = state[f"{source_key}.module.bias"].read_array()
        layer_sizes.append(len(tensors[f"{target_key}.bias"]) // 3)
    return {"hidden": layer_sizes}


def _convert_transformer_xl(state: State, tensors: Tensors) -> dict[str, Any]:
    head_count, head_size = state["0.u"].shape[0], state["0.u"].shape[-1]
    tensors["content_bias"] = state["0.u"].read_array().reshape(head_count, head_size)
    tensors["position_bias"] = state["0.v"].read_array().reshape(head_count, head_size)
    # double_drop puts one more dropout before the second linear layer.
    second = 3 if "0.layers.0.ff.layers.3.weight" in state else 2
    names = {
        "qkv": "mhra.attention",
        "position": "mhra.r_attn",
        "out": "mhra.out",
        "attention_norm": "mhra.ln",
        "expand": "ff.layers.0",
        "contract": f"ff.layers.{second}",
        "feed_forward_norm": f"ff.layers.{second + 3}",
    }
    layer_count = _count_layers(state, "0.layers.")
    for index in range(layer_count):
        for target_key, source_key in names.items():
            _convert_linear(
                state, f"0.layers.{index}.{source_key}", tensors, f"layers.{index}.{target_key}"
            )
    inner_size = len(tensors["layers.0.expand.weight"])
    return {"layers": layer_count, "heads": head_count, "head_size": head_size, "inner": inner_size}


def _convert_linear(state: State, source_key: str, tensors: Tensors, target_key: str) -> None:
    weight = tensors[f"{target_key}.weight"] = state[f"{source_key}.weight"].read_array()
    bias = state.get(f"{source_key}.bias")
    tensors[f"{target_key}.bias"] = bias.read_array() if bias else np.zeros(len(weight), np.float32)


def _count_layers(state: State, prefix: str) -> int:
    """Return the layer count, at least 1 so that an empty model raises for a missing tensor."""
    return len({name.split(".")[2] for name in state if name.startswith(prefix)}) or 1
