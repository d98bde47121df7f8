"""Checks that a model fits this machine's memory and disk."""

from pathlib import Path

from playground.protocol.errors import BadModel
from playground.runtime import cpu_info

PROCESS_BYTES = 200_000_000  # Baseline memory for Python, the libraries and the work buffers.


def check_memory(name: str, byte_count: int) -> None:
    """Raise `BadModel` if `byte_count` plus `PROCESS_BYTES` exceeds the memory limit."""
    if (required := byte_count + PROCESS_BYTES) > (limit := cpu_info.get_memory_limit()):
        raise BadModel(
            f"{name} needs {_format_bytes(required)} of memory, and this machine allows "
            f"{_format_bytes(limit)}. Use a smaller model, or a lower --precision or --max-length."
        )


def check_disk(name: str, byte_count: int, directory: Path, free_bytes: int, variable: str) -> None:
    """`variable` is the environment variable that moves `directory`."""
    if byte_count > free_bytes:
        raise BadModel(
            f"{name} needs {_format_bytes(byte_count)} of disk space in {directory}, which has "
            f"{_format_bytes(free_bytes)} free. Free some, or set {variable}."
        )


def _format_bytes(byte_count: int) -> str:
    return f"{byte_count / 1e9:.2f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.1f} MB"
