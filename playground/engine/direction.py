"""Directs a chat model: the prompts of its three rows, their weights, and the direction's fade.

The plain row reads the story as the assistant's turn, and continues it there. The undirected and
the directed rows close that turn, add the user's instruction, and reply to it. All three start with
the same tokens, and so share the story's KV blocks.
"""

from array import array
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from playground.backends.runner import Logits
from playground.engine.story_prompts import EXAMPLES, TURNS, format_instruction
from playground.models.model import Model
from playground.tokenization.chat_frame import get_frame_with_examples
from playground.tokenization.sentences import TERMINATOR_OR_NEWLINE, ends_sentence

_SUFFIX_CHARACTERS = 120
_ECHOED_TOKENS = 14  # The reply starts with up to this many of the story's last tokens.

# The weight of the chat row, given a direction or a suffix. The plain row has 1 - `_CHAT_WEIGHT`.
# With no plain row, the text copies the direction's words and tense.
_CHAT_WEIGHT = 0.6
_OFFSET_GAIN = 0.9  # The weight of the direction's offset at a `direction_strength` of 1.
_SUFFIX_WEIGHT = 0.5  # The minimum weight of the direction's offset while there is a suffix.
# Clamps in nats: a ratio of tiny probabilities is noise, and a large offset copies the direction.
_MIN_LOGPROB, _MAX_OFFSET = -12, 4
# The `Fade.evidence` in nats that satisfies a direction: a constant, plus a term per token of it.
_MIN_EVIDENCE, _EVIDENCE_PER_TOKEN = 4, 1
# Until a direction is satisfied, `Fade.urgency` increases per token, up to `_MAX_URGENCY`.
_MAX_URGENCY, _URGENCY_PER_TOKEN = 1.6, 1 / 30
_MIN_FRACTION = 0.25  # A fading direction ends below this fraction of its strength.


class Fade(NamedTuple):
    """The decay state of `direction`'s weight at one token position."""

    direction: str
    evidence: float = 0  # The sum of the direction's offsets of the tokens so far.
    fraction: float = 1  # The fraction of `direction_strength` that still applies.
    urgency: float = 1  # A multiplier on the weight, until the direction is satisfied.


class Director:
    def __init__(
        self, base: Model, direction: str, strength: float, suffix: str, styles: Collection[str]
    ) -> None:
        self.frame = get_frame_with_examples(base.tokenizer, EXAMPLES, TURNS, base.network.window)
        self.head_ids, self._turn_ids, self._tail_ids = self.frame.segments
        self._styles = styles
        self._texts, self._direction = base.tokenizer.spellings.texts, direction
        self._strength, self._suffix = strength, suffix[:_SUFFIX_CHARACTERS].partition("\n")[0]
        token_count = len(self.frame.encode_text(direction))
        self._required_evidence = _MIN_EVIDENCE + _EVIDENCE_PER_TOKEN * token_count

    def get_weight(self, fade: Fade) -> float:
        """Return the weight of the direction's offset. At 0, the directed row is not computed."""
        weight = self._strength * fade.fraction * fade.urgency if self._direction else 0
        return max(weight, _SUFFIX_WEIGHT if self._suffix else 0)

    def build_story_prompt(self, plain_ids: array[int], is_directed: bool) -> array[int]:
        """Return the ids of a chat row, given those of the plain row."""
        request = (self._direction, self._suffix) if is_directed else ()
        instruction_ids = self.frame.encode_text(format_instruction(self._styles, *request))
        echo_ids = plain_ids[self._find_echo_start(plain_ids) :]
        if echo_ids and (first_text := self._texts[echo_ids[0]]).startswith(" "):
            echo_ids[:1] = self.frame.encode_text(first_text[1:])
        return plain_ids + self._turn_ids + instruction_ids + self._tail_ids + echo_ids

    def build_chat_prompt(self, chat_ids: array[int]) -> array[int]:
        """Return the prompt of a whole chat, with the direction at the end of its last message."""
        turn_ends = np.flatnonzero(np.isin(chat_ids, self._tail_ids[:1]))
        end = int(turn_ends[-1]) if turn_ends.size else len(chat_ids)
        return chat_ids[:end] + self.frame.encode_text("\n\n" + self._direction) + chat_ids[end:]

    def combine_logprobs(
        self, plain: Logits, undirected: Logits | None, directed: Logits | None, fade: Fade
    ) -> tuple[Logits, Logits | None]:
        """Return the base's logits, and the direction's offset if there is a `directed` row.

        In a chat, `plain` is also the undirected row.
        """
        baseline = plain if undirected is None else undirected
        if directed is None:
            return plain + _CHAT_WEIGHT * (baseline - plain), None
        offset = np.maximum(directed, _MIN_LOGPROB) - np.maximum(baseline, _MIN_LOGPROB)
        offset, weight = np.clip(offset, -_MAX_OFFSET, _MAX_OFFSET), self.get_weight(fade)
        chat = baseline + min(weight, 1) * (directed - baseline)
        return plain + _CHAT_WEIGHT * (chat - plain) + _OFFSET_GAIN * weight * offset, offset

    def advance_fade(self, fade: Fade, token_id: int, offset: float) -> Fade:
        """Halve `fade.fraction` at each sentence end after `_required_evidence` is reached."""
        evidence, fraction = fade.evidence + offset, fade.fraction
        is_satisfied = fraction < 1 or evidence >= self._required_evidence
        if is_satisfied and TERMINATOR_OR_NEWLINE.search(self._texts[token_id]):
            fraction = fraction / 2 if fraction > _MIN_FRACTION else 0
        urgency = 1 if is_satisfied else min(fade.urgency + _URGENCY_PER_TOKEN, _MAX_URGENCY)
        return Fade(fade.direction, evidence, fraction, urgency)

    def _find_echo_start(self, ids: array[int]) -> int:
        """Return the index of the first sentence start in the last tokens, or else word start."""
        texts, first = (
            self._texts,
            max(len(ids) - _ECHOED_TOKENS, min(len(self.head_ids), len(ids))),
        )
        for index in range(first, len(ids)):
            before = "".join(texts[token_id] for token_id in ids[max(index - 4, 0) : index])
            following = texts[ids[index]]
            if following.strip() and (before.endswith("\n") or ends_sentence(before, following)):
                return index
        return next((i for i in range(first, len(ids)) if texts[ids[i]].startswith(" ")), first)


def exempt_directed_tokens(voice_offset: Logits, direction_offset: Logits) -> Logits:
    """Return `voice_offset`, without its penalty on the tokens that the direction favors.

    A voice of old books would otherwise suppress an event's modern words, and so the event.
    """
    raised: Logits = np.minimum(voice_offset + 2 * direction_offset, 0)
    return np.maximum(voice_offset, raised, out=raised)
