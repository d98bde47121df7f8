"""The base of the configs that a model directory stores. `name=` is the key in model.json."""

import math
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

Tensors = dict[str, NDArray[np.float32]]
TensorShapes = dict[str, tuple[int, ...]]
Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]
LayerCount = Annotated[int, msgspec.Meta(ge=1, le=1024)]
LayerSizes = Annotated[tuple[Size, ...], msgspec.Meta(min_length=1)]


class NativeConfig(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="architecture"
):
    vocab_size: Size = msgspec.field(name="pieces")
    hidden_size: Size = msgspec.field(name="width")  # The embedding dimension.
    tied: bool = True  # If true, `decoder.weight` is `embedding`, and is not stored.

    @property
    def architecture(self) -> str:
        return str(self.__struct_config__.tag)

    def get_tensor_shapes(self) -> TensorShapes:
        raise NotImplementedError

    def count_parameters(self) -> int:
        return sum(map(math.prod, self.get_tensor_shapes().values()))

    def prepare_tensors(self, tensors: Tensors) -> Tensors:
        """Convert the stored `tensors` to the tensors that `forward` reads."""
        return {"decoder.weight": tensors["embedding"]} | tensors

    def _get_outer_shapes(self, output_size: int) -> TensorShapes:
        shapes: TensorShapes = {
            "embedding": (self.vocab_size, self.hidden_size),
            "decoder.bias": (self.vocab_size,),
        }
        return shapes if self.tied else shapes | {"decoder.weight": (self.vocab_size, output_size)}
