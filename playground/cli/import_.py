"""The `playground import` command, which converts a fastai checkpoint to a model directory."""

import shlex
from pathlib import Path

import click

from playground.cli.import_flags import add_import_flags
from playground.cli.naming import get_model_directory
from playground.models.formats.fastai.conversion import convert_checkpoint
from playground.models.formats.source import ImportOptions
from playground.models.names import suggest_name
from playground.runtime import paths
from playground.runtime.console import sanitize_for_terminal


@click.command("import")
@click.argument("checkpoint", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--name", help="Its name among your models. [default: the file's stem]")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The model directory to write, whose name is the model's. [default: NAME among yours]",
)
@click.option("--description", default="", help="One line that lists of models show.")
@click.option("--force", is_flag=True, help="Replace a model that is there already.")
@add_import_flags
def import_checkpoint(
    checkpoint: Path,
    name: str | None,
    out: Path | None,
    description: str,
    force: bool,
    import_options: ImportOptions,
) -> None:
    """Turn a fastai .pth or export.pkl into a model directory, which remembers the flags."""
    has_default_name = not (name or out) and checkpoint.stem == "export"
    name = name or checkpoint.stem
    if has_default_name and not force and (paths.get_user_models_directory() / name).exists():
        name, has_default_name = suggest_name(checkpoint), False
    target = out or get_model_directory(name)
    for note in convert_checkpoint(checkpoint, target, import_options, description, force):
        click.echo(sanitize_for_terminal(f"{target.name}: {note}"), err=True)
    command = f"playground serve {shlex.quote(str(out or target.name))}"
    click.echo(sanitize_for_terminal(f"Wrote {target}. To use it: {command}"))
    if has_default_name:
        flag = sanitize_for_terminal(f"--name {shlex.quote(suggest_name(checkpoint))}")
        click.echo(f"fastai names every export so. A better name: {flag}", err=True)
