"""Trains a LoRA on a transformers model with peft, and writes it in peft's own format."""

import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import safetensors.numpy
import torch
from torch import Tensor
lazy import peft  # Slow to import, and only adapters need it.
lazy from peft.helpers import disable_input_dtype_casting

from playground.architectures.native_config import Tensors
from playground.models.formats.adapter_directory import AdapterDirectory
from playground.models.formats.model_directory import check_destination
from playground.models.formats.transformers_directory import TransformersDirectory
from playground.models.formats.voice_card import VOICE_CARD
from playground.models.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from playground.protocol.errors import BadModel, BadRequest
from playground.runtime import atomic_files
from playground.training.adapter_batches import iterate_example_rows, iterate_text_rows
from playground.training.evaluation import evaluate_module
from playground.training.examples import Example
from playground.training.hardware import create_autocast, has_bfloat16
from playground.training.modules import LanguageModule
from playground.training.settings import Hyperparameters, Output
from playground.training.trainable import TrainableModel

_RANK, _ALPHA = 8, 16
_VALIDATION_PASSAGE_LENGTH = 500  # In characters; small because evaluating a large model is slow.
_MAX_VALIDATION_EXAMPLES = 4


class AdapterSpec(msgspec.Struct, frozen=True, tag=True):
    base_path: str
    base_name: str  # The repository or directory that the adapter's config records.
    examples: tuple[Example, ...] = ()

    def build_model(self, hyperparameters: Hyperparameters, weights: Tensors) -> TrainableAdapter:
        return TrainableAdapter(self, hyperparameters, weights)


def convert_adapter_weights(adapter: AdapterDirectory) -> Tensors:
    """Return the matrices of `adapter`, rescaled to have the same effect at `_ALPHA` / `_RANK`."""
    weights = {}
    for module, (down, up) in adapter.read_updates().items():
        if len(down) != _RANK or module == "lm_head":
            raise BadRequest(
                f"Cannot train from {adapter.name}: only a LoRA of rank {_RANK} on the inner "
                "layers can be trained further. Train --from its base."
            )
        weights[f"base_model.model.{module}.lora_A.weight"] = down
        weights[f"base_model.model.{module}.lora_B.weight"] = up * (_RANK / _ALPHA)
    return weights


class AdaptedModule(LanguageModule):
    """Wraps a peft model. Called with only `ids`, it keeps a KV cache until `reset`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.cache = model, None

    def reset(self) -> None:
        self.cache = None

    def forward(self, ids: Tensor, *packing: Tensor) -> Tensor:
        # Under autocast, peft would needlessly cast every layer's input to float32.
        with disable_input_dtype_casting(self.model):
            return (
                self._compute_packed_logits(ids, *packing)
                if packing
                else self._compute_cached_logits(ids)
            )

    def _compute_cached_logits(self, ids: Tensor) -> Tensor:
        output = self.model(input_ids=ids, cache=self.cache, use_cache=True)
        self.cache = output.cache
        logits: Tensor = output.logits.float()
        return logits

    def _compute_packed_logits(
        self, ids: Tensor, positions: Tensor, attention_mask: Tensor, target_count: Tensor
    ) -> Tensor:
        dtype = self.model.get_input_embeddings().weight.dtype
        mask = torch.where(attention_mask, 0, torch.finfo(dtype).min).to(dtype)
        logits: Tensor = self.model(
            input_ids=ids,
            position_ids=positions,
            attention_mask=mask[None, None],
            logits_to_keep=int(target_count),
            use_cache=False,
        ).logits
        return logits


class TrainableAdapter(TrainableModel):
    module: AdaptedModule

    def __init__(
        self, spec: AdapterSpec, hyperparameters: Hyperparameters, weights: Tensors
    ) -> None:
        self.lead_in = hyperparameters.lead_in
        split = len(spec.examples) - min(len(spec.examples) // 20, _MAX_VALIDATION_EXAMPLES)
        self.examples, self.validation_examples = spec.examples[:split], spec.examples[split:]
        directory = TransformersDirectory(Path(spec.base_path), spec.base_name, None)
        self.tokenizer, base = directory.tokenizer, directory.load_module()
        if has_bfloat16():
            for weight in base.parameters():  # Buffers stay in float32, which RoPE angles need.
                weight.data = weight.data.bfloat16()
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=_RANK,
            lora_alpha=_ALPHA,
            lora_dropout=hyperparameters.dropout,
            target_modules="all-linear",
        )
        with warnings.catch_warnings(action="ignore"):  # peft warns about GPT-2's Conv1D layout.
            self.model = peft.get_peft_model(base, config)
        self.config = self.model.active_peft_config
        self.config.base_model_name_or_path = spec.base_name
        if weights:
            tensors = {name: torch.tensor(array) for name, array in weights.items()}
            peft.set_peft_model_state_dict(self.model, tensors)
        self.module = AdaptedModule(self.model)

    def iterate_batches(self, text: str) -> Iterator[tuple[Tensor, ...]]:
        sources = [iterate_text_rows(text, self.tokenizer, self.lead_in)]
        if self.examples:
            sources.append(iterate_example_rows(self.examples, self.tokenizer))
        for row in map(next, itertools.cycle(sources)):
            # Logits are 20% of a token's cost, so compute them only for the loss targets.
            target_count = torch.tensor(row.targets.numel())
            yield row.ids, row.positions, row.attention_mask, target_count, row.targets

    def get_muon_parameters(self) -> list[Tensor]:
        return [weight for weight in self.module.parameters() if weight.requires_grad]

    def copy_weights(self) -> Tensors:
        tensors = peft.get_peft_model_state_dict(self.model, save_embedding_layers=False)
        return {name: tensor.detach().cpu().numpy().copy() for name, tensor in tensors.items()}

    def evaluate_passages(self, passages: list[str]) -> tuple[float, str]:
        passages = [passage[:_VALIDATION_PASSAGE_LENGTH] for passage in passages]
        with create_autocast():
            module = self.module.eval()
            result = evaluate_module(
                module, self.tokenizer, passages, self.lead_in > 0, self.validation_examples
            )
        self.module.train()
        return result

    def check_output(self, output: Output) -> None:
        output.create_card()
        if output.storage == "int8":
            raise BadRequest("An adapter's --storage is float16 or float32.")
        check_destination(output.path, output.force, (ADAPTER_CONFIG, ADAPTER_WEIGHTS))

    def write_model(self, weights: Tensors, output: Output) -> None:
        self.check_output(output)
        stored = {name: array.astype(output.storage) for name, array in weights.items()}
        with (
            BadModel.wrap_os_errors(f"Cannot write {output.path}"),
            atomic_files.write_directory(output.path, ADAPTER_CONFIG) as staging,
        ):
            (staging / ADAPTER_WEIGHTS).write_bytes(safetensors.numpy.save(stored))
            encoded = msgspec.json.format(msgspec.json.encode(output.create_card()))
            (staging / VOICE_CARD).write_bytes(encoded + b"\n")
            self.config.save_pretrained(str(staging))
