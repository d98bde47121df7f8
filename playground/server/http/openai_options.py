"""OpenAI's request schemas, and their mapping to Playground's options."""

from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct

from playground.engine.ensemble import Ensemble
from playground.models.registry import ModelRegistry
from playground.protocol.errors import BadRequest
from playground.protocol.options import Count, Penalty, Probability, Recall, Request, Seed, Weight
from playground.protocol.parsing import parse_model_weights, parse_options

# Options of OpenAI's billing, caching and latency, and hints that a model need not follow.
_IGNORED_OPTIONS = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "verbosity",
}
# Unsupported options that front ends send by default, with the values that have no effect.
_NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (False, True),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "store": (False,),
    "typical_p": (1,),
    "tfs": (1,),
    "top_a": (0,),
    "mirostat_mode": (0,),
    "repetition_penalty_range": (256,),
    "penalize_nl": (False,),
    "ban_eos_token": (False,),
    "ignore_eos": (False,),
}


class StreamOptions(Struct, frozen=True, forbid_unknown_fields=True):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # Ignored: chunks are never padded.


class NamedSchema(Struct, frozen=True):
    """Its name, description and strictness are ignored: the schema is always followed."""

    schema: dict[str, Any] = {}


class ResponseFormat(Struct, frozen=True, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def get_schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise BadRequest.for_option("response_format", "json_schema goes with that type alone.")
        if self.json_schema:
            return self.json_schema.schema
        return {"type": "object"} if self.type == "json_object" else None


class OpenAIRequest(Request, frozen=True, kw_only=True):
    model: Annotated[str, Meta(description="A name, or a blend such as a:0.3,b:0.7.")] = ""
    max_tokens: Count = 16
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1
    top_p: Probability = 1
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    n: Annotated[int, Meta(ge=1)] = 1
    stop: str | list[str] | None = None
    seed: Seed | None = None
    logit_bias: dict[Count, Weight] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    user: str = ""
    # Extensions that are common among OpenAI-compatible servers.
    top_k: Annotated[int, Meta(ge=-1)] = 0
    min_p: Probability = 0
    repetition_penalty: Annotated[float, Meta(ge=1, le=1e6)] = 1
    do_sample: bool = True
    recall: Recall = 0
    regex: str | None = None
    ban: list[str] | None = None
    base: str | None = None  # `model` then names its voices, or the base itself for none.
    direction: str | None = None
    direction_strength: float = 1

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """Parse `fields`. Null means the default, as in OpenAI's API."""
        values = {name: value for name, value in fields.items() if value is not None}
        values = {name: value for name, value in values.items() if name not in _IGNORED_OPTIONS}
        for name in (values.keys() & _NO_OP_VALUES).difference(cls.__struct_fields__):
            if values.pop(name) not in _NO_OP_VALUES[name]:
                raise BadRequest.for_option(name, f"only {_NO_OP_VALUES[name][0]!r} is supported.")
        return parse_options(cls, values)

    @property
    def alternatives(self) -> int:
        raise NotImplementedError

    @property
    def length(self) -> int:
        return self.max_tokens

    def get_blending_fields(self, registry: ModelRegistry) -> dict[str, Any]:
        models = parse_model_weights(self.model) if self.model else None
        if self.model in registry.models:  # A name may hold a comma or a colon.
            models = [(1.0, self.model)]
        shared = ("alternatives", "recall", "base", "direction", "direction_strength")
        models = None if self.model == self.base else models
        return {"models": models} | {name: getattr(self, name) for name in shared}

    def get_sampling_fields(self, ensemble: Ensemble) -> dict[str, Any]:
        pieces = ensemble.primary_model.tokenizer.pieces
        if self.logit_bias and ensemble.tokenizer.pieces != pieces:
            raise BadRequest.for_option("logit_bias", "these models share no token ids.")
        if max(self.logit_bias or [0]) >= len(pieces):
            raise BadRequest.for_option("logit_bias", f"the last token id is {len(pieces) - 1}.")
        return {
            "n": self.length,
            "samples": self.n,
            "temp": self.temperature if self.do_sample else 0,
            # The request's penalty is a divisor (1 is none), and ours a fraction (0 is none).
            "repetition_penalty": 1 - 1 / self.repetition_penalty,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "ban": self.ban,
            "regex": self.regex,
            "json_schema": self.response_format and self.response_format.get_schema(),
            "top_k": max(self.top_k, 0),
            "top_p": self.top_p,
            "min_p": self.min_p,
            "bias": {pieces[token]: amount for token, amount in (self.logit_bias or {}).items()},
            "stop": self.stop or None,
            "seed": None if self.seed == -1 else self.seed,
        }


class CompletionRequest(OpenAIRequest, frozen=True, kw_only=True):
    prompt: str | Annotated[list[str | Count | list[Count]], Meta(min_length=1)] = ""
    suffix: str = ""
    best_of: int | None = None
    logprobs: Count | None = None
    echo: bool = False

    @property
    def alternatives(self) -> int:
        return self.logprobs or 0

    def get_prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        ids = [item for item in self.prompt if isinstance(item, int)]
        if 0 < len(ids) < len(self.prompt):
            raise BadRequest.for_option("prompt", "it mixes token ids with whole prompts.")
        return [ids] if ids else [item for item in self.prompt if not isinstance(item, int)]
