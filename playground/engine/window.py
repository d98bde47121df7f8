"""Truncates a token sequence that exceeds a model's context window."""

import itertools
from array import array
from typing import NamedTuple

import numpy as np

_HASHED_TOKENS = 4  # The length of the n-gram that is hashed at each candidate window start.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# To bound its run time, `_drop_oldest` first skips whole multiples of this many windows. Slides
# from different offsets converge quickly, so the final window start does not change.
_MAX_SLID_WINDOWS = 32


class WindowPolicy(NamedTuple):
    """Specifies which tokens of a sequence are retained on truncation.

    `keep_count` leading tokens are pinned: the BOS token, the notes or a chat's system message.
    `chat_prompts` holds a chat's prompt, followed by renderings with successively fewer turns.
    """

    keep_count: int = 0
    chat_prompts: tuple[array[int], ...] = ()

    def truncate(self, tokens: array[int], window: int | None, is_seq2seq: bool) -> array[int]:
        """Return at most `window` of `tokens`.

        First drop a chat's oldest turns. Then drop about half of the unpinned tokens at once, since
        each slide needs a new prefill.
        """
        if not window or len(tokens) <= window:
            return tokens
        for prompt, shorter_prompt in itertools.pairwise(self.chat_prompts):
            if len(tokens) > window and tokens[: len(prompt)] == prompt:
                tokens = shorter_prompt + tokens[len(prompt) :]
        keep_count = self._count_pinned_tokens(window)
        if is_seq2seq:
            return tokens[:keep_count] + tokens[keep_count:][keep_count - window :]
        return _drop_oldest(tokens, keep_count, window - keep_count)

    def truncate_prompt(
        self, tokens: array[int], prompt_window: int | None, window: int | None
    ) -> array[int]:
        """Keep at most `prompt_window` unpinned tokens, unless `window` is the stricter limit.

        If both limits applied, a generation and the next prompt would slide to different offsets.
        """
        if not prompt_window:
            return tokens
        if window and prompt_window >= window - self._count_pinned_tokens(window):
            return tokens
        return _drop_oldest(tokens, self.keep_count, prompt_window)

    def _count_pinned_tokens(self, window: int) -> int:
        limit = get_max_pinned_chat_tokens(window) if self.chat_prompts else window // 2
        return min(self.keep_count, limit)


def get_max_pinned_chat_tokens(window: int) -> int:
    return window * 3 // 4


def get_min_stride(capacity: int) -> int:
    """Return the minimum number of tokens that a slide drops, given `capacity` unpinned tokens."""
    return max(capacity * 3 // 8, 1)


def _drop_oldest(tokens: array[int], keep_count: int, capacity: int) -> array[int]:
    """Keep the first `keep_count` tokens, and slide until at most `capacity` others remain.

    Each slide advances by 3/8 to 5/8 of `capacity`, to the n-gram with the lowest hash. The window
    start is thus content-defined: an earlier edit that shifts the offsets does not change it.
    """
    ids, period = np.frombuffer(tokens, np.uint32), _MAX_SLID_WINDOWS * capacity
    start = keep_count + max((len(ids) - keep_count) // period - 1, 0) * period
    while len(ids) - start > capacity:
        first = start + get_min_stride(capacity)
        candidates = ids[first : start + capacity + 1][: capacity // 4 + _HASHED_TOKENS]
        hashes = np.zeros(max(len(candidates) - _HASHED_TOKENS + 1, 1), np.uint64)
        for offset in range(min(_HASHED_TOKENS, len(candidates))):
            hashes = (hashes + candidates[offset:][: len(hashes)]) * _HASH_MULTIPLIER
        start = first + int(hashes.argmin())
    return tokens[:keep_count] + tokens[start:]
