"""The interface through which a run trains either a whole network or an adapter."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from torch import Tensor, nn

from playground.architectures.native_config import Tensors
from playground.tokenization.tokenizer import Tokenizer
from playground.training.settings import Output


class TrainableModel(ABC):
    module: nn.Module  # Computes logits from all but the last tensor of a batch.
    tokenizer: Tokenizer

    @abstractmethod
    def iterate_batches(self, text: str) -> Iterator[tuple[Tensor, ...]]:
        """Yield batches forever. The last tensor of each batch is the targets."""

    @abstractmethod
    def get_muon_parameters(self) -> list[Tensor]:
        """Return the hidden layers' matrices, which Muon optimizes."""

    @abstractmethod
    def copy_weights(self) -> Tensors:
        """Return a copy of the trainable weights."""

    @abstractmethod
    def evaluate_passages(self, passages: list[str]) -> tuple[float, str]:
        """Return bits per byte on `passages`, and a generated sample."""

    @abstractmethod
    def check_output(self, output: Output) -> None:
        """Raise if `write_model` would reject `output`, so that a run fails before it trains."""

    @abstractmethod
    def write_model(self, weights: Tensors, output: Output) -> None: ...
