"""AWD-LSTM at inference time: a stack of LSTM layers, without dropout."""

import msgspec

from playground.architectures.native_config import LayerSizes, NativeConfig, TensorShapes
from playground.architectures.operations import Operations


class LstmConfig(NativeConfig, frozen=True, kw_only=True, tag="awd-lstm"):
    layer_sizes: LayerSizes = msgspec.field(name="hidden")

    def get_tensor_shapes(self) -> TensorShapes:
        """Return the stored shapes. torch's two LSTM biases are stored as their sum.

        The gate order is torch's: input, forget, cell, output.
        """
        shapes = self._get_outer_shapes(self.layer_sizes[-1])
        for index, size in enumerate(self.layer_sizes):
            input_size = self.layer_sizes[index - 1] if index else self.hidden_size
            shapes[f"layers.{index}.input.weight"] = (4 * size, input_size)
            shapes[f"layers.{index}.input.bias"] = (4 * size,)
            shapes[f"layers.{index}.recurrent.weight"] = (4 * size, size)
        return shapes

    def forward[Rows](self, ops: Operations[Rows]) -> Rows:
        x = ops.embed_tokens()
        for index in range(len(self.layer_sizes)):
            x = ops.lstm(f"layers.{index}.recurrent", ops.linear(f"layers.{index}.input", x))
        return x
