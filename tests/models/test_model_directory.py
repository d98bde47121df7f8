import json

import msgspec
import numpy as np
import pytest
import safetensors.numpy

from playground.architectures.lstm import LstmConfig
from playground.models.formats.model_directory import Manifest, ModelDirectory, write_directory
from playground.protocol.errors import BadModel
from playground.tokenization.sentencepiece_tokenizer import SentencePieceTokenizer

SHAPE = LstmConfig(vocab_size=800, hidden_size=6, layer_sizes=(5, 6))
MANIFEST = Manifest(network=SHAPE, description="Tiny", prompts=("It was",))


def make_random_tensors(seed=0):
    draw = np.random.default_rng(seed).standard_normal
    tensors = {name: draw(size, np.float32) for name, size in SHAPE.get_tensor_shapes().items()}
    tensors["embedding"][1] = 0
    return tensors


@pytest.fixture
def tokenizer(reference):
    return SentencePieceTokenizer((reference / "fastai1/lower.model").read_bytes())


@pytest.fixture
def path(tmp_path, tokenizer):
    write_directory(tmp_path / "models/tiny", MANIFEST, make_random_tensors(), tokenizer)
    return tmp_path / "models/tiny"


@pytest.mark.parametrize(("storage", "error"), [("float32", 0), ("float16", 2e-3), ("int8", 0.02)])
def test_model_directory_round_trips(tmp_path, tokenizer, storage, error):
    reordered = SentencePieceTokenizer(tokenizer.model, tokenizer.pieces[::-1])
    write_directory(tmp_path / "tiny", MANIFEST, make_random_tensors(), reordered, storage)
    directory = ModelDirectory.open(tmp_path / "tiny")
    assert (directory.name, directory.manifest) == ("tiny", MANIFEST)
    assert directory.tokenizer.pieces == reordered.pieces
    assert directory.parameters == sum(tensor.size for tensor in make_random_tensors().values())
    read = directory.read_tensors()
    for name, tensor in make_random_tensors().items():
        assert read[name].dtype == np.float32
        assert np.abs(read[name] - tensor).max() <= (error if tensor.ndim == 2 else 0)


def test_tokenizer_is_shared_and_key_depends_on_weights(path, tokenizer):
    write_directory(path.with_name("same"), MANIFEST, make_random_tensors(), tokenizer)
    write_directory(path.with_name("other"), MANIFEST, make_random_tensors(1), tokenizer)
    first, same, other = (ModelDirectory.open(path.with_name(n)) for n in ("tiny", "same", "other"))
    assert first.tokenizer is other.tokenizer
    assert first.weights_key == same.weights_key != other.weights_key


def test_overwrite_requires_force_and_preserves_other_files(path, tokenizer):
    (path / "notes.txt").write_text("mine")
    with pytest.raises(BadModel, match="--force"):
        write_directory(path, MANIFEST, make_random_tensors(1), tokenizer)
    write_directory(path, MANIFEST, make_random_tensors(1), tokenizer, force=True)
    assert (
        ModelDirectory.open(path).read_tensors()["embedding"] == make_random_tensors(1)["embedding"]
    ).all()
    assert (path / "notes.txt").read_text() == "mine"
    assert list(path.parent.iterdir()) == [path]


def test_force_overwrites_only_model_directories(path, tokenizer):
    for other in (path.parent, path / "model.json"):
        with pytest.raises(BadModel, match="not a model directory"):
            write_directory(other, MANIFEST, make_random_tensors(), tokenizer, force=True)


def test_failed_write_leaves_no_files(path, tokenizer):
    tensors = make_random_tensors()
    tensors["embedding"][3, 3] = np.nan
    with pytest.raises(BadModel, match="NaN or infinity in embedding"):
        write_directory(path.with_name("diverged"), MANIFEST, tensors, tokenizer)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99, "network": "new"}, "format 99.*Upgrade"),
        ({"text": {"newlines": "▁br"}}, "unknown field `newlines`"),
        ({"Banned": ["word"]}, "unknown field `Banned`"),
        ({"network": msgspec.to_builtins(SHAPE) | {"Tied": False}}, "unknown field `Tied`"),
        ({"network": {"architecture": "gru"}}, "gru"),
        (
            {"network": {"architecture": "awd-lstm", "pieces": 800, "width": 6, "hidden": [10**6]}},
            "layers.0.input.weight of size",
        ),
    ],
)
def test_invalid_manifest_error_names_cause(path, change, message):
    manifest = path / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_bytes()) | change))
    with pytest.raises(BadModel, match=message):
        ModelDirectory.open(path)


def test_json_with_editor_formatting_is_read(tmp_path, tokenizer):
    reordered = SentencePieceTokenizer(tokenizer.model, tokenizer.pieces[::-1])
    write_directory(path := tmp_path / "tiny", MANIFEST, make_random_tensors(), reordered)
    for file in path.glob("*.json"):
        file.write_text(file.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    directory = ModelDirectory.open(path)
    assert (directory.manifest, directory.tokenizer.pieces) == (MANIFEST, reordered.pieces)
    (path / "model.json").write_text((path / "model.json").read_text("utf-8-sig"), "utf-16")
    with pytest.raises(BadModel, match="Save it as UTF-8"):
        ModelDirectory.open(path)


@pytest.mark.parametrize("name", ["model.json", "weights.safetensors", "tokenizer.model"])
@pytest.mark.parametrize("size", [None, 0, 50, -50])
def test_missing_or_truncated_file_is_rejected(path, name, size):
    data = (path / name).read_bytes()
    (path / name).unlink()
    if size is not None:
        (path / name).write_bytes(data[:size])
    with pytest.raises(BadModel, match=name.partition(".")[0]):
        _ = ModelDirectory.open(path).tokenizer


def test_invalid_weights_are_rejected(path):
    tensors = make_random_tensors()
    tensors["decoder.bias"][0] = np.inf
    safetensors.numpy.save_file(tensors, path / "weights.safetensors")
    with pytest.raises(BadModel, match="infinity in decoder"):
        ModelDirectory.open(path).read_tensors()
