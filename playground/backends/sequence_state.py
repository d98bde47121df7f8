"""One network's state for one text: the token ids, and the cache of a prefix of them."""

import math
from array import array
from collections.abc import Iterable
from typing import Any, Self

from playground.backends.network import Cache, Network, TruncatableCache


class ModelSequenceState:
    """`cache` holds `token_ids[:computed_count]`. The last token is the next step's input.

    Forks share a cache until one of them modifies it (copy-on-write).
    """

    def __init__(
        self,
        network: Network,
        token_ids: Iterable[int],
        cache: Cache | None = None,
        computed_count: int = 0,
    ) -> None:
        self.network, self.token_ids = network, array("i", token_ids)
        self.cache, self.computed_count, self._is_shared = cache, computed_count, True

    def fork(self) -> Self:
        self._is_shared = True
        return type(self)(self.network, self.token_ids, self.cache, self.computed_count)

    def get_writable_cache(self) -> Any:
        if self._is_shared:
            self.cache = self.network.create_cache() if self.cache is None else self.cache.fork()
            self._is_shared = False
        return self.cache

    def restore(self, checkpoint: Self) -> None:
        """Roll the cache back to `checkpoint`, an earlier fork. `token_ids` do not change."""
        self.cache, self.computed_count = checkpoint.cache, checkpoint.computed_count
        self._is_shared = True

    def truncate(self, computed_count: int) -> None:
        """Truncate the cache to `computed_count` tokens. Requires `is_truncatable`."""
        if computed_count < self.computed_count:
            self.get_writable_cache().truncate(computed_count)
            self.computed_count = computed_count

    @property
    def is_truncatable(self) -> bool:
        return isinstance(self.cache, TruncatableCache)

    @property
    def pending_count(self) -> int:
        """The number of tokens left to prefill, excluding the last of `token_ids`."""
        return len(self.token_ids) - 1 - self.computed_count

    @property
    def remaining_steps(self) -> float:
        """The number of decode steps before the window must slide."""
        window = self.network.window
        return (
            window - len(self.token_ids) + 1 if window and not self.network.is_seq2seq else math.inf
        )
