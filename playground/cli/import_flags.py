"""The flags of every command that loads models."""

import functools
from collections.abc import Callable
from typing import Any, get_args

import click
import msgspec

from playground.architectures.operations import Activation
from playground.architectures.transformer_xl import MAX_MEMORY
from playground.models.formats.source import ImportOptions
from playground.models.formats.transformer_source import DEFAULT_LENGTH

_FLAGS = [
    click.option(
        "--tokenizer",
        metavar="FILE",
        help="A checkpoint's SentencePiece .model, or its prefix. [default: the one near it]",
    ),
    click.option(
        "--vocab",
        metavar="FILE",
        help="fastai's pickled vocabulary, or a .vocab. [default: the one near the checkpoint]",
    ),
    click.option(
        "--language",
        metavar="CODE",
        help="spaCy's language, such as de, for a vocabulary of words. [default: the likeliest]",
    ),
    click.option(
        "--mem-len",
        type=click.IntRange(0, MAX_MEMORY),
        metavar="N",
        help="A Transformer-XL's memory length. For a .pth, 150 is assumed.",
    ),
    click.option(
        "--activation",
        type=click.Choice(get_args(Activation), case_sensitive=False),
        help="A Transformer-XL's activation. For a .pth, relu is assumed.",
    ),
    click.option("--start", metavar="TEXT", help="What came before every training document."),
    click.option("--newline", metavar="PIECE", help="The piece for a line break, such as ▁br."),
    click.option("--end", metavar="PIECE", help="The piece that ends a document."),
    click.option(
        "--max-length",
        type=click.IntRange(16),
        metavar="N",
        help=f"Tokens that a transformers model sees. [default: its own, up to {DEFAULT_LENGTH}]",
    ),
]


def add_import_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add the flags to `function`, which receives them as `import_options`."""
    return add_flag_group(function, _FLAGS, "import_options", ImportOptions)


def add_flag_group(
    function: Callable[..., Any], flags: list[Any], name: str, struct_type: type[msgspec.Struct]
) -> Callable[..., Any]:
    """Add `flags` to `function`, which receives them as one `struct_type` called `name`."""

    @functools.wraps(function)
    def call_with_group(*arguments: Any, **keywords: Any) -> Any:
        keywords[name] = struct_type(
            **{field: keywords.pop(field) for field in struct_type.__struct_fields__}
        )
        return function(*arguments, **keywords)

    for flag in reversed(flags):
        flag(call_with_group)
    return call_with_group
