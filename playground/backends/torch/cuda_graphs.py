"""Replays a forward pass as one CUDA graph, since kernel launches would dominate its time."""

import gc
from collections.abc import Callable, Hashable

import torch
from torch import Tensor


class GraphCache:
    """Captured CUDA graphs by key. Call `clear` after reallocating any tensor that a graph uses."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._entries: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def clear(self) -> None:
        self._entries.clear()

    def run_graph(
        self, key: Hashable, function: Callable[[Tensor], Tensor], host_inputs: Tensor
    ) -> Tensor:
        """Return `function(host_inputs)` on the device. The next call may overwrite the result."""
        if entry := self._entries.get(key):
            graph, inputs, outputs = entry
            inputs.copy_(host_inputs, non_blocking=True)
            graph.replay()
            return outputs
        # A capture executes nothing and cannot load kernels, so run `function` eagerly first.
        outputs = function(inputs := host_inputs.to(self._device))
        self._entries[key] = self._capture_graph(function, inputs)
        return outputs

    def _capture_graph(
        self, function: Callable[[Tensor], Tensor], inputs: Tensor
    ) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        memory_pool = next((entry[0].pool() for entry in self._entries.values()), None)
        graph, was_gc_enabled = torch.cuda.CUDAGraph(), gc.isenabled()
        with torch.cuda.stream(self._stream):
            # `capture_begin` creates tensors shared by all captures.
            with torch.inference_mode(False):
                # "thread_local" lets other threads load models meanwhile.
                graph.capture_begin(memory_pool, capture_error_mode="thread_local")
            gc.disable()  # Destroying an unloaded model's graph would invalidate the capture.
            try:
                return graph, inputs, function(inputs)
            finally:
                if was_gc_enabled:
                    gc.enable()
                graph.capture_end()
