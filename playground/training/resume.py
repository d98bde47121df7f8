"""The checkpoint file from which an interrupted run resumes."""

from pathlib import Path
from typing import Self

import msgspec

from playground.protocol.errors import BadRequest
from playground.runtime import atomic_files
from playground.training.settings import Hyperparameters
from playground.training.trainable_adapter import AdapterSpec
from playground.training.trainable_network import NetworkSpec


class RunState(msgspec.Struct):
    """The resumable state. Field names are part of the file format.

    Optimizer moments are not stored, since the warm-up steps rebuild them.
    """

    fingerprint: str  # A hash of the text and settings, which must match to resume.
    spec: NetworkSpec | AdapterSpec
    hyperparameters: Hyperparameters
    latest: bytes  # The latest weights as safetensors. No tensors means random initialization.
    best: bytes = b""
    best_score: float | None = None
    seconds: float = 0
    passes: float = 0
    written: str | None = None  # Checksum of the weights that this run wrote when interrupted.

    @classmethod
    def read_file(cls, path: Path) -> Self | None:
        try:
            return msgspec.msgpack.decode(path.read_bytes(), type=cls)
        except OSError, msgspec.DecodeError:
            return None

    def write_file(self, path: Path) -> None:
        """Write the state to `path` atomically."""
        with BadRequest.wrap_os_errors(f"Cannot write in {path.parent}"):
            atomic_files.write_file(path, msgspec.msgpack.encode(self))
