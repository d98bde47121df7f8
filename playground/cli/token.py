"""The `playground token` command, which prints the owner's token."""

import click

from playground.runtime.owner_token import ensure_token


@click.command("token")
def print_token() -> None:
    """Print the owner's token, which manages voices and documents on your servers.

    Send it as Authorization: Bearer TOKEN, or add /#token=TOKEN to the page's address.
    """
    click.echo(ensure_token())
