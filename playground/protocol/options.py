"""The options of every request: one schema, with each option's metadata, for all interfaces."""

import functools
from enum import Flag, auto
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, inspect

from playground.protocol.errors import BadRequest

MAX_SEED = 2**63 - 1
SENTENCE_TOKENS = 100  # The maximum token count that `finish_sentence` adds.
_MAX_BIAS_KEYS = 300_000  # Exceeds the largest vocabulary size.
DEFAULT_BASE = "general"
Precision = Literal["auto", "int4", "int8", "float32"]
Weight = Annotated[float, Meta(ge=-1e6, le=1e6)]
ModelWeights = list[tuple[Weight, str]]
Probability = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Seed = Annotated[int, Meta(ge=-MAX_SEED, le=MAX_SEED)]
Identifier = Annotated[str, Meta(max_length=256)] | Seed


class Trait(Flag):
    """An option's metadata. The last three are derived from its type."""

    NONE = 0
    STEERABLE = auto()  # `steer` may change the option during a generation.
    COSTLY = auto()  # Preparing the option builds tables, even for a short value.
    RESTRICTING = auto()  # The option cannot be combined with a regex or JSON schema.
    REQUEST_WIDE = auto()  # A template's slot cannot override the option.
    TRANSIENT = auto()  # A session does not persist the option.
    NUMERIC = auto()
    STRING = auto()
    STRUCTURED = auto()  # A list or map, which a query string, form or flag gives as JSON.


def _option(description: str, traits: Trait = Trait.NONE) -> Meta:
    return Meta(description=description, extra={"traits": traits})


Recall = Annotated[
    float,
    Meta(ge=0, le=2),
    _option(
        "How far to draw on the text so far, for its names and words. 1 predicts best.",
        Trait.STEERABLE,
    ),
]
Notes = Annotated[
    str | None, _option("Text that is always read ahead of the prompt, such as a story's facts.")
]
Ban = Annotated[
    Annotated[list[str], Meta(max_length=1000)] | str | None,
    _option("Whole words or phrases that are never written.", Trait.STEERABLE | Trait.COSTLY),
]
SeedOption = Annotated[
    Seed | None,
    _option("The same seed and options give the same text. By default, a random one."),
]
Timeout = Annotated[
    Positive | None,
    _option("Seconds. What was written by then is returned.", Trait.REQUEST_WIDE),
]


class Compute(msgspec.Struct, frozen=True):
    """The compute settings of loaded models."""

    precision: Precision = "auto"
    device: str = "cpu"  # Any other device runs through torch.
    draft: str | None = None  # A small model that proposes tokens for larger ones.

    def __post_init__(self) -> None:
        if self.precision not in get_args(Precision):
            raise BadRequest.for_option("precision", f"it is {' or '.join(get_args(Precision))}.")


class Request(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    id: Annotated[
        Identifier | None,
        _option("Echoed in every reply to this request.", Trait.REQUEST_WIDE | Trait.TRANSIENT),
    ] = None


class Blending(Request, frozen=True, kw_only=True):
    models: Annotated[
        ModelWeights | None,
        _option("[[weight, name], ...]. By default, the first model.", Trait.STEERABLE),
    ] = None
    blend: Annotated[
        Literal["mixture", "product"],
        _option(
            "Average the models' probabilities, or multiply them, each raised to its weight.",
            Trait.STEERABLE,
        ),
    ] = "mixture"
    alternatives: Annotated[
        Count, _option("How many of the likeliest tokens to report at each position.")
    ] = 0
    recall: Recall = 0
    notes: Notes = None
    base: Annotated[
        str | None,
        _option(
            "The model that supplies the sense. Each of the models is then a voice on top of it, "
            "with a strength from -1 to 2.",
            Trait.STEERABLE | Trait.COSTLY,
        ),
    ] = None
    direction: Annotated[
        str | None,
        _option(
            "What should happen next, in plain words. It needs a model with a chat template.",
            Trait.STEERABLE | Trait.COSTLY,
        ),
    ] = None
    direction_strength: Annotated[
        float,
        Meta(ge=0, le=2),
        _option("How strongly the direction applies, from 0 to 2.", Trait.STEERABLE),
    ] = 1


class Sampling(Blending, frozen=True, kw_only=True):
    n: Annotated[Count, _option("Maximum tokens to write. 0 means the server's limit.")] = 100
    temp: Annotated[
        float,
        Meta(ge=0, le=1e6),
        _option("Higher is more random. 0 takes the likeliest token.", Trait.STEERABLE),
    ] = 0.7
    repetition_penalty: Annotated[
        float,
        Meta(ge=0, lt=1),
        _option("How strongly to avoid recent tokens, from 0 to below 1.", Trait.STEERABLE),
    ] = 0.7
    presence_penalty: Annotated[
        Penalty, _option("Subtracted from the log-probability of each token that has been written.")
    ] = 0
    frequency_penalty: Annotated[
        Penalty, _option("The same, once for each time that it has been written.")
    ] = 0
    top_k: Annotated[
        Count | None, _option("Keep only this many of the likeliest tokens.", Trait.STEERABLE)
    ] = None
    top_p: Annotated[
        Probability | None,
        _option("Keep the likeliest tokens that make up this probability.", Trait.STEERABLE),
    ] = None
    min_p: Annotated[
        Probability | None,
        _option("Drop tokens less likely than this fraction of the likeliest.", Trait.STEERABLE),
    ] = None
    bias: Annotated[
        Annotated[dict[str, Weight], Meta(max_length=_MAX_BIAS_KEYS)] | None,
        _option(
            "{piece, word or phrase: number to add to its log-probability}",
            Trait.STEERABLE | Trait.COSTLY,
        ),
    ] = None
    ban: Ban = None
    allow: Annotated[
        str | None,
        _option(
            "A regular expression that must be found in every piece written.",
            Trait.STEERABLE | Trait.COSTLY | Trait.RESTRICTING,
        ),
    ] = None
    regex: Annotated[
        str | None,
        _option(
            "A regular expression that the whole text matches.", Trait.COSTLY | Trait.RESTRICTING
        ),
    ] = None
    json_schema: Annotated[
        dict[str, Any] | None,
        _option("The text is JSON that follows this schema.", Trait.COSTLY | Trait.RESTRICTING),
    ] = None
    end: Annotated[str | None, _option("A piece that ends the text, and is not sent.")] = None
    stop: Annotated[
        list[str] | str | None,
        _option("Strings that end the text, and are not sent.", Trait.RESTRICTING),
    ] = None
    seed: SeedOption = None
    timeout: Timeout = None
    rate: Annotated[
        Positive | None, _option("Maximum tokens a second, for each sample.", Trait.STEERABLE)
    ] = None
    prompt_window: Annotated[
        Annotated[int, Meta(ge=16)] | None,
        _option("Maximum tokens of the prompt's end that the models read. Recall covers it all."),
    ] = None
    heal: Annotated[
        bool, _option("The prompt may stop in the middle of a word.", Trait.TRANSIENT)
    ] = False
    finish_sentence: Annotated[
        bool,
        _option(
            f"After n tokens, go on to the sentence's end, for at most {SENTENCE_TOKENS} more.",
            Trait.RESTRICTING,
        ),
    ] = False

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def is_constrained(self) -> bool:
        return bool(self.regex) or self.json_schema is not None

    @property
    def banned(self) -> list[str]:
        return [self.ban] if self.ban and isinstance(self.ban, str) else list(self.ban or ())


class GenerateOptions(Sampling, frozen=True, kw_only=True):
    prompt: Annotated[str, _option("Text to continue. An empty one starts a new text.")] = ""
    samples: Annotated[int, Meta(ge=1), _option("How many continuations to write.")] = 1
    suffix: Annotated[
        str | None, _option("The text after the cursor, which the continuation leads into.")
    ] = None
    rank: Annotated[bool, _option("Drop the broken samples, and put the best first.")] = False


class PrefillOptions(GenerateOptions, frozen=True, kw_only=True):
    max_tokens: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        _option("With a base: the most tokens of the prompt to read in this request."),
    ] = None


class ScoreOptions(Blending, frozen=True, kw_only=True):
    text: Annotated[str, _option("The text to score.")]


class FitOptions(Request, frozen=True, kw_only=True):
    text: Annotated[str, _option("The text to explain.")]
    models: Annotated[
        Annotated[list[str], Meta(min_length=1)] | None,
        _option("Names. By default, all that share the first model's vocabulary."),
    ] = None
    recall: Recall = 0
    notes: Notes = None


class InfillOptions(Sampling, frozen=True, kw_only=True):
    prefix: Annotated[str, _option("The text before the gap.")] = ""
    suffix: Annotated[str, _option("The text after it.")] = ""
    samples: Annotated[int, Meta(ge=1), _option("How many candidates to write.")] = 8
    n: Annotated[Count, _option("Maximum tokens in a candidate.")] = 20
    mode: Annotated[
        Literal["psm", "spm"] | None,
        _option(
            "For a model that fills in the middle: whether the prefix or the suffix comes first."
        ),
    ] = None


class LargerVoicesOptions(Request, frozen=True, kw_only=True):
    base: Annotated[
        str | None, _option("One of the listed bases. By default, the larger voices alone.")
    ] = None


class RewriteOptions(Request, frozen=True, kw_only=True):
    text: Annotated[str, _option("The words, sentences or paragraph to rewrite.", Trait.COSTLY)]
    prefix: Annotated[str, _option("The text before it.")] = ""
    suffix: Annotated[str, _option("The text after it.")] = ""
    direction: Annotated[str | None, _option("How to rewrite it, such as: shorter.")] = None
    base: Annotated[
        str | None, _option("A model with a chat template. By default, the first of the models.")
    ] = None
    models: Annotated[ModelWeights | None, _option("[[strength, voice], ...]")] = None
    samples: Annotated[int, Meta(ge=1), _option("The most candidates to return.")] = 4
    temp: Annotated[float, Meta(ge=0, le=1e6), _option("Higher is more random.")] = 0.5
    ban: Ban = None
    seed: SeedOption = None
    timeout: Timeout = None


class FillOptions(Sampling, frozen=True, kw_only=True):
    template: Annotated[str, _option("Text with ${name} slots.", Trait.COSTLY)]
    slots: Annotated[
        dict[str, dict[str, Any] | list[str]],
        _option("{name: options of its own, or a list of choices}"),
    ] = msgspec.field(default_factory=dict)


class SlotOptions(Sampling, frozen=True, kw_only=True):
    choices: Annotated[list[Annotated[str, Meta(min_length=1)]], Meta(min_length=1)] | None = None


class Question(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    question: str
    context: str


class AnswerOptions(Request, frozen=True, kw_only=True):
    input: Annotated[list[Question], Meta(min_length=1)]
    model_name: Annotated[str | None, _option("By default, the first model.")] = None
    request_id: Annotated[Identifier | None, _option("Echoed in the reply.")] = None


class TokenizeOptions(Request, frozen=True, kw_only=True):
    text: str
    model: Annotated[str | None, _option("By default, the first model.")] = None


class DetokenizeOptions(Request, frozen=True, kw_only=True):
    ids: list[Count]
    model: Annotated[str | None, _option("By default, the first model.")] = None


class SentencesOptions(Request, frozen=True, kw_only=True):
    texts: Annotated[list[Annotated[str, Meta(max_length=2000)]], Meta(max_length=32)]


class Sample(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    text: Annotated[str, Meta(max_length=10_000)]
    logprob: Annotated[float, Meta(ge=-1e9, le=1e9), _option("The sum over its tokens.")]
    token_count: Annotated[int, Meta(ge=0, le=10**9)]


class RankOptions(Request, frozen=True, kw_only=True):
    prompt: Annotated[str, _option("The text that the candidates continue.")] = ""
    candidates: Annotated[list[Sample], Meta(min_length=1, max_length=32)]


class StepOptions(Request, frozen=True, kw_only=True):
    text: str | None = None
    token_id: Count | None = None
    alternatives: Count | None = None


class VoiceOptions(Request, frozen=True, kw_only=True):
    name: Annotated[str, _option("The new voice's name, which no model may have yet.")]
    text: Annotated[str, _option("What it is made from: at least 2,000 characters.")]
    base: Annotated[str, _option("The name of the model that it is put on.")] = DEFAULT_BASE
    description: Annotated[str, Meta(max_length=1000)] = ""


class ExportOptions(Request, frozen=True, kw_only=True):
    text: Annotated[str, _option("The manuscript, as Markdown.")]


class DeleteVoiceOptions(Request, frozen=True, kw_only=True):
    name: str


@functools.cache
def get_option_traits(schema: type[Request]) -> dict[str, Trait]:
    """Return the traits of each of `schema`'s options, by name."""
    info = inspect.type_info(schema)
    assert isinstance(info, inspect.StructType)
    return {field.name: _get_type_traits(field.type) for field in info.fields}


def _get_type_traits(info: inspect.Type) -> Trait:
    match info:
        case inspect.Metadata(type=inner, extra=extra):
            return _get_type_traits(inner) | Trait((extra or {}).get("traits", 0))
        case inspect.UnionType(types=members):
            return functools.reduce(Trait.__or__, map(_get_type_traits, members))
        case inspect.IntType() | inspect.FloatType():
            return Trait.NUMERIC
        case inspect.StrType():
            return Trait.STRING
        case inspect.ListType() | inspect.DictType():
            return Trait.STRUCTURED
    return Trait.NONE


@functools.cache
def get_option_names(traits: Trait, schema: type[Request] = Sampling) -> tuple[str, ...]:
    """Return the names of `schema`'s options that have all of `traits`."""
    return tuple(name for name, held in get_option_traits(schema).items() if traits in held)
