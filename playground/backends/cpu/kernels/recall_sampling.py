"""Sampling biases for recall and instant voices: towards the text's names, and against copying.

Like the repetition penalty, the biases change the sampler's scores and not the log-probabilities.
"""

import math
from typing import Any

import numpy as np

from playground.backends.cpu.kernels.native import Floats, inline
from playground.backends.cpu.kernels.ngrams import (
    APOSTROPHE,
    CAPITAL,
    CONTINUES_WORD,
    DETERMINER,
    ENTRY_SIZE,
    LETTER_COUNT,
    LINE_BREAK,
    LONE_SPACE,
    MAX_MATCHES,
    MAX_ORDER,
    NAME_LIKE,
    NEGATION_SUFFIX,
    SENTENCE_BOUNDARY,
    find_matches,
    follows_name_start,
    get_entry,
    get_flag_row,
    get_matched_entry,
    get_previous_token,
    has_flag,
)
from playground.backends.cpu.kernels.pointers import advance
from playground.backends.cpu.kernels.recall import count_word_tokens, gather_names
from playground.backends.cpu.kernels.vectors import LANES, load, store

# A temperature below 1 would replace most names with pronouns, so names get `_NAME_BIAS` nats. The
# bias is scaled down if the probability per name (of at most four) is below
# `_FULL_BIAS_PROBABILITY`, or if the last name is fewer than `_NAME_GAP` tokens back.
_NAME_BIAS, _FULL_BIAS_PROBABILITY, _NAME_GAP = 3.5, 0.02, 30
_UNSEEN_NAME_PENALTY = 1.5  # Penalty in nats for a mid-sentence name with no recent occurrence.
_SPELLING_BIAS = 5.0  # Bias in nats for continuing a name with its spelling in the text.
_CONTRACTION_PENALTY = 15.0  # Penalty in nats for a contraction of a name, such as "Karen't".
_FREE_COPY_WORDS = 4  # The number of consecutive copied words that get no penalty.
_COPY_PENALTY = 1.5  # Penalty in nats per copied word beyond `_FREE_COPY_WORDS`.
_MAX_COPY_TOKENS = 32


@inline
def _merge_votes(votes: Floats, vote_count: int) -> int:
    """Sum the `votes` for each token in place, and return the number of distinct tokens."""
    unique_count = 0
    for vote in range(vote_count):
        token, weight, first = votes[2 * vote], votes[2 * vote + 1], 0
        votes[2 * unique_count], votes[2 * unique_count + 1] = token, 0
        while votes[2 * first] != token:
            first += 1
        votes[2 * first + 1] += weight
        unique_count += first == unique_count
    return unique_count


@inline
def _count_tokens_since_name(history: Any, position: int) -> int:
    """Return the distance to the last name, capped at `_NAME_GAP`."""
    context = get_entry(history, position)
    for gap in range(1, min(_NAME_GAP, history.offset + position)):
        if follows_name_start(history, advance(context, -gap * ENTRY_SIZE)):
            return gap
    return _NAME_GAP


@inline
def apply_name_bias(
    source: int,
    history: Any,
    position: int,
    logits: Floats,
    log_total: float,
    strength: float,
    workspace: Floats,
    scores: Floats,
) -> None:
    """Raise the `scores` of recent names, in proportion to their votes up to one full vote."""
    context = get_entry(history, position)
    vote_count = _merge_votes(workspace, gather_names(source, history, position, 0.8, workspace))
    probability = 0.0
    for name in range(vote_count):
        probability += math.exp(logits[int(workspace[2 * name])] - log_total)
    fit_scale = min(probability / (_FULL_BIAS_PROBABILITY * min(max(vote_count, 1), 4)), 1)
    gap_scale = (_count_tokens_since_name(history, position) / _NAME_GAP) ** 2
    # A determiner rarely precedes a person's name, and a bias there would over-repeat one phrase.
    after_determiner = has_flag(history, get_previous_token(context, 1), DETERMINER)
    bias = 0 if after_determiner else _NAME_BIAS * min(strength, 1) * fit_scale * gap_scale

    name_like, penalty = get_flag_row(history, NAME_LIKE), np.float32(0)
    if vote_count and not has_flag(history, get_previous_token(context, 1), SENTENCE_BOUNDARY):
        penalty = np.float32(_UNSEEN_NAME_PENALTY * min(strength, 1))
        for i in range(0, history.padded_vocab_size, LANES):
            store(scores, i, load(scores, i) - penalty * load(name_like, i))
    for name in range(vote_count):
        token, vote = int(workspace[2 * name]), min(workspace[2 * name + 1], 1)
        scores[token] += penalty * name_like[token] + bias * vote


@inline
def apply_spelling_bias(
    source: int, history: Any, position: int, workspace: Floats, scores: Floats
) -> None:
    """Inside a name that occurs in `source`, favour continuing or ending it as `source` does."""
    context = get_entry(history, position)
    token_count = count_word_tokens(history, context)
    first = get_previous_token(context, token_count)
    if not (has_flag(history, first, CAPITAL) or has_flag(history, first, LONE_SPACE)):
        return
    matches, continues_word = (
        advance(workspace, 2 * MAX_MATCHES),
        get_flag_row(history, CONTINUES_WORD),
    )
    match_count = find_matches(source, history, position, min(token_count, MAX_ORDER), matches)
    vote_count, may_end = 0, False
    for match in range(match_count):
        entry = get_matched_entry(matches, match)
        # Continue "No" as the name "Noor", but not as the common word "Nobody".
        if token_count > 1 or continues_word[first] or follows_name_start(history, entry):
            workspace[2 * vote_count] = entry[0]
            workspace[2 * vote_count + 1] = 1 / (1 + vote_count)
            may_end |= not continues_word[entry[0]]
            vote_count += 1
    # At a sentence start, "No" may be a whole word, unless most of its matches start a name.
    starts_sentence = has_flag(history, get_previous_token(context, 2), SENTENCE_BOUNDARY)
    is_ambiguous = token_count == 1 and starts_sentence and not has_flag(history, first, NAME_LIKE)
    if is_ambiguous and (continues_word[first] or 2 * vote_count <= match_count):
        return
    for i in range(0, history.padded_vocab_size if may_end else 0, LANES):
        store(scores, i, load(scores, i) - _SPELLING_BIAS * load(continues_word, i))
    # Among names with the same prefix, recent and frequent ones get a larger bias.
    for match in range(_merge_votes(workspace, vote_count)):
        token, votes = int(workspace[2 * match]), workspace[2 * match + 1]
        scores[token] += continues_word[token] * (_SPELLING_BIAS + 1.5 * math.log(votes))


@inline
def apply_contraction_penalty(
    source: int, history: Any, position: int, workspace: Floats, scores: Floats
) -> None:
    """Penalise "'t" after a name. The name may end with the tokens of "aren" or "don"."""
    last_token = get_previous_token(get_entry(history, position), 1)
    word_end = position - has_flag(history, last_token, APOSTROPHE)
    context = get_entry(history, word_end)
    token_count = count_word_tokens(history, context)
    if not has_flag(history, get_previous_token(context, token_count), CAPITAL):
        return
    letter_count = 0.0
    for distance in range(1, token_count + 1):
        letter_count += get_flag_row(history, LETTER_COUNT)[get_previous_token(context, distance)]
    # A contraction stem such as "Didn" is never a whole word, except those with `letter_count` <=
    # 3: "Can", "Don" and "Won".
    is_name, order = False, min(token_count, MAX_ORDER)
    for match in range(find_matches(source, history, word_end, order, workspace)):
        entry = get_matched_entry(workspace, match)
        if has_flag(history, entry[0], CONTINUES_WORD) or has_flag(history, entry[0], APOSTROPHE):
            continue
        if not has_flag(history, entry[0], NEGATION_SUFFIX):
            preceding = get_previous_token(entry, token_count + 1)
            is_name |= letter_count > 3 or not has_flag(history, preceding, SENTENCE_BOUNDARY)
    is_suffix = get_flag_row(history, NEGATION_SUFFIX)
    # A bare "t" is the suffix only after an apostrophe. Elsewhere it may continue a longer name.
    is_exempt = get_flag_row(history, CONTINUES_WORD if word_end == position else APOSTROPHE)
    for i in range(0, history.padded_vocab_size if is_name else 0, LANES):
        penalized = load(is_suffix, i) - load(is_suffix, i) * load(is_exempt, i)
        store(scores, i, load(scores, i) - _CONTRACTION_PENALTY * penalized)


@inline
def apply_copy_penalty(
    source: int, history: Any, position: int, workspace: Floats, scores: Floats
) -> None:
    """Penalise the next word of the longest passage of `source` that the text is repeating."""
    context, continues_word = get_entry(history, position), get_flag_row(history, CONTINUES_WORD)
    max_words, next_token = 0.0, 0
    for match in range(find_matches(source, history, position, MAX_ORDER, workspace)):
        entry, words = get_matched_entry(workspace, match), 0.0
        for distance in range(1, _MAX_COPY_TOKENS + 1):
            token = get_previous_token(entry, distance)
            if token < 0 or token != get_previous_token(context, distance):
                break
            words += 1 - 0.75 * continues_word[token]  # Each subword token adds 0.25 words.
        if words > max_words:
            max_words, next_token = words, entry[0]
    # A penalty on "." would only select variants such as '."', which unbalance the quotations.
    has_letters = has_flag(history, next_token, LETTER_COUNT)
    if has_letters or has_flag(history, next_token, LINE_BREAK):
        # Inside a word, the threshold is 3.5 words higher, to avoid truncating a name.
        excess_words = max_words - _FREE_COPY_WORDS - 3.5 * continues_word[next_token]
        scores[next_token] -= _COPY_PENALTY * max(excess_words, 0)
