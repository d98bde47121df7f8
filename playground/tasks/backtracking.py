"""Enforce bans by backtracking: rewind to the start of a banned phrase, and resample.

The sampler does not check bans, so text without a match costs one scan per decode slice. On a
match, the phrase's first token is excluded at its position. The result depends only on the text,
never on how many tokens a slice decoded after the match.
"""

import sys
from collections.abc import Callable

from playground.engine.job import Job, Work
from playground.protocol.errors import BadRequest
from playground.sampling.bans import BanMatcher
from playground.sampling.constraint import Constraint
from playground.tasks.completion import Completion
from playground.tokenization.normalization import normalize

MAX_ATTEMPTS = 256  # The maximum number of retries for matches at one character offset.
# The number of characters rescanned, which covers any partial match and its whitespace.
_LOOKBACK = 200
# The decode steps in the first slice after a retry. `max_steps` then doubles per slice.
_MIN_STEPS = 4


class BanBacktracker:
    """The ban state of one completion. Offsets index its text; negative ones index the prompt."""

    def __init__(
        self, completion: Completion, prompt: str, is_separate: bool, seed: int, index: int
    ) -> None:
        """If `is_separate`, the completion starts a word even where `prompt` ends with a letter."""
        self._completion, self._seed, self._index = completion, seed, index
        self._prompts = [normalize(prompt[-_LOOKBACK:]), *([""] if is_separate else [])]
        self._matcher: BanMatcher | None = None
        self.safe_length = 0  # The text up to this offset will not be discarded.
        self._scan_start = -_LOOKBACK
        # Ignore matches that end by this offset: in the prompt, or in text that precedes the ban.
        self._min_end = 0
        # The offset of the latest match. It never decreases, since earlier text may have been sent.
        self._match_start = -1
        self._position = 0  # The token position of the latest or next retry. It never decreases.
        self._excluded_ids: list[int] = []  # The token ids excluded at `_position`.
        self._attempt_count = self._retry_count = self._retry_token_count = 0
        # A snapshot of the constraint at the last retry, and its token position.
        self._constraint: tuple[Constraint, int] | None = None
        if completion.constraint:
            self._constraint = completion.constraint.fork(), 0

    @property
    def max_steps(self) -> int:
        """The step limit of the next decode slice, since a retry discards tokens after a match."""
        if not self._retry_count:
            return sys.maxsize
        return max(_MIN_STEPS, self._completion.token_count - self._retry_token_count)

    def set_matcher(self, matcher: BanMatcher | None) -> None:
        if matcher is not self._matcher:
            self._matcher, self._min_end = matcher, self.safe_length
            self._scan_start = self.safe_length - _LOOKBACK

    def has_match(self) -> bool:
        """Scan new text and update `safe_length`. If True, the caller must retry or close."""
        text, is_final = self._completion.text, bool(self._completion.finish)
        if not self._matcher:
            self.safe_length = len(text)
            return False
        start, match_starts, open_start = self._scan_start, [], len(text)
        for prompt in self._prompts:
            # Include one character before `start`, to detect a word boundary there.
            origin = max(start - 1, -len(prompt))
            window = prompt[origin:] + text if origin < 0 else text[origin:]
            result = self._matcher.find_banned_phrase(
                window, start - origin, self._min_end - origin, is_final
            )
            open_start = min(open_start, origin + result.safe_length)
            if result.match_start is not None:
                match_starts.append(origin + result.match_start)
        if not match_starts:
            self._scan_start, self.safe_length = open_start, max(self.safe_length, open_start)
            return False
        start = max(min(match_starts), self._min_end)
        # Skip whitespace at `start`: if the phrase began in the prompt, excluding its space token
        # would corrupt the preceding word.
        start = min(len(text) - len(text[start:].lstrip()), len(text) - 1)
        if start > self._match_start:
            self._match_start, self._attempt_count = start, 0
        self._scan_start = min(match_starts) - _LOOKBACK
        return True

    def retry_from_match(self, job: Job, configure: Callable[[], object]) -> Work[None]:
        """Rewind to the match and exclude its first token. `configure` applies the settings."""
        completion = self._completion
        position = max(completion.find_position(self._match_start), self._position)
        first_position, sampled_ids = completion.list_sampled_ids()
        self._attempt_count += 1
        if self._attempt_count > MAX_ATTEMPTS or position >= first_position + len(sampled_ids):
            if completion.constraint:
                option = completion.constraint.grammar.option
                raise BadRequest.for_option(option, "it needs a banned word.")
            self.close_before_match("stop")
            return
        if position > self._position:
            self._position, self._excluded_ids = position, []
        self._excluded_ids.append(sampled_ids[position - first_position])
        unsent_count = completion.rewind(position)
        self._retry_count, self._retry_token_count = self._retry_count + 1, completion.token_count
        completion.sequence = yield from completion.sequence.rewind(job, position, unsent_count)
        if self._constraint:
            constraint, constraint_position = self._constraint
            token_ids = sampled_ids[: position - first_position]
            yield from _replay_tokens(constraint, token_ids[constraint_position - first_position :])
            self._constraint, completion.constraint = (constraint, position), constraint.fork()
        self._restart_sampling(job, self._excluded_ids, configure)
        if not completion.sequence.sampling.has_candidates():
            # The constraint or `allow` permits no other token, so retry at `position + 1`.
            self._restart_sampling(job, self._excluded_ids[:-1], configure)
            self._position, self._excluded_ids = position + 1, []

    def close_before_match(self, finish: str) -> None:
        """Close the completion before the match, without a retry."""
        completion = self._completion
        completion.rewind(max(completion.find_position(self._match_start), self._position))
        completion.close(finish)
        if self.has_match():
            completion.truncate(self._match_start)

    def _restart_sampling(
        self, job: Job, excluded_ids: list[int], configure: Callable[[], object]
    ) -> None:
        self._completion.sequence.sampling = job.engine.runner.create_sampling_state(
            self._seed, self._index, self._completion.constraint, self._retry_count, excluded_ids
        )
        configure()


def _replay_tokens(constraint: Constraint, token_ids: list[int]) -> Work[None]:
    """Advance `constraint` over `token_ids`, and over the text that it inserted between them."""
    for token_id in (*token_ids, None):
        yield None
        while constraint.is_blocked and not constraint.is_complete:
            constraint.take_forced_text()
        if token_id is not None:
            constraint.accept_token(token_id)
