"""Builds the network of a model on disk."""

import importlib.util
import logging
import math
import weakref

lazy import torch

from playground.backends.network import MAX_ROWS, Network
from playground.models.formats.source import NetworkSource, WeightsSource
from playground.protocol.errors import BadModel, BadRequest
from playground.protocol.options import Precision
from playground.runtime.threads import create_native_lock
lazy from playground.backends.cpu.network import CpuNetwork
lazy from playground.models.packed_cache import load_packed_weights

# Maximum multiply-adds per CPU forward pass, by precision. A pass blocks other requests for 10 to
# 20 ms.
_BATCH_WORK = {"auto": 9e9, "int4": 9e9, "int8": 9e9, "float32": 1.5e9}
_PARTS_PER_BATCH = 4  # The number of preemption points per `_BATCH_WORK` multiply-adds.
# The parameter count from which "auto" selects a GPU. It is infinite until `make gpu` has measured
# the threshold.
MIN_GPU_PARAMETERS = math.inf

log = logging.getLogger("playground")


class NetworkLoader:
    """Loads each base network once, and shares it between adapters and model names.

    Networks have work buffers, so each engine needs a separate loader.
    """

    def __init__(self, precision: Precision, device: str) -> None:
        self.precision, self.device = precision, device
        self._bases: weakref.WeakValueDictionary[object, Network] = weakref.WeakValueDictionary()
        self._lock = create_native_lock()  # Native threads load models too.

    def load(self, source: NetworkSource) -> Network:
        base = self._load_base(source.base_weights)
        try:
            updates = source.read_updates()
            return base.copy_with_adapter(updates) if updates else base
        except BadModel as error:
            raise BadModel(f"Cannot load {source.name}: {error}") from error

    def _load_base(self, source: WeightsSource) -> Network:
        key = source.identity, source.window
        with self._lock:
            if (network := self._bases.get(key)) is None:
                network = self._bases[key] = self._load_network_on_device(source)
        return network

    def _load_network_on_device(self, source: WeightsSource) -> Network:
        device, is_auto = choose_device(self.device, source), self.device == "auto"
        if is_auto:
            log.info("%s runs on %s.", source.name, device)
        if device != "cpu":
            if not importlib.util.find_spec("torch"):
                raise BadRequest("--device needs torch. In a checkout: pip install '.[hub]'")
            try:
                return source.load_torch_network(device, self.precision)
            except torch.OutOfMemoryError:
                if not is_auto:
                    raise BadModel(f"{source.name} does not fit the memory of {device}.") from None
                log.warning(
                    "%s does not fit the memory of %s, and runs on cpu.", source.name, device
                )
        if source.native_config:
            weights = load_packed_weights(source, self.precision)
            network: Network = CpuNetwork(source.native_config, weights, source.window)
        else:
            network = source.load_torch_network("cpu", self.precision)
        row_count = _BATCH_WORK[self.precision] / source.parameters
        network.max_batched_tokens = max(16, min(MAX_ROWS, int(row_count)))
        if row_count < MAX_ROWS and isinstance(network, CpuNetwork):
            network.parts_per_row = _PARTS_PER_BATCH / row_count
        return network


def choose_device(requested: str, source: WeightsSource) -> str:
    """Resolve "auto" to the faster device for `source`. Only a large model imports torch."""
    if requested != "auto":
        return requested
    is_large = source.parameters >= MIN_GPU_PARAMETERS
    has_gpu = is_large and importlib.util.find_spec("torch") and torch.cuda.is_available()
    return "cuda" if has_gpu else "cpu"
