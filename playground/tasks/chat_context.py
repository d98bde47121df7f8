"""Encodes a conversation for each member of an ensemble, within that member's context window."""

import bisect
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from playground.engine.ensemble import Ensemble
from playground.engine.job import Job, Work
from playground.engine.prefix_cache import count_common_prefix
from playground.engine.tokenized_text import TokenizedText
from playground.engine.window import WindowPolicy, get_max_pinned_chat_tokens
from playground.models.model import Model
from playground.protocol.errors import BadRequest
from playground.protocol.limits import Limits
from playground.protocol.options import Sampling
from playground.tokenization.chat import Message, RenderOptions
from playground.tokenization.detokenizer import IncrementalDetokenizer
from playground.tokenization.reply_parser import Thinking
from playground.tokenization.tokenizer import Prompt, Tokenizer
from playground.tokenization.tool_calls import HERMES, CallFormat
from playground.tokenization.transcript import format_transcript, get_turn_stops

_MESSAGE_OVERHEAD_BYTES = 20  # The approximate text equivalent of a role header.

type PromptEncoder = Callable[[Sequence[Message]], TokenizedText]
# Runs one costly step, such as a rendering. The server moves it off its event loop.
type Executor = Callable[[Callable[[], Any]], Any]


class ChatPrompt(NamedTuple):
    text: TokenizedText
    policy: WindowPolicy


class ChatContext(TokenizedText):
    """The primary model's prompt, which also holds the prompt of every other tokenizer."""

    is_chat_prompt = True
    # `build_chat_context` sets these, which describe the reply.
    thinking: Thinking
    call_format: CallFormat
    allows_parallel_calls: bool
    turn_stops: list[str]

    def __init__(self, prompts: Mapping[Tokenizer, ChatPrompt], tokenizer: Tokenizer) -> None:
        vars(self).update(vars(prompts[tokenizer].text))  # Copy, to avoid retokenizing.
        self._prompts = prompts

    def retokenize_text(
        self, job: Job, tokenizer: Tokenizer, notes: str, heal: bool = False
    ) -> Work[TokenizedText]:
        yield from ()
        return self if tokenizer == self.tokenizer else ChatContext(self._prompts, tokenizer)

    def get_window_policy(self, tokenizer: Tokenizer) -> WindowPolicy:
        return self._prompts[tokenizer].policy


def build_chat_context(
    ensemble: Ensemble,
    messages: Sequence[Message],
    rendering: RenderOptions,
    options: Sampling,
    limits: Limits,
    execute: Executor,
) -> ChatContext:
    """Encode `messages` through each member's chat template, or else as a transcript."""
    primary, max_characters = ensemble.primary_model.tokenizer, 2 * limits.prompt
    has_tools = any(m.tool_calls or m.role == "tool" for m in messages)
    thinking: dict[Tokenizer, Thinking] = {}

    @cache
    def detect_call_format(tokenizer: Tokenizer) -> CallFormat | None:
        if tokenizer.chat_template and (has_tools or rendering.tools.definitions):
            return tokenizer.chat_template.detect_call_format(messages, max_characters, rendering)
        return None

    call_format = execute(partial(detect_call_format, primary))
    # A call with no tag could not be told from JSON content.
    if not call_format or (options.is_constrained and not call_format.start_tag):
        call_format = HERMES
    rendering = rendering._replace(tools=rendering.tools._replace(call_format=call_format))

    def encode(tokenizer: Tokenizer, selection: Sequence[Message]) -> TokenizedText:
        parts = None
        if template := tokenizer.chat_template:
            tools = rendering.tools._replace(is_native=detect_call_format(tokenizer) == call_format)
            own = rendering._replace(tools=tools)
            parts = template.render(selection, tokenizer.control_tokens, max_characters, own)
            thinking[tokenizer] = template.detect_thinking(parts, own)
        transcript = format_transcript(selection, rendering)
        return _tokenize_prompt(tokenizer, transcript, parts, rendering.continues)

    def run_step(tokenizer: Tokenizer, selection: Sequence[Message]) -> Any:
        return execute(partial(encode, tokenizer, selection))

    # Of the models that share a tokenizer, the one with the smallest window comes last.
    by_window = sorted(ensemble.models, key=lambda model: -(model.network.window or 1 << 62))
    prompts = {
        tokenizer: _fit_to_window(
            partial(run_step, tokenizer), model, messages, options.n, rendering
        )
        for tokenizer, model in {model.tokenizer: model for model in by_window}.items()
    }
    context = ChatContext(prompts, primary)
    context.thinking, context.call_format = thinking.get(primary, "none"), call_format
    # Llama 3 is trained on single calls, and an untrained model repeats its call without end.
    context.allows_parallel_calls = detect_call_format(primary) == HERMES
    untemplated = [m.tokenizer for m in ensemble.weighted_models if not m.tokenizer.chat_template]
    has_line_breaks = any(tokenizer.line_break_ids for tokenizer in untemplated)
    context.turn_stops = get_turn_stops(messages, has_line_breaks) if untemplated else []
    return context


def _tokenize_prompt(
    tokenizer: Tokenizer, transcript: str, parts: list[str] | None, continues: bool
) -> TokenizedText:
    """Encode the `parts` that a chat template has rendered or, without any, the `transcript`."""
    if not parts:
        return TokenizedText(tokenizer, transcript, heal=True)
    heals_space = continues and parts[-1].endswith(" ")  # The space belongs to the next token.
    ids = tokenizer.encode_chat([*parts[:-1], parts[-1][:-1]] if heals_space else parts)
    text = TokenizedText(tokenizer, transcript, heal=True, ids=ids)
    # At the start of a reply, SentencePiece's word marker is not part of it.
    if heals_space or (tokenizer.adds_space and not continues):
        allowed_ids = tokenizer.word_start_ids if heals_space else None
        text.decoder = IncrementalDetokenizer(tokenizer, Prompt(ids, " ", allowed_ids))
        # In a blend by bytes, the model consumes that space before the members vote.
        ends_in_space = tokenizer.spellings.token_bytes[ids[-1]][-1:].isspace()
        text.healed_prefix = "" if ends_in_space and not heals_space else " "
    return text


def _fit_to_window(
    encode: PromptEncoder,
    model: Model,
    messages: Sequence[Message],
    reply_length: int,
    rendering: RenderOptions,
) -> ChatPrompt:
    """Drop the oldest turns until the reply, or a quarter of the window, fits after the prompt."""
    window, text = model.network.window, encode(messages)
    reply_length = 0 if model.network.is_seq2seq else reply_length
    if not window or len(text.ids) + reply_length <= window:
        return ChatPrompt(text, WindowPolicy())

    system = list(itertools.takewhile(lambda message: message.role == "system", messages))
    turns = messages[len(system) :]
    starts = _select_turn_starts(turns, stride=window)
    encode_from = cache(lambda start: encode([*system, *turns[start:]]) if start else text)
    max_length = window - min(reply_length, window // 4)
    last = len(starts) - 1
    first = bisect.bisect_left(
        starts, True, hi=last, key=lambda start: len(encode_from(start).ids) <= max_length
    )
    # The shorter prompts replace the first one if the reply reaches the end of the window.
    prompts = [encode_from(starts[index]) for index in sorted({first, (first + last) // 2, last})]

    keep_count, max_keep_count = len(prompts[-1].ids), get_max_pinned_chat_tokens(window)
    if keep_count > max_keep_count:  # Only what precedes the last turn's text can be pinned.
        blank_turn = [
            replace(message, content="", tool_calls=()) for message in turns[starts[last] :]
        ]
        blank_ids = encode([*system, *blank_turn]).ids
        keep_count = count_common_prefix(blank_ids, prompts[-1].ids)
        if keep_count > max_keep_count and len(prompts[-1].ids) > window:
            has_tools = bool(rendering.tools.definitions)
            subject = (
                "the tools and system message take" if has_tools else "the system message takes"
            )
            raise BadRequest.for_option(
                "tools" if has_tools else "messages",
                f"{subject} {keep_count:,} tokens, which leaves too little of {model.name}'s "
                f"window of {window:,}. Shorten {'them' if has_tools else 'it'}, or raise "
                "--max-length.",
            )
    return ChatPrompt(prompts[0], WindowPolicy(keep_count, tuple(prompt.ids for prompt in prompts)))


def _select_turn_starts(messages: Sequence[Message], stride: int) -> list[int]:
    """Return the indexes at which the history may be cut, about `stride` bytes apart.

    The first is 0 and the last is the last user message. The others do not move as a conversation
    grows, so that its next request finds the same prefix in the cache.
    """
    starts, size, last_turn = [0], 0, 0
    for index, message in enumerate(messages):
        if message.role == "user":
            last_turn = index
            if size >= stride:
                starts.append(index)
                size = 0
        size += len(message.content.encode(errors="replace")) + _MESSAGE_OVERHEAD_BYTES
        size += message.size - len(message.content)
    return starts if starts[-1] == last_turn else [*starts, last_turn]
