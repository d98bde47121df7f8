"""Generates a chat's reply, which may have reasoning and tool calls besides its content."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from playground.engine.ensemble import Ensemble
from playground.models.registry import ModelRegistry
from playground.protocol.errors import BadRequest
from playground.protocol.limits import Limits
from playground.protocol.options import GenerateOptions
from playground.sampling.grammar import Grammar, compile_grammar
from playground.sampling.reply_grammar import compile_reply_grammar
from playground.tasks.chat_context import ChatContext, Executor
from playground.tasks.generate import Generate
from playground.tasks.generation_loop import Settings
from playground.tokenization.reply_parser import ReplySyntax
from playground.tokenization.tokenizer import Tokenizer

_ANNOTATIONS = {"type", "title", "description", "$schema"}
# The maximum length of all the tools' grammars, as a multiple of the limit `schema`. Without it,
# small schemas whose `allOf` expands exponentially would take gigabytes.
_MAX_EXPANSION_FACTOR = 20


class Chat(Generate):
    def __init__(
        self,
        registry: ModelRegistry,
        options: GenerateOptions,
        context: ChatContext,
        syntax: ReplySyntax,
        arguments: Mapping[str, Grammar],
    ) -> None:
        """`arguments` has the grammar of each of `syntax.tool_names`."""
        self.syntax, self._arguments = syntax, arguments
        if not options.is_constrained:
            options = replace(options, stop=options.stops + context.turn_stops)
        # The stop strings that the caller's `ReplyParser` must apply, in place of the engine.
        self.content_stops = [] if syntax.is_plain else options.stops
        super().__init__(registry, options, context)

    def _create_settings(self, options: GenerateOptions, ensemble: Ensemble) -> Settings:
        settings = super()._create_settings(options, ensemble)
        if self.syntax.is_plain:
            return settings
        grammar = settings.grammar
        if grammar or self._arguments:
            grammar = compile_reply_grammar(
                ensemble.tokenizer, self.syntax, grammar, self._arguments
            )
        return settings._replace(options=replace(options, stop=None), grammar=grammar)


def compile_tools(
    tokenizer: Tokenizer,
    schemas: Mapping[str, dict[str, Any] | None],
    limits: Limits,
    execute: Executor,
) -> dict[str, Grammar]:
    """Return the grammar of each function's arguments. `schemas` is keyed by function name."""
    grammars: dict[str, Grammar] = {}
    for name, schema in schemas.items():
        grammars[name] = execute(partial(_compile_arguments, tokenizer, name, schema))
        if sum(len(g.rule) for g in grammars.values()) > _MAX_EXPANSION_FACTOR * limits.schema:
            raise BadRequest.for_option("tools", "their subschemas have too many combinations.")
    return grammars


def _compile_arguments(tokenizer: Tokenizer, name: str, schema: dict[str, Any] | None) -> Grammar:
    """Compile `schema`, the parameters of the function `name`."""
    schema = {"type": "object"} | (schema or {})
    if schema["type"] != "object":
        raise BadRequest.for_option("tools", f"the parameters of {name} must have type object.")
    if not any(schema[key] for key in schema.keys() - _ANNOTATIONS):
        schema["additionalProperties"] = False  # The function has no parameters.
    try:
        return compile_grammar(tokenizer, "json_schema", json.dumps(schema, ensure_ascii=False))
    except BadRequest as error:
        reason = str(error).partition(": ")[2]
        raise BadRequest.for_option("tools", f"in the parameters of {name}: {reason}") from None
