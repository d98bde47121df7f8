"""Mispaired and backwards checkpoints are rejected, and valid checkpoints are accepted."""

import dataclasses
import pickle
import random

import numpy as np
import pytest

from playground.models.formats.fastai.checkpoint import read_checkpoint
from playground.models.formats.fastai.mismatch import _SAMPLE, find_mismatch
from playground.models.formats.fastai.pairing import read_pieces, read_vocabulary
from playground.models.formats.model_directory import ModelDirectory
from playground.models.formats.source import ImportOptions
from playground.models.sources import find_models
from playground.protocol.errors import BadModel
from playground.runtime import paths
from playground.tokenization.sentencepiece_tokenizer import SentencePieceTokenizer
from tests.references import CHECKPOINTS, COMMON, DIRECTORY

TOKENIZERS = ["fastai1/lower.model", "fastai1-qrnn/tmp/spm.model", "fastai2/tmp/spm.model"]
ENCODER = DIRECTORY / "fastai2-words/models/encoder.pth"
WORD_MODEL = DIRECTORY / "fastai1-words/models/lm.pth"


@pytest.fixture(autouse=True)
def _empty_conversion_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAYGROUND_CACHE", str(tmp_path / "cache"))


def open_model(path, **options):
    return find_models([str(path)], ImportOptions(**options))[0]


def load_cyrillic_tokenizer(name):
    """Return a tokenizer with the word starts of `name`, and Cyrillic letters."""
    pieces = read_pieces(DIRECTORY / name)
    cyrillic = {code: code - ord("a") + 0x430 for code in range(ord("a"), ord("z") + 1)}
    model = (DIRECTORY / name).read_bytes()
    return SentencePieceTokenizer(model, [piece.translate(cyrillic) for piece in pieces])


@pytest.mark.parametrize("path", [*CHECKPOINTS.values(), *COMMON.values(), ENCODER])
def test_correct_pairing_is_accepted(path):
    assert open_model(path).name == path.stem


@pytest.mark.parametrize("name", ["general", "general-xl", "shakespeare"])
def test_bundled_model_is_accepted(name):
    model = ModelDirectory.open(paths.BUNDLED_MODELS / name)
    weights = {"config": model.manifest.network, "tensors": model.read_tensors()}
    checkpoint = dataclasses.replace(read_checkpoint(CHECKPOINTS["lstm_austen"]), **weights)
    assert find_mismatch(checkpoint, model.tokenizer, "english_bwd") is None


@pytest.mark.parametrize("tokenizer", TOKENIZERS[1:])
@pytest.mark.parametrize("name", ["lstm_austen", "lstm_holmes", "txl_holmes"])
def test_wrong_tokenizer_is_rejected(name, tokenizer):
    with pytest.raises(BadModel, match=r"no better than a shuffled.* another tokenizer"):
        open_model(CHECKPOINTS[name], tokenizer=DIRECTORY / tokenizer)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_wrong_word_list_is_rejected(tmp_path, is_shuffled):
    words = read_vocabulary(DIRECTORY / "fastai2-words/vocab.pkl")[:2000]
    if is_shuffled:
        words = read_vocabulary(WORD_MODEL.with_name("itos.pkl"))
        words[20:] = random.Random(0).sample(words[20:], len(words) - 20)
    (tmp_path / "itos.pkl").write_bytes(pickle.dumps(words))
    with pytest.raises(BadModel, match=r"another tokenizer or word list.*--vocab"):
        open_model(WORD_MODEL, vocab=tmp_path / "itos.pkl")


def test_untied_encoder_is_rejected():
    with pytest.raises(BadModel, match="tie_weights=False"):
        open_model(DIRECTORY / "fastai1/models/refuse_encoder_only.pth")


def test_unmarked_backwards_model_is_rejected(tmp_path):
    """A small AWD-LSTM is trained here on reversed text, and saved under fastai's tensor names."""
    torch = pytest.importorskip("torch")
    tokenizer = SentencePieceTokenizer((DIRECTORY / TOKENIZERS[0]).read_bytes())
    ids = torch.tensor(tokenizer.encode(" ".join(_SAMPLE.read_text("utf-8").split()))[::-1])
    torch.manual_seed(0)
    embedding, lstm = torch.nn.Embedding(800, 32), torch.nn.LSTM(32, 32)
    optimizer = torch.optim.Adam([*embedding.parameters(), *lstm.parameters()], 0.02)
    for _ in range(30):
        optimizer.zero_grad()
        logits = lstm(embedding(ids[:-1]))[0] @ embedding.weight.T
        torch.nn.functional.cross_entropy(logits, ids[1:]).backward()
        optimizer.step()
    state = {f"0.rnns.0.module.{name}": tensor for name, tensor in lstm.state_dict().items()}
    state["0.rnns.0.weight_hh_l0_raw"] = lstm.weight_hh_l0
    state["0.encoder.weight"] = state["1.decoder.weight"] = embedding.weight
    torch.save(state, tmp_path / "lm.pth")
    with pytest.raises(BadModel, match=r"backwards model \(it predicts"):
        open_model(tmp_path / "lm.pth", tokenizer=DIRECTORY / TOKENIZERS[0])


@pytest.mark.parametrize("name", ["lstm_austen", "lstm_holmes", "txl_holmes"])
def test_other_language_is_checked_by_word_starts_and_name(name):
    checkpoint = read_checkpoint(CHECKPOINTS[name])
    correct, *others = map(load_cyrillic_tokenizer, TOKENIZERS)
    assert find_mismatch(checkpoint, correct, "looking_backward") is None
    assert "backwards model" in find_mismatch(checkpoint, correct, "lstm_bwd")
    assert all("another tokenizer" in find_mismatch(checkpoint, other, name) for other in others)


@pytest.mark.parametrize("scale", [0, 0.1, 3])
def test_untrained_model_in_other_language_is_accepted(scale):
    checkpoint, generator = read_checkpoint(CHECKPOINTS["lstm_austen"]), np.random.default_rng(0)
    tensors = {
        name: scale * generator.standard_normal(tensor.shape, np.float32)
        for name, tensor in checkpoint.tensors.items()
    }
    untrained = dataclasses.replace(checkpoint, tensors=tensors)
    assert find_mismatch(untrained, load_cyrillic_tokenizer(TOKENIZERS[0]), "lm") is None
