"""OpenAI's chat protocol."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import msgspec
from flask import Blueprint, Response, g

from playground.models.registry import PinnedRegistry
from playground.protocol.options import Blending, GenerateOptions
from playground.protocol.parsing import parse_options
from playground.protocol.replies import Token
from playground.server.http.handler import HttpJob, read_request_fields
from playground.server.http.openai_chat_options import ChatRequest, NamedToolChoice
from playground.server.http.openai_replies import Choices, Json, Part
from playground.server.service import get_service
from playground.tasks.chat import Chat, compile_tools
from playground.tasks.chat_context import build_chat_context
from playground.tasks.ensembles import create_ensemble
from playground.tokenization.reply_parser import Field, ReplyParser, ReplySyntax

chat = Blueprint("chat", __name__, url_prefix="/v1")


@chat.post("/chat/completions")
def create_chat_completion() -> Response:
    fields, service = read_request_fields(), get_service()
    prepare = partial(service.prepare, g.context, fields)
    parsed = prepare(lambda: ChatRequest.from_fields(fields))
    registry = PinnedRegistry(service.playground.registry)
    limits, (functions, requires_call) = registry.limits, parsed.select_tools()
    limits.check("messages", len(parsed.messages))
    messages, rendering = prepare(lambda: (parsed.get_messages(), parsed.get_render_options()))
    limits.check("prompt", sum(message.size for message in messages), param="messages")
    limits.check("prompt", len(msgspec.json.encode(parsed.tools)), param="tools")
    variables = msgspec.json.encode(parsed.chat_template_kwargs)
    limits.check("prompt", len(variables) - len("{}"), param="chat_template_kwargs")
    schemas = {function.name: function.parameters for function in functions}
    limits.check("schema", sum(map(len, map(msgspec.json.encode, schemas.values()))), param="tools")
    limits.check("records", parsed.n * parsed.length * (1 + parsed.alternatives))

    blending = parsed.get_blending_fields(registry)
    ensemble = prepare(lambda: create_ensemble(registry, parse_options(Blending, blending), True))
    options = prepare(
        lambda: parse_options(GenerateOptions, blending | parsed.get_sampling_fields(ensemble))
    )
    arguments = compile_tools(ensemble.tokenizer, schemas, limits, prepare)
    context = build_chat_context(ensemble, messages, rendering, options, limits, prepare)
    is_named = isinstance(parsed.tool_choice, NamedToolChoice)
    syntax = ReplySyntax(
        context.thinking,
        list(arguments),
        context.call_format,
        "none" if requires_call else "constrained" if options.is_constrained else "free",
        context.allows_parallel_calls and parsed.parallel_tool_calls and not is_named,
    )
    task = prepare(lambda: Chat(registry, options, context, syntax, arguments))
    return _ChatChoices(parsed, task).make_response()


class _ChatChoices(Choices):
    id_prefix, object_type = "chatcmpl", "chat.completion"
    chunk_object_type = "chat.completion.chunk"

    def __init__(self, parsed: ChatRequest, task: Chat) -> None:
        super().__init__(parsed, len(task.context.ids))
        self._logprobs, self._has_tools = parsed.logprobs, bool(task.syntax.tool_names)
        self._job = HttpJob(task, True, buffers_reply=not parsed.stream)
        self._parsers = [ReplyParser(task.syntax, task.content_stops) for _ in range(parsed.n)]
        self._started_indexes: set[int] = set()
        self._running_indexes = set(range(parsed.n))

    def iter_parts(self) -> Iterator[Iterable[Part]]:
        indexes = range(self.parsed.n)
        if len(indexes) > 1:  # The openai package's stream helper needs choices to start in order.
            yield [(index, [], None) for index in indexes]
        yield from map(self._parse_parts, self.iter_generated_parts(self._job, indexes))

    def _parse_parts(self, parts: list[Part]) -> Iterator[Part]:
        """Feed each part to its parser, from which `format_choice` takes the text."""
        for index, tokens, finish in parts:
            if index not in self._running_indexes:  # Its parser has matched a stop string.
                self.completion_tokens -= sum(token.logprob is not None for token in tokens)
                continue
            parser = self._parsers[index]
            parser.feed_text("".join(token.token for token in tokens))
            if finish:
                parser.close(is_complete=finish == "stop")
            if parser.has_stopped:
                finish = "stop"
                self._running_indexes.remove(index)
                if not self._running_indexes:
                    self._job.cancel()
            yield index, tokens, "tool_calls" if finish == "stop" and parser.call_count else finish

    def format_choice(self, index: int, tokens: list[Token], finish: str | None) -> Json:
        parser = self._parsers[index]
        message = _format_message(parser.take_deltas(), parser.call_count, self.parsed.stream)
        if self._has_tools and not message["content"] and (parser.call_count or not finish):
            message["content"] = None
        if index not in self._started_indexes:
            self._started_indexes.add(index)
            message["role"] = "assistant"
        entries = (
            _format_logprob(token)
            | {"top_logprobs": list(map(_format_logprob, token.alternatives or ()))}
            for token in tokens
            if token.logprob is not None
        )
        return {
            "index": index,
            "delta" if self.parsed.stream else "message": message,
            "logprobs": {"content": list(entries)} if self._logprobs else None,
            "finish_reason": finish,
        }


def _format_message(deltas: Sequence[tuple[Field, str]], call_count: int, is_chunk: bool) -> Json:
    """`call_count` is the number of calls that have started, including those in `deltas`."""
    message: Json = {"content": "".join(text for field, text in deltas if field == "content")}
    if reasoning := "".join(text for field, text in deltas if field == "reasoning"):
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}  # Clients differ.
    calls: dict[int, Json] = {}
    index = call_count - sum(field == "name" for field, _ in deltas) - 1
    for field, text in deltas:
        if field == "name":
            index, function = index + 1, {"name": text, "arguments": ""}
            call_id = f"call_{secrets.token_hex(12)}"
            calls[index] = {"id": call_id, "type": "function", "function": function}
        elif field == "arguments":
            calls.setdefault(index, {"function": {"arguments": ""}})["function"][field] += text
    if calls:
        message["tool_calls"] = [{"index": i} | c if is_chunk else c for i, c in calls.items()]
    return message


def _format_logprob(token: Token) -> Json:
    return {"token": token.token, "logprob": token.logprob, "bytes": list(token.token.encode())}
