"""fastai 1's Transformer-XL, which fastai 2 no longer has."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from playground.architectures.transformer_xl import TransformerXlConfig
from playground.backends.torch.operations import ACTIVATIONS
from playground.training.modules.base import LanguageModule


def _build_sinusoids(max_distance: int, hidden_size: int, device: torch.device) -> Tensor:
    """Return sinusoidal position embeddings for the distances `max_distance` down to 0."""
    frequencies = 10000 ** (-torch.arange(0, hidden_size, 2, device=device) / hidden_size)
    angles = torch.arange(max_distance, -1, -1, device=device)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def _align_to_keys(by_distance: Tensor, key_count: int) -> Tensor:
    """Convert scores [..., time, distances] to [..., time, keys], with -inf outside the band."""
    step_count = by_distance.shape[-2]
    # Reshaping the padded rows to one column fewer shifts row i to the right by i columns.
    padded = functional.pad(by_distance, (0, step_count), value=-math.inf)
    return torch.unflatten(padded.flatten(-2)[..., :-step_count], -1, (step_count, -1))[
        ..., -key_count:
    ]


class _Layer(nn.Module):
    def __init__(self, config: TransformerXlConfig, dropout: float) -> None:
        super().__init__()
        attention_size = config.head_count * config.head_size
        self.config = config
        self.qkv = nn.Linear(config.hidden_size, 3 * attention_size)
        self.position = nn.Linear(config.hidden_size, attention_size)
        self.out = nn.Linear(attention_size, config.hidden_size)
        self.attention_norm = nn.LayerNorm(config.hidden_size)
        self.expand = nn.Linear(config.hidden_size, config.intermediate_size)
        self.contract = nn.Linear(config.intermediate_size, config.hidden_size)
        self.feed_forward_norm = nn.LayerNorm(config.hidden_size)
        self.dropout = nn.Dropout(dropout)
        self.kv_cache: tuple[Tensor, Tensor] | None = None
        # Post-norm layers train stably only if they are initialized close to the identity.
        for parameter in (*self.out.parameters(), *self.contract.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, sinusoids: Tensor, biases: Tensor) -> Tensor:
        x = self.attention_norm(x + self.dropout(self._apply_attention(x, sinusoids, biases)))
        inner = ACTIVATIONS[self.config.activation](self.expand(x))
        output: Tensor = self.feed_forward_norm(x + self.dropout(self.contract(inner)))
        return output

    def _apply_attention(self, x: Tensor, sinusoids: Tensor, biases: Tensor) -> Tensor:
        head_shape = self.config.head_count, self.config.head_size
        # `query`, `key` and `value` are [batch, heads, time, head_size].
        query, key, value = self.qkv(x).unflatten(-1, (3, *head_shape)).permute(2, 0, 3, 1, 4)
        if self.kv_cache is not None:
            key, value = (
                torch.cat([self.kv_cache[0], key], 2),
                torch.cat([self.kv_cache[1], value], 2),
            )
        start = max(key.shape[2] - self.config.memory, 0)
        self.kv_cache = key[:, :, start:].detach(), value[:, :, start:].detach()

        content_query, position_query = (
            (query + bias) * head_shape[1] ** -0.5 for bias in biases.to(query)
        )
        positions = self.position(sinusoids).unflatten(-1, head_shape).permute(1, 2, 0)
        scores = content_query @ key.mT + _align_to_keys(position_query @ positions, key.shape[2])
        attended: Tensor = self.out((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        return attended


class TransformerXl(LanguageModule):
    config: TransformerXlConfig

    def __init__(self, config: TransformerXlConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Parameter(0.03 * torch.randn(config.vocab_size, config.hidden_size))
        self.content_bias = nn.Parameter(torch.zeros(config.head_count, config.head_size))
        self.position_bias = nn.Parameter(torch.zeros(config.head_count, config.head_size))
        self.layers = nn.ModuleList(_Layer(config, dropout) for _ in range(config.layer_count))
        self.dropout = nn.Dropout(dropout)
        self.decoder = nn.Linear(config.hidden_size, config.vocab_size)
        if config.tied:
            self.decoder.weight = self.embedding

    def forward(self, ids: Tensor) -> Tensor:
        sinusoids = _build_sinusoids(self.config.memory, self.config.hidden_size, ids.device)
        biases = torch.stack([self.content_bias, self.position_bias])[:, :, None]
        x = self.dropout(functional.embedding(ids, self.embedding))
        for layer in self.layers:
            x = layer(x, sinusoids, biases)
        logits: Tensor = self.decoder(self.dropout(x))
        return logits

    def reset(self) -> None:
        for layer in self.modules():
            if isinstance(layer, _Layer):
                layer.kv_cache = None
