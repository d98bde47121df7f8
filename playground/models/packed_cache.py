"""The disk cache of weights that are packed for the CPU kernels."""

import logging
from pathlib import Path

from playground.backends.cpu.weights import PackedWeights
from playground.models.capacity import check_disk, check_memory
from playground.models.formats.source import WeightsSource
from playground.protocol.errors import BadModel
from playground.protocol.options import Precision
from playground.runtime import disk_cache
lazy from playground.backends.cpu.transformer_packing import TransformerPacker

# Increment this when packing writes other names, layouts or values. A test pins the layout.
LAYOUT_VERSION = 3

log = logging.getLogger("playground")


def get_packed_entry_path(source: WeightsSource, precision: Precision) -> Path:
    precision = source.resolve_precision(precision)
    return disk_cache.get_entry_path("packed", source.weights_key, precision, LAYOUT_VERSION)


def load_packed_weights(source: WeightsSource, precision: Precision) -> PackedWeights:
    entry = get_packed_entry_path(source, precision)
    if disk_cache.is_intact(entry):
        return PackedWeights.load(entry)
    return source.pack_weights(source.resolve_precision(precision), entry)


def cache_weights(name: str, entry: Path, weights: PackedWeights) -> PackedWeights:
    """Store a small model's `weights`, which stay in memory if the disk is full."""
    try:
        disk_cache.build_entry(entry, weights.save)
    except OSError as error:
        log.warning("Cannot cache %s: %s", name, error.strerror)
        return weights
    return PackedWeights.load(entry)


def stream_weights(name: str, entry: Path, packer: TransformerPacker, window: int) -> PackedWeights:
    """Run `packer` into `entry`, unless the model would not fit in memory or on disk."""
    check_memory(name, packer.estimate_memory_bytes(window))

    def write_entry(directory: Path, available_bytes: int) -> None:
        byte_count = packer.estimate_file_bytes()
        check_disk(name, byte_count, entry.parent, available_bytes, "PLAYGROUND_CACHE")
        log.info("Packing %s for speed. This is done once, and resumes if interrupted.", name)
        packer.write_weights(directory)

    with BadModel.wrap_os_errors(f"Cannot pack {name} in {entry.parent}"):
        disk_cache.resume_entry(entry, write_entry)
    return PackedWeights.load(entry)
