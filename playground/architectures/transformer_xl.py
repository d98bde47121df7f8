"""Transformer-XL as fastai 1 defines it."""

from typing import Annotated

import msgspec
import numpy as np

from playground.architectures.native_config import (
    LayerCount,
    NativeConfig,
    Size,
    Tensors,
    TensorShapes,
)
from playground.architectures.operations import Activation, Operations, RelativeAttentionLayer

MAX_MEMORY = 8192
_EPSILON = 1e-5


class TransformerXlConfig(NativeConfig, frozen=True, kw_only=True, tag="transformer-xl"):
    layer_count: LayerCount = msgspec.field(name="layers")
    head_count: Size = msgspec.field(name="heads")
    head_size: Size
    intermediate_size: Size = msgspec.field(name="inner")
    # The number of previous tokens that each token attends to.
    memory: Annotated[int, msgspec.Meta(ge=0, le=MAX_MEMORY)] = 150
    activation: Activation = "relu"

    def get_tensor_shapes(self) -> TensorShapes:
        """Return the stored shapes. A layer that was trained without a bias stores zeros."""
        hidden_size, attention_size = self.hidden_size, self.head_count * self.head_size
        layer_shapes = {
            "qkv": (3 * attention_size, hidden_size),
            "position": (attention_size, hidden_size),
            "out": (hidden_size, attention_size),
            "attention_norm": (hidden_size,),
            "expand": (self.intermediate_size, hidden_size),
            "contract": (hidden_size, self.intermediate_size),
            "feed_forward_norm": (hidden_size,),
        }
        shapes = self._get_outer_shapes(hidden_size)
        shapes["content_bias"] = shapes["position_bias"] = (self.head_count, self.head_size)
        for index in range(self.layer_count):
            for name, shape in layer_shapes.items():
                shapes[f"layers.{index}.{name}.weight"] = shape
                shapes[f"layers.{index}.{name}.bias"] = shape[:1]
        return shapes

    def prepare_tensors(self, tensors: Tensors) -> Tensors:
        """Precompute position keys [distance, head, feature] for distances `memory` down to 0."""
        tensors = super().prepare_tensors(tensors)
        biases = [tensors.pop("content_bias"), tensors.pop("position_bias")]
        tensors["query_biases"] = np.stack(biases, axis=1)
        frequencies = 10000.0 ** (-np.arange(0, self.hidden_size, 2) / self.hidden_size)
        angles = np.outer(np.arange(self.memory, -1, -1), frequencies)
        sinusoids = np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
        for index in range(self.layer_count):
            name = f"layers.{index}.position"
            keys = sinusoids @ tensors.pop(f"{name}.weight").T + tensors.pop(f"{name}.bias")
            tensors[f"{name}.keys"] = keys.reshape(-1, self.head_count, self.head_size)
        return tensors

    def forward[Rows](self, ops: Operations[Rows]) -> Rows:
        attention = RelativeAttentionLayer(self.head_count, self.head_size, self.memory + 1)
        x = ops.embed_tokens()
        for index in range(self.layer_count):
            layer = f"layers.{index}"
            h = ops.relative_attention(
                f"{layer}.position", ops.linear(f"{layer}.qkv", x), attention
            )
            x = ops.add(ops.linear(f"{layer}.out", h), x)
            x = ops.layer_norm(f"{layer}.attention_norm", x, _EPSILON)
            h = ops.activate(ops.linear(f"{layer}.expand", x), self.activation)
            x = ops.add(ops.linear(f"{layer}.contract", h), x)
            x = ops.layer_norm(f"{layer}.feed_forward_norm", x, _EPSILON)
        return x
