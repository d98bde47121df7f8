"""A tokenized prompt that can be extended by token ids or by text."""

import copy
from array import array
from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import Self

from msgspec.structs import replace

from playground.backends.runner import ModelRunner, NgramIndex
from playground.backends.sequence_state import ModelSequenceState
from playground.engine.job import Job, Work
from playground.engine.prefix_cache import count_common_prefix
from playground.engine.window import WindowPolicy
from playground.models.model import Model
from playground.tokenization.detokenizer import IncrementalDetokenizer, decode_tokens
from playground.tokenization.healing import WordSplit, list_word_splits
from playground.tokenization.punctuation import get_last_paragraph
from playground.tokenization.tokenizer import Prompt, Tokenizer

_MAX_CONTINUATION_TOKENS = 8  # Later tokens depend little on the preceding text.
_MAX_UNSHARED_TOKENS = 1000  # The limit on prompt tokens that each sequence indexes separately.
_UNSTABLE_TOKENS = 8  # The last tokens may change when text is appended.
_TAIL_LENGTH = 100  # Trailing characters to retokenize on append. At most two words change.


class TokenizedText:
    """An immutable text with its token ids. Each `with_` method returns a new one.

    It retains its prefilled model states, so that an extension is not prefilled again.
    """

    is_chat_prompt = False  # Whether `ids` are a whole prompt in a chat template, not a story.

    def __init__(
        self,
        tokenizer: Tokenizer,
        text: str,
        heal: bool = False,
        ids: Sequence[int] | None = None,
        notes: str = "",
        is_verbatim: bool = False,
    ) -> None:
        """`ids`, if given, replace the tokenization of `notes` and `text`.

        With `is_verbatim`, the text is encoded by `Tokenizer.verbatim`.
        """
        self._is_verbatim, encoder = is_verbatim, tokenizer.verbatim if is_verbatim else tokenizer
        if ids:
            prompt = Prompt(list(ids))
        else:
            prompt = encoder.encode_prompt(format_notes_prefix(notes) + text, heal)
        self.tokenizer, self.text, self.notes, self.is_healed = tokenizer, text, notes, heal
        self.ids, self.healed_prefix = array("i", prompt.ids), prompt.healed_prefix
        self.decoder = IncrementalDetokenizer(tokenizer, prompt)
        self.retained_states: list[ModelSequenceState] = []
        self._indexed_prefix: tuple[array[int], NgramIndex] | None = None

    def with_text(self, text: str, heal: bool = False) -> TokenizedText:
        """Append `text`. Only the tail is tokenized, if that gives the same ids as the whole."""
        text = self.decoder.create_continuation().flush() + text
        extended = self._with_new_tail(text, heal) if len(self.text) > _TAIL_LENGTH else None
        extended = extended or TokenizedText(
            self.tokenizer, self.text + text, heal, None, self.notes, self._is_verbatim
        )
        extended.retained_states, extended._indexed_prefix = (
            self.retained_states,
            self._indexed_prefix,
        )
        return extended

    def with_text_async(self, job: Job, text: str, heal: bool = False) -> Work[TokenizedText]:
        """Like `with_text`, but tokenize a long text off the engine's thread."""
        return job.tokenize(len(self.text) + len(text), lambda: self.with_text(text, heal))

    def _with_new_tail(self, text: str, heal: bool) -> TokenizedText | None:
        tail = self.text[-_TAIL_LENGTH:]
        old_ids = array("i", self.tokenizer.encode_prompt(tail, self.is_healed).ids)
        prompt = self.tokenizer.encode_prompt(tail + text, heal)
        common_length = count_common_prefix(old_ids, prompt.ids)
        replaced_ids = old_ids[common_length - 1 :]
        if common_length <= 1 or self.ids[-len(replaced_ids) :] != replaced_ids:
            return None
        extended = copy.copy(self)
        extended.text = self.text + text
        extended.is_healed = heal
        extended.healed_prefix = prompt.healed_prefix
        extended.ids = self.ids[: -len(replaced_ids)] + array("i", prompt.ids[common_length - 1 :])
        # A quotation may have opened before the tail.
        paragraph = get_last_paragraph(extended.text)
        extended.decoder = IncrementalDetokenizer(
            self.tokenizer, replace(prompt, paragraph=paragraph)
        )
        return extended

    def with_tokens(self, ids: Sequence[int], text: str, decoder: IncrementalDetokenizer) -> Self:
        extended = copy.copy(self)
        extended.ids, extended.text = self.ids + array("i", ids), self.text + text
        extended.decoder = decoder.create_continuation()
        extended.is_healed = self.is_healed and not ids
        return extended

    def split(self, token_count: int) -> tuple[TokenizedText, str]:
        """Return the context of the first `token_count` ids, and the text after them."""
        texts = self.tokenizer.spellings.texts
        tail_length = sum(len(texts[token_id]) for token_id in self.ids[token_count:])
        cut = max(len(self.text) - len(self.healed_prefix) - tail_length, 0)
        ids = self.ids[:token_count] or self.tokenizer.encode_prompt("", False).ids
        prefix = TokenizedText(self.tokenizer, self.text[:cut], ids=ids, notes=self.notes)
        prefix.retained_states = self.retained_states
        return prefix, self.text[cut:]

    def list_word_splits(self) -> list[WordSplit]:
        """Return the ways to heal a last word of several tokens. The first is the current one."""
        if not (self.is_healed and self.decoder.healed_prefix):
            return []
        return list_word_splits(self.tokenizer, self.text, self.ids, self.decoder.healed_prefix)

    def without_last_word(self, split: WordSplit) -> Self:
        """Return a copy whose ids end before the last word, given the current `split` of it."""
        stem = copy.copy(self)
        kept_ids = self.ids[: len(self.ids) - len(split.head_ids)]
        stem.ids = kept_ids or array("i", self.tokenizer.encode_prompt("", False).ids)
        return stem

    def with_word_split(self, stem: Self, split: WordSplit | None) -> Self:
        """Return a copy that is healed by `split`, if given, and reuses the states of `stem`."""
        healed = copy.copy(self)
        healed.retained_states, healed._indexed_prefix = stem.retained_states, stem._indexed_prefix
        if split:
            healed.ids, healed.healed_prefix = stem.ids + array("i", split.head_ids), split.suffix
            healed.decoder = self.decoder.with_healed_prefix(split.suffix, split.allowed_ids)
        return healed

    def retokenize_text(
        self, job: Job, tokenizer: Tokenizer, notes: str, heal: bool = False
    ) -> Work[TokenizedText]:
        """Return the same text with `tokenizer` and `notes`, healed if either requests it."""
        heal |= self.is_healed
        if (tokenizer, notes, heal) == (self.tokenizer, self.notes, self.is_healed):
            return self
        other = yield from job.tokenize(
            len(self.text),
            lambda: TokenizedText(tokenizer, self.text, heal, None, notes, self._is_verbatim),
        )
        other.retained_states = self.retained_states
        return other

    def create_ngram_index(self, runner: ModelRunner) -> NgramIndex:
        """Return a new index of the notes and the text, which shares most of an earlier one."""
        ids, shared_index = self._indexed_prefix or (array("i"), None)
        unshared_count = len(self.ids) - len(ids)
        if not shared_index or self.ids[: len(ids)] != ids or unshared_count > _MAX_UNSHARED_TOKENS:
            start = self._count_note_tokens(self.tokenizer)
            ids = self.ids[: max(len(self.ids) - _UNSTABLE_TOKENS, start)]
            # Join the notes into one line, so that a leading name is tokenized as in prose.
            notes = (
                self.tokenizer.encode(" ".join([".", *self.notes.split(), "."])) if start else []
            )
            shared_index = runner.create_ngram_index(
                self.tokenizer, array("i", notes) + ids[start:], len(notes)
            )
            # Healing may have removed the notes' last token, which must not be indexed as text.
            self._indexed_prefix = (ids, shared_index) if len(ids) >= start else None
        return runner.create_ngram_index(self.tokenizer, self.ids[len(ids) :], earlier=shared_index)

    def get_window_policy(self, tokenizer: Tokenizer) -> WindowPolicy:
        """Return the policy that pins the BOS token and the notes, in the ids of `tokenizer`."""
        return WindowPolicy(self._count_note_tokens(tokenizer) or len(tokenizer.start_ids))

    def _count_note_tokens(self, tokenizer: Tokenizer) -> int:
        return len(tokenizer.encode(format_notes_prefix(self.notes))) if self.notes else 0

    def prefill(
        self,
        job: Job,
        model: Model,
        prompt_window: int | None,
        extra_ids: Iterable[int] = (),
        checkpoints: Iterable[ModelSequenceState] = (),
    ) -> Work[ModelSequenceState]:
        """Return a state prefilled with all but the last token of the text and `extra_ids`.

        The text is truncated to `prompt_window` tokens. `checkpoints` may be reused.
        """
        retokenized = yield from self.retokenize_text(job, model.tokenizer, self.notes)
        network, policy = model.network, retokenized.get_window_policy(retokenized.tokenizer)
        ids = policy.truncate_prompt(retokenized.ids, prompt_window, network.window)
        ids = policy.truncate(ids + array("i", extra_ids), network.window, network.is_seq2seq)
        cache = job.engine.prefix_cache
        state = cache.find_longest_prefix(network, ids, [*self.retained_states, *checkpoints])
        yield from cache.prefill(job.engine.runner, state)
        return state

    def slide_window(self, job: Job, state: ModelSequenceState, tokenizer: Tokenizer) -> Work[None]:
        """Drop the oldest tokens of `state`, which continues this text, and prefill the others.

        The result replaces the retained states of its network. So the old window is freed, and
        other samples share the new one even if the prefix cache cannot hold it.
        """
        cache, network = job.engine.prefix_cache, state.network
        cache.store_state(state)
        policy = self.get_window_policy(tokenizer)
        ids = policy.truncate(state.token_ids, network.window, network.is_seq2seq)
        state.restore(cache.find_longest_prefix(network, ids, [state, *self.retained_states]))
        state.token_ids = ids
        self.retained_states = [
            other for other in self.retained_states if other.network is not network
        ]
        yield from cache.prefill(job.engine.runner, state)
        self.retained_states = [*self.retained_states, state.fork()]

    def count_state_bytes(self) -> int:
        """Return the bytes of `retained_states`. A shared allocation counts once."""
        caches = [state.cache for state in self.retained_states if state.cache is not None]
        return sum(ChainMap(*(cache.get_allocations() for cache in caches)).values())

    def retain_states(self, states: list[ModelSequenceState]) -> None:
        """Retain `states` for the next prefill.

        Some older states are also kept, since appended text may change the last tokens.
        """
        if states:
            self.retained_states = [
                *self.retained_states[-2 * len(states) :],
                *(state.fork() for state in states),
            ]


def format_notes_prefix(notes: str) -> str:
    """Format `notes` as a paragraph that precedes the text."""
    return notes.strip() + "\n\n" if notes.strip() else ""


def truncate_continuation(tokenizer: Tokenizer, text: str) -> str:
    """Return the prefix of `text` that its first tokens cover when other text precedes it."""
    ends = [end - 1 for _, end in tokenizer.encode_with_offsets("a" + text[:200])[1] if end > 1]
    return text[: max(ends[:_MAX_CONTINUATION_TOKENS], default=0)]


def encode_continuation(tokenizer: Tokenizer, text: str) -> tuple[list[int], list[str]]:
    """Return the ids and texts of the first tokens of `text` when other text precedes it."""
    for anchor in "a.":
        old_ids = tokenizer.encode(anchor)
        new_ids = tokenizer.encode_prompt(anchor + text[:200], False).ids
        if (common_length := count_common_prefix(old_ids, new_ids)) == len(old_ids):
            break
    first = slice(common_length, common_length + _MAX_CONTINUATION_TOKENS)
    return new_ids[first], decode_tokens(tokenizer, new_ids)[first]
