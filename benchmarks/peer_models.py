"""The peers' decoding loops, in NumPy over compiled graphs.

ONNX Runtime's environment imports this too, so it uses only NumPy and the syntax of Python 3.14.
"""

import numpy as np

CHUNK = 128  # Tokens per prefill call. Of 64, 128, 256 and 512, it was the fastest for the peers.


class Lstm:
    def __init__(self, config, embedding):
        self.config, self.embedding = config, embedding

    def reset(self, stream_count):
        sizes = np.repeat(self.config.layer_sizes, 2)
        self.state = [np.zeros((stream_count, size), np.float32) for size in sizes]

    def decode(self, ids):
        logits, *self.state = self.step_graph(self.embedding[ids], *self.state)
        return logits

    def prefill(self, ids, with_logits):
        graph = self.score_graph if with_logits else self.prefill_graph
        output, *state = graph(self.embedding[ids, None], *(part[None] for part in self.state))
        self.state = [part[0] for part in state]
        return output[:, 0]


class Qrnn:
    """Only its decoding is timed, so it prefills one token at a time."""

    def __init__(self, config, embedding):
        self.config, self.embedding = config, embedding

    def reset(self, stream_count):
        sizes = (self.config.hidden_size, *self.config.layer_sizes)
        self.previous, *self.cells = (np.zeros((stream_count, size), np.float32) for size in sizes)

    def decode(self, ids):
        embedded = self.embedding[ids]
        logits, *self.cells = self.step_graph(embedded, self.previous, *self.cells)
        self.previous = embedded
        return logits

    def prefill(self, ids, with_logits):
        return np.vstack([self.decode(token) for token in ids[:, None]])


class TransformerXl:
    def __init__(self, config, embedding):
        self.config, self.embedding = config, embedding

    def reset(self, stream_count):
        config, self.length = self.config, 0
        keys = (stream_count, config.head_count, config.head_size, config.memory)
        values = (stream_count, config.head_count, config.memory, config.head_size)
        self.rings = [np.full(size, 0, np.float32) for size in [keys, values] * config.layer_count]
        self.slot_positions = np.full(config.memory, -(10**9))

    def get_indexes_and_mask(self, step_count):
        positions = self.length + np.arange(step_count)
        distances = positions[:, None] - np.concatenate([self.slot_positions, positions])
        visible = (distances >= 0) & (distances <= self.config.memory)
        indexes = distances * visible + np.arange(step_count)[:, None] * (self.config.memory + 1)
        return indexes, np.where(visible, 0, -1e30).astype(np.float32)

    def _forward(self, graph, ids):
        step_count, memory = ids.shape[1], self.config.memory
        attention = self.get_indexes_and_mask(step_count)
        output, *new = graph(self.embedding[ids], *attention, *self.rings)
        positions = (self.length + np.arange(step_count))[-memory:]
        first = positions[0] % memory
        slots = positions % memory if step_count > 1 else slice(first, first + 1)
        for keys, values, key, value in zip(*[iter(self.rings)] * 2, *[iter(new)] * 2, strict=True):
            keys[..., slots], values[:, :, slots] = key[..., -memory:], value[:, :, -memory:]
        self.slot_positions[slots], self.length = positions, self.length + step_count
        return output

    def decode(self, ids):
        return self._forward(self.score_graph, ids[:, None])[:, 0]

    def prefill(self, ids, with_logits):
        return self._forward(self.score_graph if with_logits else self.prefill_graph, ids[None])[0]


def compute_logits(peer):
    """Return the logits of a fixed input, for comparing peers."""
    ids = np.arange(10, 200)
    peer.reset(1)
    peer.prefill(ids[:100], False)
    return np.vstack([peer.prefill(ids[100:], True), peer.decode(ids[:1])]).ravel()


def generate(members, stream_count, token_count):
    """Sample an even mixture at temperature 0.7, with no penalty and no detokenization."""
    random, ids = np.random.default_rng(0), np.full(stream_count, 5)
    for peer in members:
        peer.reset(stream_count)
    for _ in range(token_count):
        if len(members) == 1:
            weights = _exponentiate(members[0].decode(ids), 0.7)
        else:
            rows = [_exponentiate(peer.decode(ids), 1) for peer in members]
            mixture = sum(row / row.sum(1, keepdims=True) for row in rows)
            weights = _exponentiate(np.log(mixture), 0.7)
        ids = _sample_ids(weights, random)
    return stream_count * token_count


def read_prompt(peer, ids):
    peer.reset(1)
    for start in range(0, len(ids) - 1, CHUNK):
        peer.prefill(ids[:-1][start : start + CHUNK], with_logits=False)
    _sample_ids(_exponentiate(peer.decode(ids[-1:]), 0.7), np.random.default_rng(0))
    return len(ids)


def score(peer, ids):
    peer.reset(1)
    for start in range(0, len(ids) - 1, CHUNK):
        targets = ids[start + 1 : start + 1 + CHUNK]
        logits = peer.prefill(ids[start : start + len(targets)], with_logits=True)
        weights = _exponentiate(logits, 1)
        np.log(weights[np.arange(len(targets)), targets] / weights.sum(axis=1))
    return len(ids)


def _exponentiate(logits, temperature):
    logits -= logits.max(axis=1, keepdims=True)
    if temperature != 1:
        logits *= np.float32(1 / temperature)
    return np.exp(logits, out=logits)


def _sample_ids(weights, random):
    """Sample a block and then a token in it, since a cumulative sum of the whole row is slow."""
    size = next(size for size in range(160, 0, -1) if weights.shape[1] % size == 0)
    blocks, rows = weights.reshape(len(weights), -1, size), np.arange(len(weights))

    def sample_index(values):
        sums = values.cumsum(axis=1)
        return (sums < random.random((len(weights), 1), np.float32) * sums[:, -1:]).sum(axis=1)

    block = sample_index(blocks.sum(axis=2))
    return block * size + sample_index(blocks[rows, block])
