"""The `playground` command. Each subcommand is imported only when it is used."""

import os
from collections.abc import Callable
from typing import Any

import click

from playground import __version__
from playground.protocol.errors import PlaygroundError
from playground.runtime import cpu_info
from playground.runtime.console import configure_output, sanitize_for_terminal
lazy from playground.cli.generate import generate_text
lazy from playground.cli.import_ import import_checkpoint
lazy from playground.cli.models import list_models
lazy from playground.cli.rewrite import rewrite_text
lazy from playground.cli.score import score_file
lazy from playground.cli.serve import serve_models
lazy from playground.cli.token import print_token
lazy from playground.cli.train import train_model
lazy from playground.cli.voice import create_voice

# Looking up a lazily imported name imports it, hence the lambdas.
_COMMANDS: dict[str, Callable[[], click.Command]] = {
    "serve": lambda: serve_models,
    "generate": lambda: generate_text,
    "rewrite": lambda: rewrite_text,
    "score": lambda: score_file,
    "models": lambda: list_models,
    "import": lambda: import_checkpoint,
    "voice": lambda: create_voice,
    "train": lambda: train_model,
    "token": lambda: print_token,
}


class _Commands(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        configure_output()  # Before click prints any help.
        # NumPy and torch count the host's cores when they are imported.
        if cores := cpu_info.get_cpu_quota():
            os.environ.setdefault("OMP_NUM_THREADS", str(min(cores, os.cpu_count() or 1)))
        return super().main(*arguments, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _COMMANDS[cmd_name]() if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits silently on a closed pipe.
        except (PlaygroundError, OSError) as error:
            raise click.ClickException(sanitize_for_terminal(str(error))) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Blend small language models and write with them."""
