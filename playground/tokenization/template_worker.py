"""A program that renders chat templates: a line of JSON in, and a line of JSON out.

A template is untrusted code. Jinja's sandbox blocks system access, but limits neither time nor
memory. So templates run in this subprocess, which exits on a timeout.
"""

import faulthandler
import functools
import json
import sys
import time
from contextlib import suppress
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MAX_MEMORY_BYTES = 1 << 30


class _Generation(Extension):
    """{% generation %} marks the training targets, and renders its body unchanged."""

    tags = {"generation"}  # noqa: RUF012 (as Jinja declares it)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_template_error(message: str) -> NoReturn:
    raise TemplateError(message)


@functools.lru_cache(16)
def _compile_template(source: str) -> Template:
    """Compile `source` with the settings and functions that transformers provides."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals |= {"raise_exception": _raise_template_error, "strftime_now": time.strftime}
    return environment.from_string(source)


def _render_template(source: str, variables: dict[str, Any], max_length: int) -> str:
    if "fixed_time" in variables:
        now = time.gmtime(variables["fixed_time"])
        variables["strftime_now"] = lambda pattern: time.strftime(pattern, now)
    parts, length = [], 0
    for part in _compile_template(source).generate(variables):
        if (length := length + len(part)) > max_length:
            _raise_template_error(f"it wrote more than {max_length:,} characters")
        parts.append(part)
    return "".join(parts)


def main(timeout_seconds: float) -> None:
    with suppress(ImportError, ValueError, OSError):  # Windows and macOS have no such limit.
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    for line in sys.stdin.buffer:
        faulthandler.dump_traceback_later(timeout_seconds, exit=True)  # Works without the GIL.
        try:
            reply = {"text": _render_template(*json.loads(line))}
        except Exception as error:
            reply = {"error": str(error)[:200] or type(error).__name__}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
