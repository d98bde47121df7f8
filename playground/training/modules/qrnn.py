"""fastai 1's QRNN with a decoder. fastai 2 has no QRNN."""

import torch
from torch import Tensor, nn

from playground.architectures.qrnn import QrnnConfig
from playground.training.modules.base import LanguageModule


class Qrnn(LanguageModule):
    def __init__(self, config: QrnnConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        input_sizes = (2 * config.hidden_size, *config.layer_sizes[:-1])
        self.layers = nn.ModuleList(
            nn.ModuleDict({"gates": nn.Linear(input_size, 3 * size)})
            for input_size, size in zip(input_sizes, config.layer_sizes, strict=True)
        )
        self.dropout = nn.Dropout(dropout)
        self.decoder = nn.Linear(config.layer_sizes[-1], config.vocab_size)
        if config.tied:
            self.decoder.weight = self.embedding.weight
        self._sizes = (config.hidden_size, *config.layer_sizes)
        self._state: list[Tensor] = []  # The last token's embedding, then each layer's cells.

    def forward(self, ids: Tensor) -> Tensor:
        embedded = self.embedding(ids)
        if not self._state or len(self._state[0]) != len(ids):  # Reset on a new batch size.
            self._state = [embedded.new_zeros(len(ids), size) for size in self._sizes]
        last_embedding, *cells = self._state
        previous = torch.cat([last_embedding[:, None], embedded[:, :-1]], dim=1)
        hidden, state = torch.cat([embedded, previous], dim=2), [embedded[:, -1]]
        for layer, cell in zip(self.layers, cells, strict=True):
            new, forget, output = layer.get_submodule("gates")(self.dropout(hidden)).chunk(3, dim=2)
            pooled = []
            for value, gate in zip(new.tanh().unbind(1), forget.sigmoid().unbind(1), strict=True):
                cell = cell + gate * (value - cell)
                pooled.append(cell)
            hidden = output.sigmoid() * torch.stack(pooled, dim=1)
            state.append(cell)
        self._state = [part.detach() for part in state]
        logits: Tensor = self.decoder(self.dropout(hidden))
        return logits
