"""An LRU cache of model states, keyed by token ids, so that a prefill skips a cached prefix."""

import bisect
import itertools
import weakref
from array import array
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from playground.backends.network import MAX_ROWS, Cache, Network, TruncatableCache
from playground.backends.runner import ModelRunner
from playground.backends.sequence_state import ModelSequenceState

# The default capacity is `_DEFAULT_TEXT_COUNT` full context windows per network in use, capped at
# `_FREE_MEMORY_FRACTION` of the memory that is free at a network's first `store_state`.
_DEFAULT_TEXT_COUNT, _MIN_DEFAULT_BYTES, _FREE_MEMORY_FRACTION = 4, 64 << 20, 1 / 3
# The LRU age multiplier for a superseded entry: one that a newer prompt diverges from.
_SUPERSEDED_AGE_FACTOR = 8
# A recurrent cache cannot truncate, so it is stored at checkpoints. The default capacity assumes
# `_CHECKPOINTS_PER_TEXT`. Extra checkpoints cover the last `_CHECKPOINT_SPAN` tokens, and use at
# most `_CHECKPOINT_BYTES_PER_TOKEN`.
_CHECKPOINTS_PER_TEXT, _CHECKPOINT_BYTES_PER_TOKEN, _CHECKPOINT_SPAN = 4, 2048, 4096
MIN_CACHED_TOKENS = 32  # Prefilling fewer tokens takes about as long as copying a cache.
_ID_BYTES = 4

Key = tuple[Network, bytes]  # A network, and the cached token ids as packed int32.
type _TokenIds = Sequence[int] | NDArray[np.int32]


class PrefixCache:
    """Caches model states. They are deterministic, so a cache hit never changes a result."""

    def __init__(self, capacity: int | None) -> None:
        """`capacity` is in bytes. None derives it from the networks in use and the free memory."""
        self.capacity, self.size, self._has_default_capacity = capacity or 0, 0, capacity is None
        self._caches: dict[Key, Cache] = {}
        # Two LRU lists, indexed by `is_superseded`. Each maps a key to the value of `_store_count`
        # at its last use.
        self._use_times = OrderedDict[Key, int](), OrderedDict[Key, int]()
        self._store_count = 0
        self._sorted_ids: dict[Network, list[bytes]] = defaultdict(list)
        # References per allocation, so that `size` counts a shared allocation once.
        self._reference_counts: Counter[int] = Counter()
        self._evicted: weakref.WeakSet[Network] = weakref.WeakSet()
        self._required_bytes: weakref.WeakKeyDictionary[Network, int] = weakref.WeakKeyDictionary()
        self._running_prefills = weakref.WeakValueDictionary[Key, Iterator[None]]()

    def prefill(self, runner: ModelRunner, state: ModelSequenceState) -> Iterator[None]:
        """Compute the pending tokens of `state`, yielding before each part of a forward pass.

        Concurrent jobs with the same next token share one iterator in `_running_prefills`.
        """
        while state.pending_count:
            yield None
            fork = self.find_longest_prefix(state.network, state.token_ids, [state])
            key_length = max(fork.computed_count + 1, MIN_CACHED_TOKENS)
            key = state.network, fork.token_ids[:key_length].tobytes()
            # `yield from` would close the shared iterator when this job is cancelled.
            for _ in self._running_prefills.setdefault(key, self._prefill_segment(runner, fork)):
                yield None
            self._running_prefills.pop(key, None)
            state.restore(fork)

    def store_state(self, state: ModelSequenceState) -> None:
        if state.computed_count < MIN_CACHED_TOKENS or state.network in self._evicted:
            return
        if self._has_default_capacity and state.network not in self._required_bytes:
            self._update_capacity(state)
        key, cache = (state.network, _get_computed_ids(state)), state.fork().cache
        self._store_count += 1
        if cache and key not in self._caches and self._add_entry(key, cache):
            ids = self._sorted_ids[state.network]
            index = bisect.bisect_left(ids, key[1])
            if state.is_truncatable and index and key[1].startswith(ids[index - 1]):
                # The previous entry is a prefix of `key`, so it is redundant.
                self._remove_entry((state.network, ids[index - 1]))
        self._record_use(key, is_superseded=False)
        while self.size > self.capacity:
            self._remove_entry(self._find_oldest_entry())

    def evict_network(self, network: Network) -> None:
        """Remove the entries of `network`, and store none from requests that still use it."""
        self._evicted.add(network)
        self._required_bytes.pop(network, None)
        for ids in list(self._sorted_ids.get(network, ())):
            self._remove_entry((network, ids))

    def find_longest_prefix(
        self, network: Network, token_ids: array[int], known_states: Iterable[ModelSequenceState]
    ) -> ModelSequenceState:
        """Return a state for `token_ids`, from an entry or from one of `known_states`."""
        query = token_ids[:-1].tobytes()
        candidates = [
            (ids, self._caches[network, ids]) for ids in self._find_entries(network, query)
        ]
        for known in known_states:
            if known.network is network and (cache := known.fork().cache):
                candidates.append((_get_computed_ids(known), cache))
        state, usable_count, best_ids = ModelSequenceState(network, token_ids), 0, b""
        for ids, cache in candidates:
            count, length = _count_shared_tokens(ids, query), len(ids) // _ID_BYTES
            if count > usable_count and (count == length or isinstance(cache, TruncatableCache)):
                state.cache, state.computed_count = cache, length
                usable_count, best_ids = count, ids
        if MIN_CACHED_TOKENS <= usable_count < state.computed_count:
            self._supersede_entries(network, query[: _ID_BYTES * usable_count])
        elif usable_count >= MIN_CACHED_TOKENS:
            self._record_use((network, best_ids), is_superseded=False)
        state.truncate(usable_count)
        return state

    def _find_entries(self, network: Network, query: bytes) -> list[bytes]:
        """Return the two sorted neighbors of `query`, and the longest entry that is its prefix."""
        ids = self._sorted_ids.get(network, [])
        index = bisect.bisect_right(ids, query)
        neighbors = ids[max(index - 1, 0) : index + 1]
        while index and not query.startswith(ids[index - 1]):
            query = query[: _ID_BYTES * _count_shared_tokens(ids[index - 1], query)]
            index = bisect.bisect_right(ids, query)
        return neighbors + ids[max(index - 1, 0) : index]

    def _prefill_segment(self, runner: ModelRunner, state: ModelSequenceState) -> Iterator[None]:
        """Compute `state` up to its next checkpoint, and store it."""
        checkpoint = len(state.token_ids) - 1
        if state.pending_count and checkpoint > MIN_CACHED_TOKENS:
            checkpoint = _find_next_checkpoint(state)
        while remaining_count := checkpoint - state.computed_count:
            yield from runner.prefill_in_parts(state, remaining_count)
            if state.computed_count < checkpoint:
                yield None
        self.store_state(state)

    def _update_capacity(self, state: ModelSequenceState) -> None:
        network, required = state.network, self._required_bytes
        state_count = _DEFAULT_TEXT_COUNT * (1 if state.is_truncatable else _CHECKPOINTS_PER_TEXT)
        required[network] = state_count * network.estimate_cache_bytes(network.window or 0)
        max_bytes = int(_FREE_MEMORY_FRACTION * (self.size + network.measure_free_bytes()))
        self.capacity = min(max(sum(required.values()), _MIN_DEFAULT_BYTES), max_bytes)

    def _record_use(self, key: Key, is_superseded: bool) -> None:
        if key in self._caches:
            for use_times in self._use_times:
                use_times.pop(key, None)
            self._use_times[is_superseded][key] = self._store_count

    def _supersede_entries(self, network: Network, prefix: bytes) -> None:
        """Mark entries that start with `prefix` as superseded, so that they are evicted sooner."""
        sorted_ids = self._sorted_ids.get(network, [])
        for ids in sorted_ids[bisect.bisect_left(sorted_ids, prefix) :]:
            if not ids.startswith(prefix):
                break
            if (network, ids) in self._use_times[False]:
                self._record_use((network, ids), is_superseded=True)

    def _find_oldest_entry(self) -> Key:
        ages = {
            key: factor * (self._store_count - use_time)
            for use_times, factor in zip(self._use_times, (1, _SUPERSEDED_AGE_FACTOR), strict=True)
            for key, use_time in itertools.islice(use_times.items(), 1)
        }
        return max(ages, key=ages.__getitem__)

    def _add_entry(self, key: Key, cache: Cache) -> bool:
        sizes, counts = cache.get_allocations(), self._reference_counts
        if fits := sum(sizes.values()) + len(key[1]) <= self.capacity:
            self._caches[key] = cache
            bisect.insort(self._sorted_ids[key[0]], key[1])
            self.size += len(key[1]) + sum(size for part, size in sizes.items() if not counts[part])
            counts.update(sizes.keys())
        return fits

    def _remove_entry(self, key: Key) -> None:
        network, ids = key
        for use_times in self._use_times:
            use_times.pop(key, None)
        del self._sorted_ids[network][bisect.bisect_left(self._sorted_ids[network], ids)]
        if not self._sorted_ids[network]:
            del self._sorted_ids[network]
        self.size -= len(ids)
        for part, size in self._caches.pop(key).get_allocations().items():
            self._reference_counts[part] -= 1
            if not self._reference_counts[part]:
                del self._reference_counts[part]
                self.size -= size


def get_checkpoint_spacing(state: ModelSequenceState) -> int:
    """Return the minimum token count between extra checkpoints of a non-truncatable cache."""
    return state.network.estimate_cache_bytes(len(state.token_ids)) // _CHECKPOINT_BYTES_PER_TOKEN


def _find_next_checkpoint(state: ModelSequenceState) -> int:
    """Return the token position of the next checkpoint. Checkpoints are denser near the end."""
    start, end = state.computed_count, len(state.token_ids) - 1
    if isinstance(state.get_writable_cache(), TruncatableCache):
        return min(end, start + max(MAX_ROWS, state.network.max_batched_tokens))
    spacing = max(get_checkpoint_spacing(state), 2 * MAX_ROWS)
    distances = [16 << 2 * power for power in range(12) if 64 << 2 * power <= end]
    distances += range(spacing, _CHECKPOINT_SPAN, spacing)
    return min((end - d for d in distances if end - d - start >= min(d, spacing)), default=end)


def _get_computed_ids(state: ModelSequenceState) -> bytes:
    return state.token_ids[: state.computed_count].tobytes()


def count_common_prefix(first: _TokenIds, second: _TokenIds) -> int:
    count = min(len(first), len(second))
    differs = np.asarray(first)[:count] != np.asarray(second)[:count]
    return int(differs.argmax()) if differs.any() else count


def _count_shared_tokens(first: bytes, second: bytes) -> int:
    return count_common_prefix(np.frombuffer(first, np.int32), np.frombuffer(second, np.int32))
