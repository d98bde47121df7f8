"""The tensors of a GGUF file, by the modules of its architecture."""

from collections.abc import Iterator, Sequence

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

from playground.architectures.transformer_config import (
    Checkpoint,
    GroupedRows,
    Module,
    TransformerConfig,
    Unsupported,
)
from playground.models.formats.gguf.config import ROPE_DIVISORS
from playground.models.formats.gguf.header import Header, Tensor
from playground.protocol.errors import BadModel

_FLOAT_TYPES = ("F32", "F16", "BF16")
_QUANTIZED_TYPES = (
    *("Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1", "IQ4_NL", "IQ4_XS"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
)
_INTERLEAVED_ROPE_ARCHITECTURES = ("llama", "smollm3")
_CHUNK_ROWS = 1024  # Rows per chunk; must be a multiple of the kernels' PANEL.


class GgufWeights(Checkpoint):
    """A GGUF file's tensors, validated against the shapes that `config` requires."""

    def __init__(self, header: Header, config: TransformerConfig, name: str) -> None:
        self._name, architecture = name, header.metadata["general.architecture"]
        layers, modules = config.list_attention_layers(), config.list_modules()
        is_interleaved = architecture in _INTERLEAVED_ROPE_ARCHITECTURES
        self._interleaved_head_size = layers[0].head_size if is_interleaved else None
        (architecture_id,) = (i for i, n in gguf.MODEL_ARCH_NAMES.items() if n == architecture)
        names = gguf.get_tensor_name_map(architecture_id, len(layers))
        self._tensors: dict[tuple[str, str], Tensor] = {}
        unused = {key for key in header.tensors if key != ROPE_DIVISORS or architecture == "gpt2"}
        for module in modules:
            is_tied = module.target == "decoder" and config.tie_word_embeddings
            source = modules[0].source if is_tied else module.source
            prefix = "transformer." if architecture == "gpt2" else "model."
            stem = names.get_name(prefix + source) or names.get_name(source)
            for part in ("weight", "bias") if module.bias else ("weight",):
                shape = module.shape if part == "weight" else module.shape[:1]
                if not (tensor := header.tensors.get(key := f"{stem}.{part}")):
                    raise BadModel(f"{name} is no text generator: it lacks {key}.")
                if tensor.shape != shape:
                    raise BadModel(
                        f"{name}: {key} has the shape {tensor.shape}, and its metadata say {shape}."
                    )
                if tensor.type.name not in _FLOAT_TYPES + _QUANTIZED_TYPES * (len(shape) == 2):
                    raise Unsupported(f"the tensor type {tensor.type.name}, of {key}")
                self._tensors[module.source, part] = tensor
                unused.discard(key)
        if unused:
            raise Unsupported(f"the tensor {min(unused)[:80]}")

    @property
    def is_quantized(self) -> bool:
        return any(tensor.type.name in _QUANTIZED_TYPES for tensor in self._tensors.values())

    def read(self, module: Module, part: str, rows: slice | None = None) -> NDArray[np.float32]:
        tensor, data = self._tensors[module.source, part], self._map_rows(module, part)
        with np.errstate(invalid="ignore", over="ignore"):
            values = gguf.dequantize(np.array(data[rows or slice(None)]), tensor.type)
        self._check_values_are_finite(module, values)
        values = values.reshape(-1, *tensor.shape[1:])
        return values if module.scale == 1 else values * module.scale  # GGUF includes `offset`.

    def get_group_format(self, module: Module) -> str | None:
        tensor_type = self._tensors[module.source, "weight"].type
        return tensor_type.name if tensor_type in (TensorType.Q4_0, TensorType.Q4_K) else None

    def read_groups(self, modules: Sequence[Module], row_count: int) -> Iterator[GroupedRows]:
        unpack = _unpack_q4_0 if self.get_group_format(modules[0]) == "Q4_0" else _unpack_q4_k
        data = np.concatenate([self._map_rows(module, "weight") for module in modules])[:row_count]
        for start in range(0, row_count, _CHUNK_ROWS):
            with np.errstate(invalid="ignore"):
                rows = unpack(data[start : start + _CHUNK_ROWS])
            self._check_values_are_finite(modules[0], np.array(rows.block_scales))
            yield rows

    def _map_rows(self, module: Module, part: str) -> NDArray[np.uint8]:
        data, head_size = self._tensors[module.source, part].map_rows(), self._interleaved_head_size
        if head_size and module.source.endswith(("q_proj", "k_proj")):
            # Reorder the rows: GGUF's RoPE pairs adjacent features, but the back ends pair the two
            # halves of a head.
            return (
                data.reshape(-1, head_size // 2, 2, data.shape[1])
                .swapaxes(1, 2)
                .reshape(data.shape)
            )
        return data

    def _check_values_are_finite(self, module: Module, values: NDArray[np.float32]) -> None:
        if not np.isfinite(values).all():
            raise BadModel(f"{self._name} is damaged: {module.target} has NaN or infinity.")


def _unpack_q4_0(rows: NDArray[np.uint8]) -> GroupedRows:
    """Unpack Q4_0 groups (a float16 scale and 16 bytes). Each 8 scales get a shared exponent."""
    groups = rows.reshape(len(rows), -1, 18)
    scales = groups[..., :2].view(np.float16)[..., 0].astype(np.float32)
    blocks = np.pad(scales, [(0, 0), (0, -scales.shape[1] % 8)]).reshape(len(rows), -1, 8)
    largest = np.abs(blocks).max(axis=2)
    # The largest scale gets 12 bits, one more than float16's mantissa. `0 * largest` propagates
    # NaN.
    block_scales = np.ldexp(np.float32(1), np.frexp(largest)[1] - 12) + 0 * largest
    integers = np.rint(blocks / block_scales[..., None]).astype(np.int16).reshape(len(rows), -1)
    return GroupedRows(_split_nibbles(groups[..., 2:]), [integers], [block_scales])


def _unpack_q4_k(rows: NDArray[np.uint8]) -> GroupedRows:
    """Unpack Q4_K blocks: two float16s, 12 bytes of scales and mins, 32 bytes per group pair."""
    blocks = rows.reshape(len(rows), -1, 144)
    floats = blocks[..., :4].view(np.float16).astype(np.float32)
    integers = gguf.quants.Q4_K.get_scale_min(blocks[..., 4:16].reshape(-1, 12))
    values = _split_nibbles(blocks[..., 16:].reshape(len(rows), -1, 32))
    scales = [part.reshape(len(rows), -1) for part in integers]
    return GroupedRows(values, scales, [floats[..., 0], floats[..., 1]])


def _split_nibbles(runs: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return [row, value] from [row, run, byte]. A run's low nibbles precede its high ones."""
    return np.concatenate([runs & 15, runs >> 4], axis=2, dtype=np.uint8).reshape(len(runs), -1)
