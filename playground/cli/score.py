"""playground score"""

import sys
from typing import Any, BinaryIO

import click

from playground.cli.loading import Members, read_text
from playground.cli.request_flags import add_request_flags, decode_flags
from playground.protocol.errors import BadRequest
from playground.protocol.limits import Limits
from playground.protocol.options import ScoreOptions
from playground.protocol.parsing import parse_options
from playground.runtime.console import sanitize_for_terminal


@click.command("score")
@click.argument("file", type=click.File("rb"))
@click.option("--fit", is_flag=True, help="Also find the mixture that explains the text best.")
@add_request_flags(ScoreOptions, "text", "alternatives")
def score_file(file: BinaryIO, fit: bool, members: Members, **flags: Any) -> None:
    """Print the perplexity and bits per byte of a UTF-8 text. FILE may be - for a pipe."""
    if fit and members.base:
        raise click.UsageError("--fit finds a mixture, which has no --base.")
    fields = decode_flags(flags) | {"text": read_text(file.read(), file.name)}
    options = parse_options(ScoreOptions, fields)  # Validate before loading the models.
    playground, model_fields = members.load_models()
    # A server's limits would reject a long novel, and here there are no other clients.
    playground.registry.limits = Limits(prompt=sys.maxsize, records=sys.maxsize)
    scored = playground.call("score", fields | model_fields)
    if scored.bits_per_byte is None:
        raise BadRequest(f"{file.name} is too short to score.")
    click.echo(f"tokens: {len(scored.tokens)}")
    click.echo(f"perplexity: {scored.perplexity:.3f}")
    click.echo(f"bits per byte: {scored.bits_per_byte:.4f}")
    if fit:
        names = [name for _, name in model_fields["models"]]
        fitted = playground.fit(options.text, names, options.recall, options.notes)
        mixture = " ".join(f"-m {name}:{weight:.3f}" for weight, name in fitted.models)
        click.echo(f"best mixture: {sanitize_for_terminal(mixture)}")
        click.echo(f"its bits per byte: {fitted.bits_per_byte:.4f}")
