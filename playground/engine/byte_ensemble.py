"""An ensemble that blends the next-byte probabilities of models with different vocabularies.

Each decode step samples one byte. The output groups the bytes into the primary model's tokens.
"""

import codecs
import copy
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from playground.backends.runner import LogprobTables, RunnerSequence
from playground.backends.sequence_state import ModelSequenceState
from playground.engine.byte_beam import (
    BEAM_WIDTH,
    END,
    RAW,
    SYMBOL_COUNT,
    TEMPERED,
    ByteBeam,
    get_trie,
)
from playground.engine.ensemble import Ensemble, Sequence
from playground.engine.job import Job, Work
from playground.engine.token_ensemble import TokenEnsemble
from playground.engine.tokenized_text import TokenizedText, encode_continuation
from playground.models.model import Model
from playground.protocol.errors import BadRequest
from playground.protocol.options import Blending, Sampling
from playground.protocol.replies import Token
from playground.sampling.layout import FIRST_MEMBER, ID, LOGPROB, MASKED_LOGIT, pad_vocab_size
from playground.sampling.sampler import History, Sampler
from playground.tokenization.detokenizer import IncrementalDetokenizer
from playground.tokenization.hub_tokenizer import TableTokenizer
from playground.tokenization.normalization import normalize
from playground.tokenization.spellings import SPACE
from playground.tokenization.tokenizer import Prompt


class _ByteTokenizer(TableTokenizer):
    def _split_ids(self, text: str) -> list[int]:
        return list(text.encode())


BYTES = _ByteTokenizer(
    [f"<0x{byte:02X}>" for byte in range(256)] + ["</s>"],
    [bytes([byte]) for byte in range(256)] + [b""],
    [END],
)
# Added to the RAW and TEMPERED probabilities, so that every logprob is finite.
_PROB_EPSILONS = np.array([1e-7, 1e-14])[:, None]
# Caps an output token's length where the primary model has no token boundary.
_MAX_TOKEN_BYTES = 32


class ByteEnsemble(Ensemble):
    def __init__(self, weights: dict[Model, float], options: Blending) -> None:
        super().__init__(weights, options, BYTES)
        # A one-model ensemble per member, since recall and instant voices index token ids.
        self.per_model = {model: TokenEnsemble({model: 1}, options) for model in weights}

    def prefill(self, job: Job, context: TokenizedText) -> Work[Sequence]:
        sequence = ByteSequence(self, context)
        yield from sequence.start_beams(job)
        sequence.save_checkpoint()
        return sequence

    def score(self, job: Job, sequences: list[Sequence], targets: list[int]) -> Work[LogprobTables]:
        tables = np.zeros((len(targets), len(sequences), *self.blend.table_shape))
        for index, sequence in enumerate(sequences):
            assert isinstance(sequence, ByteSequence)
            for position, byte in enumerate(targets):
                yield from sequence.prepare(job)
                tables[position, index] = sequence.append_symbol(byte)
        return tables

    def encode_targets(self, ids: list[int], texts: list[str]) -> list[int]:
        return [byte for text in texts for byte in normalize(text).encode()]

    def build_scored_tokens(
        self,
        tables: LogprobTables,
        ids: list[int],
        texts: list[str],
        detokenizer: IncrementalDetokenizer,
    ) -> list[Token]:
        tokens, start = [], 0
        for token_id, text in zip(ids, texts, strict=True):
            data = normalize(text).encode()
            token_tables = list(tables[start : (start := start + len(data))])
            tokens.append(
                self.merge_bytes(data, token_tables) if token_tables else Token("", None, 0)
            )
            tokens[-1].token_id = token_id
        return tokens

    def build_next_tokens(
        self, table: LogprobTables, detokenizer: IncrementalDetokenizer
    ) -> list[Token]:
        return self.merge_bytes(b"", [table]).alternatives or []

    def create_sampler(self, options: Sampling, favoured: str = "") -> Sampler:
        return _ByteSampler(self, options, favoured)

    def get_detokenizer(self, context: TokenizedText) -> IncrementalDetokenizer:
        return IncrementalDetokenizer(BYTES, Prompt([]))

    def estimate_memory(self, prompt_length: int, sequence_count: int, new_length: int) -> int:
        # Other members may need twice as many tokens as the primary model.
        return super().estimate_memory(
            2 * prompt_length, BEAM_WIDTH * sequence_count, 2 * new_length
        )

    def merge_bytes(self, data: bytes, tables: list[LogprobTables]) -> Token:
        """Return one `Token` for `data`, with the alternatives of its first non-space byte."""
        space_count = 1 if len(tables) > 1 and data[:1] == b" " else 0
        total_row = np.sum([table[0] for table in tables], axis=0)
        alternatives = tables[space_count][1:].copy()
        alternatives[:, LOGPROB:] += tables[0][0, LOGPROB:] * space_count

        def get_text(symbol: int) -> str:
            return " " * space_count + (
                chr(symbol) if symbol < 128 else "" if symbol == END else "\ufffd"
            )

        total_row[ID] = 0
        (token,) = self.iter_records(np.vstack([total_row, alternatives]).round(6)[None], get_text)
        for item in (token, *(token.alternatives or ())):
            item.token_id = None
        token.token = data.decode(errors="replace")
        return token


class _ByteSampler(Sampler):
    """Samples bytes. The temperature and penalties apply to each member's token logits instead."""

    def __init__(self, ensemble: ByteEnsemble, options: Sampling, favoured: str) -> None:
        has_pieces = any(SPACE in key or key in BYTES.pieces for key in options.bias or ())
        for name, is_set in (("end", options.end), ("bias", has_pieces), ("allow", options.allow)):
            if is_set:
                raise BadRequest.for_option(name, "it names pieces, and these models share none.")
        temp = 1 if options.temp else 0
        penalties = {"repetition_penalty": 0, "presence_penalty": 0, "frequency_penalty": 0}
        # A leading space makes an alphabetic key match a word, and not the byte piece of that name.
        bias = {" " * key.isalpha() + key: amount for key, amount in (options.bias or {}).items()}
        byte_options = replace(options, temp=temp, bias=bias, **penalties)
        super().__init__(BYTES, byte_options, ensemble.list_banned_words(), ensemble.uses_ngrams)
        self.ensemble, self._token_options = ensemble, options
        self._favoured_ids = {
            model: encode_continuation(model.tokenizer, favoured)[0][:1]
            for model in ensemble.models
        }

    def set_beam_options(self, model: Model, beam: ByteBeam) -> None:
        beam.options = self._token_options
        beam.favoured_ids = self._favoured_ids[model]


class ByteSequence(Sequence):
    """A byte-level sequence. `prepare` runs the forward passes, so a decode step only samples."""

    ensemble: ByteEnsemble

    def __init__(self, ensemble: ByteEnsemble, context: TokenizedText) -> None:
        super().__init__([])
        self.ensemble = ensemble
        self._context, self._sampler = context, _ByteSampler(ensemble, Sampling(), "")
        self._next_sampler: _ByteSampler | None = None
        # A fork of this sequence, saved after the prefill or the last `rewind`.
        self._checkpoint: Any = None
        self._generated_bytes = bytearray()
        self._partial_bytes = b""  # The trailing bytes of an incomplete UTF-8 character.
        # `append_symbol` removes any beam that gives its byte zero probability.
        self._beams: dict[Model, ByteBeam] = {}
        # The healed prompt suffix that each new beam has yet to consume.
        self._pending_prompt_bytes: dict[Model, bytes] = {}
        # The bytes and logprob tables of the current token, buffered until the first byte of the
        # next token is sampled.
        self._token, self._token_tables = bytearray(), list[LogprobTables]()

    def fork(self) -> Self:
        other = copy.copy(self)
        other._generated_bytes = self._generated_bytes.copy()
        other._pending_prompt_bytes = dict(self._pending_prompt_bytes)
        other._beams = {model: beam.fork() for model, beam in self._beams.items()}
        other._token, other._token_tables = self._token.copy(), list(self._token_tables)
        return other

    def configure(
        self,
        ensemble: Ensemble,
        sampler: Sampler,
        allowed_ids: Iterable[int] | None,
        with_logprobs: bool,
    ) -> None:
        assert isinstance(sampler, _ByteSampler)
        # Beams start only at a UTF-8 character boundary, so defer `sampler` until the next one.
        is_deferred = self._partial_bytes and sampler is not self._sampler
        self._next_sampler = sampler if is_deferred else None
        if is_deferred:
            return
        # `ensemble.models` can change mid-token, so remap the buffered tables' member columns.
        previous = {model: FIRST_MEMBER + i for i, model in enumerate(self.ensemble.models)}
        member_columns = [previous.get(model, LOGPROB) for model in sampler.ensemble.models]
        columns = [*range(FIRST_MEMBER), *member_columns]
        self._token_tables = [table[:, columns] for table in self._token_tables]
        if sampler.ensemble.recall != self.ensemble.recall:
            self._beams = {}  # `start_beams` recreates the beams with the new `recall` strength.
        self._sampler, self.ensemble = sampler, sampler.ensemble
        history = History(
            self._context.text, self.ensemble.get_detokenizer(self._context), self._generated_bytes
        )
        self.sampling.configure(ensemble.blend, sampler, history, allowed_ids, with_logprobs=False)

    def list_states(self) -> list[ModelSequenceState]:
        return [beam.hypotheses[0].state for beam in self._beams.values()]

    def save_checkpoint(self) -> None:
        # Cleared first, so that the fork does not retain the previous checkpoint.
        self._checkpoint = None
        self._checkpoint = self.fork()

    def rewind(self, job: Job, position: int, unsent_count: int) -> Work[Self]:
        assert self._checkpoint
        restored: Self = self._checkpoint.fork()
        restored.sampling = self.sampling
        restored.configure(self.ensemble, self._sampler, None, with_logprobs=False)
        for symbol in self._generated_bytes[len(restored._generated_bytes) : position]:
            yield from restored.prepare(job)
            restored._token.append(symbol)
            restored._token_tables.append(restored.append_symbol(symbol))
        sent_count = len(restored._token) - unsent_count
        del restored._token[:sent_count], restored._token_tables[:sent_count]
        restored.save_checkpoint()
        return restored

    def start_beams(self, job: Job) -> Work[None]:
        """Create the missing beams, each from its model's healed tokenization of the text."""
        self._beams = {m: beam for m, beam in self._beams.items() if m in self.ensemble.models}
        for model in self.ensemble.models if not self._partial_bytes else ():
            if model not in self._beams:
                start, text = (self._context, self._generated_bytes.decode(errors="replace"))
                context = yield from start.retokenize_text(
                    job, model.tokenizer, start.notes, heal=True
                )
                context = context.with_text(text, heal=True) if text else context
                single_ensemble = self.ensemble.per_model[model]
                if start.is_healed and not text:
                    context = yield from single_ensemble.heal_last_word(
                        job, context, lambda _: True
                    )
                state = yield from context.prefill(job, model, self.ensemble.prompt_window)
                ngram_index = single_ensemble.create_ngram_index(job.engine.runner, context)
                self._beams[model] = ByteBeam(single_ensemble, state, context, ngram_index)
                self._pending_prompt_bytes[model] = context.healed_prefix.encode()

    def prepare(self, job: Job) -> Work[int]:
        yield None
        if sampler := self._next_sampler:
            self.configure(sampler.ensemble, sampler, None, with_logprobs=False)
        yield from self.start_beams(job)
        predictions = {}
        for model, beam in self._beams.items():
            self._sampler.set_beam_options(model, beam)
            for byte in self._pending_prompt_bytes.pop(model, b""):
                yield from beam.predict_next_byte(job, is_healing=True)
                # If no hypothesis allows `byte`, `beam` stays unchanged.
                beam.feed_byte(byte, generated=False)
            predictions[model] = yield from beam.predict_next_byte(job)
        shape = (2, len(self.ensemble.models), pad_vocab_size(SYMBOL_COUNT))
        self._runner, self._logits = job.engine.runner, np.full(shape, MASKED_LOGIT, np.float32)
        self.logits = self._logits[TEMPERED]
        for member, model in enumerate(self.ensemble.models):
            probs = _complete_prediction(model, predictions, self.ensemble.weighted_models)
            self._logits[:, member, :SYMBOL_COUNT] = np.log(probs + _PROB_EPSILONS)
        return 1

    def append_symbol(self, symbol: int) -> LogprobTables:
        """Advance by `symbol`, after `prepare`, and return its logprob table."""
        sequence = RunnerSequence([], logits=self._logits[RAW])
        table = self._runner.score(self.ensemble.blend, [sequence], [symbol])[0, 0]
        if symbol != END:
            self._generated_bytes.append(symbol)
            data = self._partial_bytes + bytes([symbol])
            self._partial_bytes = data[codecs.utf_8_decode(data, "replace", False)[1] :]
            self._beams = {
                m: beam for m, beam in self._beams.items() if beam.feed_byte(symbol, True)
            }
        return self.ensemble.check_finite(table)

    def take_outputs(
        self, detokenizer: IncrementalDetokenizer
    ) -> Iterator[tuple[tuple[int, ...], Token]]:
        symbols, constraint = self.sampling.take_outputs()[0], self.sampling.constraint
        # Sampling has ended, so append END to flush the buffered token.
        if constraint and constraint.is_complete:
            symbols = [END] if constraint.has_overrun else [*symbols, END]
        for symbol in symbols:
            primary_beam = self._beams.get(self.ensemble.primary_model)
            previous = primary_beam.token_count if primary_beam else 0
            table = self.append_symbol(symbol)
            is_primary_removed = self.ensemble.primary_model not in self._beams
            starts_token = (
                not primary_beam
                or is_primary_removed
                or primary_beam.token_count > previous
                or len(self._token) >= _MAX_TOKEN_BYTES
            )
            if self._token and (symbol == END or (starts_token and symbol & 0xC0 != 0x80)):
                data, tables = bytes(self._token), self._token_tables
                self._token, self._token_tables = bytearray(), []
                yield tuple(data), self.ensemble.merge_bytes(data, tables)
            if symbol == END:
                yield (END,), self.ensemble.merge_bytes(b"", [table])
            else:
                self._token.append(symbol)
                self._token_tables.append(table)


def _complete_prediction(
    model: Model, predictions: dict[Model, LogprobTables], weighted_models: list[Model]
) -> LogprobTables:
    """Return the prediction of `model` or, if it has no beam, the weighted members' mean."""
    others = {item: predictions[item] for item in weighted_models if item in predictions}
    if model not in predictions:
        return sum(others.values(), _PROB_EPSILONS * np.ones(SYMBOL_COUNT)) / max(len(others), 1)
    probs, byte_alias = predictions[model], get_trie(model.tokenizer).byte_alias
    if not (merged := np.flatnonzero(byte_alias != np.arange(SYMBOL_COUNT))).size:
        return probs
    # Split the probability of aliased bytes, such as "a" and "A", in the proportions that the
    # case-sensitive members predict.
    case_aware = [
        o for item, o in others.items() if (get_trie(item.tokenizer).byte_alias != byte_alias).any()
    ]
    split_weights = sum(case_aware, np.zeros((2, SYMBOL_COUNT))) + 1e-12
    split_weights[:, merged] -= 0.99e-12  # With no case-sensitive member, "a" gets 99% and "A" 1%.
    totals = np.array(
        [np.bincount(byte_alias, row, SYMBOL_COUNT)[byte_alias] for row in split_weights]
    )
    divided: LogprobTables = probs[:, byte_alias] * split_weights / totals
    return divided
