"""One sample of a request: the text and the token records of its sequence."""

from collections import deque
from typing import NamedTuple

from msgspec.structs import replace

from playground.engine.ensemble import Sequence
from playground.engine.tokenized_text import TokenizedText
from playground.protocol.replies import Token
from playground.sampling.constraint import Constraint
from playground.tokenization.detokenizer import IncrementalDetokenizer

# The ids of one of a sequence's outputs, or a text that a constraint inserted.
type Output = tuple[int, ...] | str


class _Checkpoint(NamedTuple):
    decoder: IncrementalDetokenizer
    position: int  # The number of sampled ids. A blend by bytes has several for each token.
    token_count: int
    text_length: int
    has_inserts: bool


class Completion:
    """One sample's output. `rewind` replays the outputs since the previous rewind."""

    sequence: Sequence  # Set once the prompt has been prefilled.
    constraint: Constraint | None = None

    def __init__(self, decoder: IncrementalDetokenizer, index: int | None) -> None:
        """`index` is the `sample` of its token records, if there are several samples."""
        self.decoder, self.index = decoder, index
        self.ids: list[int] = []  # Empty in a blend by bytes, whose tokens have no ids.
        self.token_count = 0
        self.logprob = 0.0  # The sum over the records that `take_records` has returned.
        self.finish = ""
        self._parts: list[str] = []
        self._is_edited = False  # Whether the text differs from the decoded tokens.
        self._checkpoint = _Checkpoint(decoder.fork(), 0, 0, 0, False)
        self._outputs: list[Output] = []  # The outputs since `_checkpoint`.
        # Each record, the token count with it, the end of its text, and any partial character.
        self._records: deque[tuple[Token, int, int, bytes]] = deque()
        self._end_record: Token | None = None
        self._taken_length = 0

    @property
    def text(self) -> str:
        if len(self._parts) != 1:
            self._parts = ["".join(self._parts)]
        return self._parts[0]

    @property
    def constraint_finished(self) -> bool:
        """Whether the text matches `constraint`, which accepts no continuation."""
        return self.constraint is not None and self.constraint.is_complete_at(self.decoder.length)

    @property
    def has_exact_ids(self) -> bool:
        """False if a token has no id, or the text was edited or truncated."""
        is_truncated = self.decoder.stopped or self.decoder.dropped_last_tokens
        return len(self.ids) == self.token_count and not (is_truncated or self._is_edited)

    def add_token(self, ids: tuple[int, ...], token: Token) -> None:
        """Append one of the sequence's outputs."""
        self._append_output(ids)
        if token.token_id is not None:
            self.ids.append(token.token_id)
        self._records.append((token, self.token_count, self.decoder.length, self.decoder.partial))

    def add_ids(self, ids: list[int]) -> None:
        """Append tokens that need no records."""
        self._parts.append(self.decoder.push(*ids))
        self._outputs += zip(ids, strict=True)
        self.ids += ids
        self.token_count += len(ids)
        if ids:
            self._taken_length = self.decoder.length

    def insert_text(self, text: str) -> None:
        """Append `text` that the constraint requires and no token encodes."""
        self._append_output(text)
        if text:
            self._records.append(
                (Token("", None, None), self.token_count, self.decoder.length, b"")
            )

    def close(self, finish: str, end_token: Token | None = None) -> None:
        self._parts.append(self.decoder.flush())
        self.finish = "stop" if self.decoder.stopped else finish
        self._end_record = end_token and replace(end_token, token="", sample=self.index)

    def truncate(self, length: int) -> None:
        """Cut the text of a closed completion, as a stop string does."""
        self._parts, self._is_edited = [self.text[:length]], True

    def append_ending(self, text: str) -> None:
        """Append `text` to a closed completion. It gets a record of its own, with no token."""
        if text:
            self._parts.append(text)
            self._is_edited = True

    def take_records(self, max_length: int) -> list[Token]:
        """Remove and return the records within `max_length` characters, or all once it is closed.

        A record is withheld while its text may start a stop string, or ends inside a character.
        """
        text, ready_count = self.text, 0
        max_length = min(max_length, len(text))
        for index, (_, _, end, partial) in enumerate(self._records):
            if self.finish or (end <= max_length and not partial):
                ready_count = index + 1
        records = []
        for _ in range(ready_count):
            token, _, end, _ = self._records.popleft()
            token.token, token.sample = text[self._taken_length : end], self.index
            self._taken_length = end
            self.logprob += token.logprob or 0
            records.append(token)
        if self.finish and (remainder := text[self._taken_length :]):
            # `remainder` has no token: for example, the expansion of a fastai repeat marker.
            records.append(Token(remainder, None, None, sample=self.index))
            self._taken_length = len(text)
        if self._end_record:
            records.append(self._end_record)
            self._end_record = None
        return records

    def list_sampled_ids(self) -> tuple[int, list[int]]:
        """Return the position of the last rewind's token, and the ids from there on."""
        ids = [i for output in self._outputs if not isinstance(output, str) for i in output]
        return self._checkpoint.position, ids

    def find_position(self, offset: int) -> int:
        """Return the position of the id that starts the character at `offset` in the text."""
        decoder, position = self._checkpoint.decoder.fork(), self._checkpoint.position
        character_start = position
        for output in self._outputs:
            if isinstance(output, str):
                decoder.insert(output)
                continue
            for token_id in output:
                character_start = character_start if decoder.partial else position
                decoder.push(token_id)
                position += 1
                if decoder.length > offset:
                    return character_start
        return position

    def rewind(self, position: int) -> int:
        """Reopen the completion with only the outputs that lie within `position` ids.

        Return the number of ids before `position` that belong to the first discarded output.
        """
        outputs, checkpoint = self._outputs, self._checkpoint
        self.decoder, kept_position, self.token_count, text_length, self._is_edited = checkpoint
        self._parts = [self.text[:text_length]]
        for output in list(outputs):
            id_count = 0 if isinstance(output, str) else len(output)
            if kept_position + id_count > position:
                break
            kept_position += id_count
            self._append_output(output)
        del self.ids[kept_position:]
        while self._records and self._records[-1][1] > self.token_count:
            self._records.pop()
        self._taken_length = min(self._taken_length, self.decoder.length)
        self._outputs, self.finish, self._end_record = [], "", None
        self._checkpoint = _Checkpoint(
            self.decoder.fork(), kept_position, self.token_count, len(self.text), self._is_edited
        )
        return position - kept_position

    def extend_context(self, context: TokenizedText) -> TokenizedText:
        """Return `context`, which this completion continued, with the completion appended."""
        if not self.token_count:
            return context
        if self.has_exact_ids:
            extended = context.with_tokens(self.ids, self.text, self.decoder)
        else:
            extended = context.with_text(self.text)
        extended.retain_states(self.sequence.list_states())
        return extended

    def _append_output(self, output: Output) -> None:
        self._outputs.append(output)
        if isinstance(output, str):
            self._parts.append(self.decoder.insert(output))
            self._is_edited = True
        else:
            self._parts.append(self.decoder.push(*output))
        self.token_count += bool(output)
