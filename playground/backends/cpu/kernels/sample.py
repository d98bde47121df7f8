"""Sample the next token: apply biases, penalties, masks, temperature and filters."""

from typing import Any

import numpy as np

from playground.backends.cpu.kernels.blend import (
    BLEND,
    SCORES,
    apply_ngram_biases,
    compute_logits,
    get_scratch_row,
    write_logprob_table,
)
from playground.backends.cpu.kernels.native import Array, Floats, Int64s, inline
from playground.backends.cpu.kernels.ngrams import INDEX, append_token
from playground.backends.cpu.kernels.pointers import advance, cast_pointer, cast_record
from playground.backends.cpu.kernels.tile import PANEL
from playground.backends.cpu.kernels.vectors import (
    LANES,
    absolute,
    broadcast_scalar,
    exp,
    find_row_max,
    load,
    minimum,
    reduce_sum,
    select_at_least,
    store,
)
from playground.backends.cpu.kernels.word_bias import apply_word_bias, get_next_node
from playground.sampling.layout import MAX_MEMBERS, PENALTY_RANGE

MAX_PROPOSALS = 8
_REJECTED = 1  # Must equal `playground.sampling.utf8.REJECTED`.
# The sampling options of one request, shared by its sequences.
PARAMS = np.dtype(
    [
        ("penalties", np.float32, PENALTY_RANGE),  # Repetition penalty by token distance.
        ("exempt", np.int64),  # The address of uint8 [token]: 1 if exempt from `penalties`.
        ("presence", np.float32),
        ("frequency", np.float32),
        ("words", np.int64),  # The address of the word bias's TRIE, or null.
        ("transitions", np.int64),  # The address of the UTF-8 automaton's table, or null.
        ("temp", np.float64),
        ("top_k", np.int64),
        ("top_p", np.float64),
        ("min_p", np.float64),
    ],
    align=True,
)
# One sequence's sampling state.
SAMPLE = np.dtype(
    [
        ("inputs", np.int32, MAX_MEMBERS),  # Each network's input token for the next step.
        ("recent", np.int32, PENALTY_RANGE),  # A ring buffer of the latest token ids.
        ("proposals", np.int32, MAX_PROPOSALS),  # The draft token ids that this step verifies.
        ("proposal_count", np.int64),
        ("params", np.int64),  # The address of a PARAMS.
        ("blend", np.int64),  # The address of a BLEND.
        ("bias", np.int64),  # The address of float32 [token] biases; -inf excludes a token.
        ("automaton_state", np.int64),
        ("mask", np.int64),  # The address of the bitmask of allowed tokens, or null.
        ("word_node", np.int64),
        ("counts", np.int64),  # The address of each token's sample count, or null.
        ("key", np.uint64),  # The RNG key. `count` is the RNG counter.
        ("count", np.int64),  # The number of tokens sampled so far.
        ("tables_filled", np.int64),  # The number of tables written to `logprob_tables`.
    ],
    align=True,
)
_BLOCK = 4 * PANEL


@inline
def _draw_uniform(key: np.uint64, position: int) -> float:
    """Return a number in [0, 1) that depends only on `key` and `position` (SplitMix64)."""
    x = key + np.uint64(position + 1) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return float((x ^ x >> np.uint64(31)) >> np.uint64(11)) * 2.0**-53


@inline
def _sum_probs_above(probs: Floats, size: int, threshold: float) -> float:
    """Sum the `probs` that are at least `threshold`."""
    a = b = broadcast_scalar(0)
    for i in range(0, size, 2 * LANES):
        x, y = load(probs, i), load(probs, i + LANES)
        a, b = a + select_at_least(x, threshold, x), b + select_at_least(y, threshold, y)
    return float(reduce_sum(a + b))


@inline
def _find_top_k_threshold(probs: Floats, size: int, top_k: int) -> float:
    """Return a threshold that keeps the `top_k` largest `probs` and any ties.

    The search bisects on float32 bit patterns, which have the same order as non-negative values.
    """
    low, high = 0, 0x3F800001
    while high - low > 1:
        middle = (low + high) // 2
        threshold, a, b = (
            np.int32(middle).view(np.float32),
            broadcast_scalar(0),
            broadcast_scalar(0),
        )
        for i in range(0, size, 2 * LANES):
            a += select_at_least(load(probs, i), threshold, 1)
            b += select_at_least(load(probs, i + LANES), threshold, 1)
        count = reduce_sum(a + b)
        low, high = (middle, high) if count >= top_k else (low, middle)
        if count == top_k:
            break
    return float(np.int32(low).view(np.float32))


@inline
def _find_token_at_mass(probs: Floats, size: int, threshold: float, remaining_mass: float) -> int:
    """Invert the cumulative distribution of the `probs` that are at least `threshold`."""
    last = 0
    for block in range(0, size, _BLOCK):
        mass = _sum_probs_above(advance(probs, block), min(_BLOCK, size - block), threshold)
        if mass > 0:
            last = block
            if remaining_mass < mass:
                break
            remaining_mass -= mass
    chosen = 0
    for token in range(last, min(last + _BLOCK, size)):
        if probs[token] >= threshold and probs[token] > 0:
            chosen = token
            remaining_mass -= probs[token]
            if remaining_mass < 0:
                break
    return chosen


@inline
def _select_token(params: Any, state: Any, scores: Floats, size: int) -> int:
    max_score = find_row_max(scores, size)
    if params.temp == 0:
        token = 0
        while find_row_max(advance(scores, token), PANEL) < max_score:
            token += PANEL
        while scores[token] < max_score:
            token += 1
        return token

    probs, inverse_temperature, sums = (
        scores,
        broadcast_scalar(min(1 / params.temp, 1e30)),
        broadcast_scalar(0),
    )
    for i in range(0, size, LANES):
        # Flush probabilities below exp(-80) to zero, since subnormal arithmetic is slow.
        exponent = (load(scores, i) - max_score) * inverse_temperature
        value = select_at_least(exponent, -80, exp(exponent))
        store(probs, i, value)
        sums += value
    threshold = _find_top_k_threshold(probs, size, params.top_k) if params.top_k else 0.0
    mass = _sum_probs_above(probs, size, threshold) if params.top_k else float(reduce_sum(sums))
    nucleus = params.top_p * mass
    if params.min_p > threshold:
        threshold = float(np.float32(params.min_p))
        mass = _sum_probs_above(probs, size, threshold)
    # Top-p by rejection sampling: accept `token` if the mass of the more probable tokens is below
    # `nucleus`, or else resample among them. This gives the same distribution as sorting.
    attempt = 0
    while True:
        fraction = _draw_uniform(state.key + np.uint64(attempt), state.count)
        token = _find_token_at_mass(probs, size, threshold, fraction * mass)
        if params.top_p >= 1:
            return token
        threshold = float(np.int32(np.float32(probs[token]).view(np.int32) + 1).view(np.float32))
        mass = _sum_probs_above(probs, size, threshold)
        if mass < nucleus or not mass > 0:
            return token
        attempt += 1


@inline
def _apply_bitmask(scores: Floats, bits: Array, size: int) -> None:
    for word in range(size // 32):
        allowed, block = bits[word], advance(scores, 32 * word)
        for bit in range(32):
            score = block[bit]
            block[bit] = score if np.uint32(allowed & (1 << bit)) else np.float32(-np.inf)


@inline
def _mask_rejected_tokens(scores: Floats, next_states: Array, vocab_size: int) -> None:
    """Set `scores` to -inf for tokens that the automaton rejects, unless it rejects all of them."""
    for candidate in range(vocab_size):
        if next_states[candidate] != _REJECTED and scores[candidate] > -np.inf:
            vector_end = vocab_size - vocab_size % LANES
            for i in range(0, vector_end, LANES):
                penalty = select_at_least(0, absolute(load(next_states, i) - _REJECTED), -np.inf)
                store(scores, i, load(scores, i) + penalty)
            for token in range(vector_end, vocab_size):
                if next_states[token] == _REJECTED:
                    scores[token] = -np.inf
            return


@inline
def _sample_step(state: Any, step: int, scratch: Floats) -> int:
    params, blend = cast_record(state.params, PARAMS), cast_record(state.blend, BLEND)
    position = cast_record(blend.history, INDEX).length if blend.history else 0
    logits = compute_logits(blend, step, position, scratch)

    scores, bias = get_scratch_row(blend, scratch, SCORES), cast_pointer(state.bias, logits)
    for i in range(0, blend.padded_vocab_size, LANES):
        store(scores, i, load(logits, i) + load(bias, i))
    exempt = cast_pointer(params.exempt, np.uint8)
    for distance in range(min(state.count, PENALTY_RANGE)):
        recent_token = state.recent[(state.count - 1 - distance) % PENALTY_RANGE]
        if not exempt[recent_token]:
            scores[recent_token] += params.penalties[distance]
    apply_ngram_biases(blend, position, logits, scratch, scores)
    counts = cast_pointer(state.counts, np.float32)
    for i in range(0, blend.padded_vocab_size if state.counts else 0, LANES):
        occurrences = load(counts, i)
        penalty = occurrences * params.frequency + minimum(occurrences, 1.0) * params.presence
        store(scores, i, load(scores, i) - penalty)
    if state.mask:
        _apply_bitmask(scores, cast_pointer(state.mask, np.uint32), blend.padded_vocab_size)
    if params.words:
        apply_word_bias(
            params.words, state.word_node, scores, blend.vocab_size, blend.padded_vocab_size
        )

    transitions = cast_pointer(params.transitions, np.int16)
    next_states = advance(transitions, state.automaton_state * blend.vocab_size)
    if params.transitions:
        _mask_rejected_tokens(scores, next_states, blend.vocab_size)

    token = _select_token(params, state, scores, blend.padded_vocab_size)
    if params.transitions:
        state.automaton_state = next_states[token]
    if params.words:
        state.word_node = get_next_node(params.words, state.word_node, token)
    if state.counts:
        counts[token] += 1
    write_logprob_table(blend, step, state.tables_filled, logits, scratch, token)
    if blend.history:
        append_token(cast_record(blend.history, INDEX), token)
    state.recent[state.count % PENALTY_RANGE] = token
    for network in range(MAX_MEMBERS):
        state.inputs[network] = token
    state.count += 1
    state.tables_filled += 1
    return token


def sample_tokens(task: int, scratch: Floats, states: Int64s) -> None:
    """Sample one token for a sequence, and one more for each accepted draft proposal."""
    state = cast_record(states[task], SAMPLE)
    for step in range(state.proposal_count + 1):
        if _sample_step(state, step, scratch) != state.proposals[step]:
            break
