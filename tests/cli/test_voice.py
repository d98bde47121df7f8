"""Instant voices from the command line and in Python."""

import json
import shutil
import subprocess
import sys

import pytest

import playground
from playground.models.formats.source import ImportOptions
from playground.models.names import validate_name
from playground.models.sources import find_models
from playground.protocol import errors
from playground.runtime import paths
from tests.cli.test_commands import run_cli
from tests.references import CHECKPOINTS
from tests.server.http.test_voices import TEXT


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAYGROUND_MODELS", str(tmp_path / "models"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text(TEXT, "utf-8")
    return tmp_path / "models"


def test_voice_command_needs_no_torch_and_its_voice_loads_alone(directory):
    program = """
import sys
from playground.cli import main
main(["voice", "book.txt", "--name", "mine"], standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert "instant voice on general" in run_cli("models").stdout
    with playground.load("mine") as loaded:
        assert [(model.name, model.base) for model in loaded.models()] == [("mine", "general")]
        expected = loaded.generate("Zoë", n=9, seed=1).text
    assert run_cli("generate", "Zoë", "-m", "mine", "-n", 9, "--seed", 1).stdout == expected + "\n"


@pytest.mark.parametrize("named", [("a", "b"), ("a", "general", "b"), ()])
def test_voices_share_one_network(directory, named):
    for name in "ab":
        run_cli("voice", "book.txt", "--name", name)
    with playground.load(*named) as loaded:
        loaded.make_voice("c", TEXT)
        models = loaded.registry.models
        assert list(models)[: len(named)] == list(named)
        assert models["a"].network is models["b"].network is models["c"].network
        assert models.get("general", models["a"]).network is models["a"].network


def test_checkpoint_base_resolves_from_another_directory(directory, monkeypatch):
    monkeypatch.chdir(CHECKPOINTS["lstm"].parent)
    run_cli(
        "voice", directory.parent / "book.txt", "--name", "mine", "--from", CHECKPOINTS["lstm"].name
    )
    monkeypatch.chdir(directory)
    with playground.load("mine") as alone, playground.load("mine", CHECKPOINTS["lstm"]) as both:
        assert both.registry.models["mine"].network is both.registry.models["lstm"].network
        assert alone.score(TEXT[:99]) == both.score(TEXT[:99])


def test_force_replaces_only_instant_voices(directory):
    shutil.copytree(paths.BUNDLED_MODELS / "holmes", directory / "trained")
    assert "taken" in run_cli("voice", "book.txt", "--name", "trained", "--force").stderr
    assert run_cli("voice", "book.txt", "--name", "mine").exit_code == 0
    assert "--force" in run_cli("voice", "book.txt", "--name", "mine", "--from", "austen").stderr
    assert "instant voice" in run_cli("voice", "book.txt", "--name", "b", "--from", "mine").stderr
    assert (
        run_cli("voice", "book.txt", "--name", "mine", "--from", "austen", "--force").exit_code == 0
    )
    assert json.loads((directory / "mine/instant.json").read_text())["base"] == "austen"
    assert sorted(path.name for path in directory.iterdir()) == ["mine", "trained"]


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        ({"format": 1, "base": "gone"}, "no model 'gone'"),
        ({"format": 1, "base": "mine"}, "cannot be a base"),
        ({"format": 2, "bases": []}, "format 2"),
    ],
)
def test_unloadable_voice_is_skipped_unless_named(directory, manifest, cause):
    run_cli("voice", "book.txt", "--name", "mine")
    (directory / "mine/instant.json").write_text(json.dumps(manifest), "utf-8-sig")
    listed = run_cli("models")
    assert ("mine" in listed.stdout, cause in listed.stderr) == (False, True)
    with pytest.raises(errors.PlaygroundError, match=cause):
        playground.load("mine")


def test_voice_inherits_base_bans_except_words_in_its_text(directory):
    with playground.load("general") as loaded:
        used, *others = loaded.registry.models["general"].banned
        loaded.make_voice("mine", f"{TEXT} {used.title()}.")
        assert loaded.registry.models["mine"].banned == tuple(others)
        loaded.delete_voice("mine")
        assert [model.name for model in loaded.models()] == ["general"]


def test_unloadable_models_are_skipped_when_none_is_named(directory, monkeypatch):
    for name in ("sound", "broken"):
        shutil.copytree(paths.BUNDLED_MODELS / "holmes", directory / name)
    monkeypatch.setattr(paths, "BUNDLED_MODELS", directory.parent / "none")
    (directory / "broken/tokenizer.model").write_bytes(b"cut")
    run_cli("voice", "book.txt", "--name", "short", "--from", "sound")
    (directory / "short/text.txt").write_text("Hello.")
    listed, written = (
        run_cli("models"),
        run_cli("generate", "--lines", "-n", 1, "--seed", 1, input="It\n"),
    )
    assert [line.split()[0] for line in listed.stdout.splitlines()] == ["Vocabulary", "sound"]
    for result in (listed, written):
        assert (result.exit_code, result.stderr.count("Skipping")) == (0, 2)
    assert run_cli("models", "sound", "short").exit_code == 1
    with playground.load() as loaded:
        assert [model.name for model in loaded.models()] == ["sound"]
    with pytest.raises(errors.BadModel, match="only 6 characters"):
        playground.load("sound", "short")


def test_import_flags_apply_to_a_bundled_base(directory):
    run_cli("voice", "book.txt", "--name", "mine", "--from", "general-xl")
    sources = {source.name: source for source in find_models([], ImportOptions(mem_len=7))}
    assert sources["general-xl"].manifest.network.memory == 7
    assert sources["mine"].network_source.manifest.network.memory == 7


def test_delete_distinguishes_voices_with_the_same_name(directory):
    run_cli("voice", "book.txt", "--name", "mine")
    with playground.load(shutil.copytree(directory / "mine", directory.parent / "mine")) as loaded:
        with pytest.raises(errors.UnknownModel):
            loaded.change_voices("delete-voice", {"name": "mine"}, served_only=True)
        loaded.delete_voice("mine")
        assert [model.name for model in loaded.models()] == ["mine"]


@pytest.mark.parametrize("name", ["v:2", "a,b", "../up", "a\\b", ".a", "a.", "com1", "a" * 61])
def test_every_command_rejects_invalid_model_names(directory, name):
    for command in (["voice", "book.txt"], ["train", "book.txt"], ["import", CHECKPOINTS["lstm"]]):
        result = run_cli(*command, "--name", name)
        assert (result.exit_code, "--name" in result.stderr.splitlines()[-1]) == (2, True)


@pytest.mark.parametrize("name", ["come", "lm (1)", "epoch=3", "Zoë\u2019s c++"])
def test_valid_names_are_unchanged(name):
    assert validate_name(name) == name
