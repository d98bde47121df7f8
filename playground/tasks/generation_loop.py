"""The loop that every generating task shares: prefill, decode, detokenize, stop and send."""

import json
import math
import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple, Self

from playground.engine.decode import DecodeRequest
from playground.engine.ensemble import Ensemble
from playground.engine.job import Interrupted, Job, Work
from playground.engine.tokenized_text import TokenizedText
from playground.protocol.errors import BadRequest
from playground.protocol.events import Tokens
from playground.protocol.limits import Limits
from playground.protocol.options import SENTENCE_TOKENS, Sampling, Trait, get_option_names
from playground.protocol.replies import Token
from playground.sampling.constraint import Constraint
from playground.sampling.grammar import Grammar, compile_grammar
from playground.sampling.sampler import Sampler
from playground.tasks.backtracking import BanBacktracker
from playground.tasks.completion import Completion
from playground.tokenization.healing import WordSplit
from playground.tokenization.punctuation import find_missing_quotes
from playground.tokenization.sentences import ends_sentence

_SEND_INTERVAL_SECONDS = 0.02  # The minimum interval between events. Faster tokens are grouped.
_LAST_TOKENS_WITH_RECORDS = 3
_MAX_CACHED_SAMPLES = 8
_SENTENCE_CONTEXT = 80  # Trailing characters that sentence end detection reads.
_STEPS_PAST_N = 8  # Decode steps per request while finishing a sentence. Extra tokens are dropped.


class Settings(NamedTuple):
    """A request's options, validated and compiled for the engine."""

    options: Sampling
    ensemble: Ensemble
    sampler: Sampler
    grammar: Grammar | None

    @classmethod
    def from_options(
        cls, limits: Limits, options: Sampling, ensemble: Ensemble, favoured_text: str = ""
    ) -> Self:
        limits.check("n", options.n)
        limits.check("stops", len(options.stops))
        limits.check("stop_length", max(map(len, options.stops), default=0))
        limits.check("pattern", len(options.allow or ""), param="allow")
        if "" in options.stops:
            raise BadRequest.for_option("stop", "a stop string cannot be empty.")
        grammar = _compile_constraint(limits, options, ensemble) if options.is_constrained else None
        return cls(options, ensemble, ensemble.create_sampler(options, favoured_text), grammar)


def _compile_constraint(limits: Limits, options: Sampling, ensemble: Ensemble) -> Grammar:
    option = "regex" if options.json_schema is None else "json_schema"
    for other in get_option_names(Trait.RESTRICTING):
        if other != option and getattr(options, other):
            raise BadRequest.for_option(other, f"{option} alone says what the text may be.")
    source = options.regex or json.dumps(options.json_schema, ensure_ascii=False)
    limits.check("pattern" if options.regex else "schema", len(source), param=option)
    return compile_grammar(ensemble.tokenizer, option, source)


def resolve_seed(options: Sampling) -> int:
    return secrets.randbelow(2**32) if options.seed is None else options.seed


class GenerationLoop:
    """Generates the completions of one prompt.

    A task may override `get_end_ids`, `get_allowed_ids`, `is_end_token` and `get_ending`.
    """

    needs_records = False  # Whether the task itself reads the tokens' records.
    keeps_records = False  # Whether records stay in `unsent_records` for a non-streaming reply.
    sends_end = False  # Whether an end token gets a record, which has no text.
    applies_bans = True

    def __init__(
        self, settings: Settings, context: TokenizedText, seed: int, indexes: Sequence[int], n: int
    ) -> None:
        """There is one completion for each of `indexes`, which selects its random numbers."""
        self.settings, self.context, self.n = settings, context, n
        self.max_tokens = n + SENTENCE_TOKENS * settings.options.finish_sentence
        self._seed, self._indexes = seed, indexes
        self.completions = self._create_completions()
        self._configured: set[Completion] = set()
        self._backtrackers: dict[Completion, BanBacktracker] = {}
        self.unsent_records: list[Token] = []

    def run(self, job: Job) -> Work[None]:
        """Generate until every completion has a `finish`, which also reports an interruption."""
        try:
            yield from self._prefill(job)
            yield from self._decode(job)
        except Interrupted as interruption:
            for completion in self.completions:
                if not completion.finish:
                    completion.close(interruption.finish)
            for completion, backtracker in self._backtrackers.items():
                if backtracker.has_match():
                    backtracker.close_before_match(interruption.finish)
                self.unsent_records += completion.take_records(backtracker.safe_length)
        self.send_records(job)
        if len(self.completions) <= _MAX_CACHED_SAMPLES:  # The next request often continues one.
            for completion in self._backtrackers:  # Only prefilled completions have a backtracker.
                for state in completion.sequence.list_states():
                    job.engine.prefix_cache.store_state(state)
        job.generated += sum(completion.token_count for completion in self.completions)

    def is_truncated(self, extra_count: int = 0) -> bool:
        """Return whether a completion, plus `extra_count` tokens, exceeds a model's window."""
        max_count = max(completion.token_count for completion in self.completions)
        token_count = len(self.context.ids) + max_count + extra_count - 1
        return self.settings.ensemble.exceeds_window(token_count)

    def get_end_ids(self) -> frozenset[int]:
        return self.settings.sampler.end_ids

    def get_allowed_ids(self, completion: Completion) -> Sequence[int] | None:
        """Return the ids that the next token is restricted to, or None."""
        return completion.decoder.allowed_ids

    def is_end_token(self, completion: Completion, ids: tuple[int, ...], token: Token) -> bool:
        """Return whether `token` ends `completion` without being part of it."""
        return ids[0] in self.settings.sampler.end_ids

    def get_ending(self, completion: Completion) -> str:
        """Return the text to append to a finished `completion`: any closing quotation marks."""
        options = self.settings.options
        if not (options.finish_sentence and self._ends_sentence(completion, "\n")):
            return ""
        marks = find_missing_quotes(self.context.text, completion.text)
        return "" if any(stop in marks for stop in options.stops) else marks

    def send_records(self, job: Job) -> None:
        if job.streaming and self.unsent_records:
            job.send(Tokens(self.unsent_records))
        if job.streaming or not self.keeps_records:
            self.unsent_records = []

    def _create_completions(self) -> list[Completion]:
        decoder = self.settings.ensemble.get_detokenizer(self.context)
        stops = self.settings.options.stops
        indexes = self._indexes if len(self._indexes) > 1 else [None]
        return [Completion(decoder.create_continuation(stops), index) for index in indexes]

    def _prefill(self, job: Job) -> Work[None]:
        """Prefill the prompt once, and fork its sequence for each completion."""
        ensemble, grammar = self.settings.ensemble, self.settings.grammar
        if not grammar:  # A grammar may reject every token that completes a healed word.
            context = yield from ensemble.heal_last_word(job, self.context, self._is_split_usable)
            if context is not self.context:
                self.context = context
                self.completions[:] = self._create_completions()
        prompt = yield from ensemble.prefill(job, self.context)
        # Here the output may start a word even if no space separates it from the prompt.
        is_separate = bool(grammar) or ensemble.primary_model.network.is_seq2seq
        for completion, index in zip(self.completions, self._indexes, strict=True):
            completion.sequence = prompt.fork() if len(self._indexes) > 1 else prompt
            if grammar:
                yield None
                completion.constraint = Constraint(grammar, completion.decoder, self.get_end_ids())
            self._backtrackers[completion] = BanBacktracker(
                completion, self.context.text, is_separate, self._seed, index
            )
            completion.sequence.sampling = job.engine.runner.create_sampling_state(
                self._seed, index, completion.constraint
            )
        self._update_ban_matcher()
        for completion in self.completions if grammar else ():
            yield from self._finish_step(job, completion)

    def _is_split_usable(self, split: WordSplit) -> bool:
        """Return whether `allow` and the bans leave any token that completes the word."""
        sampler, texts = self.settings.sampler, self.context.tokenizer.spellings.texts
        bias, matcher = sampler.get_bias(None, split.suffix), sampler.ban_matcher
        head = "".join(texts[token_id] for token_id in split.head_ids)
        return any(
            bias[token_id] > -math.inf
            and not (
                matcher
                and matcher.find_banned_phrase(head + texts[token_id]).match_start is not None
            )
            for token_id in split.allowed_ids
        )

    def _update_ban_matcher(self) -> None:
        for backtracker in self._backtrackers.values() if self.applies_bans else ():
            backtracker.set_matcher(self.settings.sampler.ban_matcher)

    def _decode(self, job: Job) -> Work[None]:
        running = [completion for completion in self.completions if not completion.finish]
        last_send_time, last_token_time = 0.0, -math.inf
        while running:
            if job.pending_settings:
                self.settings = job.pending_settings.popleft()
                self._update_ban_matcher()
                self._configured.clear()
            rate, min_count = self.settings.options.rate, min(c.token_count for c in running)
            batch = [c for c in running if c.token_count == min_count] if rate else running

            # The first token of a stream is sent at once.
            is_single_step = rate or (job.streaming and not min_count)
            max_steps = min(max(self.n - min_count, _STEPS_PAST_N), self.max_tokens - min_count)
            for completion in batch:
                if completion not in self._configured:
                    is_single_step = self._configure(job, completion) or is_single_step
                max_steps = min(max_steps, self._backtrackers[completion].max_steps)
                max_steps = min(max_steps, (yield from completion.sequence.prepare(job)))
                if rate or min_count >= self.n:  # The text may end within a few steps.
                    completion.sequence.save_recent_states()
            due_time = last_token_time + 1 / rate if rate else 0
            sequences = [completion.sequence for completion in batch]
            yield DecodeRequest([*sequences], 1 if is_single_step else max_steps, due_time)

            for completion in batch:
                self._take_outputs(job, completion)
                yield from self._finish_step(job, completion)
            running, now = [c for c in running if not c.finish], time.monotonic()
            if all(completion.token_count > min_count for completion in running):
                # Keep the rate through short delays, but send no burst after a long one.
                last_token_time = max(due_time, now - _SEND_INTERVAL_SECONDS) if min_count else now
            is_send_due = rate or now - last_send_time >= _SEND_INTERVAL_SECONDS
            if running and is_send_due and self.unsent_records:
                last_send_time = now
                self.send_records(job)

    def _configure(self, job: Job, completion: Completion) -> bool:
        """Apply the settings to `completion`. Return whether they hold for one token only."""
        ensemble, sampler = self.settings.ensemble, self.settings.sampler
        completion.sequence = sequence = completion.sequence.convert_for(ensemble)
        allowed_ids = self.get_allowed_ids(completion)
        sequence.configure(ensemble, sampler, allowed_ids, self._needs_token_records(job))
        is_restricted = allowed_ids is not None or bool(sequence.sampling.excluded_ids)
        if not is_restricted:
            self._configured.add(completion)
        return is_restricted

    def _needs_token_records(self, job: Job) -> bool:
        return job.streaming or self.needs_records or self.keeps_records

    def _take_outputs(self, job: Job, completion: Completion) -> None:
        """Add the decoded tokens to `completion`, and drop any beyond its end."""
        if not (
            self._needs_token_records(job) or self.settings.options.stops or completion.constraint
        ):
            # A record adds a fifth to a token's time, so ids are detokenized in bulk. The last
            # few are added singly, since the decoder may withhold their text.
            max_count = self.n - completion.token_count - _LAST_TOKENS_WITH_RECORDS
            end_ids = self.settings.sampler.end_ids
            completion.add_ids(completion.sequence.take_ids(max_count, end_ids))
        for ids, token in completion.sequence.take_outputs(completion.decoder):
            if completion.constraint_finished:
                return
            if not completion.constraint and self.is_end_token(completion, ids, token):
                completion.close("stop", token if self.sends_end else None)
                return
            if completion.token_count >= self.n and self._ends_sentence(completion, token.token):
                completion.close("stop")
                return
            # Some vocabularies join a full stop and the line breaks after it into one token.
            mark, line_break, _ = token.token.partition("\n")
            is_last = self.n <= completion.token_count + 1 < self.max_tokens and bool(
                line_break and mark.strip() and self._ends_sentence(completion, line_break, mark)
            )
            completion.add_token(ids, token)
            if is_last:
                completion.close("stop")
                completion.truncate(len(completion.text.rstrip()))
                return
            is_at_limit = (
                completion.token_count >= self.max_tokens and not completion.constraint_finished
            )
            if completion.decoder.stopped or is_at_limit:
                completion.close("length")
                return

    def _ends_sentence(self, completion: Completion, following: str, added: str = "") -> bool:
        tail = self.context.text[-_SENTENCE_CONTEXT:] + completion.text[-_SENTENCE_CONTEXT:]
        return ends_sentence(tail + completion.decoder.held_text + added, following)

    def _finish_step(self, job: Job, completion: Completion) -> Work[None]:
        """Insert forced text, backtrack from a banned phrase, and collect the final records."""
        backtracker = self._backtrackers[completion]
        if completion.constraint:
            yield from self._insert_forced_text(completion, completion.constraint)
        if backtracker.has_match():
            self._configured.discard(completion)
            yield from backtracker.retry_from_match(job, lambda: self._configure(job, completion))
        if completion.finish and completion.text.strip():
            completion.append_ending(self.get_ending(completion))
        self.unsent_records += completion.take_records(backtracker.safe_length)

    def _insert_forced_text(self, completion: Completion, constraint: Constraint) -> Work[None]:
        """Insert text that `constraint` requires and no token encodes. Close it if done."""
        while not completion.finish and (
            constraint.is_blocked or completion.token_count >= self.max_tokens
        ):
            if constraint.is_complete:
                completion.close("stop")
            elif completion.token_count >= self.max_tokens:
                completion.close("length")
            else:
                completion.insert_text(constraint.take_forced_text())
                yield None
