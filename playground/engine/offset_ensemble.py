"""An ensemble of a base, with voices and a direction as offsets on its logits.

Its blend is a product. One member is the base, and each other is the base plus one voice's offset.
With the strengths as those members' weights, and 1 - their sum as the base's, the product is the
base plus the weighted sum of the offsets.
"""

from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Self

import numpy as np
from msgspec.structs import replace

from playground.backends.network import MAX_ROWS, Network
from playground.backends.runner import Logits, LogprobTables, ModelRunner, NgramIndex
from playground.backends.sequence_state import ModelSequenceState
from playground.engine.direction import Director, Fade, exempt_directed_tokens
from playground.engine.ensemble import Sequence
from playground.engine.job import Job, Work
from playground.engine.rows import Row
from playground.engine.story_prompts import list_styles
from playground.engine.token_ensemble import TokenEnsemble, TokenSequence
from playground.engine.tokenized_text import TokenizedText
from playground.engine.voice_offset import LOOP_TOKENS, VOICE_PROMPT_TOKENS, VoiceOffset
from playground.engine.window import WindowPolicy
from playground.models.model import Model
from playground.protocol.options import Blending, GenerateOptions, InfillOptions
from playground.protocol.replies import Token
from playground.sampling.layout import MASKED_LOGIT, pad_vocab_size
from playground.tokenization.detokenizer import IncrementalDetokenizer
from playground.tokenization.healing import SplitFilter
from playground.tokenization.token_map import TokenMap, get_token_map

PLAIN, UNDIRECTED, DIRECTED = "plain", "undirected", "directed"
type RowKey = str | Network  # A base row's name, or the network of a voice or reference.

_INSTRUCTION_TOKENS = 384  # Tokens reserved for the chat rows, capped at a quarter of the window.
# The end token penalty in nats, since a chat model ends its turn too early for a story.
_END_PENALTY, _MIN_TOKENS_BEFORE_SUFFIX = 20, 12
# A chat model tends to repeat the story. `_MIN_RECALL` changes no probability, but enables the
# sampler's copy penalty.
_MIN_RECALL = 1e-6
_NAMED_VOICE_SCALE = 0.75  # Scales the offset of a voice that the instruction names.


class OffsetEnsemble(TokenEnsemble):
    def __init__(
        self,
        base: Model,
        strengths: dict[Model, float],
        references: dict[Model, Model],
        options: Blending,
    ) -> None:
        """`references` has each of the voices in `strengths` that is not an instant voice."""
        if base.tokenizer.chat_template and isinstance(options, GenerateOptions):
            options = replace(options, recall=options.recall or _MIN_RECALL)
        super().__init__({base: 1}, options)
        self._base_alone = TokenEnsemble({base: 1}, options)
        self.models, self.strengths, tokenizer = [base, *strengths], strengths, base.tokenizer
        self.offsets = [VoiceOffset(*pair, tokenizer) for pair in references.items()]
        self.identity_map = get_token_map(tokenizer, tokenizer)
        self.suffix = ""
        if isinstance(options, GenerateOptions | InfillOptions):
            self.suffix = (options.suffix or "").strip()
        self.direction = (options.direction or "").strip() if options.direction_strength else ""
        self.styles = list_styles(strengths) if tokenizer.chat_template else {}
        self.director: Director | None = None
        if tokenizer.chat_template:
            strength, styles = options.direction_strength, list(self.styles.values())
            self.director = Director(base, self.direction, strength, self.suffix, styles)

        blend, indexes = self.blend, {voice: 1 + i for i, voice in enumerate(references)}
        blend.weights, blend.is_product = [1 - sum(strengths.values()), *strengths.values()], True
        blend.logits_indexes = [indexes.get(model, 0) for model in self.models]
        blend.voices = [model.get_voice_ngrams(tokenizer) for model in self.models]
        self.uses_ngrams = bool(self.recall or any(blend.voices))

        self._voice_models = {m.network: m for pair in references.items() for m in pair}
        self.chat_row_count = 2 if self.director and (self.direction or self.suffix) else 0
        row_models = [*[base] * (1 + self.chat_row_count), *self._voice_models.values()]
        row_counts = Counter(model.network.base for model in row_models)
        self.batch_fraction = min(
            max(n / net.max_batched_tokens for net, n in row_counts.items()), 1
        )
        # A pass reads a network's weights once for all its rows.
        self.cost = sum({model.network.base: model.parameters for model in row_models}.values())
        is_flat = base.network.has_flat_step_cost
        self.flat_cost_networks = frozenset(map(id, row_counts) if is_flat else ())

    def create_sequence(self, context: TokenizedText) -> OffsetSequence:
        return OffsetSequence(self, context)

    def create_ngram_index(self, runner: ModelRunner, context: TokenizedText) -> NgramIndex | None:
        if context.is_chat_prompt and self.recall == _MIN_RECALL and not any(self.blend.voices):
            return None  # Disable the copy penalty, since a reply may quote the chat.
        return super().create_ngram_index(runner, context)

    def prefill_part(
        self, job: Job, context: TokenizedText, max_count: int | None
    ) -> Work[tuple[int, int]]:
        ids, network = self.build_plain_prompt(context, array("i")), self.primary_model.network
        state = job.engine.prefix_cache.find_longest_prefix(network, ids, ())
        if max_count is None or state.pending_count <= max_count:
            yield from self.prefill(job, context)
            return len(ids), len(ids)
        part = ids[: state.computed_count + max_count + 1]
        yield from _prefill_row(job, self.primary_model, part, self.identity_map, [state])
        return len(part) - 1, len(ids)

    def heal_last_word(
        self, job: Job, context: TokenizedText, is_usable: SplitFilter
    ) -> Work[TokenizedText]:
        """Heal only the last token, since each split of the word would need prompts of its own."""
        yield from ()
        return context

    def score(self, job: Job, sequences: list[Sequence], targets: list[int]) -> Work[LogprobTables]:
        tables = np.zeros((len(targets), len(sequences), *self.blend.table_shape))
        for index, sequence in enumerate(sequences):
            assert isinstance(sequence, OffsetSequence)
            for position, target in enumerate(targets):
                yield from sequence.prepare(job)
                next_ids = targets[position : min(position + MAX_ROWS, len(targets) - 1)]
                for row in sequence.rows.values():
                    if row.needs_pass:
                        yield None
                        row.compute_lookahead(job.engine.runner, next_ids)
                yield None
                sequence.combine_rows()
                tables[position, index] = job.engine.runner.score(self.blend, [sequence], [target])
                sequence.append(target)
        return self.check_finite(tables)

    def list_banned_words(self) -> list[str]:
        voices = (voice for voice, strength in self.strengths.items() if strength)
        return [word for model in (self.primary_model, *voices) for word in model.banned]

    def estimate_memory(self, prompt_length: int, sequence_count: int, new_length: int) -> int:
        base = self.primary_model.network
        prompt_length += self._count_template_tokens()
        total = self._base_alone.estimate_memory(prompt_length, sequence_count, new_length)
        own_bytes = self.chat_row_count * base.estimate_cache_bytes(
            self._count_reserved_tokens() + new_length
        )
        for network in self._voice_models:  # A voice may use two tokens per base token.
            total += network.estimate_cache_bytes(VOICE_PROMPT_TOKENS)
            own_bytes += network.estimate_fork_bytes(VOICE_PROMPT_TOKENS, 2 * new_length)
        networks = [*[base] * (1 + self.chat_row_count), *self._voice_models]
        row_bytes = [(network.logits[0].nbytes, network.max_batched_tokens) for network in networks]
        total += sum(size * lookahead_count for size, lookahead_count in row_bytes)
        own_bytes += 3 * sum(size for size, _ in row_bytes)
        own_bytes += 2 * len(self.models) * base.logits[0].nbytes
        return int(total + sequence_count * own_bytes)

    def exceeds_window(self, token_count: int) -> bool:
        return super().exceeds_window(token_count + self._count_template_tokens())

    def build_plain_prompt(self, context: TokenizedText, generated_ids: array[int]) -> array[int]:
        """Return the ids of the plain row, with which those of the chat rows start."""
        ids, policy = context.ids, context.get_window_policy(self.tokenizer)
        window = self.primary_model.network.window
        if self.director and not context.is_chat_prompt:
            head_ids, start_count = self.director.head_ids, len(self.tokenizer.start_ids)
            ids = head_ids + self.director.frame.escape_ids(ids[start_count:])
            policy = WindowPolicy(len(head_ids) + policy.keep_count - start_count)
            window = window and window - self._count_reserved_tokens()
        ids = policy.truncate_prompt(ids, self.prompt_window, window)
        return policy.truncate(ids + generated_ids, window, False)

    def _count_template_tokens(self) -> int:
        """Return the most tokens that a row has besides the story."""
        return len(self.director.head_ids) + self._count_reserved_tokens() if self.director else 0

    def _count_reserved_tokens(self) -> int:
        window = self.primary_model.network.window or 4 * _INSTRUCTION_TOKENS
        return min(_INSTRUCTION_TOKENS, window // 4) if self.director else 0


class OffsetSequence(TokenSequence):
    """Its `states` are empty: the runner samples from the `logits` of `combine_rows`."""

    ensemble: OffsetEnsemble

    def __init__(self, ensemble: OffsetEnsemble, context: TokenizedText) -> None:
        super().__init__(ensemble, context)
        self.rows: dict[RowKey, Row] = {}
        # The base's prompts are built from `_anchor` generated tokens. Later ones are appended.
        self._anchor, self._anchor_styles = 0, ensemble.styles
        self._fades: dict[int, Fade] = {}  # Keyed by the generated token count.
        self._direction_offset: Logits | None = None  # Set by `combine_rows`.

    @property
    def _fade(self) -> Fade:
        return self._fades[len(self._generated_ids)]

    def fork(self) -> Self:
        other = super().fork()
        other.rows = {key: row.fork() for key, row in self.rows.items()}
        other._fades = dict(self._fades)
        return other

    def list_states(self) -> list[ModelSequenceState]:
        return [row.state for row in self.rows.values()]

    def rewind(self, job: Job, position: int, unsent_count: int) -> Work[Self]:
        self._checkpoints = self._checkpoints + [s for s in self.list_states() if s.is_truncatable]
        self.rows, self._anchor = {}, min(self._anchor, position)
        return super().rewind(job, position, unsent_count)

    def prepare(self, job: Job) -> Work[int]:
        ensemble, position = self.ensemble, len(self._generated_ids)
        if position not in self._fades or self._fade.direction != ensemble.direction:
            self._fades[position], self._anchor = Fade(ensemble.direction), position
        if self._anchor_styles != ensemble.styles:  # A new instruction follows the text so far.
            self._anchor, self._anchor_styles = position, ensemble.styles
        is_full = any(state.remaining_steps < 1 for state in self.list_states())
        if is_full or self._prefilled_ensemble is not ensemble:
            yield from self._update_rows(job)
        if self._prefilled_ensemble is not ensemble:
            self._finish_prefill(job, ensemble)
        return 1

    def combine_rows(self) -> None:
        ensemble, vocab_size = self.ensemble, self.ensemble.blend.vocab_size
        plain, undirected, directed = (
            self.rows[key].compute_logprobs(vocab_size) if key in self.rows else None
            for key in (PLAIN, UNDIRECTED, DIRECTED)
        )
        assert plain is not None
        self.logits = np.empty((1 + len(ensemble.offsets), pad_vocab_size(vocab_size)), np.float32)
        self.logits[:, vocab_size:], base = MASKED_LOGIT, self.logits[0, :vocab_size]
        if director := ensemble.director:
            plain, self._direction_offset = director.combine_logprobs(
                plain, undirected, directed, self._fade
            )
        base[:] = plain
        may_end = ensemble.suffix and len(self._generated_ids) >= _MIN_TOKENS_BEFORE_SUFFIX
        if director and not (self._context.is_chat_prompt or may_end):
            base[list(ensemble.tokenizer.end_ids)] -= _END_PENALTY
        logprobs: dict[Network, Logits] = {}
        recent_ids = self._context.ids[-LOOP_TOKENS:] + self._generated_ids[-LOOP_TOKENS:]
        for offset, member_logits in zip(ensemble.offsets, self.logits[1:], strict=True):
            voice, reference = offset.voice.network, offset.reference.network
            for network in {voice, reference} - logprobs.keys():
                logprobs[network] = self.rows[network].compute_logprobs(offset.vocab_size)
            shift = offset.compute_offset(logprobs[voice], logprobs[reference], recent_ids)
            if offset.voice in ensemble.styles and not self._context.is_chat_prompt:
                shift *= _NAMED_VOICE_SCALE
            if self._direction_offset is not None:
                shift = exempt_directed_tokens(shift, self._direction_offset)
            np.add(base, shift, out=member_logits[:vocab_size])

    def append(self, token_id: int) -> None:
        """Extend every row by `token_id`, after `combine_rows`."""
        self._generated_ids.append(token_id)
        self._extend_rows(token_id)

    def take_outputs(
        self, detokenizer: IncrementalDetokenizer
    ) -> Iterator[tuple[tuple[int, ...], Token]]:
        for ids, token in super().take_outputs(detokenizer):
            token.direction = self._fade.fraction if self.ensemble.direction else None
            yield ids, token

    def _take_sampled(self, max_count: int) -> tuple[list[int], LogprobTables]:
        ids, tables = super()._take_sampled(max_count)
        if ids:  # A decode request has one step.
            self._extend_rows(ids[0])
        return ids, tables

    def _extend_rows(self, token_id: int) -> None:
        position, director = len(self._generated_ids), self.ensemble.director
        fade = self._fades[position - 1]
        if director and self._direction_offset is not None:
            fade = director.advance_fade(fade, token_id, float(self._direction_offset[token_id]))
            if not director.get_weight(fade):
                del self.rows[DIRECTED]
        self._fades[position] = fade
        for row in self.rows.values():
            row.append(token_id)

    def _update_rows(self, job: Job) -> Work[None]:
        """Prefill each row that is new or exceeds its window, and keep the others."""
        ensemble, base, rows = self.ensemble, self.ensemble.primary_model, dict[RowKey, Row]()
        known = [*self._context.retained_states, *self._checkpoints, *self.list_states()]
        prompts, window = self._build_base_prompts(), base.network.window
        if window and max(map(len, prompts.values())) > window:
            self._anchor = len(self._generated_ids)
            prompts = self._build_base_prompts()
        for key, ids in prompts.items():
            rows[key] = yield from _prefill_row(job, base, ids, ensemble.identity_map, known)
            known.append(rows[key].state)
        for offset in ensemble.offsets:
            models = offset.voice, offset.reference
            ids = offset.build_prompt(self._context, self._generated_ids)
            for model in (model for model in models if model.network not in rows):
                rows[model.network] = yield from _prefill_row(
                    job, model, ids, offset.token_map, known
                )
        for state in self.list_states():  # Steering may add a removed voice again.
            job.engine.prefix_cache.store_state(state)
        self.rows = rows
        self._checkpoints = [state.fork() for state in self.list_states()]

    def _build_base_prompts(self) -> dict[RowKey, array[int]]:
        director, ids = self.ensemble.director, self._generated_ids
        plain_ids = self.ensemble.build_plain_prompt(self._context, ids[: self._anchor])
        prompts: dict[RowKey, array[int]] = {PLAIN: plain_ids}
        has_chat_rows, is_story = self.ensemble.chat_row_count > 0, not self._context.is_chat_prompt
        if director and is_story and (has_chat_rows or self.ensemble.styles):
            # With only a style to ask for, this row replaces the plain one, and so adds no cost.
            key = UNDIRECTED if has_chat_rows else PLAIN
            prompts[key] = director.build_story_prompt(plain_ids, is_directed=False)
        if director and director.get_weight(self._fade):
            prompts[DIRECTED] = (
                director.build_chat_prompt(plain_ids)
                if self._context.is_chat_prompt
                else director.build_story_prompt(plain_ids, is_directed=True)
            )
        return {key: prompt + ids[self._anchor :] for key, prompt in prompts.items()}


def _prefill_row(
    job: Job, model: Model, ids: array[int], token_map: TokenMap, known: list[ModelSequenceState]
) -> Work[Row]:
    """`known` are states that may hold a prefix of `ids`, besides those in the prefix cache."""
    cache, network = job.engine.prefix_cache, model.network
    ids = WindowPolicy().truncate(ids, network.window, False)
    state = cache.find_longest_prefix(network, ids, known)
    yield from cache.prefill(job.engine.runner, state)
    return Row(state, token_map)
