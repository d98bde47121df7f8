"""Weights in the layout that the kernels read."""

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
lazy import ml_dtypes  # An eager import would add 0.4 s to every start.

from playground.backends.cpu.kernels.matrix import pack_panels, pad
from playground.backends.cpu.kernels.native import CACHE_LINE, Array, Floats
from playground.backends.cpu.kernels.tile import PANEL
from playground.runtime import disk_cache

# The format is custom: safetensors does not align arrays to cache lines, and an .npy record is
# limited to 2 GB.
_DATA_FILE, _INDEX_FILE, _JOURNAL_FILE = "weights.bin", "index.json", "journal.jsonl"


class QuantizedLinear(msgspec.Struct):
    """A linear layer. Every array is padded to whole panels."""

    output_size: int
    scales: Floats  # One scale per output. Unused by grouped segments, which store their own.
    # Consecutive ranges of panels, which may differ in bit width. A segment's dtype identifies its
    # format.
    segments: list[Array]
    bias: Floats | None = None
    # The scales and shifts that are applied to the inputs, before a Hadamard transform. Segments in
    # a checkpoint's original grouped format, whose dtype is not int8, read unsmoothed inputs.
    smoothing: Floats | None = None
    two_part_panel_count: int = 0  # The number of leading panels that read two-byte inputs.

    @classmethod
    def from_matrix(cls, matrix: Floats, bias: Floats | None, bit_count: int) -> Self:
        """Pack `matrix` [output, input] as float32 or, if `bit_count` is 8, as rounded int8."""
        scales = np.ones(len(matrix), np.float32)
        if bit_count == 8:
            scales = np.maximum(np.abs(matrix).max(axis=1), 1e-30) / 127
            matrix = np.rint(matrix / scales[:, None]).astype(np.int8)
        return cls(len(matrix), pad(scales, PANEL), [pack_panels(matrix, bit_count)], bias)

    @property
    def is_float(self) -> bool:
        return bool(self.segments[0].dtype == np.float32)


class PackedWeights(msgspec.Struct):
    linears: dict[str, QuantizedLinear]
    tensors: dict[str, Array]  # An `embedding` with no rows is read from the decoder.

    def save(self, directory: Path) -> None:
        with closing(WeightsWriter(directory)) as writer:
            for name, linear in self.linears.items():
                writer.write_linear(name, linear)
            for name, tensor in self.tensors.items():
                writer.write_tensor(name, [tensor])
            writer.write_index()

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Memory-map the weights in `directory`, so that processes share the pages."""
        return _map_arrays(directory, (directory / _INDEX_FILE).read_bytes(), cls)


class _Record(msgspec.Struct):
    """One line of the journal file, which describes one written layer or tensor."""

    section: str  # A field of `PackedWeights`.
    name: str
    value: msgspec.Raw  # The JSON of the layer or tensor, as stored in `_INDEX_FILE`.
    end: int  # The size of the data file after this record's arrays.
    checksum: int = 0


class WeightsWriter:
    """Appends `PackedWeights` to a directory, and resumes after a writer that was killed.

    A journal lists what has been written. Data after the journal's last intact record is discarded.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._index: dict[str, dict[str, msgspec.Raw]] = {"linears": {}, "tensors": {}}
        self._data = (directory / _DATA_FILE).open("a+b")
        self._journal = (directory / _JOURNAL_FILE).open("a+b")
        self._end = journal_size = self._journal.seek(0)
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            for line in self._journal:
                record = msgspec.json.decode(line, type=_Record)
                if not line.endswith(b"\n") or record.checksum != self._compute_checksum(record):
                    break
                self._index[record.section][record.name], self._end = record.value, record.end
                journal_size += len(line)
        self._journal.truncate(journal_size)
        self._data.truncate(self._end)

    def close(self) -> None:
        with closing(self._journal):
            self._data.close()

    def map_linear(self, name: str) -> QuantizedLinear | None:
        """Return the linear layer `name`, if it has been written."""
        value = self._index["linears"].get(name)
        return None if value is None else _map_arrays(self._directory, value, QuantizedLinear)

    def write_linear(self, name: str, linear: QuantizedLinear) -> None:
        """Append `linear` as `name`. Each segment is an array or an iterator of chunks."""
        self._append_record("linears", name, linear)

    def write_tensor(self, name: str, chunks: Iterable[Array]) -> None:
        """Write the concatenation of `chunks`."""
        self._append_record("tensors", name, iter(chunks))

    def write_index(self) -> None:
        """Write the index that `PackedWeights.load` reads, and delete the journal."""
        (self._directory / _INDEX_FILE).write_bytes(msgspec.json.encode(self._index))
        self.close()
        (self._directory / _JOURNAL_FILE).unlink()

    def _append_record(self, section: str, name: str, value: object) -> None:
        if name in self._index[section]:
            return
        encoded = msgspec.Raw(msgspec.json.encode(value, enc_hook=self._write_array))
        record = _Record(section, name, encoded, self._data.tell())
        record.checksum = self._compute_checksum(record)
        self._journal.write(msgspec.json.encode(record) + b"\n")
        self._journal.flush()
        self._index[section][name], self._end = encoded, record.end

    def _write_array(self, array: Array | Iterator[Array]) -> tuple[tuple[int, ...], str, int]:
        end, row_count = self._data.seek(0, os.SEEK_END), 0
        offset = end + self._data.write(bytes(-end % CACHE_LINE))
        for chunk in array if isinstance(array, Iterator) else [array]:
            self._data.write(np.ascontiguousarray(chunk).data)
            row_count += len(chunk)
        self._data.flush()
        return (row_count, *chunk.shape[1:]), chunk.dtype.str, offset

    def _compute_checksum(self, record: _Record) -> int:
        """Return the CRC-32 of `record` and of the data from `_end` to `record.end`."""
        checksum = zlib.crc32(msgspec.json.encode(msgspec.structs.replace(record, checksum=0)))
        self._data.seek(self._end)
        while block := self._data.read(max(0, min(1 << 20, record.end - self._data.tell()))):
            checksum = zlib.crc32(block, checksum)
        return checksum


def _map_arrays[Value](directory: Path, index: bytes | msgspec.Raw, type: type[Value]) -> Value:
    data = disk_cache.map_file(directory / _DATA_FILE)

    def map_array(_: object, location: Any) -> Array:
        shape, dtype, offset = location
        return np.ndarray(shape, dtype, data, offset)

    return msgspec.json.decode(index, type=type, dec_hook=map_array)


def is_grouped(panels: Array) -> bool:
    """Return whether a segment is from `pack_groups`, and not from `pack_panels`."""
    return panels.ndim == 2


def convert_floats(values: Array, dtype: np.dtype[Any]) -> Array:
    """Convert `values` to float32 or, if `dtype` is uint16, to bfloat16 bit patterns."""
    if dtype == np.float32:
        return values.astype(np.float32, copy=False)
    return values.astype(ml_dtypes.bfloat16, copy=False).view(np.uint16)
