"""Compares the Triton kernels with torch's operations, in Triton's interpreter (no GPU needed)."""

import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest

from playground.architectures.llama import MistralConfig
from playground.backends.torch.loading import load_transformer_network


def measure_max_error(**options):
    random = np.random.default_rng(0)
    sizes = {"vocab_size": 50, "hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1}
    config = MistralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, **options)
    network = load_transformer_network(
        config, lambda module, _: random.normal(0, 0.4, module.shape), 50, 512, "cpu:0", "float32"
    )
    caches = [network.create_cache() for _ in range(2)]
    for _ in range(3):
        network.forward(caches[1:], random.integers(50, size=(1, 106), dtype=np.int32), False)
    logits = []
    for network.model.uses_triton in (False, True):
        forks = [cache.fork() for cache in caches]
        for token_id in range(3):  # The longer sequence enters a new block.
            network.forward(forks, np.full((2, 1), token_id, np.int32), True)
        logits.append(network.logits[:2, :50].copy())
    return np.abs(logits[0] - logits[1]).max()


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is for Linux only.")
def test_decode_attention_equals_torch():
    environment = os.environ | {"TRITON_INTERPRET": "1"}  # Triton reads it at import time.
    run = subprocess.run([sys.executable, __file__], env=environment, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    assert [0 < float(error) < 1e-4 for error in run.stdout.split()] == [True, True]


if __name__ == "__main__":
    # With heads of 256 floats, a tile is 16 tokens, so some splits read several tiles.
    print(measure_max_error(sliding_window=70), measure_max_error(head_dim=256))
