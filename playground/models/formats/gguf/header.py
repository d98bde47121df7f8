"""The metadata of a GGUF file, and the locations of its tensors."""

import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import msgspec
import numpy as np
from numpy.typing import NDArray

from playground.architectures.transformer_config import Unsupported
from playground.protocol.errors import BadModel, get_first_line

_LENGTH, _ARRAY_HEADER = struct.Struct("<Q"), struct.Struct("<IQ")


class Tensor(NamedTuple):
    path: Path
    offset: int
    shape: tuple[int, ...]  # [output, input] for a matrix.
    byte_count: int
    type: gguf.GGMLQuantizationType

    def map_rows(self) -> NDArray[np.uint8]:
        """Memory-map the tensor as [row, byte]. The pages are unmapped when the array is freed."""
        shape = self.shape[0], self.byte_count // self.shape[0]
        return np.asarray(np.memmap(self.path, np.uint8, "r", self.offset, shape))


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]

    def read_section[Section](self, prefix: str, section_type: type[Section]) -> Section:
        """Convert the metadata under `prefix` to a struct, which declares every key it accepts.

        Raise `Unsupported` for any other key, unless its value is zero or empty.
        """
        known_keys = {field.encode_name for field in msgspec.structs.fields(section_type)}  # type: ignore[arg-type]
        values = {
            key.removeprefix(prefix): value
            for key, value in self.metadata.items()
            if key.startswith(prefix)
        }
        for key, value in values.items():
            if value and key not in known_keys:
                raise Unsupported(f"the metadata {prefix}{key[:80]}")
        try:
            return msgspec.convert(values, section_type)
        except msgspec.ValidationError as error:
            raise Unsupported(f"this metadata under {prefix[:-1]} ({error})") from None


class _Reader(gguf.GGUFReader):
    """Parses metadata arrays in bulk. `GGUFReader` takes seconds, with a NumPy array per item."""

    def __init__(self, path: Path) -> None:
        # Parsed arrays by the `id` of their placeholder part.
        self.arrays: dict[int, list[Any]] = {}
        super().__init__(path)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if self.byte_order != "I":
            raise Unsupported("big-endian files")
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, offset = memoryview(self.data), orig_offs + _ARRAY_HEADER.size
        item_type, count = _ARRAY_HEADER.unpack_from(data, orig_offs)
        if item_type == gguf.GGUFValueType.STRING:
            values = []
            for _ in range(min(count, len(data))):
                start = offset + _LENGTH.size
                offset = start + _LENGTH.unpack_from(data, offset)[0]
                values.append(str(data[start:offset], "utf-8"))
        else:
            array = np.frombuffer(data, self.gguf_scalar_to_np[item_type], count, offset)
            values, offset = array.tolist(), offset + array.nbytes
        self.arrays[id(part := np.empty(0))] = values
        return offset - orig_offs, [part], [0], [gguf.GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            if (type_id := int(field.parts[4][0])) not in gguf.GGML_QUANT_SIZES:
                raise Unsupported(f"the tensor type {type_id}, of {field.name[:80]}")
        super()._build_tensors(start_offs, fields)


def read_header(path: Path) -> Header:
    try:
        reader = _Reader(path)
        metadata = {
            key: reader.arrays[id(field.parts[-1])]
            if field.types == [gguf.GGUFValueType.ARRAY]
            else field.contents()
            for key, field in reader.fields.items()
        }
    except OSError as error:
        raise BadModel(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise BadModel(
            f"{path} is not a GGUF file, or is cut off or damaged ({get_first_line(error)})."
        ) from error
    tensors = {
        t.name: Tensor(path, t.data_offset, tuple(t.shape.tolist()[::-1]), t.n_bytes, t.tensor_type)
        for t in reader.tensors
    }
    return Header(metadata, tensors)
