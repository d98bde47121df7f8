"""The text of tool definitions, calls and results in a chat's prompt and reply."""

import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

type Json = dict[str, Any]


class ToolCall(msgspec.Struct, frozen=True):
    name: str
    arguments: str  # JSON.


class CallFormat(NamedTuple):
    """A call is one line of JSON, between `start_tag` and `end_tag` if they are not empty."""

    start_tag: str
    arguments_key: str
    end_tag: str
    signature: str  # Occurs in the prompt of a chat template that asks for this format.

    def get_trigger(self, name: str) -> str:
        """Return the prefix of `get_header` that distinguishes a call from content."""
        return self.start_tag or f'{{"name": "{name}"'

    def get_header(self, name: str) -> str:
        """Return the text before the arguments."""
        return f'{self.start_tag}\n{{"name": "{name}", "{self.arguments_key}": '.lstrip()

    @property
    def footer(self) -> str:
        return f"}}\n{self.end_tag}".rstrip()

    def format_call(self, name: str, arguments: str) -> str:
        return self.get_header(name) + arguments + self.footer


HERMES = CallFormat("<tool_call>", "arguments", "</tool_call>", "<tool_call>\n{")
LLAMA = CallFormat("", "parameters", "", '{"name": function name, "parameters": ')


class ToolPrompt(NamedTuple):
    """How the tools and the earlier calls of one chat are written into its prompt."""

    definitions: Sequence[Json] = ()  # In OpenAI's schema, which chat templates expect.
    call_format: CallFormat = HERMES
    is_native: bool = False  # Whether the template renders `definitions` and the role "tool".

    def rewrite_messages(self, messages: list[Json]) -> list[Json]:
        """Move into each message's content whatever the template would not render.

        That always includes calls, since some templates that ask for calls omit the earlier ones.
        """
        messages = list(map(self._inline_calls, messages))
        if self.is_native:
            return messages
        rewritten: list[Json] = []
        for is_result, group in itertools.groupby(messages, lambda m: m["role"] == "tool"):
            if is_result:  # One message, since many templates require the roles to alternate.
                results = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in group)
                rewritten.append({"role": "user", "content": "\n".join(results)})
            else:
                rewritten += group
        if not self.definitions:
            return rewritten
        # The definitions go in a user message, since some templates reject a system message.
        index = next((i for i, m in enumerate(rewritten) if m["role"] != "system"), len(rewritten))
        if index == len(rewritten) or rewritten[index]["role"] != "user":
            rewritten.insert(index, {"role": "user", "content": ""})
        rewritten[index]["content"] = self._format_instruction() + rewritten[index]["content"]
        return rewritten

    def _inline_calls(self, message: Json) -> Json:
        message = dict(message)
        calls = [self.call_format.format_call(**call) for call in message.pop("tool_calls", ())]
        return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}

    def _format_instruction(self) -> str:
        lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in self.definitions]
        example = self.call_format.format_call("...", "{...}")
        lines = ["You can call these functions:", *lines, "To call one, write:", example]
        # Without the label, a small model often takes its arguments from the instruction.
        return "\n".join([*lines, "Otherwise, reply in plain text.\n\nRequest: "])
