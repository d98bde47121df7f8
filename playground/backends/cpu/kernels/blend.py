"""Blend the members' logits, and write tables of log-probabilities."""

import math
from typing import Any

import numpy as np

from playground.backends.cpu.kernels.native import Doubles, Floats, Ids, inline
from playground.backends.cpu.kernels.ngrams import INDEX, list_chains, prefetch_chains
from playground.backends.cpu.kernels.pointers import advance, cast_pointer, cast_record
from playground.backends.cpu.kernels.recall import (
    GATE_ROWS,
    UNIGRAM_ROW,
    compute_features,
    compute_network_features,
    mix_components,
)
from playground.backends.cpu.kernels.recall_sampling import (
    apply_contraction_penalty,
    apply_copy_penalty,
    apply_name_bias,
    apply_spelling_bias,
)
from playground.backends.cpu.kernels.tile import PANEL
from playground.backends.cpu.kernels.vectors import (
    LANES,
    broadcast_scalar,
    exp,
    find_row_max,
    load,
    log,
    maximum,
    reduce_sum,
    select_at_least,
    store,
)
from playground.sampling.layout import FIRST_MEMBER, ID, LOGPROB, MAX_MEMBERS, RECALLED

BLEND = np.dtype(
    [
        # For each member, the address of its logits at step 0, and the byte stride between steps.
        ("rows", np.int64, (MAX_MEMBERS, 2)),
        ("weights", np.float32, MAX_MEMBERS),
        ("member_count", np.int64),
        ("product", np.int64),
        ("primary_member", np.int64),  # The index of the first member with a nonzero weight.
        ("single_model", np.int64),  # Whether `primary_member` has weight 1 and the others 0.
        ("logprobs", np.int64),  # If 0, the log-probabilities are left unnormalised.
        ("is_healing", np.int64),  # Whether the next token must repeat the healed prefix.
        ("history", np.int64),  # The address of the sequence's INDEX. Null disables n-grams.
        ("recall", np.float64),  # The strength for `mix_components`.
        ("voices", np.int64, MAX_MEMBERS),  # The address of each instant voice's INDEX, or null.
        ("gates", np.int64),  # The address of the gate weights: recall, then instant voices.
        ("output", np.int64),  # If not null, `score_tokens` writes whole rows of logits here.
        ("vocab_size", np.int64),
        ("padded_vocab_size", np.int64),  # The number of floats in one row of logits.
        ("alternative_count", np.int64),
        # The address of float64 [step, token then alternatives, column].
        ("logprob_tables", np.int64),
    ],
    align=True,
)
_BLEND_BYTES = BLEND.itemsize


# Layout of a thread's `scratch`: the log-sum-exp of the blended logits and of each member's logits,
# the recall workspace, and then rows of `padded_vocab_size` floats: the blended logits, the
# sampler's scores, and two probability rows per member.
_BLENDED, SCORES, _MEMBER_ROWS = range(3)


@inline
def get_scratch_row(blend: Any, scratch: Floats, row: int) -> Any:
    return advance(scratch, PANEL + UNIGRAM_ROW + (1 + row) * blend.padded_vocab_size)


@inline
def _compute_softmax(logits: Floats, out: Floats, padded_vocab_size: int) -> float:
    """Write the probabilities to `out`, and return the log-sum-exp of `logits`."""
    max_logit, sums = find_row_max(logits, padded_vocab_size), broadcast_scalar(0)
    for i in range(0, padded_vocab_size, LANES):
        probs = exp(load(logits, i) - max_logit)
        store(out, i, probs)
        sums += probs
    reciprocal = np.float32(1) / reduce_sum(sums)
    for i in range(0, padded_vocab_size, LANES):
        store(out, i, select_at_least(load(out, i), 1e-30, load(out, i)) * reciprocal)
    return float(max_logit + math.log(reduce_sum(sums)))


@inline
def _get_logits(blend: Any, member: int, step: int) -> Any:
    return cast_pointer(blend.rows[member, 0] + step * blend.rows[member, 1], np.float32)


@inline
def _find_first_member_on_network(blend: Any, member: int) -> int:
    """Return the lowest index of a member with the same logits address as `member`."""
    first = 0
    while blend.rows[first, 0] != blend.rows[member, 0]:
        first += 1
    return first


@inline
def _get_recalled_probs(blend: Any, member: int, scratch: Floats) -> Any:
    return get_scratch_row(
        blend, scratch, _MEMBER_ROWS + 2 * _find_first_member_on_network(blend, member)
    )


@inline
def _get_probs(blend: Any, member: int, scratch: Floats) -> Any:
    if blend.history and blend.voices[member]:
        return get_scratch_row(blend, scratch, _MEMBER_ROWS + 2 * member + 1)
    return _get_recalled_probs(blend, member, scratch)


@inline
def _uses_ngrams(blend: Any, member: int) -> bool:
    return bool(blend.history and (blend.recall or blend.voices[member]))


@inline
def _follows_voice_on_network(blend: Any, member: int) -> bool:
    before = max(member - 1, 0)
    return bool(member and blend.voices[before] and blend.rows[before, 0] == blend.rows[member, 0])


@inline
def _prefetch_ngrams(blend: Any, position: int, scratch: Floats) -> None:
    history, chains = (
        cast_record(blend.history, INDEX),
        cast_pointer(advance(scratch, PANEL), np.int64),
    )
    count = 0
    for member in range(-1, blend.member_count):
        source = blend.voices[member] if member >= 0 else blend.history if blend.recall else 0
        count = list_chains(source, history, position, chains, count)
    prefetch_chains(chains, count)


@inline
def _compute_member_probs(
    blend: Any, member: int, step: int, position: int, scratch: Floats
) -> None:
    """Compute the probabilities of `member`: softmax, then recall, then its instant voice."""
    first = _find_first_member_on_network(blend, member)
    probs = _get_recalled_probs(blend, member, scratch)
    if first == member:
        scratch[1 + member] = _compute_softmax(
            _get_logits(blend, member, step), probs, blend.padded_vocab_size
        )
    scratch[1 + member] = scratch[1 + first]
    workspace, history = advance(scratch, PANEL), cast_record(blend.history, INDEX)
    for is_voice in range(2 if blend.history else 0):
        if blend.voices[member] if is_voice else blend.recall and first == member:
            source = blend.voices[member] if is_voice else blend.history
            if not (is_voice and _follows_voice_on_network(blend, member)):
                compute_network_features(history, probs, workspace)
            compute_features(source, history, position, probs, workspace)
            gate = advance(cast_pointer(blend.gates, np.float32), is_voice * GATE_ROWS * LANES)
            out = _get_probs(blend, member, scratch) if is_voice else probs
            mix_components(gate, 1.0 if is_voice else blend.recall, source, workspace, probs, out)


@inline
def _store_logprobs(probs: Floats, out: Floats, padded_vocab_size: int) -> None:
    for i in range(0, padded_vocab_size, LANES):
        store(out, i, log(load(probs, i)))


@inline
def _compute_mixture(blend: Any, scratch: Floats, out: Floats) -> None:
    """Write the log of the weighted mean to `out`, in blocks that fit the L1 cache."""
    for start in range(0, blend.padded_vocab_size, PANEL):
        a = b = c = d = broadcast_scalar(0)
        for member in range(blend.member_count):
            probs, weight = (
                advance(_get_probs(blend, member, scratch), start),
                blend.weights[member],
            )
            a, b = a + weight * load(probs, 0), b + weight * load(probs, LANES)
            c, d = c + weight * load(probs, 2 * LANES), d + weight * load(probs, 3 * LANES)
        store(out, start, log(a))
        store(out, start + LANES, log(b))
        store(out, start + 2 * LANES, log(c))
        store(out, start + 3 * LANES, log(d))


@inline
def _compute_product(blend: Any, step: int, scratch: Floats, out: Floats) -> None:
    for i in range(0, blend.padded_vocab_size, LANES):
        store(out, i, broadcast_scalar(0))
    for member in range(blend.member_count):
        probs, weight = _get_probs(blend, member, scratch), blend.weights[member]
        logits, uses_ngrams = _get_logits(blend, member, step), _uses_ngrams(blend, member)
        # A negative `weight` would turn a tiny probability into a huge score, so clamp `logprobs`
        # to at least -log(`vocab_size`).
        floor = -math.log(blend.vocab_size) if weight < 0 else -1e30
        for i in range(0, blend.padded_vocab_size if weight else 0, LANES):
            logprobs = log(load(probs, i)) if uses_ngrams else load(logits, i) - scratch[1 + member]
            store(out, i, load(out, i) + weight * maximum(logprobs, floor))


@inline
def compute_logits(blend: Any, step: int, position: int, scratch: Floats) -> Any:
    """Return the blend's logits for the token at `position` in the history."""
    padded_vocab_size, out = blend.padded_vocab_size, get_scratch_row(blend, scratch, _BLENDED)
    is_passthrough = blend.single_model and not _uses_ngrams(blend, blend.primary_member)
    if blend.history:
        _prefetch_ngrams(blend, position, scratch)
    for member in range(blend.member_count):
        if is_passthrough and not blend.logprobs:
            scratch[1 + member] = 0  # The log-sum-exp is unused, but must be finite.
        else:
            _compute_member_probs(blend, member, step, position, scratch)
    if is_passthrough:
        scratch[0] = scratch[1 + blend.primary_member]
        return _get_logits(blend, blend.primary_member, step)

    is_product = blend.product and not blend.single_model
    if blend.single_model:
        _store_logprobs(_get_probs(blend, blend.primary_member, scratch), out, padded_vocab_size)
    elif is_product:
        _compute_product(blend, step, scratch, out)
    else:
        _compute_mixture(blend, scratch, out)
    for i in range(blend.vocab_size, padded_vocab_size):
        out[i] = -np.inf
    probs = get_scratch_row(blend, scratch, SCORES)
    scratch[0] = _compute_softmax(out, probs, padded_vocab_size) if is_product else 0
    return out


@inline
def apply_ngram_biases(
    blend: Any, position: int, logits: Floats, scratch: Floats, scores: Floats
) -> None:
    """Add the name and spelling biases, and the contraction and copy penalties, to `scores`."""
    workspace, history = advance(scratch, PANEL), cast_record(blend.history, INDEX)
    if blend.history and blend.recall:
        apply_name_bias(
            blend.history, history, position, logits, scratch[0], blend.recall, workspace, scores
        )
    for member in range(-1, blend.member_count if blend.history else -1):
        source = blend.history if member < 0 else blend.voices[member]
        if source and (blend.recall if member < 0 else blend.weights[member]) > 0:
            apply_spelling_bias(source, history, position, workspace, scores)
            apply_contraction_penalty(source, history, position, workspace, scores)
            if not blend.is_healing:  # A healed token repeats the prompt, so it is exempt.
                apply_copy_penalty(source, history, position, workspace, scores)


@inline
def _write_table_row(
    blend: Any, step: int, logits: Floats, scratch: Floats, table_row: Doubles
) -> None:
    token, without_recall, with_recall = int(table_row[ID]), 0.0, 1e-37
    table_row[LOGPROB] = logits[token] - scratch[0]
    for member in range(blend.member_count):
        table_row[FIRST_MEMBER + member] = network_logprob = (
            _get_logits(blend, member, step)[token] - scratch[1 + member]
        )
        if _uses_ngrams(blend, member):
            table_row[FIRST_MEMBER + member] = math.log(
                max(_get_probs(blend, member, scratch)[token], 1e-37)
            )
            without_recall += max(blend.weights[member], 0) * math.exp(network_logprob)
            with_recall += (
                max(blend.weights[member], 0) * _get_recalled_probs(blend, member, scratch)[token]
            )
    uses_recall = blend.history and blend.recall
    table_row[RECALLED] = (
        np.rint(max(1 - without_recall / with_recall, 0) * 1e3) / 1e3 if uses_recall else 0
    )
    for column in range(LOGPROB, FIRST_MEMBER + blend.member_count):
        # Round to six decimals, the precision of float32, to keep JSON replies short.
        table_row[column] = np.rint(table_row[column] * 1e6) / 1e6


@inline
def write_logprob_table(
    blend: Any, step: int, row: int, logits: Floats, scratch: Floats, token: int
) -> None:
    column_count, alternative_count = FIRST_MEMBER + blend.member_count, blend.alternative_count
    table = advance(
        cast_pointer(blend.logprob_tables, np.float64), row * (1 + alternative_count) * column_count
    )
    table[0] = token
    filled_count, threshold = 0, -np.inf
    for block in range(0, blend.padded_vocab_size if alternative_count else 0, PANEL):
        if find_row_max(advance(logits, block), PANEL) <= threshold:
            continue
        for token in range(block, min(block + PANEL, blend.vocab_size)):
            if logits[token] > threshold:
                filled_count = rank = min(filled_count + 1, alternative_count)
                while rank > 1 and logits[int(table[(rank - 1) * column_count])] < logits[token]:
                    table[rank * column_count] = table[(rank - 1) * column_count]
                    rank -= 1
                table[rank * column_count] = token
                if filled_count == alternative_count:
                    threshold = logits[int(table[alternative_count * column_count])]
    for offset in range(0, (1 + filled_count) * column_count, column_count):
        _write_table_row(blend, step, logits, scratch, advance(table, offset))


def score_tokens(
    task: int, scratch: Floats, blends: int, sequence_count: int, step_count: int, targets: Ids
) -> None:
    """Write the logprob table for one step of one sequence. `blends` is an array of BLEND.

    `blend.history` must already contain `targets`. If `blend.output` is set, it receives two rows:
    the logits before and after `apply_ngram_biases`.
    """
    step, sequence = divmod(task, sequence_count)
    blend = cast_record(blends + sequence * _BLEND_BYTES, BLEND)
    position = cast_record(blend.history, INDEX).length - step_count + step if blend.history else 0
    logits = compute_logits(blend, step, position, scratch)
    write_logprob_table(blend, step, step, logits, scratch, targets[step])
    if blend.output:
        output = cast_pointer(blend.output, np.float32)
        for i in range(0, blend.padded_vocab_size, LANES):
            store(output, i, load(logits, i))
            store(output, blend.padded_vocab_size + i, load(logits, i))
        apply_ngram_biases(
            blend, position, logits, scratch, advance(output, blend.padded_vocab_size)
        )
