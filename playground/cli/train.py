"""The `playground train` command, which trains or fine-tunes a model."""

import math
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

import click
from msgspec.structs import asdict

from playground.cli.naming import get_model_directory
from playground.models.formats.weights_file import Storage
from playground.protocol.errors import BadRequest, PlaygroundError
from playground.text_files.reader import read_paths
from playground.training.examples import read_examples
from playground.training.settings import Output, Settings
lazy from playground.training.run import run_training  # Importing torch takes seconds.

_POSITIVE = click.FloatRange(0, 1e6, min_open=True)
_INTERRUPTED_EXIT_CODE = 130
_MIN_CHARACTER_COUNT = 10_000


@click.command("train")
@click.argument("text", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--name", help="The new model's name, among your own models.")
@click.option("--out", type=click.Path(path_type=Path), help="Write this model directory instead.")
@click.option("--force", is_flag=True, help="Replace a model, or an unfinished run, that is there.")
@click.option("--minutes", type=_POSITIVE, default=3.0, show_default=True, help="Time to train.")
@click.option(
    "--from",
    "source",
    metavar="MODEL",
    help="The model to fine-tune. A transformers model, such as hf:NAME, gets a LoRA.",
)
@click.option("--scratch", is_flag=True, help="Train a new vocabulary and a new network.")
@click.option(
    "--tokenizer",
    help="Train a new network on this vocabulary: a model, or a SentencePiece .model. "
    "With --from, the checkpoint's tokenizer.",
)
@click.option(
    "--architecture", type=click.Choice(["awd-lstm", "transformer-xl"]), help="[default: awd-lstm]"
)
@click.option("--column", help="The column of CSV or JSON Lines to read.  [default: text]")
@click.option("--encoding", default="utf-8", show_default=True, help="The files' encoding.")
@click.option("--size", type=_POSITIVE, help="Train a new network of this many million parameters.")
@click.option("--pieces", type=click.IntRange(min=300), help="Train a vocabulary of this size.")
@click.option("--passes", type=_POSITIVE, help="The most passes over the text.")
@click.option("--dropout", type=click.FloatRange(0, 0.9), help="[default: by text and time]")
@click.option("--learning-rate", type=_POSITIVE, help="[default: by the network]")
@click.option(
    "--lead-in",
    type=click.FloatRange(0, 1),
    help="The share of passages that follow other prose, so that the voice is heard after any "
    "prompt.  [default: 0.5 when fine-tuning, or else 0]",
)
@click.option(
    "--examples",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="For an adapter: JSON Lines of a prompt and the completion to write after it.",
)
@click.option("--description", default="", help="One line about the model.")
@click.option("--prompt", "prompts", multiple=True, help="A starter prompt. Repeatable.")
@click.option("--credit", default="", help="Where the text comes from.")
@click.option("--ban", "banned", multiple=True, help="A word that it never writes. Repeatable.")
@click.option(
    "--storage",
    type=click.Choice(get_args(Storage)),
    default="float16",
    show_default=True,
    help="How the weights are stored.",
)
def train_model(
    text: tuple[Path, ...],
    name: str | None,
    out: Path | None,
    column: str | None,
    encoding: str,
    examples: Path | None,
    **options: Any,
) -> None:
    """Train a voice on TEXT: text, Word, RTF, CSV or JSON Lines files, or directories of them.

    Ctrl-C writes the best model so far, and repeating the command resumes.
    """
    options["examples"] = read_examples(examples, encoding) if examples else ()
    settings = Settings(**{field: options.pop(field) for field in Settings.__struct_fields__})
    for field, value in asdict(settings).items():
        if isinstance(value, float) and math.isnan(value):  # NaN passes click's range checks.
            raise click.UsageError(f"--{field.replace('_', '-')} must be a number.")
    if settings.source and (settings.scratch or settings.size or settings.pieces):
        raise click.UsageError(
            "--from keeps its network: leave out --scratch, --size and --pieces."
        )
    if settings.tokenizer and settings.pieces:
        raise click.UsageError("--tokenizer keeps its vocabulary: leave out --pieces.")
    if not (out or name):
        raise click.UsageError("Name the model with --name, or give its directory with --out.")
    output = Output(path=out or get_model_directory(str(name)), **options)
    if not all(map(find_spec, ("torch", "fastai", "tqdm"))):
        raise PlaygroundError(
            "Training needs fastai and torch. In Playground's checkout, run: pip install '.[train]'"
        )
    whole_text = read_paths(text, column, encoding)
    if len(whole_text) < _MIN_CHARACTER_COUNT:
        raise BadRequest(
            f"That is only {len(whole_text):,} characters of text. Training needs at least "
            f"{_MIN_CHARACTER_COUNT:,}, and a recognisable voice about 200,000."
        )

    # Enable transparent huge pages in torch. Each training step allocates large tensors, whose page
    # faults otherwise take a third of the step time.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if not run_training(whole_text, settings, output):
        raise SystemExit(_INTERRUPTED_EXIT_CODE)
