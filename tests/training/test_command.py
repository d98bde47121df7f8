import itertools
import re
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

from playground.cli import train
from playground.models.formats.model_directory import ModelDirectory
from playground.protocol.errors import BadModel, BadRequest, PlaygroundError
from playground.protocol.options import Compute
from playground.runtime import paths
from playground.sdk.local import Playground
from playground.training import evaluation, run
from playground.training.evaluation import compute_bits_per_byte
from playground.training.modules import build_module

REFERENCE = Path(__file__).parents[1] / "reference" / "fastai1"
# The epoch limit ends these runs, long before the time limit.
SHORT = ["--minutes", "60", "--passes", "0.5"]
TINY = ["--scratch", "--size", "0.05"]


@pytest.fixture
def command(story, tmp_path, monkeypatch):
    """A function that trains `voice` on the story, with no bundled or user models installed."""
    monkeypatch.setenv("PLAYGROUND_MODELS", str(tmp_path / "models"))
    monkeypatch.setattr(paths, "BUNDLED_MODELS", tmp_path / "bundled")
    (tmp_path / "story.txt").write_text(story)

    def invoke_command(*flags):
        arguments = [str(tmp_path / "story.txt"), "--name", "voice", *SHORT, *map(str, flags)]
        return CliRunner().invoke(train.train_model, arguments, catch_exceptions=False)

    return invoke_command


def open_voice():
    return ModelDirectory.open(paths.get_user_models_directory() / "voice")


def score_text(model, text):
    module = build_module(model.manifest.network, model.read_tensors())
    return compute_bits_per_byte(module, model.tokenizer, [text[:1000]])


def patch_first_validation_with_action(monkeypatch, action):
    pending = [action]
    monkeypatch.setattr(evaluation, "generate_sample", lambda *_: pending and pending.pop()())


@pytest.mark.parametrize("architecture", ["awd-lstm", "transformer-xl"])
def test_new_network_learns_text(command, story, architecture):
    metadata_flags = [
        "--description",
        "A tale.",
        "--prompt",
        "The",
        "--prompt",
        "A",
        "--credit",
        "Me",
    ]
    result = command(*TINY, "--architecture", architecture, "--passes", 12, *metadata_flags)
    manifest = open_voice().manifest
    assert manifest.network.architecture == architecture
    assert (manifest.description, manifest.credit) == ("A tale.", "Me")
    assert manifest.prompts == ("The", "A")
    # A uniform model needs over 2.5 bits per byte, and a unigram model over 1.3.
    assert score_text(open_voice(), story) < 0.8
    with Playground([open_voice()], Compute("float32")) as engine:
        served = engine.score(story[:1000]).bits_per_byte
    assert served == pytest.approx(score_text(open_voice(), story), abs=1e-4)
    assert len(re.findall(r"\d bits per byte  ['\"]", result.output)) >= 5
    assert [path.name for path in paths.get_user_models_directory().iterdir()] == ["voice"]


def test_bundled_vocabulary_and_base_are_used_when_efficient(command, story, tmp_path):
    other = paths.BUNDLED_MODELS / "other"
    command(*TINY, "--out", other)
    assert "Training a new awd-lstm" in command().output
    assert (
        open_voice().tokenizer.vocabulary_hash
        == ModelDirectory.open(other).tokenizer.vocabulary_hash
    )

    shutil.copytree(other, paths.BUNDLED_MODELS / "general")
    assert "Fine-tuning general" in command("--force").output

    (tmp_path / "story.txt").write_text(story.replace("\n", "\n" + " " * 30))
    assert "Fine-tuning general" in command("--force").output

    (tmp_path / "story.txt").write_text("Mieleni minun tekevi, aivoni ajattelevi.\n" * 300)
    assert "suits this text badly" in command("--force").output
    assert (
        open_voice().tokenizer.vocabulary_hash
        != ModelDirectory.open(other).tokenizer.vocabulary_hash
    )


def test_lead_ins_default_to_fine_tuning_only(command):
    general = Path(__file__).parents[2] / "models" / "general-xl"
    assert "lead-ins 0%" in command(*TINY, "--passes", 0.01).output
    assert "lead-ins 50%" in command("--from", general, "--passes", 0.01, "--force").output


def test_base_bans_are_inherited_unless_in_training_text(command, tmp_path):
    command(*TINY, "--out", tmp_path / "base", "--ban", "Lantern", "--ban", "dragon")
    assert ModelDirectory.open(tmp_path / "base").manifest.banned == ("Lantern", "dragon")
    with pytest.raises(BadRequest, match="--ban"):
        command("--from", tmp_path / "base", "--ban", "")
    command("--from", tmp_path / "base", "--ban", "troll")
    assert open_voice().manifest.banned == ("dragon", "troll")


def test_fine_tuning_in_place_keeps_original_reference(command, tmp_path):
    command(*TINY, "--out", base := tmp_path / "base", "--passes", 0.01)
    assert ModelDirectory.open(base).manifest.format == 1
    for source in (base, "voice"):  # The second run replaces the model that it starts from.
        command("--from", source, "--passes", 0.01, "--force")
        assert (open_voice().reference, open_voice().manifest.format) == (str(base), 3)


@pytest.mark.parametrize("name", ["lstm_holmes", "txl_holmes"])
def test_fastai_checkpoint_is_fine_tuned(command, story, name):
    checkpoint = REFERENCE / "models" / f"{name}.pth"
    command("--from", checkpoint, "--passes", 0.1, "--learning-rate", 1e-9)
    before = score_text(open_voice(), story)
    command("--from", checkpoint, "--passes", 3, "--force")
    assert score_text(open_voice(), story) < before - 0.1


def test_sentencepiece_model_is_reused(command):
    command("--tokenizer", REFERENCE / "lower", "--size", 0.05)
    assert open_voice().tokenizer.model == (REFERENCE / "lower.model").read_bytes()


def test_best_weights_are_written(command, monkeypatch):
    embeddings = []

    def return_increasing_loss(module, *_):
        embeddings.append(module.get_stored_parameters()["embedding"].detach().numpy())
        return float(len(embeddings))

    monkeypatch.setattr(evaluation, "compute_bits_per_byte", return_increasing_loss)
    command(*TINY, "--storage", "float32")
    np.testing.assert_array_equal(open_voice().read_tensors()["embedding"], embeddings[0])
    assert not np.array_equal(embeddings[0], embeddings[-1])


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_writes_model_and_run_resumes(command, monkeypatch, signal_number):
    patch_first_validation_with_action(monkeypatch, lambda: signal.raise_signal(signal_number))
    assert command(*TINY).exit_code == 130
    interrupted_key = open_voice().weights_key
    with pytest.raises(BadRequest, match="unfinished run"):
        command(*TINY, "--dropout", 0.1)
    result = command(*TINY)
    assert (result.exit_code, "Resuming" in result.output) == (0, True)
    assert open_voice().weights_key != interrupted_key
    assert [path.name for path in paths.get_user_models_directory().iterdir()] == ["voice"]


def test_crashed_run_leaves_only_resume_file_and_resumes(command, monkeypatch):
    patch_first_validation_with_action(monkeypatch, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        command(*TINY)
    assert [path.name for path in paths.get_user_models_directory().iterdir()] == [".voice.resume"]
    assert "Resuming" in command(*TINY).output


def test_only_forced_finished_run_replaces_model(command, monkeypatch):
    command(*TINY)
    first = open_voice().weights_key
    with pytest.raises(BadModel, match="--force"):
        command(*TINY)
    patch_first_validation_with_action(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    command(*TINY, "--force")
    assert open_voice().weights_key == first
    command(*TINY, "--force")
    assert open_voice().weights_key != first


def test_time_limit_ends_run(command, monkeypatch):
    monkeypatch.setattr(run, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    result = command(*TINY, "--minutes", 0.1, "--passes", 1e6)
    assert result.exit_code == 0
    assert re.search(r"^00:0[67] .*\nWrote", result.output, re.M)
    assert open_voice().parameters > 0


def test_divergence_is_reported(command, monkeypatch):
    monkeypatch.setattr(evaluation, "compute_bits_per_byte", lambda *_: float("nan"))
    with pytest.raises(BadRequest, match="--learning-rate"):
        command(*TINY)
    assert not list(paths.get_user_models_directory().iterdir())


@pytest.mark.parametrize(
    "flags",
    [
        ("--name", "../up"),
        ("--name", "a:b"),
        ("--from", "x", "--scratch"),
        ("--minutes", "nan"),
        ("--lead-in", "nan"),
    ],
)
def test_invalid_flag_error_names_flag(command, flags):
    result = command(*flags)
    assert result.exit_code == 2
    assert flags[0] in result.output


def test_short_text_is_rejected(command, tmp_path):
    (tmp_path / "story.txt").write_text("Too short.")
    with pytest.raises(BadRequest, match="only 10 characters"):
        command()


def test_missing_extra_prints_install_command(command, monkeypatch):
    monkeypatch.setattr(train, "find_spec", lambda _: None)
    with pytest.raises(PlaygroundError, match=re.escape("pip install '.[train]'")):
        command()


def test_unreadable_resume_file_is_not_overwritten(command):
    resume_file = paths.get_user_models_directory() / ".voice.resume"
    resume_file.parent.mkdir(exist_ok=True)
    resume_file.write_bytes(b"from another release")
    with pytest.raises(BadRequest, match="unfinished run"):
        command(*TINY)
    assert resume_file.read_bytes() == b"from another release"
