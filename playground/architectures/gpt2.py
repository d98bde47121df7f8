"""GPT-2: learned positions, LayerNorm before each block, and a bias on every layer."""

from typing import ClassVar

import msgspec

from playground.architectures.native_config import LayerCount, Size
from playground.architectures.operations import AttentionLayer, Operations
from playground.architectures.transformer_config import (
    ACTIVATIONS,
    ActivationName,
    Module,
    Positive,
    TransformerConfig,
)


class Gpt2Config(TransformerConfig, frozen=True, kw_only=True):
    prefix: ClassVar[str] = r"transformer\."
    high_precision_fractions: ClassVar[dict[str, float]] = dict.fromkeys(
        ("qkv_proj", "o_proj", "up_proj", "down_proj", "decoder"), 1
    )

    vocab_size: Size = 50257
    n_positions: Size = 1024
    hidden_size: Size = msgspec.field(default=768, name="n_embd")
    n_layer: LayerCount = 12
    n_head: Size = 12
    n_inner: Size | None = None
    activation_function: ActivationName = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        if self.hidden_size % self.n_head:
            raise ValueError("n_head does not divide n_embd")

    def list_attention_layers(self) -> list[AttentionLayer]:
        head_size = self.hidden_size // self.n_head
        scale = head_size**-0.5 if self.scale_attn_weights else 1.0
        divisors = (i * self.scale_attn_by_inverse_layer_idx + 1 for i in range(self.n_layer))
        return [AttentionLayer(self.n_head, self.n_head, head_size, scale / n) for n in divisors]

    def list_modules(self) -> list[Module]:
        hidden, intermediate = self.hidden_size, self.n_inner or 4 * self.hidden_size
        layer_modules: list[tuple[str, str, tuple[int, ...]]] = [
            ("ln_1", "attention_norm", (hidden,)),
            ("attn.c_attn", "qkv_proj", (3 * hidden, hidden)),
            ("attn.c_proj", "o_proj", (hidden, hidden)),
            ("ln_2", "mlp_norm", (hidden,)),
            ("mlp.c_fc", "up_proj", (intermediate, hidden)),
            ("mlp.c_proj", "down_proj", (hidden, intermediate)),
        ]
        return [
            Module("wte", "embedding", (self.vocab_size, hidden)),
            Module("wpe", "positions", (self.n_positions, hidden)),
            *(
                Module(f"h.{i}.{source}", f"layers.{i}.{target}", shape, bias=True, transposed=True)
                for i in range(self.n_layer)
                for source, target, shape in layer_modules
            ),
            Module("ln_f", "norm", (hidden,), bias=True),
            Module("lm_head", "decoder", (self.vocab_size, hidden)),
        ]

    def forward[Rows](self, ops: Operations[Rows]) -> Rows:
        epsilon, activation = self.layer_norm_epsilon, ACTIVATIONS[self.activation_function]
        x = ops.add_position_embeddings(ops.embed_tokens())
        for index, attention in enumerate(self.list_attention_layers()):
            layer = f"layers.{index}"
            h = ops.layer_norm(f"{layer}.attention_norm", x, epsilon)
            h = ops.attention(ops.linear(f"{layer}.qkv_proj", h), attention)
            x = ops.add_linear(f"{layer}.o_proj", h, x)
            h = ops.layer_norm(f"{layer}.mlp_norm", x, epsilon)
            h = ops.activate(ops.linear(f"{layer}.up_proj", h), activation)
            x = ops.add_linear(f"{layer}.down_proj", h, x)
        return ops.layer_norm("norm", x, epsilon)
