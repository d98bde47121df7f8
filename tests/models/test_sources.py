import logging
import pickle
import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from playground.cli.import_ import import_checkpoint
from playground.models.formats.fastai import conversion
from playground.models.formats.fastai.conversion import open_classic_model
from playground.models.formats.source import ImportOptions
from playground.models.sources import find_models
from playground.protocol.errors import BadModel, UnknownModel
from playground.runtime import paths

LSTM, TXL = "models/lstm_holmes.pth", "models/txl_holmes.pth"


@pytest.fixture(autouse=True)
def _in_a_fastai_project(reference, monkeypatch):
    monkeypatch.chdir(reference / "fastai1")


def open_models(*sources, **options):
    return find_models(list(map(str, sources)), ImportOptions(**options))


def install_checkpoint(path, directory):
    conversion.convert_checkpoint(Path(path), directory, ImportOptions())


def test_cached_conversion_logs_assumptions(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "playground")
    (first,) = open_models(TXL)
    notes = [message for message in caplog.messages if message.startswith("txl_holmes")]
    for expected in ("lower.model", "memory length of 150", "activation relu"):
        assert expected in caplog.text
    caplog.clear()
    monkeypatch.delattr(conversion, "read_checkpoint")
    (second,) = open_models(TXL)
    assert (second.name, second.path) == ("txl_holmes", first.path)
    assert caplog.messages == notes


def test_conversion_cache_tracks_inputs_and_rebuilds():
    (first,) = open_models(TXL)
    (first.path / "weights.safetensors").write_bytes(b"")
    assert open_models(TXL)[0].read_tensors()["embedding"].shape == (800, 42)
    network = open_models(TXL, mem_len=0, activation="gelu")[0].manifest.network
    assert (network.memory, network.activation) == (0, "gelu")
    shutil.copy(LSTM, TXL)
    assert open_models(TXL)[0].manifest.network.architecture == "awd-lstm"


def test_fastai_2_files_are_discovered():
    saved, exported = open_models("../fastai2/models/lstm.pth", "../fastai2/export.pkl")
    assert saved.tokenizer is exported.tokenizer
    assert saved.tokenizer.pieces[0] == "xxunk"


def test_export_can_supply_vocabulary(reference):
    (reference / "fastai2/vocab.pkl").unlink()
    with pytest.raises(BadModel, match=r"^\S+ lacks its vocabulary.*--vocab.*800 pieces.*808"):
        open_models("../fastai2/models/lstm.pth")
    (model,) = open_models("../fastai2/models/lstm.pth", vocab="../fastai2/export.pkl")
    assert model.tokenizer.pieces[0] == "xxunk"


def test_ambiguous_or_missing_tokenizer_is_rejected(reference):
    shutil.copy("../fastai2/tmp/spm.model", "other.model")
    with pytest.raises(BadModel, match=r"lower\.model, .*other\.model.*--tokenizer"):
        open_models(LSTM)
    assert open_models(LSTM, tokenizer="lower")[0].tokenizer.pieces[1] == "<s>"
    for name in ("lower.model", "other.model"):
        (reference / "fastai1" / name).unlink()
    with pytest.raises(BadModel, match=r"Found no tokenizer.*--tokenizer"):
        open_models(LSTM)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": "lower"}, "wrong tokenizer"),
        ({"tokenizer": "absent"}, "no tokenizer absent"),
        ({"tokenizer": "expected.json"}, "not a SentencePiece"),
        ({"vocab": "lower.vocab"}, "800 pieces.*808"),
        ({"vocab": "absent.pkl"}, "Cannot read absent.pkl"),
        ({"newline": "▁nowhere"}, "not a piece"),
    ],
)
def test_invalid_flag_error_names_cause(options, message):
    with pytest.raises(BadModel, match=message):
        open_models("../fastai2/models/lstm.pth", **options)


def test_word_list_and_tokenizer_in_one_project_are_ambiguous(reference):
    words = ["xxunk", "the", *(f"word{number}" for number in range(798))]
    (reference / "fastai1/models/itos.pkl").write_bytes(pickle.dumps(words))
    with pytest.raises(BadModel, match=r"itos\.pkl, .*lower\.model.*--vocab or --tokenizer"):
        open_models(LSTM)
    assert open_models(LSTM, tokenizer="lower")[0].tokenizer.pieces[0] == "<unk>"
    assert open_models(LSTM, vocab="models/itos.pkl")[0].tokenizer.pieces == words


def test_encoder_logs_missing_decoder_bias(reference, caplog):
    caplog.set_level(logging.INFO, "playground")
    (model,) = open_models("../fastai2-words/models/encoder.pth")
    assert (model.tokenizer.pieces[8], model.manifest.text.language) == ("xxmaj", "en")
    assert "bias is missing" in caplog.text
    (reference / "fastai2-words/vocab.pkl").unlink()
    with pytest.raises(BadModel, match=r"^\S+ lacks its vocabulary"):
        open_models("../fastai2-words/models/encoder.pth")


def test_missing_spacy_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "spacy", None)
    with pytest.raises(BadModel, match=r"pip install '\.\[words\]'"):
        open_models("../fastai1-words/models/lm.pth", language="nl")


def test_exports_get_distinct_names():
    first, second = "../fastai2/export.pkl", "../fastai2-words/export.pkl"
    assert [model.name for model in open_models(first, first)] == ["export"]
    names = [model.name for model in open_models(first, second, LSTM)]
    assert names == ["fastai2-export", "fastai2-words-export", "lstm_holmes"]

    assert (
        "A better name: --name fastai2\n" in CliRunner().invoke(import_checkpoint, [first]).output
    )
    assert (
        "playground serve fastai2-words\n" in CliRunner().invoke(import_checkpoint, [second]).output
    )
    assert [(m.name, m.manifest.format) for m in open_models()] == [
        ("export", 1),
        ("fastai2-words", 2),
    ]


def test_overwrite_removes_previous_tokenizer_files():
    for checkpoint, file in [
        ("../fastai1-words/models/lm.pth", "pieces.json"),
        (LSTM, "tokenizer.model"),
        ("../fastai1-words/models/lm.pth", "pieces.json"),
    ]:
        CliRunner().invoke(import_checkpoint, [checkpoint, "--out", "mine", "--force"])
        names = {path.name for path in Path("mine").iterdir()}
        assert names == {"model.json", "weights.safetensors", file}


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_classic_arguments_use_vocab_file_order(reference, line_end):
    listing = reference / "fastai1/lower.vocab"
    lines = listing.read_text("utf-8").splitlines()
    lines[3], lines[4] = lines[4], lines[3]
    listing.write_text("\n".join(lines), "utf-8-sig", newline=line_end)
    shutil.copytree("models", "models/v1.2")
    model = open_classic_model("lower", "v1.2/txl_holmes", True, ImportOptions())
    assert model.name == "v1.2/txl_holmes"
    assert model.tokenizer.pieces[:5] == ["<unk>", "<s>", "</s>", "s", ","]
    assert open_classic_model("lower", LSTM, False, ImportOptions()).name == "lstm_holmes"
    with pytest.raises(UnknownModel, match=r"absent\.pth"):
        open_classic_model("lower", "absent", False, ImportOptions())


def test_arguments_resolve_names_and_directories(reference, caplog):
    install_checkpoint(LSTM, paths.BUNDLED_MODELS / "holmes")
    install_checkpoint(LSTM, paths.BUNDLED_MODELS / "watson")
    install_checkpoint(TXL, paths.get_user_models_directory() / "watson")
    install_checkpoint(TXL, paths.get_user_models_directory() / "broken")
    (paths.get_user_models_directory() / "broken/weights.safetensors").unlink()
    (reference / "fastai1/holmes").mkdir()

    holmes, watson = open_models()
    assert "Skipping broken" in caplog.text
    assert (holmes.name, watson.path) == ("holmes", paths.get_user_models_directory() / "watson")
    assert [model.name for model in open_models("holmes", paths.BUNDLED_MODELS)] == [
        "holmes",
        "watson",
    ]
    with pytest.raises(BadModel, match="both be named watson"):
        open_models("watson", paths.BUNDLED_MODELS)
    with pytest.raises(UnknownModel, match=r"'homes'.*holmes, watson"):
        open_models("homes")
    with pytest.raises(BadModel, match="name the file itself"):
        open_models("models")


def test_flags_apply_by_source_precedence():
    install_checkpoint(TXL, paths.BUNDLED_MODELS / "bundled")
    install_checkpoint(TXL, paths.get_user_models_directory() / "own")

    def get_memory_lengths(*sources):
        return [model.manifest.network.memory for model in open_models(*sources, mem_len=7)]

    assert get_memory_lengths("bundled", "own", TXL) == [150, 150, 7]
    assert get_memory_lengths("bundled", "own") == [150, 7]
    assert get_memory_lengths("bundled") == [7]
    with pytest.raises(BadModel, match="has its own"):
        open_models("own", tokenizer="lower")


def test_import_persists_flags():
    flags = [TXL, "--name", "mine", "--mem-len", "32", "--newline", "▁the"]
    result = CliRunner().invoke(import_checkpoint, flags)
    assert "playground serve mine" in result.output
    assert "activation relu" in result.output
    (model,) = open_models("mine")
    assert (model.manifest.network.memory, model.manifest.text.newline) == (32, "▁the")
    assert "--force" in str(CliRunner().invoke(import_checkpoint, flags).exception)
    assert CliRunner().invoke(import_checkpoint, [*flags, "--force"]).exit_code == 0
    assert CliRunner().invoke(import_checkpoint, [TXL, "--name", "../up"]).exit_code == 2
    CliRunner().invoke(import_checkpoint, [LSTM, "--out", "here"])
    assert open_models("here")[0].manifest.network.layer_sizes == (50, 32)
