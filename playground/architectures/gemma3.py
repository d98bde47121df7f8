"""Gemma 3: a Llama with a norm after each block too, and mostly sliding-window attention.

Gemma multiplies its embeddings by sqrt(`hidden_size`). This implementation divides the residual
stream by that factor instead, so that the embedding and the decoder still share one table. The
norms that write the stream, and the epsilon of the norms that read it, are scaled to match.
"""

from typing import Any, ClassVar, Literal, Self

from playground.architectures.llama import LayerTypes, LlamaFamilyConfig
from playground.architectures.native_config import LayerCount, Size
from playground.architectures.operations import AttentionLayer, Operations
from playground.architectures.rope import RopeConfig
from playground.architectures.transformer_config import (
    ACTIVATIONS,
    ActivationName,
    Module,
    Positive,
)

_RopeByLayerType = dict[Literal["full_attention", "sliding_attention"], RopeConfig]


class Gemma3Config(LlamaFamilyConfig, frozen=True, kw_only=True):
    prefix: ClassVar[str] = r"(model\.|language_model\.)*"
    unused_modules: ClassVar[tuple[str, ...]] = ("vision_tower.", "multi_modal_projector.")
    has_qk_norm: ClassVar[bool] = True

    # A multimodal checkpoint's `text_config` omits the options that have these defaults.
    vocab_size: Size = 262208
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: LayerCount = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Positive = 256
    sliding_window: Size = 4096
    sliding_window_pattern: Size = 6
    layer_types: LayerTypes | None = None
    rope_theta: Positive = 1e6  # `rope_theta` and `rope_scaling` apply to full attention only.
    rope_local_base_freq: Positive = 1e4
    rope_parameters: _RopeByLayerType | None = None  # type: ignore[assignment]
    cache_implementation: str | None = None  # Unused; an option of transformers' `generate`.

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        text_options = options.get("text_config")
        return super().from_options(text_options if isinstance(text_options, dict) else options)

    def list_sliding_windows(self) -> list[int | None]:
        window, period = self.sliding_window, self.sliding_window_pattern
        if self.layer_types is not None:
            return [window if name == "sliding_attention" else None for name in self.layer_types]
        return [window if (i + 1) % period else None for i in range(self.num_hidden_layers)]

    def list_attention_layers(self) -> list[AttentionLayer]:
        ropes, size = self.rope_parameters or {}, self.head_size
        full_rope, length = ropes.get("full_attention", RopeConfig()), self.max_position_embeddings
        theta = full_rope.rope_theta or self.rope_theta
        full = (self.rope_scaling or full_rope).compute_frequencies(size, theta, length)
        sliding_rope = ropes.get("sliding_attention", RopeConfig())
        sliding = sliding_rope.compute_frequencies(size, self.rope_local_base_freq, length)
        heads = (self.num_attention_heads, self.kv_head_count, size)
        scale, windows = self.query_pre_attn_scalar**-0.5, self.list_sliding_windows()
        return [AttentionLayer(*heads, scale, w, sliding if w else full) for w in windows]

    def list_layer_modules(self) -> list[tuple[str, str, tuple[int, ...]]]:
        norms = {
            "post_attention_layernorm": "attention_output_norm",
            "pre_feedforward_layernorm": "mlp_norm",
            "post_feedforward_layernorm": "mlp_output_norm",
        }
        modules = [module for module in super().list_layer_modules() if module[0] not in norms]
        return modules + [(source, target, (self.hidden_size,)) for source, target in norms.items()]

    def list_modules(self) -> list[Module]:
        """Return the modules, with `offset` 1 for norms, since a checkpoint stores weight - 1."""
        scale = self.hidden_size**-0.5
        return [
            module._replace(offset=1, scale=scale if module.target.endswith("output_norm") else 1)
            if len(module.shape) == 1
            else module
            for module in super().list_modules()
        ]

    def forward[Rows](self, ops: Operations[Rows]) -> Rows:
        x, activation = ops.embed_tokens(), ACTIVATIONS[self.hidden_activation]
        epsilon, residual_epsilon = self.rms_norm_eps, self.rms_norm_eps / self.hidden_size
        for index, attention in enumerate(self.list_attention_layers()):
            layer = f"layers.{index}"
            h = ops.rms_norm(f"{layer}.attention_norm", x, residual_epsilon)
            h = ops.linear(f"{layer}.o_proj", self._apply_attention(ops, layer, attention, h))
            x = ops.add(ops.rms_norm(f"{layer}.attention_output_norm", h, epsilon), x)
            h = ops.rms_norm(f"{layer}.mlp_norm", x, residual_epsilon)
            h = ops.gated_activate(ops.linear(f"{layer}.gate_up_proj", h), activation)
            h = ops.linear(f"{layer}.down_proj", h)
            x = ops.add(ops.rms_norm(f"{layer}.mlp_output_norm", h, epsilon), x)
        return ops.rms_norm("norm", x, residual_epsilon)
