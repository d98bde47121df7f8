"""SmolLM3: a Llama in which some layers, by default every fourth, have no rotary positions."""

from playground.architectures.llama import LayerTypes, LlamaConfig
from playground.architectures.native_config import Size
from playground.architectures.operations import AttentionLayer
from playground.architectures.transformer_config import Positive


class SmolLm3Config(LlamaConfig, frozen=True, kw_only=True):
    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32768
    rope_theta: Positive = 2e6
    tie_word_embeddings: bool = True
    no_rope_layers: tuple[int, ...] | None = None  # Per layer: 1 enables RoPE, 0 disables it.
    no_rope_layer_interval: Size = 4
    use_sliding_window: bool = False
    sliding_window: Size | None = None
    layer_types: LayerTypes | None = None
    max_window_layers: int = 0  # Unused, as in transformers, but present in published configs.

    def __post_init__(self) -> None:
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers does not have one entry for each layer")
        super().__post_init__()

    def has_rope(self, index: int) -> bool:
        if self.no_rope_layers is None:
            return (index + 1) % self.no_rope_layer_interval != 0
        return bool(self.no_rope_layers[index])

    def list_sliding_windows(self) -> list[int | None]:
        window = self.sliding_window
        if self.layer_types is not None:
            return [window if name == "sliding_attention" else None for name in self.layer_types]
        window, indices = window if self.use_sliding_window else None, range(self.num_hidden_layers)
        return [None if self.has_rope(index) else window for index in indices]

    def list_attention_layers(self) -> list[AttentionLayer]:
        return [
            layer if self.has_rope(index) else layer._replace(rope_frequencies=())
            for index, layer in enumerate(super().list_attention_layers())
        ]
