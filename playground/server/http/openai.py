"""OpenAI's completions protocol, so that existing tools can use Playground as their back end."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from flask import Blueprint, Response, g
from msgspec.structs import replace

from playground.engine.ensemble import Ensemble
from playground.engine.tokenized_text import TokenizedText
from playground.models.registry import ModelRegistry, PinnedRegistry
from playground.protocol.errors import BadRequest
from playground.protocol.options import Blending, GenerateOptions, InfillOptions, ScoreOptions
from playground.protocol.parsing import parse_options
from playground.protocol.replies import Token
from playground.server.http.handler import HttpJob, make_json_response, read_request_fields
from playground.server.http.openai_options import CompletionRequest
from playground.server.http.openai_replies import Choices, Json, Part, map_finish_reason
from playground.server.service import get_service
from playground.tasks.ensembles import create_ensemble
from playground.tasks.generate import Generate
from playground.tasks.infill import Infill
from playground.tasks.score import Score
from playground.tokenization.detokenizer import decode_tokens
from playground.tokenization.normalization import ends_in_space, strip_trailing_spaces

openai = Blueprint("openai", __name__, url_prefix="/v1")


class _Prompt(NamedTuple):
    text: str
    token_count: int
    score: Score | None
    generate: Generate | None
    # The prompt's trailing spaces, which move from the echo to the first generated token.
    spaces: str


@openai.get("/models")
def list_models() -> Response:
    data = [_describe_model(model.name) for model in get_service().list_models().models]
    return make_json_response({"object": "list", "data": data})


@openai.get("/models/<path:name>")
def get_model(name: str) -> Response:
    service = get_service()
    model = service.prepare(g.context, {}, lambda: service.playground.registry.get_model(name))
    return make_json_response(_describe_model(model.name))


def _describe_model(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "playground"}


@openai.post("/completions")
def create_completion() -> Response:
    fields, registry = read_request_fields(), PinnedRegistry(get_service().playground.registry)
    prepare = functools.partial(get_service().prepare, g.context, fields)
    parsed = prepare(lambda: CompletionRequest.from_fields(fields))
    if parsed.suffix:
        infill = prepare(lambda: _create_infill(registry, parsed))
        return _InfillChoices(parsed, infill).make_response()
    return _CompletionChoices(parsed, _prepare_prompts(registry, parsed, prepare)).make_response()


def _create_infill(registry: ModelRegistry, parsed: CompletionRequest) -> Infill:
    prefix, *others = parsed.get_prompts()
    if others or not isinstance(prefix, str) or parsed.echo or parsed.logprobs is not None:
        raise BadRequest.for_option(
            "suffix", "it takes one prompt of text, with no echo or logprobs."
        )
    if not parsed.max_tokens:
        raise BadRequest.for_option("max_tokens", "with a suffix it is at least 1.")
    blending = parsed.get_blending_fields(registry)
    ensemble = create_ensemble(registry, parse_options(Blending, blending))
    best_of = parsed.best_of or (InfillOptions().samples if parsed.temperature else 1)
    fields = blending | parsed.get_sampling_fields(ensemble)
    fields |= {"prefix": prefix, "suffix": parsed.suffix, "samples": max(parsed.n, best_of)}
    return Infill(registry, parse_options(InfillOptions, fields))


def _prepare_prompts(
    registry: ModelRegistry, parsed: CompletionRequest, prepare: Callable[[Callable[[], Any]], Any]
) -> list[_Prompt]:
    """Tokenize and validate each prompt in a separate call to `prepare`."""
    if parsed.best_of not in (None, 1, parsed.n):
        raise BadRequest.for_option("best_of", "without a suffix, it must equal n.")
    prompts, limits = prepare(parsed.get_prompts), registry.limits
    blending = parsed.get_blending_fields(registry)
    blend: Ensemble = prepare(
        lambda: create_ensemble(registry, parse_options(Blending, blending), True)
    )
    tokenizer = blend.primary_model.tokenizer
    limits.check("samples", len(prompts) * parsed.n, param="samples")
    limits.check("prompt", sum(map(len, prompts)), param="prompt")
    base_options = prepare(
        lambda: parse_options(GenerateOptions, blending | parsed.get_sampling_fields(blend))
    )
    token_count = 0

    def create_prompt(prompt: str | list[int]) -> _Prompt:
        nonlocal token_count
        ids = [] if isinstance(prompt, str) else prompt
        if max(ids, default=0) >= len(tokenizer.pieces):
            raise BadRequest.for_option(
                "prompt", f"the last token id is {len(tokenizer.pieces) - 1}."
            )
        text = prompt if isinstance(prompt, str) else "".join(decode_tokens(tokenizer, ids))
        heal = ends_in_space(text) and not ids
        context = TokenizedText(tokenizer, text, heal, ids, is_verbatim=True)
        context.is_chat_prompt = tokenizer.is_chat_prompt(context.ids)  # A base adds no template.
        options = replace(base_options, prompt=text)
        scored = parsed.echo and parsed.logprobs is not None
        # Every choice repeats the scored prompt's token records.
        token_count += parsed.max_tokens + len(context.ids) * scored
        limits.check("records", token_count * parsed.n * (1 + (parsed.logprobs or 0)))
        # Token healing regenerates the trailing spaces, except in a byte-level ensemble.
        is_healed = heal and context.healed_prefix and blend.tokenizer == tokenizer
        respelled = is_healed and scored and parsed.max_tokens
        echo = strip_trailing_spaces(text, keep_indent=True) if respelled else text
        score = None
        if scored:
            score_options = parse_options(ScoreOptions, blending | {"text": echo})
            score = Score(registry, score_options, ids, is_verbatim=True)
        generate = Generate(registry, options, context) if parsed.max_tokens else None
        if generate:  # Clients such as lm-eval expect an entry for every sampled token.
            generate.sends_end = True
        return _Prompt(echo, len(context.ids), score, generate, text[len(echo) :])

    return [prepare(functools.partial(create_prompt, prompt)) for prompt in prompts]


class _InfillChoices(Choices):
    """The infill candidates, ranked by the likelihood of the suffix."""

    def __init__(self, parsed: CompletionRequest, infill: Infill) -> None:
        super().__init__(parsed, infill.prompt_tokens)
        self._job = HttpJob(infill)

    def iter_parts(self) -> Iterator[list[Part]]:
        infilled = self._job.wait_for_result()
        self.record_truncation(infilled.truncated)
        self.completion_tokens = sum(candidate.generated for candidate in infilled.candidates)
        yield [
            (index, [Token(candidate.text, None, None)], map_finish_reason(candidate.finish))
            for index, candidate in enumerate(infilled.candidates[: self.parsed.n])
        ]

    def format_choice(self, index: int, tokens: list[Token], finish: str | None) -> Json:
        return {"index": index, "text": tokens[0].token, "logprobs": None, "finish_reason": finish}


class _CompletionChoices(Choices):
    parsed: CompletionRequest

    def __init__(self, parsed: CompletionRequest, prompts: list[_Prompt]) -> None:
        super().__init__(parsed, sum(prompt.token_count for prompt in prompts))
        self._prompts = prompts
        self._score_jobs = [HttpJob(p.score) if p.score else None for p in prompts]
        self._generate_jobs = [
            HttpJob(p.generate, True, buffers_reply=not parsed.stream) if p.generate else None
            for p in prompts
        ]
        self._offsets = [
            0 if parsed.echo else len(p.text) for p in prompts for _ in range(parsed.n)
        ]

    def iter_parts(self) -> Iterator[list[Part]]:
        count = self.parsed.n
        for prompt_index, prompt in enumerate(self._prompts):
            indexes = range(prompt_index * count, (prompt_index + 1) * count)
            if self.parsed.echo:
                echoed = self._get_echo_tokens(prompt.text, self._score_jobs[prompt_index])
                yield [(index, echoed, None) for index in indexes]
            if not (job := self._generate_jobs[prompt_index]):
                yield [(index, [], "length") for index in indexes]
                continue
            spaces = dict.fromkeys(indexes, prompt.spaces)
            for group in self.iter_generated_parts(job, indexes):
                for index, tokens, _ in group:
                    for token in tokens:
                        _prepend_spaces(spaces.pop(index, ""), token)
                yield group

    def _get_echo_tokens(self, text: str, scoring: HttpJob | None) -> list[Token]:
        tokens: list[Token] = []
        if scoring:
            scored = scoring.wait_for_result()
            tokens = scored.tokens
            self.record_truncation(scored.truncated)
        # `rest` is whitespace that the tokenizer dropped, or all of `text` if `scoring` is None.
        rest = text[sum(len(token.token) for token in tokens) :]
        return [*tokens, Token(rest, None, None)] if rest else tokens

    def format_choice(self, index: int, tokens: list[Token], finish: str | None) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token in tokens if self.parsed.logprobs is not None else ():
            if token.token_id is not None or token.logprob is not None:
                columns["tokens"].append(token.token)
                columns["token_logprobs"].append(token.logprob)
                columns["top_logprobs"].append(_get_top_logprobs(token))
                columns["text_offset"].append(self._offsets[index])
            self._offsets[index] += len(token.token)
        logprobs = None if self.parsed.logprobs is None else columns
        text = "".join(token.token for token in tokens)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish}


def _prepend_spaces(spaces: str, token: Token) -> None:
    for record in (token, *(token.alternatives or ())) if spaces else ():
        record.token = spaces + record.token


def _get_top_logprobs(token: Token) -> dict[str, float | None] | None:
    """Return the log-probabilities of `token` and its alternatives, keyed by text."""
    if token.logprob is None:
        return None
    logprobs: dict[str, float | None] = {}
    for alternative in token.alternatives or ():
        if alternative.token_id is None:  # A byte-level ensemble has no ids.
            name = alternative.token
        elif alternative.token_id == token.token_id:
            name = token.token
        elif alternative.token in logprobs or alternative.token == token.token:
            name = f"token_id:{alternative.token_id}"  # vLLM's format for an ambiguous token.
        else:
            name = alternative.token
        logprobs.setdefault(name, alternative.logprob)
    return logprobs | {token.token: token.logprob}
