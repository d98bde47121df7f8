"""The schema of OpenAI's chat request: its messages, tools and template options."""

import itertools
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from playground.protocol.errors import BadRequest
from playground.protocol.options import Count
from playground.server.http.openai_options import OpenAIRequest
from playground.tokenization.chat import Message, RenderOptions
from playground.tokenization.tool_calls import ToolCall, ToolPrompt

DEFAULT_CHAT_MAX_TOKENS = 1024  # Finite, since many models never emit an end token.
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")


class Function(Struct, frozen=True, omit_defaults=True):
    """`strict` is ignored: the schema is always followed."""

    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:/-]+$(?!\n)", max_length=128)]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Struct, frozen=True):
    type: Literal["function"]
    function: Function


class NamedToolChoice(Struct, frozen=True, tag="function"):
    function: Function


class AllowedTools(Struct, frozen=True):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedToolChoice(Struct, frozen=True, tag="allowed_tools"):
    allowed_tools: AllowedTools


class MessageToolCall(Struct, frozen=True):
    function: ToolCall
    id: str | None = None


class TextPart(Struct, frozen=True):
    type: Literal["text"]
    text: str


class ChatMessage(Struct, frozen=True):
    """Other fields are ignored, since clients send a response's message back unchanged."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: Annotated[str, Meta(max_length=128)] | None = None
    tool_calls: list[MessageToolCall] | None = None
    tool_call_id: str | None = None

    def __post_init__(self) -> None:
        if self.role != "assistant" and (self.content is None or self.tool_calls):
            raise ValueError(f"a {self.role} message needs content, and takes no tool_calls")
        if self.role == "tool" and self.tool_call_id is None:
            raise ValueError("a tool message needs a tool_call_id")

    def to_message(self) -> Message:
        parts, calls = self.content or "", [call.function for call in self.tool_calls or ()]
        text = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
        role = "system" if self.role == "developer" else self.role
        return Message(role, text, self.name, tuple(calls))


class ChatRequest(OpenAIRequest, frozen=True, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=1)] = DEFAULT_CHAT_MAX_TOKENS
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tools: Annotated[list[Tool], Meta(max_length=128)] = msgspec.field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice | AllowedToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str = "none"
    # vLLM's extensions.
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @property
    def alternatives(self) -> int:
        return self.top_logprobs if self.logprobs else 0

    @property
    def length(self) -> int:
        return self.max_completion_tokens or self.max_tokens

    def get_messages(self) -> list[Message]:
        """Return the messages, with tool results in the order of their calls.

        A prompt has no call ids, so only that order tells a model which call a result answers.
        """
        messages: list[ChatMessage] = []
        for is_result, group in itertools.groupby(self.messages, lambda m: m.role == "tool"):
            calls = messages[-1].tool_calls if is_result and messages else None
            indexes = {call.id: index for index, call in enumerate(calls or ())}
            messages += sorted(group, key=lambda message: indexes.get(message.tool_call_id, 0))
        return [message.to_message() for message in messages]

    def get_render_options(self) -> RenderOptions:
        for name in self.chat_template_kwargs.keys() & _RESERVED_VARIABLES:
            raise BadRequest.for_option("chat_template_kwargs", f"{name} is a top-level option.")
        if self.continue_final_message and self.add_generation_prompt:
            raise BadRequest.for_option("continue_final_message", "add_generation_prompt is true.")
        if self.continue_final_message and self.messages[-1].tool_calls:
            raise BadRequest.for_option("continue_final_message", "that message has tool_calls.")
        has_effort = self.reasoning_effort not in ("none", "minimal")
        variables = {
            # DeepSeek's templates name this variable `thinking`.
            "enable_thinking": self.chat_template_kwargs.get("thinking", has_effort),
            "add_generation_prompt": self.add_generation_prompt is not False,
        }
        # A model that reads definitions, but may not call, writes its call as content.
        definitions = [] if self.tool_choice == "none" else msgspec.to_builtins(self.tools)
        return RenderOptions(
            variables | self.chat_template_kwargs,
            ToolPrompt(definitions),
            self.continue_final_message,
        )

    def select_tools(self) -> tuple[list[Function], bool]:
        """Return the functions that the reply may call, and whether it must call one."""
        functions = {tool.function.name: tool.function for tool in self.tools}
        if len(functions) < len(self.tools):
            raise BadRequest.for_option("tools", "two functions have the same name.")
        match self.tool_choice:
            case NamedToolChoice(function):
                mode, names = "required", [function.name]
            case AllowedToolChoice(allowed):
                mode, names = allowed.mode, [tool.function.name for tool in allowed.tools]
            case choice:
                mode, names = choice, [] if choice == "none" else list(functions)
        for name in set(names) - functions.keys():
            raise BadRequest.for_option("tool_choice", f"tools has no function {name!r}.")
        if mode == "required" and not names:
            raise BadRequest.for_option("tool_choice", "a call is required, but there is no tool.")
        return [functions[name] for name in dict.fromkeys(names)], mode == "required"
