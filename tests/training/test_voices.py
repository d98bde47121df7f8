"""The bundled models, and the recipe that makes them."""

import json
import re
import subprocess
import tomllib
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import playground
from playground.models.formats.model_directory import ModelDirectory
from playground.runtime import paths
from playground.training.evaluation import compute_bits_per_byte
from playground.training.modules import build_module
from tests.cli.test_commands import run_cli
from voices import train

RECIPE = tomllib.loads(train.RECIPE.read_text())
# Original passages, which occur in no model's training data.
PASSAGES = {
    "austen": "Her sister could not but feel the impropriety of such an attachment; and though "
    "she was too sensible of his merit to censure it, she was by no means disposed to be pleased.",
    "shakespeare": "DUKE\nWhat, ho! bring forth the traitor to our sight.\n\nSERVANT\nMy lord, "
    "he's fled, and with him half thy guard.\n\nDUKE\nThen saddle me my horse. [Exeunt.]",
    "holmes": '"It is a singular case, Watson," said my companion, as he examined the window '
    'with his lens. "The inspector has overlooked the only clue which is of any importance."',
    "scripture": "And the king said unto his servants, Go ye up into the mountain, and bring me "
    "word again.\n\nAnd they went up, and, behold, the LORD had smitten all the host thereof.",
    "fairytale": "There was once a poor miller who had a little white hen. One day the hen said, "
    '"Take me to the King\'s palace, and I will lay thee an egg of pure gold." So off they went.',
}


@pytest.fixture(scope="module")
def bundled_playground():
    with playground.load(*(paths.BUNDLED_MODELS / name for name in RECIPE["models"])) as loaded:
        yield loaded


def get_total_bytes(names):
    files = (file for name in names for file in (paths.BUNDLED_MODELS / name).iterdir())
    return sum(file.stat().st_size for file in files)


def test_bundled_models_match_recipe(bundled_playground):
    directories = {path.name for path in paths.BUNDLED_MODELS.iterdir()}
    assert directories == train.resolve_model_options(RECIPE).keys()
    assert len({model.vocabulary for model in bundled_playground.models()}) == 1
    assert get_total_bytes(RECIPE["models"]) <= 60e6
    for name, options in RECIPE["models"].items():
        manifest = ModelDirectory.open(paths.BUNDLED_MODELS / name).manifest
        expected = options["description"], options["credit"], options["prompt"], RECIPE["banned"]
        actual = manifest.description, manifest.credit, [*manifest.prompts], [*manifest.banned]
        assert actual == expected


def test_bundled_adapters_match_recipe():
    assert get_total_bytes(RECIPE["adapters"]) <= 25e6
    for name in RECIPE["adapters"]:
        directory, options = paths.BUNDLED_MODELS / name, train.resolve_model_options(RECIPE)[name]
        config = json.loads((directory / "adapter_config.json").read_text())
        assert "hf:" + config["base_model_name_or_path"] == options["from"]
        assert json.loads((directory / "voice.json").read_text()) == {
            "format": 1,
            "description": options["description"],
            "prompts": options["prompt"],
            "credit": options["credit"],
            "banned": RECIPE["banned"],
        }


@pytest.mark.parametrize("name", PASSAGES)
def test_voice_has_lowest_bits_per_byte_on_its_style(bundled_playground, name):
    scores = {
        voice: bundled_playground.score(PASSAGES[name], models=voice).bits_per_byte
        for voice in PASSAGES
    }
    assert min(scores, key=scores.get) == name


@pytest.mark.parametrize("name", ["shakespeare", "scripture"])
def test_archaic_voice_keeps_style_after_modern_prompt(bundled_playground, name):
    prompt = (
        "The train was late again, so I bought a coffee and checked my phone. Nothing from Dana. "
        '"Is this seat taken?" a guy in a hoodie asked. I moved my bag and he sat down.'
    )
    archaic = re.compile(r"\b(thee|thou|thy|hath|unto|ye|lord|'tis)\b|^[A-Z ]{4,}$", re.M)

    def count_archaic_samples(model):
        texts = bundled_playground.generate(
            prompt, models=model, n=80, samples=16, seed=0
        ).predictions
        return sum(bool(archaic.search(text)) for text in texts)

    assert count_archaic_samples(name) >= 12
    assert count_archaic_samples("general") <= 2


@pytest.mark.parametrize("name", RECIPE["models"])
def test_engine_score_matches_torch_module(bundled_playground, name):
    directory, text = (
        ModelDirectory.open(paths.BUNDLED_MODELS / name),
        "\n\n".join(PASSAGES.values()),
    )
    module = build_module(directory.manifest.network, directory.read_tensors())
    expected = compute_bits_per_byte(module, directory.tokenizer, [text])
    assert bundled_playground.score(text, models=name).bits_per_byte == pytest.approx(
        expected, rel=0.003
    )


def test_banned_word_is_not_completed_under_bias(bundled_playground):
    for word in RECIPE["banned"]:
        for name in RECIPE["models"]:
            options = {"models": name, "n": 1, "temp": 0, "bias": {word[-1]: 100}}
            text = bundled_playground.generate(f"the {word[:-1]}", **options).text
            assert re.split(r"\W", word[:-1] + text)[0] not in RECIPE["banned"]
    assert bundled_playground.generate("the gips", n=1, temp=0, bias={"x": 100}).text == "x"


def test_curly_opening_quote_raises_curly_closing_quote_logprob(bundled_playground):
    prompt = "“I don’t know,” said she. “Perhaps it’s true.”\n\n“And what do you mean to do?"
    for name in RECIPE["models"]:
        curled, straight = (
            bundled_playground.score(prompt + mark, models=name).tokens[-1] for mark in '”"'
        )
        assert curled.logprob > straight.logprob + 1


def test_prepare_text_drops_banned_paragraphs_and_converts_quotes():
    plain = '"Don\'t," said he—\'not "that".\''
    paragraphs = train.prepare_text("\n\n".join([plain, "A Dragon."] * 640), ["dragon"]).split(
        "\n\n"
    )
    assert len(paragraphs) == 640
    assert paragraphs.count(plain) == 600
    assert paragraphs.count("“Don’t,” said he—‘not “that”.’") == 40


def test_recipe_trains_models_in_order(story, tmp_path, monkeypatch):
    def call_in_process(command, env):
        return run_cli(*command[command.index("train") :]).exit_code

    # A subprocess spends 5 s importing torch and fastai, so only the second of three runs uses one.
    callers = iter([call_in_process, subprocess.call, call_in_process])
    module = SimpleNamespace(call=lambda command, env: next(callers)(command, env=env))
    monkeypatch.setattr(train, "subprocess", module)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    (tmp_path / "tales").mkdir()
    (tmp_path / "tales/story.txt").write_text(story)
    (tmp_path / "recipe.toml").write_text(
        'banned = ["queen carried"]\n'
        '[models.base]\ntext = ["tales"]\npasses = 0.5\n'
        'runs = [{pieces = 400, size = 0.05}, {from = "base", description = "Twice."}]\n'
        '[models.voice]\ntext = ["tales"]\nfrom = "base"\npasses = 0.5\nprompt = ["A", "--B"]\n'
        "base-share = 1\n"
    )
    arguments = [tmp_path, "--out", tmp_path / "out", "--recipe", tmp_path / "recipe.toml"]
    assert CliRunner().invoke(train.main, list(map(str, arguments))).exit_code == 0
    base, voice = (ModelDirectory.open(tmp_path / "out" / name) for name in ("base", "voice"))
    assert base.manifest.description == "Twice."
    assert voice.tokenizer.vocabulary_hash == base.tokenizer.vocabulary_hash
    assert voice.read_tensors()["embedding"] == pytest.approx(
        base.read_tensors()["embedding"], abs=1e-3
    )
    assert (voice.manifest.prompts, voice.manifest.banned) == (("A", "--B"), ("queen carried",))
