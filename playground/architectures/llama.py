"""Llama, Mistral, Qwen2 and Qwen3: RMSNorm, rotary positions, grouped queries and gated units."""

from typing import ClassVar, Literal

from playground.architectures.native_config import LayerCount, Size
from playground.architectures.operations import AttentionLayer, Operations
from playground.architectures.rope import RopeConfig
from playground.architectures.transformer_config import (
    ACTIVATIONS,
    ActivationName,
    Module,
    Positive,
    TransformerConfig,
)

LayerTypes = tuple[Literal["full_attention", "sliding_attention"], ...]


class LlamaFamilyConfig(TransformerConfig, frozen=True, kw_only=True):
    prefix: ClassVar[str] = r"model\."
    has_qk_norm: ClassVar[bool] = False

    vocab_size: Size
    intermediate_size: Size
    num_hidden_layers: LayerCount
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: ActivationName = "silu"
    rms_norm_eps: Positive = 1e-6
    max_position_embeddings: Size = 2048
    rope_theta: Positive = 10000
    rope_scaling: RopeConfig | None = None
    # In transformers 5, `rope_parameters` replaces `rope_theta` and `rope_scaling`.
    rope_parameters: RopeConfig | None = None

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.kv_head_count:
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        if self.head_size % 2 or not self.head_size:
            raise ValueError(f"head_dim is {self.head_size}")
        if len(self.list_sliding_windows()) != self.num_hidden_layers:
            raise ValueError("layer_types does not have one entry for each layer")

    @property
    def kv_head_count(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def has_bias(self, source: str) -> bool:
        return False

    def list_sliding_windows(self) -> list[int | None]:
        return [None] * self.num_hidden_layers

    def list_attention_layers(self) -> list[AttentionLayer]:
        rope, size = self.rope_scaling or self.rope_parameters or RopeConfig(), self.head_size
        frequencies = rope.compute_frequencies(size, self.rope_theta, self.max_position_embeddings)
        heads = (self.num_attention_heads, self.kv_head_count, size)
        windows = self.list_sliding_windows()
        return [AttentionLayer(*heads, size**-0.5, window, frequencies) for window in windows]

    def list_layer_modules(self) -> list[tuple[str, str, tuple[int, ...]]]:
        """Return the source, target and shape of each module of one layer."""
        hidden, intermediate, head_size = self.hidden_size, self.intermediate_size, self.head_size
        query_size, key_size = self.num_attention_heads * head_size, self.kv_head_count * head_size
        qk_norms = ("q_norm", "k_norm") if self.has_qk_norm else ()
        return [
            ("input_layernorm", "attention_norm", (hidden,)),
            ("self_attn.q_proj", "qkv_proj", (query_size, hidden)),
            ("self_attn.k_proj", "qkv_proj", (key_size, hidden)),
            ("self_attn.v_proj", "qkv_proj", (key_size, hidden)),
            *((f"self_attn.{name}", name, (head_size,)) for name in qk_norms),
            ("self_attn.o_proj", "o_proj", (hidden, query_size)),
            ("post_attention_layernorm", "mlp_norm", (hidden,)),
            ("mlp.gate_proj", "gate_up_proj", (intermediate, hidden)),
            ("mlp.up_proj", "gate_up_proj", (intermediate, hidden)),
            ("mlp.down_proj", "down_proj", (hidden, intermediate)),
        ]

    def list_modules(self) -> list[Module]:
        table_shape = (self.vocab_size, self.hidden_size)
        return [
            Module("embed_tokens", "embedding", table_shape),
            *(
                Module(f"layers.{i}.{source}", f"layers.{i}.{target}", shape, self.has_bias(source))
                for i in range(self.num_hidden_layers)
                for source, target, shape in self.list_layer_modules()
            ),
            Module("norm", "norm", (self.hidden_size,)),
            Module("lm_head", "decoder", table_shape),
        ]

    def forward[Rows](self, ops: Operations[Rows]) -> Rows:
        x, activation = ops.embed_tokens(), ACTIVATIONS[self.hidden_act]
        for index, attention in enumerate(self.list_attention_layers()):
            layer = f"layers.{index}"
            h = ops.rms_norm(f"{layer}.attention_norm", x, self.rms_norm_eps)
            x = ops.add_linear(
                f"{layer}.o_proj", self._apply_attention(ops, layer, attention, h), x
            )
            h = ops.rms_norm(f"{layer}.mlp_norm", x, self.rms_norm_eps)
            h = ops.gated_activate(ops.linear(f"{layer}.gate_up_proj", h), activation)
            x = ops.add_linear(f"{layer}.down_proj", h, x)
        return ops.rms_norm("norm", x, self.rms_norm_eps)

    def _apply_attention[Rows](
        self, ops: Operations[Rows], layer: str, attention: AttentionLayer, x: Rows
    ) -> Rows:
        epsilon, head_count = self.rms_norm_eps, self.num_attention_heads
        qkv = ops.linear(f"{layer}.qkv_proj", x)
        if self.has_qk_norm:
            queries, keys = range(head_count), range(head_count, head_count + self.kv_head_count)
            qkv = ops.rms_norm_heads(f"{layer}.q_norm", qkv, queries, self.head_size, epsilon)
            qkv = ops.rms_norm_heads(f"{layer}.k_norm", qkv, keys, self.head_size, epsilon)
        return ops.attention(qkv, attention)


class LlamaConfig(LlamaFamilyConfig, frozen=True, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False

    def has_bias(self, source: str) -> bool:
        is_attention = source.startswith("self_attn")
        return source.endswith("_proj") and (self.attention_bias if is_attention else self.mlp_bias)


class MistralConfig(LlamaFamilyConfig, frozen=True, kw_only=True):
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 4096

    def list_sliding_windows(self) -> list[int | None]:
        return [self.sliding_window] * self.num_hidden_layers


class Qwen2Config(LlamaFamilyConfig, frozen=True, kw_only=True):
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28  # The index of the first layer with a sliding window.
    layer_types: LayerTypes | None = None

    def has_bias(self, source: str) -> bool:
        return source.endswith(("q_proj", "k_proj", "v_proj"))

    def list_sliding_windows(self) -> list[int | None]:
        window = self.sliding_window if self.use_sliding_window else None
        if self.layer_types is not None:
            return [window if name == "sliding_attention" else None for name in self.layer_types]
        indices = range(self.num_hidden_layers)
        return [window if index >= self.max_window_layers else None for index in indices]


class Qwen3Config(Qwen2Config, frozen=True, kw_only=True):
    has_qk_norm: ClassVar[bool] = True

    head_dim: Size | None = 128
    attention_bias: bool = False

    def has_bias(self, source: str) -> bool:
        return self.attention_bias and source.endswith(("q_proj", "k_proj", "v_proj", "o_proj"))
