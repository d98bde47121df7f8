"""The options as Python's keyword arguments."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from playground.protocol.parsing import parse_model_weights

Models = str | Mapping[str, float] | Sequence[tuple[float, str]]


class BlendArguments(TypedDict, total=False):
    models: Models
    blend: Literal["mixture", "product"]
    alternatives: int
    recall: float
    notes: str | None
    base: str | None
    direction: str | None
    direction_strength: float


class Arguments(BlendArguments, total=False):
    """The generation options. docs/options.md says what each means."""

    n: int
    temp: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    top_k: int | None
    top_p: float | None
    min_p: float | None
    bias: Mapping[str, float] | None
    ban: str | Sequence[str] | None
    allow: str | None
    regex: str | None
    json_schema: Mapping[str, Any] | None
    end: str | None
    stop: str | Sequence[str] | None
    seed: int | None
    timeout: float | None
    rate: float | None
    heal: bool
    finish_sentence: bool
    prompt_window: int | None


class SamplesArguments(Arguments, total=False):
    samples: int


class GenerateArguments(SamplesArguments, total=False):
    suffix: str | None
    rank: bool


class RewriteArguments(TypedDict, total=False):
    direction: str | None
    base: str | None
    models: Models
    samples: int
    temp: float
    ban: str | Sequence[str] | None
    seed: int | None
    timeout: float | None


def to_fields(**options: Any) -> dict[str, Any]:
    """Convert keyword arguments to a command's fields."""
    models = options.get("models")
    if isinstance(models, str):
        options["models"] = parse_model_weights(models)
    elif isinstance(models, Mapping):
        options["models"] = [(weight, name) for name, weight in models.items()]
    return {name: to_json_types(value) for name, value in options.items()}


def to_json_types(value: Any) -> Any:
    """Convert `value`, which may hold NumPy's arrays and scalars, to JSON's types."""
    if type(value) in (int, float, str):  # Six times faster than the checks below, for each id.
        return value
    if isinstance(value, Mapping):
        return {key: to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(to_json_types, value))
    return value.tolist() if hasattr(value, "tolist") else value
