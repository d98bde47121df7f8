"""The methods that loaded models and a remote server both offer to Python."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, Unpack

from playground.protocol.events import Finished, Tokens, get_reply, iterate_tokens
from playground.protocol.options import DEFAULT_BASE
from playground.protocol.replies import (
    Answer,
    Answered,
    Deleted,
    Detokenized,
    Filled,
    Fitted,
    Generated,
    Infilled,
    ModelInfo,
    Prefilled,
    Rewritten,
    Scored,
    SentenceEnds,
    Token,
    Tokenized,
)
from playground.sdk.arguments import (
    Arguments,
    BlendArguments,
    GenerateArguments,
    RewriteArguments,
    SamplesArguments,
    to_fields,
    to_json_types,
)
from playground.sdk.session import Channel, Session


class Interface(ABC):
    """Any number of threads may call these at once; their requests are run as one batch."""

    @abstractmethod
    def models(self) -> list[ModelInfo]: ...

    @abstractmethod
    def stream_events(
        self, command: str, fields: Mapping[str, Any], streaming: bool
    ) -> Generator[Tokens | Finished]:
        """Yield the events of `command`, or raise its error. Closing this cancels the job."""

    @abstractmethod
    def _open_session_channel(self) -> Channel:
        """Return a new channel, whose sessions end when it closes."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, command: str, fields: Mapping[str, Any]) -> Any:
        """Run `command` without streaming, and return its reply."""
        return get_reply(self.stream_events(command, fields, streaming=False))

    def generate(self, prompt: str = "", **options: Unpack[GenerateArguments]) -> Generated:
        return self._call_typed(Generated, "generate", prompt=prompt, **options)

    def stream(self, prompt: str = "", **options: Unpack[GenerateArguments]) -> Iterator[Token]:
        """Yield tokens as they are generated. Closing the iterator cancels the generation."""
        fields = to_fields(prompt=prompt, **options)
        return iterate_tokens(self.stream_events("generate", fields, streaming=True))

    def session(self, prompt: str = "", **options: Unpack[Arguments]) -> Session:
        """Open a session, which keeps its model states so that no text is prefilled twice."""
        return Session(self._open_session_channel(), "start", to_fields(prompt=prompt, **options))

    def score(self, text: str, **options: Unpack[BlendArguments]) -> Scored:
        return self._call_typed(Scored, "score", text=text, **options)

    def fit(
        self,
        text: str,
        models: Sequence[str] | None = None,
        recall: float = 0,
        notes: str | None = None,
    ) -> Fitted:
        """Return the mixture of `models` under which `text` is likeliest."""
        fields = {"text": text, "models": models, "recall": recall, "notes": notes}
        fitted = self.call("fit", to_json_types(fields))
        assert isinstance(fitted, Fitted)
        return fitted

    def fill(
        self, template: str, slots: Mapping[str, Any] | None = None, **options: Unpack[Arguments]
    ) -> Filled:
        """Generate each ${name}. `slots` maps a name to its options or to a list of choices."""
        return self._call_typed(Filled, "fill", template=template, slots=slots or {}, **options)

    def infill(
        self,
        prefix: str,
        suffix: str,
        mode: Literal["psm", "spm"] | None = None,
        **options: Unpack[SamplesArguments],
    ) -> Infilled:
        return self._call_typed(
            Infilled, "infill", prefix=prefix, suffix=suffix, mode=mode, **options
        )

    def rewrite(
        self, text: str, prefix: str = "", suffix: str = "", **options: Unpack[RewriteArguments]
    ) -> Rewritten:
        """Return `text` in other words that fit between `prefix` and `suffix`, the best first."""
        fields = {"text": text, "prefix": prefix, "suffix": suffix}
        return self._call_typed(Rewritten, "rewrite", **fields, **options)

    def prefill(
        self, prompt: str, max_tokens: int | None = None, **options: Unpack[GenerateArguments]
    ) -> Prefilled:
        """Read `prompt`, so that a generation with the same `options` starts at once."""
        return self._call_typed(
            Prefilled, "prefill", prompt=prompt, max_tokens=max_tokens, **options
        )

    def answer(self, question: str, context: str, model: str | None = None) -> Answer:
        """Return the span of `context` that answers `question`."""
        questions = [{"question": question, "context": context}]
        return self._call_typed(Answered, "qa", input=questions, model_name=model).output[0]

    def tokenize(self, text: str, model: str | None = None) -> Tokenized:
        return self._call_typed(Tokenized, "tokenize", text=text, model=model)

    def detokenize(self, ids: Sequence[int], model: str | None = None) -> Detokenized:
        return self._call_typed(Detokenized, "detokenize", ids=ids, model=model)

    def find_sentence_ends(self, texts: Sequence[str]) -> SentenceEnds:
        return self._call_typed(SentenceEnds, "sentences", texts=texts)

    def make_voice(
        self, name: str, text: str, base: str = DEFAULT_BASE, description: str = ""
    ) -> ModelInfo:
        """Store an instant voice among the user's models. It is ready when this returns."""
        fields = {"name": name, "text": text, "base": base, "description": description}
        return self._call_typed(ModelInfo, "make-voice", **fields)

    def delete_voice(self, name: str) -> None:
        self._call_typed(Deleted, "delete-voice", name=name)

    def _call_typed[Reply](self, reply_class: type[Reply], command: str, **options: Any) -> Reply:
        reply = self.call(command, to_fields(**options))
        assert isinstance(reply, reply_class)
        return reply
