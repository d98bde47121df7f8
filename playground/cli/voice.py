"""The `playground voice` command, which creates an instant voice from text files."""

import shlex
from pathlib import Path

import click

from playground.cli.naming import get_model_directory
from playground.models.formats import voice_directory
from playground.models.formats.source import ImportOptions
from playground.models.sources import find_base, get_reference
from playground.protocol.limits import Limits
from playground.protocol.options import DEFAULT_BASE
from playground.runtime.console import sanitize_for_terminal
from playground.text_files.budget import ReadBudget
from playground.text_files.reader import read_paths


@click.command("voice")
@click.argument("text", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--name", required=True, help="The voice's name, among your own models.")
@click.option(
    "--from", "source", metavar="MODEL", default=DEFAULT_BASE, show_default=True, help="Its base."
)
@click.option("--description", default="", help="One line that lists of models show.")
@click.option("--column", help="The column of CSV or JSON Lines to read.  [default: text]")
@click.option("--encoding", default="utf-8", show_default=True, help="The files' encoding.")
@click.option("--force", is_flag=True, help="Replace an instant voice with this name.")
def create_voice(
    text: tuple[Path, ...],
    name: str,
    source: str,
    description: str,
    column: str | None,
    encoding: str,
    force: bool,
) -> None:
    """Make an instant voice from TEXT, with no training.

    TEXT is text, Word, RTF, CSV or JSON Lines files, or directories of them.
    """
    name = get_model_directory(name).name
    whole_text = voice_directory.validate_text(
        read_paths(text, column, encoding, ReadBudget.from_limit(Limits(), "voice")), Limits()
    )
    if name in voice_directory.list_user_voices() and not force:
        raise click.ClickException(f"The name {name} is taken. Choose another, or add --force.")
    voice_directory.check_name_and_storage(name, whole_text, Limits(), force)
    base = find_base(source, ImportOptions())
    manifest = voice_directory.VoiceManifest(base=get_reference(base), description=description)
    path = voice_directory.write_voice(name, manifest, whole_text, force)
    summary = f"Wrote {path}, from {len(whole_text):,} characters on {base.name}."
    click.echo(
        sanitize_for_terminal(f"{summary} To use it: playground generate -m {shlex.quote(name)}")
    )
