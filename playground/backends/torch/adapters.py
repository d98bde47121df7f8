"""LoRAs on a torch device. The rows of one batch may use different adapters."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from playground.architectures.transformer_config import LowRank, TransformerConfig


class Adapter:
    """A LoRA in host memory, by the name of each linear layer in `forward`."""

    def __init__(self, config: TransformerConfig, updates: dict[str, LowRank]) -> None:
        updates = config.match_updates(updates)
        # Each update is paired with its first output index, since a layer may fuse several modules.
        self.updates: dict[str, list[tuple[int, LowRank]]] = defaultdict(list)
        output_counts: dict[str, int] = defaultdict(int)
        for module in config.list_modules():
            if module.source in updates:
                start = output_counts[module.target]
                self.updates[module.target].append((start, updates[module.source]))
            output_counts[module.target] += module.shape[0]


class StackedUpdate(NamedTuple):
    """One layer's updates from several adapters, concatenated along their rank."""

    down: Tensor  # [input, rank]
    up: Tensor  # [rank, output]
    adapter_indexes: Tensor  # [rank]: the adapter index of each rank component.


def stack_updates(
    adapters: Sequence[Adapter | None], weights: dict[str, Tensor]
) -> dict[str, StackedUpdate]:
    parts = defaultdict(list)
    for index, adapter in enumerate(adapters):
        for name, updates in adapter.updates.items() if adapter else ():
            output_size = len(weights[f"{name}.weight"])
            for start, (down, up) in updates:
                padded_up = np.pad(up.T, [(0, 0), (start, output_size - start - len(up))])
                parts[name].append((down, padded_up, np.full(len(down), index)))
    stacks, embedding = {}, weights["embedding"]
    for name, layer_parts in parts.items():
        downs, ups, indexes = (
            torch.tensor(np.concatenate(arrays)) for arrays in zip(*layer_parts, strict=True)
        )
        matrices = downs.to(embedding).T, ups.to(embedding)
        stacks[name] = StackedUpdate(*matrices, indexes.to(embedding.device))
    return stacks
