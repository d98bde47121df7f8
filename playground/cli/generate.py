"""playground generate"""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click
import msgspec

from playground.cli.loading import Members, read_text
from playground.cli.request_flags import add_request_flags, decode_flags
from playground.protocol.errors import PlaygroundError
from playground.protocol.events import Finished, Tokens, iterate_tokens
from playground.protocol.options import GenerateOptions
from playground.protocol.parsing import decode_string_fields, parse_model_weights, parse_options
from playground.runtime.console import sanitize_for_terminal
lazy from playground.sdk.local import Playground


@click.command("generate")
@click.argument("prompt", required=False)
@click.option("--lines", is_flag=True, help="Answer each line of standard input at once.")
@add_request_flags(GenerateOptions, "prompt", "end")  # --end is a text rule.
def generate_text(prompt: str | None, lines: bool, members: Members, **flags: Any) -> None:
    """Continue PROMPT, or the text that is piped in.

    With neither, or with --lines, each line is a prompt, and a line such as /temp 0.9 sets an
    option. A terminal shows the prompt too; a pipe gets the continuation alone. With
    --alternatives, the output is a JSON token record on each line.
    """
    if lines and prompt is not None:
        raise click.UsageError("--lines reads its prompts from standard input.")
    fields = decode_flags(flags) | {"end": members.import_options.end}
    parse_options(GenerateOptions, fields)  # Validate before loading the models.
    is_repl = lines or (prompt is None and sys.stdin.isatty())
    playground, model_fields = members.load_models(is_repl)
    fields |= model_fields
    if is_repl:
        _run_repl(playground, fields)
        return
    if prompt is None:
        # The trailing newline that `echo` adds is not part of the prompt.
        prompt = read_text(sys.stdin.buffer.read(), "Standard input").removesuffix("\n")
    _print_generation(playground, fields | {"prompt": prompt})


def _run_repl(playground: Playground, fields: dict[str, Any]) -> None:
    has_failed = False
    for line in _read_terminal_lines() if sys.stdin.isatty() else _read_piped_lines():
        try:
            if re.match("/[^/]", line):
                fields = _apply_setting(playground, fields, *line[1:].strip().partition(" ")[::2])
            else:
                _print_generation(playground, fields | {"prompt": line.removeprefix("/")})
        except PlaygroundError as error:
            click.echo(f"Error: {sanitize_for_terminal(str(error))}", err=True)
            has_failed = True
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            click.echo()  # Cancel this generation, and continue the loop.
    if has_failed and not sys.stdin.isatty():
        sys.exit(1)


def _read_piped_lines() -> Iterator[str]:
    return (read_text(line, "A line").rstrip("\n") for line in sys.stdin.buffer)


def _read_terminal_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives input() history and editing)
    click.echo(
        "Type a prompt. /temp 0.9 sets an option, /help lists them, Ctrl-D leaves.", err=True
    )
    with suppress(EOFError):
        while True:
            try:
                yield input("> ")
            except KeyboardInterrupt:  # As in a shell, it discards the line and keeps the settings.
                click.echo()
    click.echo()


def _apply_setting(
    playground: Playground, fields: dict[str, Any], name: str, value: str
) -> dict[str, Any]:
    """Return `fields` with the option `name` set. An empty `value` restores its default."""
    name, value = name.replace("-", "_"), value.strip()
    if name == "help":
        options = parse_options(GenerateOptions, fields)
        for option, setting in msgspec.structs.asdict(options).items():
            if option not in ("id", "prompt"):
                encoded = json.dumps(setting, ensure_ascii=False)
                click.echo(sanitize_for_terminal(f"/{option} {encoded}"), err=True)
        return fields
    if name == "models" and not value.startswith("["):
        fields = fields | {name: parse_model_weights(value) if value else None}
    elif value or name not in GenerateOptions.__struct_fields__:
        fields = fields | decode_string_fields({name: value})
    else:
        fields = {option: setting for option, setting in fields.items() if option != name}
    playground.create_task("generate", fields)  # Validate now, so that an error changes nothing.
    return fields


def _print_generation(playground: Playground, fields: dict[str, Any]) -> None:
    options, is_terminal = parse_options(GenerateOptions, fields), sys.stdout.isatty()
    events = playground.stream_events("generate", fields, streaming=True)
    if options.alternatives:
        for token in iterate_tokens(events):
            click.echo(msgspec.json.encode(token))
        return

    def print_text(text: str) -> None:
        click.echo(sanitize_for_terminal(text) if is_terminal else text, nl=False, color=True)

    prefix = options.prompt if is_terminal else ""
    # The first sample streams, unless the samples are ranked, and the others are buffered.
    pending_texts = [prefix] * options.samples
    for event in events:
        for token in event.tokens if isinstance(event, Tokens) else []:
            pending_texts[token.sample or 0] += token.token
        if not options.rank:
            print_text(pending_texts[0])
            pending_texts[0] = ""
    assert isinstance(event, Finished)
    order = event.reply.ranking or range(options.samples)
    print_text("\n\n".join(pending_texts[index] for index in order) + "\n")
    if event.reply.truncated:
        click.echo("The text outgrew the model's window, so its start was dropped.", err=True)
    if is_terminal and options.seed is None and options.temp:
        click.secho(f"(seed {event.reply.seed})", dim=True, err=True)
