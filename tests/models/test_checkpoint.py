import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from playground.models.formats.fastai import pickles
from playground.models.formats.fastai.checkpoint import read_checkpoint
from playground.models.formats.fastai.pairing import read_vocabulary
from playground.protocol.errors import BadModel


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def lstm(torch, reference):
    return torch.load(reference / "fastai1/models/lstm_holmes.pth", weights_only=False)


@pytest.fixture
def txl(torch, reference):
    return torch.load(reference / "fastai1/models/txl_holmes.pth", weights_only=False)


@pytest.fixture
def save_and_read_checkpoint(torch, tmp_path):
    def save_and_read_checkpoint(content, **settings):
        torch.save(content, tmp_path / "saved.pth", **settings)
        return read_checkpoint(tmp_path / "saved.pth")

    return save_and_read_checkpoint


def test_sizes_are_inferred_from_tensors(reference):
    austen, holmes, txl = (
        read_checkpoint(reference / f"fastai1/models/{name}.pth")
        for name in ("lstm_austen", "lstm_holmes", "txl_holmes")
    )
    assert (austen.config.layer_sizes, austen.config.tied) == ((70, 70, 40), True)
    assert (holmes.config.layer_sizes, holmes.config.tied) == ((50, 32), False)
    assert not holmes.tensors["decoder.bias"].any()
    assert (txl.config.hidden_size, txl.config.head_count, txl.config.head_size) == (42, 3, 13)


def test_export_contains_weights_vocabulary_and_tokenizer(reference):
    export = read_checkpoint(reference / "fastai2/export.pkl")
    plain = read_checkpoint(reference / "fastai2/models/lstm.pth")
    np.testing.assert_equal(export.tensors, plain.tensors)
    assert export.text.pieces == read_vocabulary(reference / "fastai2/vocab.pkl")
    assert export.text.sentencepiece == (reference / "fastai2/tmp/spm.model").read_bytes()


def test_reading_does_not_import_torch(reference):
    code = (
        "import sys; from playground.models.sources import find_models, ImportOptions;"
        "find_models(sys.argv[1:], ImportOptions()); assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", code, reference / "fastai2/export.pkl"]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == 0


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_pickle_code_is_not_executed(tmp_path, protocol):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "trap.pkl").write_bytes(pickle.dumps({"model": Trap()}, protocol))
    with pytest.raises(BadModel, match="holds no weights"):
        read_checkpoint(tmp_path / "trap.pkl")
    with pytest.raises(BadModel, match="holds no vocabulary"):
        read_vocabulary(tmp_path / "trap.pkl")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_dtypes_and_shared_storage_views_are_read(
    torch, lstm, save_and_read_checkpoint, zipped, dtype
):
    state = {name: tensor.to(getattr(torch, dtype)) for name, tensor in lstm.items()}
    both = torch.cat([state["0.encoder.weight"], state["1.decoder.weight"]]).T.contiguous().T
    state["0.encoder.weight"], state["1.decoder.weight"] = both[:800], both[800:]
    state["0.rnns.0.module.weight_hh_l0"] = state["0.rnns.0.module.weight_hh_l0"] * 0
    checkpoint = save_and_read_checkpoint(state, _use_new_zipfile_serialization=zipped)
    assert checkpoint.float16 == (dtype == "float16")
    for new, old in [
        ("embedding", "0.encoder.weight"),
        ("decoder.weight", "1.decoder.weight"),
        ("layers.0.recurrent.weight", "0.rnns.0.weight_hh_l0_raw"),
    ]:
        np.testing.assert_equal(checkpoint.tensors[new], state[old].float().numpy())


@pytest.mark.parametrize(("offset", "strides"), [(1, (2, 1)), (0, (3, 1)), (0, (-2, 1))])
def test_out_of_bounds_view_is_rejected(offset, strides):
    storage = pickles.Storage("FloatStorage", lambda: bytes(16))
    with pytest.raises(ValueError, match="buffer"):
        pickles.StoredTensor(storage, offset, (2, 2), strides).read_array()


def test_transformer_xl_with_biases_and_without_double_drop(torch, txl, save_and_read_checkpoint):
    expected = save_and_read_checkpoint(txl).tensors | {"layers.1.qkv.bias": np.ones(117)}
    renamed = {
        name.replace("ff.layers.3", "ff.layers.2").replace("ff.layers.6", "ff.layers.5"): tensor
        for name, tensor in txl.items()
    }
    renamed["0.layers.1.mhra.attention.bias"] = torch.ones(117)
    np.testing.assert_equal(save_and_read_checkpoint(renamed).tensors, expected)


def test_transformer_xl_export_supplies_memory_and_activation(
    torch, txl, save_and_read_checkpoint, monkeypatch
):
    model = torch.nn.Module()
    for name, tensor in txl.items():
        *path, leaf = name.split(".")
        module = model
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        module.register_parameter(leaf, torch.nn.Parameter(tensor))
    swish = type("Swish", (torch.nn.Module,), {"__module__": "torch.nn"})
    monkeypatch.setattr(torch.nn, "Swish", swish, raising=False)
    model.get_submodule("0.layers.0.ff.layers").add_module("1", swish())
    model.get_submodule("0").mem_len = 64
    checkpoint = save_and_read_checkpoint({"model": model})
    assert (checkpoint.config.memory, checkpoint.config.activation) == (64, "swish")
    np.testing.assert_equal(checkpoint.tensors, save_and_read_checkpoint(txl).tensors)


@pytest.mark.parametrize("wrapper", ["_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
def test_compile_and_parallel_prefixes_are_stripped(lstm, save_and_read_checkpoint, wrapper):
    wrapped = {wrapper + name: tensor for name, tensor in lstm.items()}
    np.testing.assert_equal(
        save_and_read_checkpoint(wrapped).tensors, save_and_read_checkpoint(lstm).tensors
    )


def test_compiled_model_export_is_read(torch, save_and_read_checkpoint):
    cloudpickle = pytest.importorskip("cloudpickle")
    text = pytest.importorskip("fastai.text.models")
    config = text.awd_lstm_lm_config | {"emb_sz": 8, "n_hid": 12}
    model = text.get_language_model(text.AWD_LSTM, 100, config=config)
    compiled = {"model": torch.compile(model, backend="eager")}
    expected = save_and_read_checkpoint(model.state_dict()).tensors
    np.testing.assert_equal(
        save_and_read_checkpoint(compiled, pickle_module=cloudpickle).tensors, expected
    )


def test_encoder_uses_embedding_as_decoder(torch, reference, save_and_read_checkpoint):
    whole = read_checkpoint(reference / "fastai2-words/export.pkl")
    expected = whole.tensors | {"decoder.bias": np.zeros(2008)}
    encoder = torch.load(reference / "fastai2-words/models/encoder.pth")
    classifier = {f"0.module.{name}": tensor for name, tensor in encoder.items()}
    for state in (encoder, classifier | {"1.layers.0.2.weight": torch.ones(50, 72)}):
        checkpoint = save_and_read_checkpoint(state)
        assert (checkpoint.config, checkpoint.has_decoder) == (whole.config, False)
        np.testing.assert_equal(checkpoint.tensors, expected)
    with pytest.raises(BadModel, match="last layer does not fit"):
        save_and_read_checkpoint(
            {name: tensor for name, tensor in encoder.items() if "rnns.2" not in name}
        )


class Outer:
    class Nested:
        pass


def test_notebook_classes_load_without_executing(torch, lstm, save_and_read_checkpoint, tmp_path):
    cloudpickle = pytest.importorskip("cloudpickle")

    class Metric(torch.nn.Module):
        def __setstate__(self, state):
            (tmp_path / "ran").touch()

    learner = {"model": lstm, "callbacks": [Metric(), lambda: Metric, Outer.Nested()]}
    np.testing.assert_equal(
        save_and_read_checkpoint(learner, pickle_module=cloudpickle).tensors,
        save_and_read_checkpoint(lstm).tensors,
    )
    assert not (tmp_path / "ran").exists()


def test_classifier_vocabulary_excludes_labels(tmp_path):
    (tmp_path / "vocab.pkl").write_bytes(pickle.dumps([["xxunk", "the"], ["neg", "pos"]]))
    assert read_vocabulary(tmp_path / "vocab.pkl") == ["xxunk", "the"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("fastai2-backwards/export.pkl", "is a backwards model"),
        ("fastai1/models/refuse_plain_transformer.pth", "plain Transformer"),
        ("fastai2/vocab.pkl", "is a vocabulary.*--vocab"),
        ("fastai1/lower.vocab", "not saved by fastai"),
    ],
)
def test_unsupported_file_error_names_cause(reference, name, message):
    with pytest.raises(BadModel, match=message):
        read_checkpoint(reference / name)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.rnns.0.module.", "0.rnns.0.layers_bwd.0.linear.", "bidirectional"),
        ("0.rnns.0.module.weight_hh_l0", "0.rnns.0.module.weight_hh_l0_reverse", "bidirectional"),
        ("0.rnns.1.weight_hh_l0_raw", "other", "lacks '0.rnns.1.weight_hh_l0_raw'"),
        ("", "transformer.", "not a fastai language model.*transformer"),
    ],
)
def test_unsupported_network_error_names_cause(lstm, save_and_read_checkpoint, old, new, message):
    renamed = {
        new + name.removeprefix(old) if name.startswith(old) else name: tensor
        for name, tensor in lstm.items()
    }
    with pytest.raises(BadModel, match=message):
        save_and_read_checkpoint(renamed)


@pytest.mark.parametrize("name", ["fastai1/models/lstm_austen.pth", "fastai2/export.pkl"])
@pytest.mark.parametrize("size", [0, 10, 2000, 200_000, -1])
def test_truncated_checkpoint_is_rejected(reference, name, size):
    path = reference / name
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(BadModel, match="cut off"):
        read_checkpoint(path)


@pytest.mark.parametrize(
    "claim",
    [
        pickle.NONE + pickle.LONG_BINPUT + (1 << 24).to_bytes(4, "little"),
        pickle.NONE + pickle.PUT + b"16000000\n",
        pickle.BINBYTES8 + (1 << 28).to_bytes(8, "little"),
        pickle.BYTEARRAY8 + (1 << 28).to_bytes(8, "little"),
    ],
)
def test_declared_size_is_not_allocated(tmp_path, claim):
    (tmp_path / "model.pth").write_bytes(pickle.PROTO + b"\5" + claim + pickle.STOP)
    tracemalloc.start()
    try:
        with pytest.raises(BadModel, match="damaged"):
            read_checkpoint(tmp_path / "model.pth")
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()
