"""Retrains the bundled models from CORPUS, which has a directory of books for each voice."""

import itertools
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any, Final

import click
import msgspec

from playground.architectures.native_config import Tensors
from playground.models import hub
from playground.models.formats.model_directory import ModelDirectory, write_directory
from playground.runtime import paths
from playground.text_files.reader import read_paths
from playground.training.examples import Example

RECIPE = Path(__file__).with_name("recipe.toml")
SCENES = Path(__file__).with_name("scenes")
# Phones and word processors curl quotation marks, so the models must have seen some.
_BLOCK_PARAGRAPHS, _CURLED_BLOCK_PERIOD = 40, 16  # One block in each period gets curly quotes.
_STORAGE: Final = "int8"
_MAX_MINUTES = 6000  # Epochs end each run, so the result does not depend on the machine's speed.
# With glibc, an untrimmed heap on huge pages trains 10% faster.
_GLIBC_TUNABLES = (
    "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4000000000"
)


def prepare_text(text: str, banned: list[str]) -> str:
    """Drop the paragraphs that contain a word of `banned`, and curl some quotation marks."""
    banned_pattern = re.compile("|".join(map(re.escape, banned)))
    paragraphs = [
        paragraph
        for paragraph in text.split("\n\n")
        if not banned_pattern.search(paragraph.lower())
    ]
    return "\n\n".join(
        _curl_quotes(paragraph)
        if index // _BLOCK_PARAGRAPHS % _CURLED_BLOCK_PERIOD == 1
        else paragraph
        for index, paragraph in enumerate(paragraphs)
    )


def _curl_quotes(text: str) -> str:
    for straight, opening, closing in ('"“”', "'‘’"):
        text = re.sub(rf"(?<![^\s(\[—“]){straight}(?=\S)", opening, text).replace(straight, closing)
    return text


def load_scene_examples(voice: str) -> list[Example]:
    """Return an example for each part of each scene: the scene so far, and `voice`'s sequel."""
    examples: list[Example] = []
    for file in sorted(SCENES.glob("*.toml")):
        for scene in tomllib.loads(file.read_text("utf-8"))["scene"]:
            prompts = itertools.accumulate(part["text"] for part in scene["part"])
            examples += map(Example, prompts, (part[voice] for part in scene["part"]), strict=False)
    return examples


def _format_flags(options: dict[str, Any]) -> list[str]:
    return [
        f"--{flag}={value}"
        for flag, values in options.items()
        for value in (values if isinstance(values, list) else [values])
    ]


def _run_training(text: Path, options: dict[str, Any], output_directory: Path) -> None:
    model_flags = {flag: options[flag] for flag in ("from", "tokenizer") if flag in options}
    model_paths = {
        flag: output_directory / name
        for flag, name in model_flags.items()
        if not name.startswith(hub.PREFIX)
    }
    command = [sys.executable, "-m", "playground", "train", str(text), "--force"]
    environment = {"GLIBC_TUNABLES": _GLIBC_TUNABLES} | dict(os.environ)
    if status := subprocess.call(
        [*command, *_format_flags(options | model_paths)], env=environment
    ):
        raise SystemExit(status)


def _train_and_average(text: Path, options: dict[str, Any], output_directory: Path) -> None:
    base_weight = options.pop("base-share", 0)
    if not base_weight:
        _run_training(text, options, output_directory)
    else:
        # Read first, since the run may replace it.
        base = ModelDirectory.open(output_directory / options["from"]).read_tensors()
        _run_training(text, options, output_directory)
        average_with_base(options["out"], base, base_weight)


def average_with_base(path: Path, base: Tensors, base_weight: float) -> None:
    """Interpolate the model at `path` towards `base`, which improves it on unseen text."""
    voice = ModelDirectory.open(path)
    tensors = {
        name: value + base_weight * (base[name] - value)
        for name, value in voice.read_tensors().items()
    }
    write_directory(path, voice.manifest, tensors, voice.tokenizer, _STORAGE, force=True)


def resolve_model_options(recipe: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the options of each model and then each adapter, with the recipe's defaults."""
    shared = {"minutes": _MAX_MINUTES, "ban": recipe["banned"]}
    models = {
        name: shared | {"storage": _STORAGE} | value for name, value in recipe["models"].items()
    }
    for name, value in recipe.get("adapters", {}).items():
        template = recipe["models"][value["like"]]
        models[name] = shared | {"text": template["text"], "prompt": template["prompt"]} | value
    return models


@click.command(help=__doc__)
@click.argument("corpus", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("names", nargs=-1)
@click.option(
    "--out", "output_directory", type=click.Path(path_type=Path), default=paths.BUNDLED_MODELS
)
@click.option("--recipe", "recipe_file", type=click.File("rb"), default=RECIPE)
def main(corpus: Path, names: tuple[str, ...], output_directory: Path, recipe_file: Any) -> None:
    recipe = tomllib.load(recipe_file)
    models = resolve_model_options(recipe)
    for name in set(names) - models.keys():
        raise click.UsageError(f"The recipe has no {name}. It has: {', '.join(models)}.")
    for name, options in models.items():
        if names and name not in names:
            continue
        books = read_paths([corpus / directory for directory in options.pop("text")])
        with tempfile.TemporaryDirectory() as temporary_directory:
            text = Path(temporary_directory, "text.txt")
            text.write_text(prepare_text(books, recipe["banned"]), "utf-8")
            if voice := options.pop("like", None):
                options["examples"] = file = Path(temporary_directory, "examples.jsonl")
                file.write_bytes(msgspec.json.Encoder().encode_lines(load_scene_examples(voice)))
            for run in options.pop("runs", [{}]):
                _train_and_average(
                    text, options | run | {"out": output_directory / name}, output_directory
                )


if __name__ == "__main__":
    main()
