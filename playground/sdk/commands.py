"""The table of commands. HTTP, the websocket, OpenAPI, Python and `Client` are all derived from it.

The handlers are imported lazily, so that `Client` can read the table without loading Numba.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from playground.protocol import options, replies
from playground.protocol.errors import BadRequest
lazy from playground.models.voice_store import VoiceStore
lazy from playground.tasks.answer import AnswerQuestions
lazy from playground.tasks.fill import Fill
lazy from playground.tasks.generate import Generate
lazy from playground.tasks.infill import Infill
lazy from playground.tasks.prefill import Prefill
lazy from playground.tasks.ranking import Rank
lazy from playground.tasks.rewrite import Rewrite
lazy from playground.tasks.score import Fit, Score
lazy from playground.tasks.sentences import FindSentenceEnds
lazy from playground.tasks.session_store import PreparedCommand, SessionStore
lazy from playground.tasks.sessions import Continue, FillSession, Get, Step
lazy from playground.tasks.task import Task
lazy from playground.tasks.tokenize import Detokenize, Tokenize

# A `type` alias is evaluated lazily too. A dataclass would evaluate a plain annotation.
type TaskGetter = Callable[[], type[Task[Any]]]
type SessionMethodGetter = Callable[[SessionStore], Callable[[Mapping[str, Any]], PreparedCommand]]
type VoiceMethodGetter = Callable[[VoiceStore], Callable[[Mapping[str, Any]], Any]]


@dataclass(frozen=True)
class Command:
    name: str
    summary: str
    options: type[options.Request]
    reply: type
    task: TaskGetter | None = None
    # If the command also has a task, this method handles only requests that name a `session`.
    session_method: SessionMethodGetter | None = None
    # A server calls `voice_method` only for a client that may manage its voices.
    voice_method: VoiceMethodGetter | None = None
    route: str | None = None  # The HTTP path, as an OpenAPI path template.
    methods: tuple[str, ...] = ("POST",)
    # The fields of the websocket's `end` message. If non-empty, the command streams its tokens.
    end_fields: tuple[str, ...] = ()


_TABLE = [
    Command(
        "generate",
        "Continue a prompt",
        options.GenerateOptions,
        replies.Generated,
        task=lambda: Generate,
        session_method=lambda store: partial(store.prepare_task, Continue),
        route="/predict",
        methods=("GET", "POST"),
        end_fields=("finish", "seed", "generated", "finishes", "truncated", "ranking"),
    ),
    Command(
        "score",
        "Score a text, token by token",
        options.ScoreOptions,
        replies.Scored,
        task=lambda: Score,
        route="/score",
    ),
    Command(
        "fit",
        "Find the mixture that explains a text best",
        options.FitOptions,
        replies.Fitted,
        task=lambda: Fit,
        route="/fit",
    ),
    Command(
        "fill",
        "Fill the slots of a template",
        options.FillOptions,
        replies.Filled,
        task=lambda: Fill,
        session_method=lambda store: partial(store.prepare_task, FillSession),
        route="/fill",
        end_fields=("finish", "seed", "text", "slots", "probabilities", "truncated"),
    ),
    Command(
        "infill",
        "Write candidates for the gap between two texts",
        options.InfillOptions,
        replies.Infilled,
        task=lambda: Infill,
        route="/infill",
    ),
    Command(
        "rewrite",
        "Say the same in other words, or in other voices",
        options.RewriteOptions,
        replies.Rewritten,
        task=lambda: Rewrite,
        route="/rewrite",
    ),
    Command(
        "prefill",
        "Read a prompt ahead of a generation",
        options.PrefillOptions,
        replies.Prefilled,
        task=lambda: Prefill,
        route="/prefill",
    ),
    Command(
        "rank",
        "Rank continuations, and drop the broken ones",
        options.RankOptions,
        replies.Ranked,
        task=lambda: Rank,
        route="/rank",
    ),
    Command(
        "qa",
        "Answer questions with spans of their contexts",
        options.AnswerOptions,
        replies.Answered,
        task=lambda: AnswerQuestions,
        route="/qa",
    ),
    Command(
        "tokenize",
        "Split a text into a model's tokens",
        options.TokenizeOptions,
        replies.Tokenized,
        task=lambda: Tokenize,
        route="/tokenize",
    ),
    Command(
        "detokenize",
        "Join token ids into a text",
        options.DetokenizeOptions,
        replies.Detokenized,
        task=lambda: Detokenize,
        route="/detokenize",
    ),
    Command(
        "sentences",
        "Find where the sentences of short texts end",
        options.SentencesOptions,
        replies.SentenceEnds,
        task=lambda: FindSentenceEnds,
        route="/sentences",
    ),
    Command(
        "make-voice",
        "Make an instant voice",
        options.VoiceOptions,
        replies.ModelInfo,
        voice_method=lambda store: store.make_voice,
        route="/voices",
    ),
    Command(
        "delete-voice",
        "Delete one of the user's instant voices",
        options.DeleteVoiceOptions,
        replies.Deleted,
        voice_method=lambda store: store.delete_voice,
        route="/voices/{name}",
        methods=("DELETE",),
    ),
    Command(
        "start",
        "Open a session",
        options.GenerateOptions,
        dict,
        session_method=lambda store: store.start_session,
    ),
    Command(
        "fork",
        "Copy a session",
        options.Request,
        dict,
        session_method=lambda store: store.fork_session,
    ),
    Command(
        "step",
        "Add to a session's text",
        options.StepOptions,
        replies.Stepped,
        session_method=lambda store: partial(store.prepare_task, Step),
    ),
    Command(
        "get",
        "Read a session",
        options.Request,
        replies.SavedSession,
        session_method=lambda store: partial(store.prepare_task, Get),
    ),
    Command(
        "set",
        "Set a session's options",
        options.GenerateOptions,
        dict,
        session_method=lambda store: store.set_options,
    ),
    Command(
        "close",
        "Close a session",
        options.Request,
        dict,
        session_method=lambda store: store.close_session,
    ),
]
COMMANDS = {command.name: command for command in _TABLE}


def find_command(name: str) -> Command:
    if name not in COMMANDS:
        raise BadRequest(f"Unknown command {name[:80]!r}. The commands are: {', '.join(COMMANDS)}.")
    return COMMANDS[name]
