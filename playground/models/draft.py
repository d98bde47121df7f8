"""A draft network for speculative decoding, and the timing that decides when it is used."""

from playground.backends.network import Network

_RETRY_TIME_FRACTION = 0.02  # The fraction of non-speculative decode time budgeted for retries.
_MIN_RUN_LENGTH, _MAX_RUN_LENGTH = 2, 256  # Bounds on consecutive speculative steps.
_MAX_CREDIT = 0.05  # The cap on `_credit` in seconds, so that a slow draft is soon disabled.


class Draft:
    """A draft network that is used only while `_credit`, its net time saving, is positive."""

    speculative_token_count = 3

    def __init__(self, network: Network) -> None:
        self.network = network
        self._credit = 0.0
        self._plain_seconds = 0.0  # Seconds per token in the last non-speculative step.
        # `_plain_seconds` may be stale or from a cold start, so remeasure with exponential backoff.
        self._run_length, self._max_run_length = 0, _MIN_RUN_LENGTH

    def is_profitable(self) -> bool:
        return self._credit > 0 and self._run_length < self._max_run_length

    def add_timing(self, token_count: int, seconds: float, speculated: bool) -> None:
        if speculated:
            self._credit += token_count * self._plain_seconds - seconds
            self._run_length += 1
        else:
            doubled = min(2 * self._max_run_length, _MAX_RUN_LENGTH)
            self._run_length = 0
            self._max_run_length = doubled if self._credit > 0 else _MIN_RUN_LENGTH
            self._plain_seconds = seconds / token_count
            self._credit += _RETRY_TIME_FRACTION * seconds
        self._credit = min(self._credit, _MAX_CREDIT)
