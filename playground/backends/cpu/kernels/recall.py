"""Mix a network's prediction with what a text's own n-grams predict: a cache language model.

Recall indexes the history, and an instant voice indexes its source text. The mixture components are
the network's name tokens, its other tokens, the text's unigrams, the text's latest names, and the
continuations of the last 1, 2 and 3 tokens. Unigrams and n-grams are weighted by the square root of
the network's probability, which keeps them grammatical. A small trained gating network computes the
mixture weights.
"""

from typing import Any

import numpy as np

from playground.backends.cpu.kernels.native import Floats, Ids, inline
from playground.backends.cpu.kernels.ngrams import (
    CAPITAL,
    CONTINUES_WORD,
    DETERMINER,
    INDEX,
    LOCATIVE,
    MAX_MATCHES,
    MAX_ORDER,
    NAME_LIKE,
    NAME_LINK,
    SENTENCE_BOUNDARY,
    find_matches,
    get_entry,
    get_flag_row,
    get_heading_length,
    get_match_distance,
    get_matched_entry,
    get_previous_token,
    has_flag,
    is_visible,
)
from playground.backends.cpu.kernels.pointers import advance, cast_pointer, cast_record
from playground.backends.cpu.kernels.vectors import (
    LANES,
    Vector,
    approximate_sqrt,
    broadcast_scalar,
    exp,
    load,
    log,
    maximum,
    reduce_sum,
    store,
)
from playground.sampling.layout import RECENT_TOKENS

# In the unigram counts, the last RECENT_TOKENS tokens get a total extra weight of half the text's
# length. The notes' tokens get the same total.
_EPSILON = 1e-15  # Added to each probability, to avoid slow subnormal squares.
_MAX_WORD_TOKENS = 5  # The maximum number of tokens to scan back for the start of a word.
_MAX_SKIPPED_NAMES = 64  # Bounds the search for names in a text that has many headings.
_VOTE_DECAY = 0.25  # In the history, a match's vote is 1 / (1 + decay × later matches).

# Mixture component indexes. NGRAMS starts one component per order. Components from NAMES on are
# lists of (token, vote) pairs.
NETWORK, NETWORK_NAMES, UNIGRAMS, NAMES, NGRAMS = range(5)
COMPONENT_COUNT = NGRAMS + MAX_ORDER
# The gate's input features, in order. Each has a small constant added, so that its log is finite.
# - The network's sum of squared probabilities, and its probability mass on word continuations.
# - The text's length, its overlap with the network's prediction, and the vocabulary's size.
# - The network's mass on names, the total vote of the text's names, and their mean probability.
# - The current word's token count, and whether it is capitalised, is capitalised in mid-sentence,
#   ends a sentence, is a determiner, or is a locative preposition.
# - For each order: the match count, the distance to the latest match, the network's agreement with
#   the matches, and the fractions that continue a word, equal the latest, and are capitalised.
_GENERAL_FEATURES, _ORDER_FEATURES = 14, 6
FEATURE_COUNT = _GENERAL_FEATURES + MAX_ORDER * _ORDER_FEATURES
# A gate is float32 rows of LANES: its hidden layer's bias and a row for each feature, and then its
# output layer's bias and a row for each hidden unit. It reads the logs of the features.
GATE_ROWS = 1 + FEATURE_COUNT + 1 + LANES

# The workspace layout, in floats. The features come first.
TOTALS, _MIXTURE_WEIGHTS, MATCH_COUNTS = 2 * LANES, 3 * LANES, 4 * LANES
VOTES = 5 * LANES  # [list, match, token | weight]
_MATCHES = VOTES + (1 + MAX_ORDER) * 2 * MAX_MATCHES
_SQUARES, _INSIDE_WORD, _ON_NAMES = range(500, 503)  # Offsets of `compute_network_features`' sums.
UNIGRAM_ROW = 512  # The offset of the history's unigram counts, the workspace's last field.


@inline
def _count_unigrams(history: Any, position: int, counts: Floats) -> None:
    """Count each token before `position`, with extra weight for recent ones and the notes."""
    local_counts = cast_pointer(history.counts, np.float32)
    padded_vocab_size = history.padded_vocab_size
    prompt, length = cast_record(history.earlier, INDEX), history.offset + position
    for i in range(0, padded_vocab_size, LANES):
        store(counts, i, load(local_counts, i) + load(cast_pointer(prompt.counts, np.float32), i))
    for later_position in range(position, history.length):  # Scoring indexes future tokens.
        counts[get_entry(history, later_position)[0]] -= 1
    boost = np.float32(length / (2 * RECENT_TOKENS))
    for distance in range(1, min(length, RECENT_TOKENS) + 1):
        counts[get_previous_token(get_entry(history, position), distance)] += boost
    boost = np.float32(length / (2 * max(prompt.note_token_count, RECENT_TOKENS)))
    for note in range(prompt.note_token_count):
        counts[get_entry(prompt, note - prompt.offset)[0]] += boost


@inline
def gather_names(
    source: int, history: Any, position: int, sentence_start_weight: float, votes: Floats
) -> int:
    """Write the first token and vote of recent names and of the notes' names. Return the count.

    A vote is reduced if the word before the name and the last word differ in class. A word that
    started a sentence may not be a name, so its vote is multiplied by `sentence_start_weight`.
    """
    name_count = skipped_count = 0
    last_token = get_previous_token(get_entry(history, position), 1)
    heading_start = 1 << 62  # The global position of the earliest heading found so far.
    while source:
        index = cast_record(source, INDEX)
        for in_notes in range(2):
            match = index.last_name_in_notes if in_notes else index.last_name
            while match and name_count < (MAX_MATCHES if in_notes else 2 * MAX_MATCHES // 3):
                if skipped_count >= _MAX_SKIPPED_NAMES and not in_notes:
                    break
                current, entry = match, get_entry(index, match)
                match = entry[NAME_LINK]
                if not is_visible(index, current, history, position):
                    continue
                heading_length = get_heading_length(index, current)
                if heading_length:
                    heading_start = index.offset + current - heading_length
                if heading_length or (index.offset + current > heading_start and not in_notes):
                    skipped_count += 1
                    continue
                preceding = get_previous_token(entry, 2)
                vote = 0.5 if in_notes else 1 / (1 + _VOTE_DECAY / 4 * name_count)
                if not in_notes and has_flag(history, preceding, SENTENCE_BOUNDARY):
                    vote *= sentence_start_weight
                for flag in (DETERMINER, LOCATIVE):
                    if has_flag(history, preceding, flag) != has_flag(history, last_token, flag):
                        vote *= 0.1
                votes[2 * name_count] = get_previous_token(entry, 1)
                votes[2 * name_count + 1] = vote
                name_count += 1
        source = index.earlier
    return name_count


@inline
def count_word_tokens(history: Any, context: Ids) -> int:
    """Count the tokens of the word before the entry `context`. A capital starts a word."""
    token_count = 1
    while token_count < _MAX_WORD_TOKENS:
        token = get_previous_token(context, token_count)
        if has_flag(history, token, CAPITAL) or not has_flag(history, token, CONTINUES_WORD):
            break
        token_count += 1
    return token_count


@inline
def _compute_word_features(history: Any, position: int, features: Floats) -> None:
    """Write six `features` of the word that ends at `position`."""
    context = get_entry(history, position)
    token_count = count_word_tokens(history, context)
    capital = has_flag(history, get_previous_token(context, token_count), CAPITAL)
    features[0], features[1] = token_count, 1 + capital
    features[2] = 1 + (
        capital
        and not has_flag(history, get_previous_token(context, token_count + 1), SENTENCE_BOUNDARY)
    )
    features[3] = 1 + has_flag(history, get_previous_token(context, 1), SENTENCE_BOUNDARY)
    features[4] = 1 + has_flag(history, get_previous_token(context, 1), DETERMINER)
    features[5] = 1 + has_flag(history, get_previous_token(context, 1), LOCATIVE)


@inline
def _gather_votes(
    source: int, history: Any, position: int, order: int, probs: Floats, workspace: Floats
) -> None:
    """Write the votes and features of the continuations of the last `order` tokens."""
    votes, matches = (
        advance(workspace, VOTES + order * 2 * MAX_MATCHES),
        advance(workspace, _MATCHES),
    )
    is_history = cast_record(source, INDEX).earlier != 0
    continues_word = get_flag_row(history, CONTINUES_WORD)
    match_count = find_matches(source, history, position, order, matches)
    distance = get_match_distance(matches, 0) if match_count and is_history else 0
    vote_total, weighted_total, inside_word, capitals, latest_votes = 1e-9, 0.0, 0.0, 0.0, 0.0
    for match in range(match_count):
        token = get_matched_entry(matches, match)[0]
        vote = 1 / (1 + _VOTE_DECAY * match * is_history)
        votes[2 * match], votes[2 * match + 1] = token, vote * np.sqrt(probs[token])
        vote_total += vote
        weighted_total += votes[2 * match + 1]
        inside_word += vote * continues_word[token]
        capitals += vote * get_flag_row(history, CAPITAL)[token]
        latest_votes += vote * (token == votes[0])
    workspace[MATCH_COUNTS + order] = match_count
    workspace[TOTALS + NGRAMS + order - 1] = weighted_total
    features = advance(workspace, _GENERAL_FEATURES + (order - 1) * _ORDER_FEATURES)
    features[0], features[1] = 1 + match_count, 1 + distance
    features[2] = 1e-4 + weighted_total / vote_total if match_count else 1
    features[3], features[4] = 0.1 + inside_word / vote_total, 0.1 + latest_votes / vote_total
    features[5] = 0.03 + capitals / vote_total


@inline
def compute_network_features(history: Any, probs: Floats, workspace: Floats) -> None:
    """Compute the features that depend only on `probs`, which voices on one network share."""
    continues_word = get_flag_row(history, CONTINUES_WORD)
    name_like = get_flag_row(history, NAME_LIKE)
    squares = inside_word = names = broadcast_scalar(0)
    for i in range(0, history.padded_vocab_size, LANES):
        p = load(probs, i) + _EPSILON
        squares += p * p
        inside_word = inside_word + p * load(continues_word, i)
        names = names + p * load(name_like, i)
    workspace[_SQUARES], workspace[_INSIDE_WORD] = reduce_sum(squares), reduce_sum(inside_word)
    workspace[_ON_NAMES] = reduce_sum(names)


@inline
def get_unigram_counts(source: int, workspace: Floats) -> Any:
    """Return the unigram counts of `source`. `compute_features` computes those of the history."""
    index = cast_record(source, INDEX)
    return (
        advance(workspace, UNIGRAM_ROW) if index.earlier else cast_pointer(index.counts, np.float32)
    )


@inline
def compute_unigram_weights(counts: Floats, probs: Floats, i: int) -> Vector:
    return approximate_sqrt(load(counts, i) * (load(probs, i) + _EPSILON))


@inline
def compute_features(
    source: int, history: Any, position: int, probs: Floats, workspace: Floats
) -> None:
    """Compute the components and features at `position`. Call `compute_network_features` first.

    `source` is the address of `history` or of a voice's index. `probs` is the network's prediction.
    """
    for i in range(0, VOTES, LANES):
        store(workspace, i, broadcast_scalar(0))
    index, counts = cast_record(source, INDEX), get_unigram_counts(source, workspace)
    length = index.offset + index.length
    if index.earlier:  # `source` is the history, not an instant voice's index.
        _count_unigrams(history, position, counts)
        length = history.offset + position
    even = odd = broadcast_scalar(0)
    for i in range(0, history.padded_vocab_size, 2 * LANES):
        even += compute_unigram_weights(counts, probs, i)
        odd += compute_unigram_weights(counts, probs, i + LANES)
    workspace[TOTALS + NETWORK] = 1 - workspace[_ON_NAMES]
    workspace[TOTALS + NETWORK_NAMES] = workspace[_ON_NAMES]
    workspace[TOTALS + UNIGRAMS] = reduce_sum(even + odd)
    workspace[MATCH_COUNTS] = name_count = gather_names(
        source, history, position, 0.3, advance(workspace, VOTES)
    )
    name_probability = 0.0  # The network's mean probability of the gathered names.
    for match in range(name_count):
        workspace[TOTALS + NAMES] += workspace[VOTES + 2 * match + 1]
        name_probability += probs[int(workspace[VOTES + 2 * match])] / name_count
    workspace[0] = workspace[_SQUARES]
    workspace[1] = 0.01 + workspace[_INSIDE_WORD]
    workspace[2] = 1 + length
    workspace[3] = 1e-3 + workspace[TOTALS + UNIGRAMS] / np.sqrt(1 + length)
    workspace[4] = history.padded_vocab_size
    workspace[5] = 1e-4 + workspace[_ON_NAMES]
    workspace[6] = 0.1 + workspace[TOTALS + NAMES]
    workspace[7] = 1e-5 + name_probability
    _compute_word_features(history, position, advance(workspace, 8))
    for order in range(1, MAX_ORDER + 1):
        _gather_votes(source, history, position, order, probs, workspace)
    for i in range(0, TOTALS, LANES):
        store(workspace, i, log(load(workspace, i)))


@inline
def mix_components(
    gate: Floats, strength: float, source: int, workspace: Floats, probs: Floats, out: Floats
) -> None:
    """Write the mixture to `out`, after `compute_features`. `strength` 1 uses the gate as is."""
    hidden, weights = load(gate, 0), advance(workspace, _MIXTURE_WEIGHTS)
    for feature in range(FEATURE_COUNT):
        hidden += workspace[feature] * load(gate, (1 + feature) * LANES)
    store(weights, 0, maximum(hidden, 0))
    scores = load(gate, (1 + FEATURE_COUNT) * LANES)
    for unit in range(LANES):
        scores += weights[unit] * load(gate, (2 + FEATURE_COUNT + unit) * LANES)
    store(weights, 0, scores)
    store(weights, 0, exp(scores - weights[NETWORK]))
    # Scale the NETWORK and NETWORK_NAMES components, and normalise the components from UNIGRAMS on.
    name_scale = min(weights[NETWORK_NAMES], 1) ** strength
    normalizer = workspace[TOTALS + NETWORK] + name_scale * workspace[TOTALS + NETWORK_NAMES]
    for component in range(UNIGRAMS, COMPONENT_COUNT):
        weights[component] *= strength**2 if workspace[TOTALS + component] > 1e-12 else 0
        normalizer += weights[component]
    for component in range(UNIGRAMS, COMPONENT_COUNT):
        weights[component] /= normalizer * max(workspace[TOTALS + component], 1e-12)

    network_weight, name_discount = (
        broadcast_scalar(1 / normalizer),
        broadcast_scalar((1 - name_scale) / normalizer),
    )
    index, unigram_weight = cast_record(source, INDEX), weights[UNIGRAMS]
    name_like, counts = get_flag_row(index, NAME_LIKE), get_unigram_counts(source, workspace)
    for i in range(0, index.padded_vocab_size, LANES):
        network = (network_weight - name_discount * load(name_like, i)) * load(probs, i)
        store(out, i, network + unigram_weight * compute_unigram_weights(counts, probs, i))
    for vote_list in range(COMPONENT_COUNT - NAMES):
        votes = advance(workspace, VOTES + vote_list * 2 * MAX_MATCHES)
        for match in range(int(workspace[MATCH_COUNTS + vote_list])):
            out[int(votes[2 * match])] += weights[NAMES + vote_list] * votes[2 * match + 1]
