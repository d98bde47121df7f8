"""fastai's QRNN (Bradbury et al., 2016), as MultiFiT uses it."""

import msgspec

from playground.architectures.native_config import LayerSizes, NativeConfig, TensorShapes
from playground.architectures.operations import Operations


class QrnnConfig(NativeConfig, frozen=True, kw_only=True, tag="qrnn"):
    layer_sizes: LayerSizes = msgspec.field(name="hidden")

    def get_tensor_shapes(self) -> TensorShapes:
        """Return the stored shapes. The gate order is candidate, forget, output.

        The first layer's input is the embeddings of the current and the previous token.
        """
        shapes = self._get_outer_shapes(self.layer_sizes[-1])
        for index, size in enumerate(self.layer_sizes):
            input_size = self.layer_sizes[index - 1] if index else 2 * self.hidden_size
            shapes[f"layers.{index}.gates.weight"] = (3 * size, input_size)
            shapes[f"layers.{index}.gates.bias"] = (3 * size,)
        return shapes

    def forward[Rows](self, ops: Operations[Rows]) -> Rows:
        x = ops.concatenate_previous(ops.embed_tokens())
        for index in range(len(self.layer_sizes)):
            x = ops.forget_pool(ops.linear(f"layers.{index}.gates", x))
        return x
