"""The safetensors files of a model in transformers' format, read a tensor at a time."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from numpy.typing import NDArray

from playground.architectures.transformer_config import (
    Checkpoint,
    Module,
    TransformerConfig,
    Unsupported,
)
from playground.models.formats.json_files import read_json
from playground.models.formats.weights_file import open_safetensors
from playground.protocol.errors import BadModel

Array = NDArray[Any]
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
FLOAT_TYPES = ("F32", "F16", "BF16", "F64")
# Older releases of transformers saved these constants among the weights.
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Tensor(NamedTuple):
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def read_values(self, rows: slice | None) -> Array:
        with open_safetensors(self.path) as file:
            return _read_values(file, self.key, rows)


def list_weight_files(directory: Path) -> list[Path]:
    """Return the expected files: the single weights file, or the shards that the index lists."""
    if (directory / WEIGHTS).exists() or not (directory / INDEX).exists():
        return [directory / WEIGHTS]
    shards = read_json(directory / INDEX, _Index).weight_map.values()
    return sorted({directory / Path(shard).name for shard in shards})


def list_tensors(files: list[Path]) -> dict[str, Tensor]:
    tensors = {}
    for path in files:
        with open_safetensors(path) as file:
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                header = file.get_slice(key)
                tensors[key] = Tensor(path, key, tuple(header.get_shape()), header.get_dtype())
    return tensors


def read_tensor_file(path: Path) -> dict[str, Array]:
    with open_safetensors(path) as file:
        return {key: _read_values(file, key) for key in file.keys()}  # noqa: SIM118 (it is no dict)


def count_parameters(tensors: dict[str, Tensor]) -> int:
    return sum(
        math.prod(tensor.shape) for key, tensor in tensors.items() if not key.endswith(_BUFFERS)
    )


class TransformersWeights(Checkpoint):
    """A checkpoint's tensors, validated against the shapes that its config requires."""

    def __init__(self, tensors: dict[str, Tensor], config: TransformerConfig, name: str) -> None:
        self._tensors = {config.remove_prefix(key): tensor for key, tensor in tensors.items()}
        modules = config.list_modules()
        if config.tie_word_embeddings:  # The file may contain only one of the two tied tensors.
            tied_keys = [f"{module.source}.weight" for module in (modules[0], modules[-1])]
            for missing, present in (tied_keys, tied_keys[::-1]):
                if present in self._tensors:
                    self._tensors.setdefault(missing, self._tensors[present])
        expected = {
            f"{module.source}.weight": module.shape[:: -1 if module.transposed else 1]
            for module in modules
        } | {f"{module.source}.bias": module.shape[:1] for module in modules if module.bias}
        for key, tensor in self._tensors.items():
            is_unused = key.endswith(_BUFFERS) or key.startswith(config.unused_modules)
            if key not in expected and not is_unused:
                raise Unsupported(f"the tensor {tensor.key}")
            if key in expected and tensor.dtype not in FLOAT_TYPES:
                raise Unsupported(f"weights of type {tensor.dtype}")
        for key, shape in expected.items():
            if key not in self._tensors:
                raise BadModel(f"{name} is no text generator: it lacks {key}.")
            if (actual := self._tensors[key].shape) != shape:
                raise BadModel(
                    f"{name}: {key} has the shape {actual}, and its config says {shape}."
                )

    def read(self, module: Module, part: str, rows: slice | None = None) -> Array:
        values = self._tensors[f"{module.source}.{part}"].read_values(rows)
        if (module.offset, module.scale) != (0, 1):
            values = (values.astype("float32") + module.offset) * module.scale
        return values.T if module.transposed else values


def _read_values(file: Any, key: str, rows: slice | None = None) -> Array:
    import ml_dtypes  # noqa: F401 (it gives NumPy the bfloat16 that safetensors asks for)

    values: Array = file.get_slice(key)[rows] if rows else file.get_tensor(key)
    return values
