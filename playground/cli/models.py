"""The `playground models` command, which lists the available models."""

import logging

import click

from playground.cli.import_flags import add_import_flags
from playground.models.formats.source import ImportOptions, ModelSource
from playground.models.sources import find_models
from playground.protocol.errors import BadModel
from playground.runtime.console import sanitize_for_terminal


@click.command("models")
@click.argument("sources", metavar="[MODEL]...", nargs=-1)
@add_import_flags
def list_models(sources: tuple[str, ...], import_options: ImportOptions) -> None:
    """List the models, grouped by the vocabulary that they share."""
    groups: dict[str, list[ModelSource]] = {}
    for directory in find_models(sources, import_options):
        try:
            directory.read_voice_text()  # Raises BadModel for an invalid instant voice.
            vocabulary = directory.network_source.tokenizer.vocabulary_hash
        except BadModel as error:
            if sources:
                raise
            logging.getLogger("playground").warning("Skipping %s: %s", directory.name, error)
        else:
            groups.setdefault(vocabulary, []).append(directory)
    for vocabulary, directories in groups.items():
        pieces = directories[0].network_source.tokenizer.pieces
        click.echo(f"Vocabulary {vocabulary}, {len(pieces):,} pieces")
        width = max(len(directory.name) for directory in directories)
        for directory in directories:
            line = f"  {directory.name:{width}}  {_format_summary(directory)}"
            click.echo(sanitize_for_terminal(line.rstrip()))


def _format_summary(source: ModelSource) -> str:
    network = source.network_source
    if source.base_reference is not None:
        return f"{f'instant voice on {network.name}':22}  {source.card.description}"
    return f"{network.architecture:14} {network.parameters / 1e6:5.1f} M  {source.card.description}"
