"""The shared parts of OpenAI responses: choices, usage, streams and errors."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import msgspec
from flask import Response, g, request

from playground.protocol.errors import PlaygroundError, TooLarge
from playground.protocol.events import Tokens
from playground.protocol.replies import Token
from playground.server.bridge import run_in_thread
from playground.server.http.handler import HttpJob, make_json_response
from playground.server.http.openai_options import OpenAIRequest
from playground.server.service import get_service

type Json = dict[str, Any]
type Part = tuple[int, list[Token], str | None]  # A choice's index, tokens and finish reason.


# Maps Playground's option names to OpenAI's parameter names, where they differ.
_PARAM_NAMES = {
    "bias": "logit_bias",
    "json_schema": "response_format",
    "models": "model",
    "samples": "n",
    "temp": "temperature",
    "text": "prompt",
}


def make_error_body(error: PlaygroundError, path: str) -> Json:
    """Format `error` for the route `path`, with `param` as that route names the option."""
    names = _PARAM_NAMES | {"alternatives": "top_logprobs" if "/chat/" in path else "logprobs"}
    # In a TooLarge error, `n` is Playground's token count. In other errors, it is OpenAI's choice
    # count.
    if isinstance(error, TooLarge):
        names["n"] = "max_tokens"
    error_type = "server_error" if error.status >= 500 else "invalid_request_error"
    param = error.param and names.get(error.param, error.param)
    return {"error": error.to_fields() | {"type": error_type, "param": param}}


def map_finish_reason(finish: str) -> str:
    return "stop" if finish == "stop" else "length"


class Choices(ABC):
    """The response to one request, as a JSON body or as server-sent events."""

    id_prefix, object_type, chunk_object_type = "cmpl", "text_completion", "text_completion"

    def __init__(self, parsed: OpenAIRequest, prompt_tokens: int) -> None:
        self.parsed, self.prompt_tokens, self.completion_tokens = parsed, prompt_tokens, 0
        self._path = request.path
        self._envelope: Json = {
            "id": f"{self.id_prefix}-{g.context.id}",
            "object": self.chunk_object_type if parsed.stream else self.object_type,
            "created": int(time.time()),
            "model": parsed.model or get_service().playground.registry.default_model.name,
        }

    @abstractmethod
    def iter_parts(self) -> Iterator[Iterable[Part]]:
        """Yield groups of parts as they are ready, in order within each choice."""

    @abstractmethod
    def format_choice(self, index: int, tokens: list[Token], finish: str | None) -> Json: ...

    def iter_generated_parts(self, job: HttpJob, indexes: range) -> Iterator[list[Part]]:
        """Yield the parts of `job`, whose samples are the choices with `indexes`."""
        for event in job:
            if isinstance(event, Tokens):
                self.completion_tokens += sum(token.logprob is not None for token in event.tokens)
                yield [(indexes[token.sample or 0], [token], None) for token in event.tokens]
            else:
                self.record_truncation(event.reply.truncated)
                reasons = map(map_finish_reason, event.reply.finishes or [event.reply.finish])
                yield [(index, [], reason) for index, reason in zip(indexes, reasons, strict=True)]

    def record_truncation(self, truncated: bool) -> None:
        if truncated:  # The field `truncated` is an extension to OpenAI's schema.
            self._envelope["truncated"] = True

    def make_response(self) -> Response:
        if self.parsed.stream:
            headers = {"X-Accel-Buffering": "no"}
            return Response(self._iter_events(), mimetype="text/event-stream", headers=headers)
        texts: dict[int, list[Token]] = defaultdict(list)
        finishes = {}
        for index, tokens, finish in chain.from_iterable(self.iter_parts()):
            texts[index] += tokens
            finishes[index] = finish
        choices = run_in_thread(
            lambda: [self.format_choice(i, texts[i], finishes[i]) for i in sorted(texts)]
        )
        return make_json_response(self._envelope | {"choices": choices, "usage": self._get_usage()})

    def _get_usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }

    def _iter_events(self) -> Iterator[bytes]:
        def encode_event(body: Json) -> bytes:
            return b"data: " + msgspec.json.encode(body) + b"\n\n"

        try:
            for group in self.iter_parts():
                choices = (self.format_choice(*part) for part in group)
                yield b"".join(
                    encode_event(self._envelope | {"choices": [choice]}) for choice in choices
                )
        except PlaygroundError as error:
            yield encode_event(make_error_body(error, self._path))
        if self.parsed.stream_options.include_usage:
            yield encode_event(self._envelope | {"choices": [], "usage": self._get_usage()})
        yield b"data: [DONE]\n\n"
