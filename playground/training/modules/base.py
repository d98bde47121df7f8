"""The base class of the trainable modules."""

from torch import Tensor, nn

from playground.architectures.registry import ModelConfig


class LanguageModule(nn.Module):
    """Maps ids [batch, time] to logits [batch, time, vocab], and keeps its state until `reset`."""

    config: ModelConfig

    def reset(self) -> None:
        """Clear the recurrent state or KV cache."""
        self._state: list[Tensor] = []

    def get_stored_parameters(self) -> dict[str, Tensor]:
        """Return the parameters, including a tied decoder, by their model directory names."""
        parameters = self.named_parameters(remove_duplicate=False)
        return {name.replace("embedding.weight", "embedding"): value for name, value in parameters}
