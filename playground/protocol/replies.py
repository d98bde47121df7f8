"""The schemas of replies, which are the same through every interface."""

from typing import Any, Literal, Self

from msgspec import Struct

from playground.protocol.limits import Limits


class Token(Struct, omit_defaults=True, gc=False):
    token: str
    token_id: int | None  # None for text that was buffered, or a template's fixed text.
    logprob: float | None
    recalled: float | None = None  # The fraction of its probability that recall added, if any.
    members: dict[str, float | None] | None = None
    alternatives: list[Token] | None = None
    sample: int | None = None
    slot: str | None = None
    start: int | None = None
    end: int | None = None
    direction: float | None = None  # The fraction of the direction's strength that remains.


class Generated(Struct, omit_defaults=True):
    prompt: str
    prediction: str  # The first sample, stripped of outer white space.
    text: str  # The first sample unstripped, to append to the prompt.
    finish: str
    seed: int
    generated: int
    predictions: list[str] | None = None
    finishes: list[str] | None = None
    tokens: list[Token] | None = None
    truncated: bool = False  # The text exceeded a model's window, so its start was dropped.
    ranking: list[int] | None = None  # The indexes of the samples that `rank` kept, best first.

    @classmethod
    def from_samples(
        cls,
        prompt: str,
        texts: list[str],
        finishes: list[str],
        seed: int,
        generated: int,
        tokens: list[Token] | None,
        truncated: bool,
        ranking: list[int] | None = None,
    ) -> Self:
        """`ranking`, if given, selects and orders the samples."""
        finish = max(finishes, key=["stop", "length", "timeout", "cancelled"].index)
        has_samples = len(texts) > 1
        if ranking:
            texts, finishes = [texts[i] for i in ranking], [finishes[i] for i in ranking]
        reply = cls(prompt, texts[0].strip(), texts[0], finish, seed, generated, tokens=tokens)
        reply.truncated, reply.ranking = truncated, ranking
        if has_samples:
            reply.predictions, reply.finishes = [text.strip() for text in texts], finishes
        return reply


class Scored(Struct, omit_defaults=True):
    tokens: list[Token]
    next: list[Token]
    perplexity: float | None  # None for a text too short to have a scored token.
    bits_per_byte: float | None
    truncated: bool = False


class Fitted(Struct, omit_defaults=True):
    models: list[tuple[float, str]]
    bits_per_byte: float
    truncated: bool = False


class Filled(Struct, omit_defaults=True):
    text: str
    slots: dict[str, str]
    finish: str
    seed: int
    probabilities: dict[str, dict[str, float]] | None = None  # By slot and choice.
    truncated: bool = False


class Candidate(Struct):
    text: str
    score: float  # The mean log-probability of the suffix's first tokens after it.
    finish: str
    generated: int


class Infilled(Struct, omit_defaults=True):
    candidates: list[Candidate]
    seed: int
    truncated: bool = False


class Rewording(Struct):
    text: str


class Rewritten(Struct):
    candidates: list[Rewording]
    seed: int


class Prefilled(Struct):
    prefilled: int  # The number of prompt tokens in the prefix cache.
    total: int


class Answer(Struct):
    answer: str
    start: int  # An offset into the question's context, in code points.
    end: int
    score: float  # The geometric mean of its tokens' probabilities.


class Answered(Struct, omit_defaults=True):
    request_id: str | int | None
    model_name: str
    output: list[Answer]
    truncated: bool = False


class Tokenized(Struct):
    ids: list[int]
    pieces: list[str]


class Detokenized(Struct):
    text: str


class SentenceEnds(Struct):
    ends: list[list[int]]  # For each text, the offset after each of its sentences.


class Ranked(Struct):
    ranking: list[int]  # The indexes of the candidates that were kept, best first.


class Stepped(Struct, omit_defaults=True):
    session: str
    added: str
    next: list[Token]
    truncated: bool = False


class SavedSession(Struct):
    """`start` takes the text as its prompt, and the options as they are."""

    session: str
    text: str
    options: dict[str, Any]


class ModelInfo(Struct):
    name: str
    architecture: str
    vocabulary: str  # Models with the same value share token ids.
    parameters: int
    description: str
    prompts: tuple[str, ...]
    credit: str
    base: str | None = None  # An instant voice's base model. None for every other model.
    reference: str | None = None  # The baseline model of this voice's logit offset.
    can_be_voice: bool = False
    can_be_base: bool = False
    has_chat_template: bool = False


class Deleted(Struct):
    name: str


class ImportedManuscript(Struct):
    text: str  # Markdown.
    omitted: list[str]  # Content of the file that `text` lacks, such as "footnotes".


class InstallStatus(Struct):
    state: Literal["unavailable", "missing", "downloading", "loading", "ready", "failed"]
    received_bytes: int
    total_bytes: int
    error: str | None = None
    # Packing progress from 0 to 1, while `state` is "loading".
    packed_fraction: float | None = None


class BaseStatus(InstallStatus, kw_only=True):
    base: str  # The value of the option `base` that installs this base.
    name: str  # The base's name in `Listing.models`, once `state` is "ready".
    description: str
    recommended: bool
    has_chat_template: bool
    memory_bytes: int
    fits_memory: bool
    tokens_per_second: float | None  # An estimate for one stream. None on a torch device.


class LargerVoicesStatus(InstallStatus, kw_only=True):
    base: str  # The model whose installation the other fields describe.
    voices: list[str]  # The larger voices' names.
    bases: list[BaseStatus]


class Listing(Struct):
    version: str
    limits: Limits
    models: list[ModelInfo]
    loading: list[str] = []  # Models that are being loaded, or loaded again.
    may_manage: bool = False  # Whether this client may make and delete voices.
    bases: list[str] = []  # The names in `models` that the page offers as a base.
    default_base: str | None = None  # The base that the page selects initially.
