"""An AWD-LSTM made of fastai's dropout layers. fastai's `AWD_LSTM` cannot vary its layer sizes."""

import itertools
import warnings
from typing import Any

from torch import Tensor, nn

from playground.architectures.lstm import LstmConfig
from playground.training.modules.base import LanguageModule

# Suppress torch's deprecation warning for fastai's use of torch.jit.script.
with warnings.catch_warnings(action="ignore"):
    from fastai.text.models.awdlstm import EmbeddingDropout, RNNDropout, WeightDropout


def _build_layer(input_size: int, hidden_size: int, dropout: float) -> Any:
    lstm = nn.LSTM(input_size, hidden_size, batch_first=True)
    # Only the sum of torch's two biases matters, so `bias_hh_l0` is frozen at zero.
    lstm.get_parameter("bias_hh_l0").requires_grad_(False).zero_()
    lstm.get_parameter("bias_ih_l0").data.chunk(4)[1].fill_(1)  # The forget gate's bias.
    return WeightDropout(lstm, dropout) if dropout else lstm


class AwdLstm(LanguageModule):
    config: LstmConfig

    def __init__(self, config: LstmConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        self.embedding_dropout = EmbeddingDropout(self.embedding, dropout / 4)
        sizes = itertools.pairwise((config.hidden_size, *config.layer_sizes))
        self.layers: Any = nn.ModuleList(_build_layer(*pair, dropout) for pair in sizes)
        self.dropout = RNNDropout(dropout)
        self.decoder = nn.Linear(config.layer_sizes[-1], config.vocab_size)
        if config.tied:
            self.decoder.weight = self.embedding.weight
        self._state: list[Tensor] = []  # The hidden state and the cell state of each layer.

    def forward(self, ids: Tensor) -> Tensor:
        hidden = self.dropout(self.embedding_dropout(ids))
        if not self._state or len(self._state[0]) != len(ids):  # Reset on a new batch size.
            sizes = (size for size in self.config.layer_sizes for _ in range(2))
            self._state = [hidden.new_zeros(len(ids), size) for size in sizes]
        states, self._state = itertools.batched(self._state, 2, strict=True), []
        for layer, state in zip(self.layers, states, strict=True):
            hidden, next_state = layer(hidden, tuple(part[None] for part in state))
            hidden = self.dropout(hidden)
            self._state += [part[0].detach() for part in next_state]
        logits: Tensor = self.decoder(hidden)
        return logits

    def get_stored_parameters(self) -> dict[str, Tensor]:
        parameters: dict[str, Tensor] = dict(self.decoder.named_parameters("decoder"))
        parameters["embedding"] = self.embedding.weight
        for index, layer in enumerate(self.layers):
            is_wrapped = isinstance(layer, WeightDropout)
            lstm = layer.module if is_wrapped else layer
            recurrent = layer.weight_hh_l0_raw if is_wrapped else layer.weight_hh_l0
            parameters[f"layers.{index}.input.weight"] = lstm.weight_ih_l0
            parameters[f"layers.{index}.input.bias"] = lstm.bias_ih_l0
            parameters[f"layers.{index}.recurrent.weight"] = recurrent
        return parameters
