"""The alternatives: ONNX Runtime int8, torch dynamic int8, and torch's float32."""

import functools
import io
import pickle
import subprocess
import warnings
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import torch

from benchmarks import onnx_worker, peer_models
from benchmarks import peer_graphs as graphs
from playground.training.modules import build_module

_ROOT = Path(__file__).parents[1]
_ONNX_PYTHON = _ROOT / ".venv/onnxruntime/bin/python"  # `make bench` creates it.


def export_onnx(module, example, axes):
    names, file = [f"input{index}" for index in range(len(example))], io.BytesIO()
    dynamic = {name: {i: f"{name}_{i}" for i in axes[n]} for n, name in enumerate(names)}
    inputs = tuple(map(torch.from_numpy, example))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(), inputs, file, input_names=names, dynamic_axes=dynamic, dynamo=False
        )
    return onnx_worker.OnnxGraph(file.getvalue(), torch.get_num_threads())


def quantize_torch(module, example, axes):
    with warnings.catch_warnings(action="ignore"):
        layer_types = {torch.nn.Linear, torch.nn.LSTM}
        quantized = torch.ao.quantization.quantize_dynamic(module.eval(), layer_types)

    @torch.inference_mode()
    def run_graph(*arrays):
        return [output.numpy() for output in quantized(*map(torch.from_numpy, arrays))]

    return run_graph


def _build_peer(config, tensors, compile_graph):
    embedding, sizes = tensors["embedding"], SimpleNamespace(**msgspec.structs.asdict(config))
    match config.architecture:
        case "qrnn":
            (peer := peer_models.Qrnn(sizes, embedding)).reset(1)
            example = [embedding[:1], peer.previous, *peer.cells]
            step = graphs.WithDecoder(graphs.QrnnStep(config, tensors), tensors)
            peer.step_graph = compile_graph(step, example, [[0]] * len(example))
            return peer
        case "awd-lstm":
            (peer := peer_models.Lstm(sizes, embedding)).reset(1)
            example = [embedding[:1], *peer.state]
            step = graphs.WithDecoder(graphs.LstmStep(config, tensors), tensors)
            peer.step_graph = compile_graph(step, example, [[0]] * len(example))
            example, axes = [part[None] for part in example], [[0]] + [[]] * len(peer.state)
            body = graphs.LstmPrefill(config, tensors)
        case _:
            (peer := peer_models.TransformerXl(sizes, embedding)).reset(2)
            example = [embedding[[[0, 1, 2]] * 2], *peer.get_indexes_and_mask(3), *peer.rings]
            axes = [[0, 1]] * 3 + [[0]] * len(peer.rings)
            body = graphs.TransformerXlPass(config, tensors)
    peer.prefill_graph = compile_graph(body, example, axes)
    peer.score_graph = compile_graph(graphs.WithDecoder(body, tensors), example, axes)
    return peer


class Float32:
    """The trainer's torch module."""

    def __init__(self, config, tensors):
        self.module = build_module(config, tensors)

    def reset(self, stream_count):
        self.module.reset()

    @torch.no_grad()
    def decode(self, ids):
        return self.module(torch.from_numpy(ids)[:, None])[:, 0].numpy()

    @torch.no_grad()
    def prefill(self, ids, with_logits):
        return self.module(torch.from_numpy(ids)[None])[0].numpy()


@functools.cache
def _start_worker():
    command = [_ONNX_PYTHON, "-c", f"import {onnx_worker.__name__} as w; w.serve_calls()"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=_ROOT)


def _call_worker(*call):
    pickle.dump(call, (worker := _start_worker()).stdin)
    worker.stdin.flush()
    return pickle.load(worker.stdout)


def _run_workload(function, peers, *arguments):
    """Run `function` in the process that has `peers`. An int is a peer's index in the worker."""
    if isinstance(peers[0] if isinstance(peers, list) else peers, int):
        return _call_worker(onnx_worker.call_with_peers, function, peers, *arguments)
    return function(peers, *arguments)


generate = functools.partial(_run_workload, peer_models.generate)
read_prompt = functools.partial(_run_workload, peer_models.read_prompt)
score = functools.partial(_run_workload, peer_models.score)


def build(directory):
    """Return the peers by name, after checking that they compute the same logits."""
    config, tensors = directory.manifest.network, directory.read_tensors()
    onnx_peer = _build_peer(config, tensors, export_onnx)
    peers = {
        "ONNX Runtime": _call_worker(onnx_worker.register_peer, onnx_peer),
        "torch int8": _build_peer(config, tensors, quantize_torch),
        "float32": Float32(config, tensors),
    }
    logits = {name: _run_workload(peer_models.compute_logits, p) for name, p in peers.items()}
    for name in peers:
        assert np.corrcoef(logits[name], logits["float32"])[0, 1] > 0.98, f"{name} is wrong"
    return peers
