"""The `playground serve` command, which runs the HTTP and websocket server."""

import os
import re
from pathlib import Path
from typing import Any

import click
import msgspec
lazy from gevent import monkey

from playground.cli.import_flags import add_import_flags
from playground.cli.loading import add_compute_flags
from playground.models.formats.fastai.conversion import open_classic_model
from playground.models.formats.source import ImportOptions, ModelSource
from playground.models.sources import find_models
from playground.protocol.limits import LIMIT_DESCRIPTIONS, Limits
from playground.protocol.options import Compute
lazy from playground.runtime import threads
lazy from playground.server.access import Access
lazy from playground.server.launcher import Launcher
lazy from playground.server.listener import listen_tcp, listen_unix

# With this sentinel as click's `Context.obj`, `serve_models` returns the WSGI app without
# listening.
APP_ONLY = object()
_KEY_VARIABLE = "PLAYGROUND_API_KEY"


def _parse_amount(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+\.?\d*) *([kmg]?)i?b?", text.lower())):
        raise ValueError("write a number, or bytes such as 500MB or 2GB.")
    return int(float(match[1]) * 1024 ** " kmg".index(match[2] or " "))


def _parse_limit(text: str) -> tuple[str, int]:
    name, _, amount = text.partition("=")
    if name not in LIMIT_DESCRIPTIONS:
        raise ValueError(
            f"write NAME=NUMBER, where NAME is one of: {', '.join(LIMIT_DESCRIPTIONS)}."
        )
    msgspec.convert({name: _parse_amount(amount)}, Limits)
    return name, _parse_amount(amount)


def _check_api_key(api_key: str | None) -> None:
    """Reject an empty `api_key`, which would disable authentication."""
    # click treats an empty environment variable as unset.
    value = os.environ.get(_KEY_VARIABLE) if api_key is None else api_key
    if value is not None and not value.strip():
        raise click.UsageError(
            f"The API key is empty. Give one in --api-key or {_KEY_VARIABLE}, or set neither."
        )


@click.command("serve")
@click.argument("sources", metavar="[MODEL]...", nargs=-1)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), help="[default: the first free one from 8000]"
)
@click.option(
    "--socket", type=click.Path(path_type=Path), help="Listen on a private Unix socket instead."
)
@click.option(
    "--allow-origin", multiple=True, metavar="ORIGIN", help="Admit pages from there, or '*'."
)
@click.option(
    "--allow-host", multiple=True, metavar="NAME", help="Answer to this host name, or '*'."
)
@click.option("--behind-proxy", is_flag=True, help="Trust one proxy's X-Forwarded headers.")
@click.option(
    "--api-key", envvar=_KEY_VARIABLE, show_envvar=True, help="Require this bearer token."
)
@click.option(
    "--limit",
    type=_parse_limit,
    multiple=True,
    metavar="NAME=NUMBER",
    help=f"Change a limit: {', '.join(LIMIT_DESCRIPTIONS)}.",
)
@click.option(
    "--cache-size",
    type=_parse_amount,
    metavar="BYTES",
    help="Memory for the states of texts that were read before. [default: from the models]",
)
@click.option("--transformerxl", is_flag=True, help="For the classic form. The file decides.")
@add_compute_flags
@add_import_flags
def serve_models(
    sources: tuple[str, ...],
    host: str,
    port: int | None,
    socket: Path | None,
    allow_origin: tuple[str, ...],
    allow_host: tuple[str, ...],
    behind_proxy: bool,
    api_key: str | None,
    limit: tuple[tuple[str, int], ...],
    cache_size: int | None,
    transformerxl: bool,
    compute: Compute,
    import_options: ImportOptions,
) -> Any:
    """Serve the page, HTTP and the websocket.

    MODEL is a model's name, a model directory, a directory of them, a fastai .pth or .pkl, a .gguf
    file, hf:OWNER/NAME or hf:OWNER/NAME/FILE.gguf. With none, the bundled models and your own are
    served.

    The classic form is: playground serve PORT VOCAB_PREFIX MODEL_FILE
    """
    _check_api_key(api_key)
    if socket and port is not None:
        raise click.UsageError("Give --socket or --port, not both.")
    is_classic = len(sources) == 3 and sources[0].isdecimal() and not Path(sources[0]).exists()
    if is_classic and port is None:
        port = click.IntRange(0, 65535)(sources[0])

    def find_sources() -> list[ModelSource]:
        if is_classic:
            return [open_classic_model(sources[1], sources[2], transformerxl, import_options)]
        return find_models(sources, import_options, skip_broken=True)

    if not monkey.is_module_patched("socket"):
        monkey.patch_all()  # Must run before the lazy `playground.server` imports resolve.
    threads.restore_native_close()
    access = Access(host, allow_host, allow_origin, behind_proxy, api_key)
    limits = Limits(**dict(limit))
    launcher = Launcher(
        access, find_sources, not sources, import_options, compute, cache_size, limits
    )
    if click.get_current_context().obj is APP_ONLY:
        return launcher.load_app()
    with listen_unix(socket) if socket else listen_tcp(host, port) as (listener, url):
        launcher.run_server(listener, url)
    return None
