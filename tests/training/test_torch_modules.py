import json
from pathlib import Path

import numpy as np
import pytest
import torch

from playground.architectures.lstm import LstmConfig
from playground.architectures.transformer_xl import TransformerXlConfig
from playground.models.formats.source import ImportOptions
from playground.models.sources import find_models
from playground.training.modules import build_module, export_tensors

REFERENCE = Path(__file__).parents[1] / "reference" / "fastai1"
XL_SIZES = {
    "vocab_size": 20,
    "hidden_size": 8,
    "head_count": 3,
    "head_size": 4,
    "intermediate_size": 10,
}
CONFIGS = [
    LstmConfig(vocab_size=20, hidden_size=8, layer_sizes=(12, 8)),
    LstmConfig(vocab_size=20, hidden_size=8, layer_sizes=(5, 7, 6), tied=False),
    TransformerXlConfig(**XL_SIZES, layer_count=2, memory=5, activation="gelu"),
    TransformerXlConfig(**XL_SIZES, layer_count=1, memory=0, activation="swish", tied=False),
]


def create_random_tensors(config):
    normal = np.random.default_rng(0).normal
    return {
        name: normal(0, 0.4, size).astype("f4") for name, size in config.get_tensor_shapes().items()
    }


@pytest.mark.parametrize("name", ["lstm_austen", "lstm_holmes", "txl_holmes"])
def test_modules_match_fastai_1_logprobs(name):
    (model,) = find_models([str(REFERENCE / "models" / f"{name}.pth")], ImportOptions())
    module = build_module(model.manifest.network, model.read_tensors())
    for case in json.loads((REFERENCE / "expected.json").read_bytes())["scores"][name]:
        ids = torch.tensor(case["ids"])
        module.reset()
        logprobs = module(ids[None])[0].detach().log_softmax(-1)
        actual = logprobs[range(len(ids) - 1), ids[1:]]
        assert actual.tolist() == pytest.approx(case["logprobs"], abs=1e-3)


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_tensors_round_trip_through_module(config, dropout):
    tensors = create_random_tensors(config)
    np.testing.assert_equal(export_tensors(build_module(config, tensors, dropout)), tensors)


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("chunk", [1, 4, 7])
def test_chunked_logits_match_unchunked(config, chunk):
    module = build_module(config, create_random_tensors(config))
    ids = torch.arange(60).view(2, 30) * 7 % 19
    expected = module(ids)
    module.reset()
    torch.testing.assert_close(
        torch.cat([module(part) for part in ids.split(chunk, 1)], 1), expected
    )


def test_attention_span_equals_memory_length():
    config = TransformerXlConfig(**XL_SIZES, layer_count=1, memory=5)
    ids = torch.tensor([[1, *range(3, 12)], [2, *range(3, 12)]])
    first, second = build_module(config, create_random_tensors(config))(ids)
    assert ((first - second).abs().amax(-1) > 1e-5).tolist() == [True] * 6 + [False] * 4
