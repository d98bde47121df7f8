"""The flags and helpers shared by the commands that run models."""

import io
from collections.abc import Callable
from typing import Any, get_args

import click
import msgspec

from playground.cli.import_flags import add_flag_group
from playground.models.formats.source import ImportOptions
from playground.models.sources import find_models, resolve_arguments
from playground.protocol.errors import BadRequest
from playground.protocol.options import Compute, Precision
from playground.protocol.parsing import parse_model_weight
lazy from playground.sdk.local import Playground

_COMPUTE_FLAGS = [
    click.option(
        "--precision",
        type=click.Choice(get_args(Precision)),
        default="auto",
        show_default=True,
        help="auto is int4 above 1 B parameters, and otherwise int8. float32 is exact and slow.",
    ),
    click.option(
        "--device",
        default="cpu",
        show_default=True,
        help="A torch device, such as cuda, or auto to put each model where it is faster.",
    ),
    click.option(
        "--draft",
        metavar="MODEL",
        help="A small model that proposes tokens for larger ones with its vocabulary.",
    ),
]


def add_compute_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add the flags to `function`, which receives them as `compute`."""
    return add_flag_group(function, _COMPUTE_FLAGS, "compute", Compute)


class Members(msgspec.Struct):
    """The models that -m and --base name, and how to load them."""

    model_arguments: tuple[str, ...]
    base: str | None
    compute: Compute
    import_options: ImportOptions

    def load_models(self, load_all: bool = False) -> tuple[Playground, dict[str, Any]]:
        """Load the named models, or else the first model or all. Also return their options."""
        base, compute = self.base, self.compute
        weighted = [(1.0, base)] if base else []
        weighted += map(parse_model_weight, self.model_arguments)
        sources = [source for _, source in weighted]
        directories = find_models(sources, self.import_options)
        if not weighted:
            selected = directories if load_all else directories[:1]
            playground = Playground(selected, compute, skip_broken=True)
            return playground, {"models": [(1, playground.registry.default_model.name)]}
        resolved = zip(weighted, resolve_arguments(sources), strict=True)
        models = [(weight, name) for (weight, _), names in resolved for name in names]
        if base and len(resolve_arguments([base])[0]) > 1:
            raise BadRequest.for_option("base", f"{base} holds several models. Name one of them.")
        fields = {"base": models[0][1], "models": models[1:]} if base else {"models": models}
        return Playground(directories, compute), fields


def read_text(data: bytes, source: str) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise BadRequest(f"{source} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise BadRequest(f"{source} is binary, or is UTF-16. Save it as UTF-8 text.")
    return text
