"""The architectures as exportable torch modules, in the fastest forms that were measured."""

import numpy as np
import torch
from torch import nn


def create_linear(weight, bias):
    layer = nn.Linear(weight.shape[1], weight.shape[0])
    layer.weight.data, layer.bias.data = torch.tensor(weight), torch.tensor(bias)
    return layer


def create_decoder(tensors):
    return create_linear(
        tensors.get("decoder.weight", tensors["embedding"]), tensors["decoder.bias"]
    )


class LstmStep(nn.Module):
    """One token for each stream, with each layer's two matrices fused into one."""

    def __init__(self, config, tensors):
        super().__init__()
        names = [f"layers.{index}" for index in range(len(config.layer_sizes))]
        self.layers = nn.ModuleList(
            create_linear(
                np.hstack([tensors[f"{name}.input.weight"], tensors[f"{name}.recurrent.weight"]]),
                tensors[f"{name}.input.bias"],
            )
            for name in names
        )

    def forward(self, x, *state):
        next_state = []
        for layer, hidden, cell in zip(self.layers, state[::2], state[1::2], strict=True):
            input_gate, forget_gate, candidate, output_gate = layer(
                torch.cat([x, hidden], -1)
            ).chunk(4, -1)
            cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
            x = output_gate.sigmoid() * cell.tanh()
            next_state += [x, cell]
        return x, *next_state


class LstmPrefill(nn.Module):
    """Many tokens of one stream, through the runtime's own LSTM operator."""

    def __init__(self, config, tensors):
        super().__init__()
        sizes = (config.hidden_size, *config.layer_sizes)
        self.layers = nn.ModuleList(map(nn.LSTM, sizes, sizes[1:], strict=False))
        for index, layer in enumerate(self.layers):
            layer.weight_ih_l0.data = torch.tensor(tensors[f"layers.{index}.input.weight"])
            layer.weight_hh_l0.data = torch.tensor(tensors[f"layers.{index}.recurrent.weight"])
            layer.bias_ih_l0.data = torch.tensor(tensors[f"layers.{index}.input.bias"])
            layer.bias_hh_l0.data.zero_()

    def forward(self, x, *state):
        next_state = []
        for layer, hidden, cell in zip(self.layers, state[::2], state[1::2], strict=True):
            x, layer_state = layer(x, (hidden, cell))
            next_state += layer_state
        return x, *next_state


class QrnnStep(nn.Module):
    """One token for each stream. The state is the last token's embedding, then the cells."""

    def __init__(self, config, tensors):
        super().__init__()
        names = [f"layers.{index}.gates" for index in range(len(config.layer_sizes))]
        self.layers = nn.ModuleList(
            create_linear(tensors[f"{name}.weight"], tensors[f"{name}.bias"]) for name in names
        )

    def forward(self, x, previous, *cells):
        hidden, next_state = torch.cat([x, previous], -1), []
        for layer, cell in zip(self.layers, cells, strict=True):
            candidate, forget_gate, output_gate = layer(hidden).chunk(3, -1)
            next_state.append(cell + forget_gate.sigmoid() * (candidate.tanh() - cell))
            hidden = output_gate.sigmoid() * next_state[-1]
        return hidden, *next_state


class TransformerXlPass(nn.Module):
    """Position keys are precomputed. The caller keeps keys and values in a ring buffer."""

    def __init__(self, config, tensors):
        super().__init__()
        self.config, self.layers = config, nn.ModuleList()
        frequencies = 10000.0 ** (-np.arange(0, config.hidden_size, 2) / config.hidden_size)
        angles = np.outer(np.arange(config.memory + 1), frequencies)
        sinusoids = np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
        for name in ("content_bias", "position_bias"):
            self.register_buffer(name, torch.tensor(tensors[name])[:, None])
        for index in range(config.layer_count):
            layer = nn.Module()

            def get_weight_and_bias(name, index=index):
                return [tensors[f"layers.{index}.{name}.{part}"] for part in ("weight", "bias")]

            for name in ("qkv", "out", "expand", "contract"):
                layer.add_module(name, create_linear(*get_weight_and_bias(name)))
            for name in ("attention_norm", "feed_forward_norm"):
                norm = nn.LayerNorm(config.hidden_size)
                norm.weight.data, norm.bias.data = map(torch.tensor, get_weight_and_bias(name))
                layer.add_module(name, norm)
            weight, bias = get_weight_and_bias("position")
            keys = torch.tensor(sinusoids @ weight.T + bias).view(
                -1, config.head_count, config.head_size
            )
            layer.register_buffer("positions", keys.permute(1, 2, 0).contiguous())
            self.layers.append(layer)

    def forward(self, x, distance_indexes, mask, *ring_buffers):
        """`distance_indexes` [time, memory + time] selects scores from [time × distance]."""
        config, new_entries = self.config, []
        stream_count, time, scale = x.shape[0], x.shape[1], config.head_size**-0.5
        for layer, keys, values in zip(
            self.layers, ring_buffers[::2], ring_buffers[1::2], strict=True
        ):
            qkv = layer.qkv(x).view(stream_count, time, 3 * config.head_count, config.head_size)
            query, key, value = qkv.transpose(1, 2).split(config.head_count, 1)
            content, key = (query + self.content_bias) * scale, key.transpose(2, 3)
            position_scores = ((query + self.position_bias) * scale) @ layer.positions
            scores = torch.cat([content @ keys, content @ key], -1)
            attention_weights = (
                scores + position_scores.flatten(2)[:, :, distance_indexes] + mask
            ).softmax(-1)
            attended = (
                attention_weights[..., : config.memory] @ values
                + attention_weights[..., config.memory :] @ value
            )
            x = layer.attention_norm(x + layer.out(attended.transpose(1, 2).flatten(2)))
            x = layer.feed_forward_norm(
                x + layer.contract(apply_activation(config, layer.expand(x)))
            )
            new_entries += [key, value]
        return x, *new_entries


def apply_activation(config, x):
    if config.activation == "gelu":
        return nn.functional.gelu(x, approximate="tanh")
    return x.relu() if config.activation == "relu" else nn.functional.silu(x)


class WithDecoder(nn.Module):
    def __init__(self, body, tensors):
        super().__init__()
        self.body, self.decoder = body, create_decoder(tensors)

    def forward(self, *inputs):
        hidden, *state = self.body(*inputs)
        return self.decoder(hidden), *state
