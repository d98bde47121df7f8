"""Runs an architecture with no native implementation in transformers, one sequence at a time."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from playground.architectures.transformer_config import LowRank
from playground.backends.network import Cache
from playground.backends.torch.base import TorchNetwork, open_device
from playground.protocol.errors import BadModel, get_first_line

ModuleUpdates = dict[torch.nn.Module, tuple[Tensor, Tensor]]
_CHECKED_TOKEN_COUNT = 48
_TOLERANCE = 0.002  # The maximum logprob difference between cached and uncached passes, in nats.


@dataclass
class TransformersCache(Cache):
    adapter: ModuleUpdates
    token_bytes: int
    length: int = 0
    layer_caches: Any = None
    source_ids: list[int] = field(default_factory=list)  # A sequence-to-sequence model's input.
    encoder_outputs: Any = None  # Set at the first decode step.

    def fork(self) -> Self:
        layer_caches = copy.deepcopy(self.layer_caches)
        return replace(self, layer_caches=layer_caches, source_ids=[*self.source_ids])

    def get_allocations(self) -> dict[int, int]:
        return {id(self): self.token_bytes * (self.length + 16)}


class TransformersNetwork(TorchNetwork):
    def __init__(self, directory: Any, module: Any, device: str) -> None:
        super().__init__(len(directory.tokenizer.pieces), open_device(device))
        self.module = module.to(self.device)
        self.window, self.is_seq2seq = directory.window, directory.is_seq2seq
        self._start_ids = directory.decoder_start if self.is_seq2seq else []
        self._cache_name = "state" if directory.architecture == "rwkv" else "cache"
        self._needs_single_tokens = False
        self._active_adapter: ModuleUpdates = {}
        self._hooked_modules: set[torch.nn.Module] = set()
        config = self.module.config.get_text_config()
        self._token_bytes: int = 16 * config.hidden_size * config.num_hidden_layers
        if not self.is_seq2seq:
            vocab_size = min(self.vocab_size, config.vocab_size)
            self._check_cache(directory.name, directory.architecture, vocab_size)

    def create_cache(self) -> TransformersCache:
        return TransformersCache(self.adapter or {}, self._token_bytes)

    def estimate_cache_bytes(self, token_count: int) -> int:
        return self._token_bytes * (min(token_count, self.window or token_count) + 16)

    def load_adapter(self, updates: dict[str, LowRank]) -> ModuleUpdates:
        modules, adapter = dict(self.module.named_modules()), {}
        for name, update in updates.items():
            shape = getattr(getattr(modules.get(name), "weight", None), "shape", ())
            # GPT-2's linear layers store their weights transposed.
            if sorted(shape) != sorted([len(update.up), update.down.shape[1]]):
                raise BadModel(f"its {name} is not a linear module of that size in its base.")
            down, up = (torch.tensor(matrix.T, device=self.device) for matrix in update)
            adapter[modules[name]] = down, up
        for module in adapter.keys() - self._hooked_modules:
            module.register_forward_hook(self._add_update)
            self._hooked_modules.add(module)
        return adapter

    def compute_logits(
        self, caches: Sequence[TransformersCache], token_ids: NDArray[np.int32], with_logits: bool
    ) -> Tensor:
        rows = zip(caches, torch.tensor(token_ids, device=self.device).long(), strict=True)
        logits = torch.stack([self._extend_cache(*row, with_logits) for row in rows], 1)
        return logits.flatten(0, 1)[..., : self.vocab_size]

    def _extend_cache(self, cache: TransformersCache, ids: Tensor, with_logits: bool) -> Tensor:
        self._active_adapter = cache.adapter
        cache.length += len(ids)
        if not self.is_seq2seq or cache.encoder_outputs is not None:
            chunks = torch.split(ids, 1) if self._needs_single_tokens else [ids]
            return torch.cat([self._run_module(cache, chunk) for chunk in chunks])
        # `source_ids` accumulates the encoder input until the first call with `with_logits`.
        cache.source_ids += ids.tolist()
        if not with_logits:
            return ids
        cache.encoder_outputs = self.module.get_encoder()(ids.new_tensor([cache.source_ids]))
        return self._run_module(cache, ids.new_tensor(self._start_ids))[-1].expand(len(ids), -1)

    def _run_module(self, cache: TransformersCache, ids: Tensor) -> Tensor:
        inputs = {"encoder_outputs": cache.encoder_outputs, "decoder_input_ids": ids[None]}
        inputs = inputs if self.is_seq2seq else {"input_ids": ids[None]}
        output = self.module(**inputs, **{self._cache_name: cache.layer_caches}, use_cache=True)
        cache.layer_caches = output[self._cache_name]
        logits: Tensor = output.logits[0]
        return logits

    def _add_update(self, module: torch.nn.Module, inputs: Any, outputs: Tensor) -> Any:
        if module not in self._active_adapter:
            return outputs
        down, up = self._active_adapter[module]
        return outputs + inputs[0] @ down @ up

    @torch.inference_mode()
    def _check_cache(self, name: str, architecture: str, vocab_size: int) -> None:
        """Raise `BadModel` if cached and uncached logprobs differ by more than `_TOLERANCE`."""
        prefix = f"Cannot run {name}: transformers' cache for the architecture {architecture}"
        count, random = (
            min(_CHECKED_TOKEN_COUNT, self.window or 1),
            torch.Generator().manual_seed(0),
        )
        ids = torch.randint(vocab_size, (count,), generator=random).to(self.device)
        try:
            expected = self.module(input_ids=ids[None], use_cache=True)
            if (layer_caches := expected.get(self._cache_name)) is None:
                raise ValueError("it returns none")
            # Some recurrent layers, such as Mamba's, reset their state if given several tokens.
            self._needs_single_tokens = any(getattr(layer_caches, "is_linear", []))
            cache, logits = self.create_cache(), []
            for chunk in ids.tensor_split([count // 2, count // 2 + 1]):
                self._extend_cache(cache.fork(), ids[:1], True)  # Checks that forks are isolated.
                logits += [self._extend_cache(cache, chunk, True)] if len(chunk) else []
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # transformers' model code may raise any exception type.
            raise BadModel(f"{prefix} fails: {get_first_line(error)}") from error
        errors = torch.cat(logits).log_softmax(-1) - expected.logits[0].log_softmax(-1)
        if not (max_error := errors.abs().max()) <= _TOLERANCE:
            raise BadModel(f"{prefix} changes its scores by {max_error:.2g} nats.")
