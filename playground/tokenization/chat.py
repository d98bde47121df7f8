"""Renders a conversation as a prompt, through a chat template."""

import functools
import json
import re
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from playground.protocol.errors import BadRequest
from playground.runtime.threads import start_native_process
from playground.tokenization.reply_parser import THINK_END, THINK_START, Thinking
from playground.tokenization.tool_calls import HERMES, LLAMA, CallFormat, ToolCall, ToolPrompt

TEMPLATE_SECONDS = 3
_ESCAPE = "\ufdd1"  # A noncharacter that stops the following text from matching a control token.
_ASCII_ESCAPE = r"\ufdd1"  # `_ESCAPE` after a template has applied `repr` or ASCII JSON encoding.
_CUT = 2 * _ESCAPE  # Marks the end of a message that is continued. No escaped text contains it.
_PROBE_RESULT = "probe_result_7f3a"
_PROBE_TOOL = {"name": "probe_tool_7f3a", "description": "", "parameters": {"properties": {}}}


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    role: str
    content: str
    name: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def size(self) -> int:
        """The character count of the content and the calls."""
        return len(self.content) + sum(len(c.name) + len(c.arguments) for c in self.tool_calls)


class RenderOptions(NamedTuple):
    variables: Mapping[str, Any] = {}  # A request's template variables, such as enable_thinking.
    tools: ToolPrompt = ToolPrompt()
    continues: bool = False  # Whether the prompt ends inside the last message.


class ChatTemplate(msgspec.Struct, frozen=True):
    source: str
    variables: dict[str, Any]  # Such as bos_token.

    def render(
        self,
        messages: Sequence[Message],
        control_tokens: Collection[str],
        max_length: int,
        options: RenderOptions = RenderOptions(),  # noqa: B008 (it is immutable)
    ) -> list[str]:
        """Return the prompt as texts alternating with names from `control_tokens`."""
        names, starts_pattern = _compile_patterns(frozenset(control_tokens))
        escape = functools.partial(_escape_strings, starts_pattern)
        tools = options.tools._replace(definitions=escape(options.tools.definitions))
        turns = tools.rewrite_messages(escape(msgspec.to_builtins(messages)))
        variables = {"documents": None, "add_generation_prompt": True, **self.variables}
        variables |= escape(options.variables)
        variables |= {"messages": turns, "tools": (tools.is_native and tools.definitions) or None}
        if options.continues:
            turns[-1]["content"] += _CUT
        text = _worker.render(self.source, variables, max_length).replace(_ASCII_ESCAPE, _ESCAPE)
        if options.continues:
            if _CUT not in text:
                raise BadRequest.for_option("messages", "the chat template omits the last one.")
            text = text.rpartition(_CUT)[0]
        elif not variables.get("enable_thinking", True) and _starts_thinking(text):
            text = f"{text.rstrip()}\n\n{THINK_END}\n\n"  # The template has no such switch.
        for name in (tool["function"]["name"] for tool in tools.definitions):
            if name not in text:
                raise BadRequest.for_option("tools", f"the chat template omits {name}.")
        return [part.replace(_ESCAPE, "") for part in names.split(text)]

    def detect_call_format(
        self, messages: Sequence[Message], max_length: int, options: RenderOptions
    ) -> CallFormat | None:
        """Return the format that the template asks for, if it renders the tools and a result.

        That can depend on the system message and the variables, so it is tested for each chat.
        """
        probe = [message for message in messages[:1] if message.role == "system"]
        probe += [Message("user", "a"), Message("assistant", "b"), Message("tool", _PROBE_RESULT)]
        definitions = [*options.tools.definitions, {"type": "function", "function": _PROBE_TOOL}]
        options = RenderOptions(options.variables, ToolPrompt(definitions, is_native=True))
        with suppress(BadRequest):
            (text,) = self.render(probe, (), max_length, options)
            if _PROBE_RESULT in text:
                return next((f for f in (HERMES, LLAMA) if f.signature in text), None)
        return None

    def detect_thinking(self, parts: list[str], options: RenderOptions) -> Thinking:
        """Return whether the reply to the prompt `parts` has reasoning."""
        text = "".join(parts[-3:])
        if options.continues or THINK_END not in self.source or text.rstrip().endswith(THINK_END):
            return "none"
        return "started" if _starts_thinking(text) else "optional"


def _starts_thinking(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK_START)


def _escape_strings(starts_pattern: re.Pattern[str], value: Any) -> Any:
    """Return the JSON value `value`, with each control token escaped in its strings and keys."""
    escape = functools.partial(_escape_strings, starts_pattern)
    if isinstance(value, str):
        text = value.replace(_ESCAPE, "").replace(_ASCII_ESCAPE, f"\\{_ESCAPE}ufdd1")
        return starts_pattern.sub(_ESCAPE, text)
    if isinstance(value, Mapping):
        return {escape(key): escape(item) for key, item in value.items()}
    return list(map(escape, value)) if isinstance(value, list | tuple) else value


@functools.lru_cache(16)
def _compile_patterns(control_tokens: frozenset[str]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return patterns for an unescaped control token, and for each offset where one may start.

    That includes the end of a message, since the next message could complete the name.
    """
    names = "|".join(map(re.escape, sorted(control_tokens, key=len, reverse=True))) or "(?!)"
    starts = {rf"{re.escape(name[0])}(?:{re.escape(name[1:2])}|\s*\Z)" for name in control_tokens}
    return re.compile(f"(?<!{_ESCAPE})({names})"), re.compile(f"(?={'|'.join(starts) or '(?!)'})")


class _Worker:
    """The processes that render templates: one for each thread that is waiting for a result."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []

    def render(self, *request: Any) -> str:
        process = self._pop_idle_process() or self._start_process()
        assert process.stdin
        assert process.stdout
        line = b""
        with suppress(OSError):
            process.stdin.write(msgspec.json.encode(request) + b"\n")
            process.stdin.flush()
            line = process.stdout.readline()
        if not line:
            process.communicate()
            raise BadRequest(f"The model's chat template took over {TEMPLATE_SECONDS} seconds.")
        self._idle.append(process)  # Pool the process only after its reply has been read.
        reply: dict[str, str] = json.loads(line)
        if "error" in reply:
            raise BadRequest.for_option("messages", f"the chat template failed: {reply['error']}")
        return reply["text"]

    def _pop_idle_process(self) -> subprocess.Popen[bytes] | None:
        with suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:
                pass
            return process
        return None

    def _start_process(self) -> subprocess.Popen[bytes]:
        program = Path(__file__).with_name("template_worker.py")
        return start_native_process([sys.executable, "-P", program, str(TEMPLATE_SECONDS)])


_worker = _Worker()
