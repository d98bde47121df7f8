"""playground rewrite"""

import sys
from typing import Any

import click

from playground.cli.loading import Members, read_text
from playground.cli.request_flags import add_request_flags, decode_flags
from playground.protocol.options import RewriteOptions
from playground.protocol.parsing import parse_options
from playground.runtime.console import sanitize_for_terminal


@click.command("rewrite")
@click.argument("text", required=False)
@add_request_flags(RewriteOptions, "text")
def rewrite_text(text: str | None, members: Members, **flags: Any) -> None:
    """Paraphrase TEXT or standard input, or rewrite it in the voices of -m.

    --base is a model with a chat template. The best candidate comes first, and a blank line
    separates it from the next.
    """
    if text is None:
        text = read_text(sys.stdin.buffer.read(), "Standard input").removesuffix("\n")
    fields = decode_flags(flags) | {"text": text}
    parse_options(RewriteOptions, fields)  # Validate before loading the models.
    playground, model_fields = members.load_models()
    candidates = playground.call("rewrite", fields | model_fields).candidates
    if not candidates:
        raise click.ClickException("No rewrite fitted. Try again, or with more --samples.")
    output = "\n\n".join(candidate.text for candidate in candidates)
    click.echo(sanitize_for_terminal(output) if sys.stdout.isatty() else output, color=True)
