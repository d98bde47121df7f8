"""The flags of the commands that run one request: its options, and the models to load for it."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args, get_origin

import click
import msgspec

from playground.cli.import_flags import add_flag_group, add_import_flags
from playground.cli.loading import Members, add_compute_flags
from playground.protocol.options import Request, Trait, get_option_names
from playground.protocol.parsing import decode_string_fields

_MEMBER_FLAGS = [
    click.option(
        "-m",
        "--model",
        "model_arguments",
        multiple=True,
        metavar="MODEL[:WEIGHT]",
        help="A model's name, directory or checkpoint. Repeat it to blend. "
        "[default: the first model]",
    ),
    click.option(
        "--base",
        metavar="MODEL",
        help="The model that supplies the sense. Each -m is then a voice, of strength -1 to 2.",
    ),
]


def add_request_flags(schema: type[Request], *excluded: str) -> Callable[..., Any]:
    """Return a decorator that adds a flag for each option of `schema` that is not `excluded`.

    It also adds the flags for loading models, which the command receives as `members`.
    """
    fields = msgspec.structs.fields(schema)
    excluded += ("id", "models", "base")
    flags = [_create_flag(schema, field) for field in fields if field.name not in excluded]

    def add_flags(function: Callable[..., Any]) -> Callable[..., Any]:
        function = add_flag_group(function, [], "members", Members)
        function = add_compute_flags(add_import_flags(function))
        for flag in reversed([*_MEMBER_FLAGS, *flags]):
            flag(function)
        return function

    return add_flags


def decode_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that `flags` set. The schema validates them, as it does a query string."""
    lists = {name: list(value) for name, value in flags.items() if isinstance(value, tuple)}
    given = {name: value for name, value in flags.items() if value is not None}
    return decode_string_fields({name: given[name] for name in given if name not in lists}) | lists


def _create_flag(schema: type[Request], field: msgspec.structs.FieldInfo) -> Any:
    value_type, *_, metadata = get_args(field.type)
    return click.option(
        "--" + field.name.replace("_", "-"),
        *["-n"] * (field.name == "n"),
        help=metadata.description + (f" [default: {field.default}]" if field.default else ""),
        metavar="|".join(get_args(value_type)) if get_origin(value_type) is Literal else "VALUE",
        is_flag=field.default is False,
        multiple=field.name in get_option_names(Trait.STRING | Trait.STRUCTURED, schema),
    )
