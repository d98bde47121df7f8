"""A model directory's weights file: safetensors in float32, float16, or int8 with scales."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from playground.architectures.native_config import Tensors, TensorShapes
from playground.protocol.errors import BadModel, get_first_line
from playground.runtime import disk_cache

Storage = Literal["float32", "float16", "int8"]
_SCALE_SUFFIX = ".scale"  # The name suffix of an int8 matrix's per-row float32 scales.


def validate_tensors(tensors: Tensors, shapes: TensorShapes) -> None:
    _check_shapes({name: tensor.shape for name, tensor in tensors.items()}, shapes, "The model")
    for name, tensor in tensors.items():
        _check_values_are_finite(tensor, name, "The model")


def save_tensors(path: Path, tensors: Tensors, storage: Storage) -> None:
    stored: dict[str, NDArray[Any]] = {}
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and storage == "int8":
            scale = (np.abs(tensor).max(axis=1) / 127).astype(np.float32)
            stored[name] = np.rint(tensor / np.where(scale > 0, scale, 1)[:, None]).astype(np.int8)
            stored[name + _SCALE_SUFFIX] = scale
        elif tensor.ndim == 2 and storage == "float16" and np.abs(tensor).max() <= 65504:
            stored[name] = tensor.astype(np.float16)
        else:  # Vectors stay in float32: they are small, and summed biases need the precision.
            stored[name] = tensor.astype(np.float32, copy=False)
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in stored.items()}
    path.write_bytes(safetensors.numpy.save(contiguous))


def check_file(path: Path, shapes: TensorShapes) -> None:
    """Compare the header of `path` with `shapes`, without reading any tensor."""
    with open_safetensors(path) as file:
        actual = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        expected = dict(shapes)
        for name, tensor in actual.items():
            if tensor.get_dtype() == "I8" and len(shapes.get(name, ())) == 2:
                expected[name + _SCALE_SUFFIX] = shapes[name][:1]
            elif tensor.get_dtype() not in ("F32", "F16"):
                raise BadModel(f"{path} stores {name} as {tensor.get_dtype()}, which is not read.")
        sizes = {name: tuple(tensor.get_shape()) for name, tensor in actual.items()}
        _check_shapes(sizes, expected, str(path))


def load_tensors(path: Path, shapes: TensorShapes) -> Tensors:
    check_file(path, shapes)
    tensors: Tensors = {}
    with open_safetensors(path) as file:
        for name in shapes:
            stored = file.get_tensor(name)
            tensors[name] = stored.astype(np.float32, copy=False)
            if stored.dtype == np.int8:
                tensors[name] *= file.get_tensor(name + _SCALE_SUFFIX)[:, None]
            _check_values_are_finite(tensors[name], name, str(path))
    return tensors


def compute_checksum(path: Path) -> bytes:
    with BadModel.wrap_os_errors(f"Cannot read {path}"):
        return disk_cache.compute_checksum(path)


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise BadModel(
            f"{path} is missing, cut off or damaged ({get_first_line(error)})."
        ) from error


def _check_shapes(actual: Mapping[str, tuple[int, ...]], shapes: TensorShapes, label: str) -> None:
    for name in shapes | dict(actual):
        if name not in actual:
            raise BadModel(f"{label} lacks the tensor {name}.")
        if name not in shapes:
            raise BadModel(f"{label} has a tensor {name} that its network does not use.")
        if actual[name] != shapes[name]:
            raise BadModel(
                f"{label} has {name} of size {actual[name]}, but its network needs {shapes[name]}."
            )


def _check_values_are_finite(tensor: NDArray[Any], name: str, label: str) -> None:
    if not np.isfinite(tensor).all():
        raise BadModel(f"{label} has NaN or infinity in {name}, as after training that diverged.")
