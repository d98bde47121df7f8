"""Trains every weight of an AWD-LSTM or a Transformer-XL, and writes a model directory."""

from collections.abc import Iterator

import msgspec
from torch import Tensor

from playground.architectures.native_config import Tensors
from playground.architectures.registry import ModelConfig
from playground.models.formats.model_directory import (
    Manifest,
    check_destination,
    make_tokenizer,
    write_directory,
)
from playground.tokenization.native_tokenizer import NativeTokenizer, TextRules
from playground.training.batches import WINDOWS_PER_ROW, iterate_windows
from playground.training.evaluation import evaluate_module
from playground.training.hardware import get_device
from playground.training.modules import LanguageModule, build_module, export_tensors
from playground.training.settings import Hyperparameters, Output
from playground.training.trainable import TrainableModel


class NetworkSpec(msgspec.Struct, frozen=True, tag=True):
    """A network's definition, without weights. Resume files store its name and fields."""

    config: ModelConfig
    tokenizer: bytes
    pieces: list[str]
    rules: TextRules
    banned: tuple[str, ...]  # Inherited from the fine-tuned model.
    # The fine-tuned model's reference string, followed by the `reference` that it has itself.
    references: tuple[str, ...] = ()

    def build_model(self, hyperparameters: Hyperparameters, weights: Tensors) -> TrainableNetwork:
        return TrainableNetwork(self, hyperparameters, weights)


class TrainableNetwork(TrainableModel):
    module: LanguageModule
    tokenizer: NativeTokenizer

    def __init__(
        self, spec: NetworkSpec, hyperparameters: Hyperparameters, weights: Tensors
    ) -> None:
        self.spec, self.hyperparameters = spec, hyperparameters
        self.tokenizer = make_tokenizer(spec.tokenizer, spec.pieces, spec.rules)
        self.module = build_module(spec.config, weights or None, hyperparameters.dropout)

    def iterate_batches(self, text: str) -> Iterator[tuple[Tensor, ...]]:
        row_count, lead_in = self.hyperparameters.rows, self.hyperparameters.lead_in
        for step, batch in enumerate(iterate_windows(text, self.tokenizer, row_count, lead_in)):
            if step % WINDOWS_PER_ROW == 0:  # Each row starts a new text, so reset the state.
                self.module.reset()
            yield batch

    def get_muon_parameters(self) -> list[Tensor]:
        stored = self.module.get_stored_parameters().items()
        return [weight for name, weight in stored if name.startswith("layers") and weight.ndim == 2]

    def copy_weights(self) -> Tensors:
        return export_tensors(self.module)

    def evaluate_passages(self, passages: list[str]) -> tuple[float, str]:
        # Evaluating a copy preserves the recurrent state of the training rows.
        module_copy = build_module(self.spec.config, self.copy_weights()).to(get_device())
        return evaluate_module(
            module_copy, self.tokenizer, passages, self.hyperparameters.lead_in > 0
        )

    def check_output(self, output: Output) -> None:
        check_destination(output.path, output.force)
        output.create_card(self.spec.banned)

    def write_model(self, weights: Tensors, output: Output) -> None:
        # Skip a reference to `output.path`, since this model overwrites the one there.
        own_names = output.path.name, str(output.path.resolve())
        references = (name for name in self.spec.references if name not in own_names)
        manifest = Manifest(
            reference=next(references, msgspec.UNSET),
            network=self.spec.config,
            text=self.spec.rules,
            **msgspec.structs.asdict(output.create_card(self.spec.banned)),
        )
        write_directory(
            output.path, manifest, weights, self.tokenizer, output.storage, output.force
        )
