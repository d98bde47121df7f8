"""The operations in which architectures are written, and which each back end implements."""

from typing import Literal, NamedTuple, Protocol

Activation = Literal["relu", "gelu", "swish"]  # "gelu" is the tanh approximation.


class AttentionLayer(NamedTuple):
    """Causal grouped-query attention, with one cached key and value per token."""

    head_count: int
    kv_head_count: int
    head_size: int
    scale: float
    sliding_window: int | None = None  # The attention span, including the current token.
    rope_frequencies: tuple[float, ...] = ()  # Radians per position. Empty means no rotation.


class RelativeAttentionLayer(NamedTuple):
    """Transformer-XL's attention. Its cache holds the last `window` keys and values."""

    head_count: int
    head_size: int
    window: int


class Operations[Rows](Protocol):
    """One forward pass. `Rows` is the back end's type for a [token, feature] activation.

    `name` identifies a layer's weights. Each call of `attention`, `relative_attention`, `lstm`,
    `concatenate_previous` or `forget_pool` has a cache of its own, identified by call order.
    The operations that are documented as in place return the argument that they overwrite.
    """

    def embed_tokens(self) -> Rows:
        """Look up the embedding of each input token."""

    def add_position_embeddings(self, x: Rows) -> Rows:
        """Add the learned embedding of each token's position, in place."""

    def linear(self, name: str, x: Rows) -> Rows: ...

    def add_linear(self, name: str, x: Rows, residual: Rows) -> Rows:
        """Add `linear(name, x)` to `residual`, in place."""

    def add(self, x: Rows, residual: Rows) -> Rows:
        """Add `x` to `residual`, in place."""

    def layer_norm(self, name: str, x: Rows, epsilon: float) -> Rows: ...

    def rms_norm(self, name: str, x: Rows, epsilon: float) -> Rows: ...

    def rms_norm_heads(self, name: str, x: Rows, heads: range, size: int, epsilon: float) -> Rows:
        """Normalize the `heads` of `x`, which have `size` features each, in place."""

    def activate(self, x: Rows, activation: Activation) -> Rows:
        """Apply `activation` in place."""

    def gated_activate(self, x: Rows, activation: Activation) -> Rows:
        """Return `activation` of the first half of the features of `x`, times the second half."""

    def attention(self, qkv: Rows, layer: AttentionLayer) -> Rows:
        """Append to the KV cache and compute attention. `qkv` is queries, keys, then values."""

    def relative_attention(self, name: str, qkv: Rows, layer: RelativeAttentionLayer) -> Rows:
        """Like `attention`, with relative positions from `{name}.keys` and `query_biases`."""

    def lstm(self, name: str, gates: Rows) -> Rows:
        """Run an LSTM. `gates` is the input projection, and `name` the recurrent layer."""

    def concatenate_previous(self, x: Rows) -> Rows:
        """Return each token's features, concatenated with the previous token's features."""

    def forget_pool(self, gates: Rows) -> Rows:
        """Run QRNN fo-pooling over time. The forget gate is the weight of the new value."""


class Architecture(Protocol):
    @property
    def hidden_size(self) -> int:
        """The embedding dimension."""

    def forward[Rows](self, ops: Operations[Rows]) -> Rows:
        """Return the input of the linear layer `decoder`, which computes the logits."""
