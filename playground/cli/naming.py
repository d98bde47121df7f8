"""Validates the `--name` option of the commands that create a model."""

from pathlib import Path

import click

from playground.models.names import validate_name
from playground.protocol.errors import BadRequest
from playground.runtime import paths


def get_model_directory(name: str) -> Path:
    """Return the path of the model `name` in the user's models directory."""
    try:
        return paths.get_user_models_directory() / validate_name(name)
    except BadRequest as error:
        raise click.UsageError(f"Choose another --name than {name!r}. {error}") from error
