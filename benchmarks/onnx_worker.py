"""Runs the ONNX Runtime peers in their own environment, which has Python 3.14.

It reads pickled calls from stdin and writes their results to stdout. A call is a whole timed
workload, so the pipe adds one round trip to a measurement, and nothing to a token.
"""

import functools
import logging
import pickle
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path


@dataclass
class OnnxGraph:
    """An exported float32 model. The worker quantizes it at its first call."""

    model: bytes
    thread_count: int

    def __call__(self, *arrays):
        return self._session.run(None, {f"input{i}": array for i, array in enumerate(arrays)})

    @functools.cached_property
    def _session(self):
        import onnx
        import onnxruntime
        from onnxruntime.quantization import QuantType, quantize_dynamic

        model, self.model = onnx.load_from_string(self.model), b""
        # Attention's own products are faster in float32, so only the layers' weights are quantized.
        attention = [
            node.name
            for node in model.graph.node
            if node.op_type == "MatMul" and node.name.split("/")[-2] in ("", "body")
        ]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self.thread_count, 3
        # Otherwise one session's idle threads would spin while the next session runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "int8.onnx")
            quantize_dynamic(model, path, weight_type=QuantType.QInt8, nodes_to_exclude=attention)
            return onnxruntime.InferenceSession(path, options)


_peers = []


def register_peer(peer):
    _peers.append(peer)
    return len(_peers) - 1


def call_with_peers(function, indexes, *arguments):
    """`indexes` is a list or one index, according to what `function` takes."""
    peers = [_peers[i] for i in indexes] if isinstance(indexes, list) else _peers[indexes]
    return function(peers, *arguments)


def serve_calls():
    logging.disable(logging.WARNING)
    while sys.stdin.buffer.peek():
        function, *arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(function(*arguments), sys.stdout.buffer)
        sys.stdout.buffer.flush()
