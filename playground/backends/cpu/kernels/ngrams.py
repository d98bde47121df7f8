"""An n-gram index: where a text's last 1, 2 or 3 tokens occurred before, and what followed.

The index uses hash chains, as LZ77 does. Each token has an entry: its id and, for each order, the
position of the previous token with the same context. Chains run from the newest match to the
oldest, and continue in an `earlier` index, so the sequences of one prompt share the prompt's index.
One more chain links the text's names and the ends of its headings.
"""

from typing import Any

import numpy as np

from playground.backends.cpu.kernels.native import Floats, Ids, Int64s, inline
from playground.backends.cpu.kernels.pointers import advance, cast_pointer, cast_record

MAX_ORDER = 3
MAX_MATCHES = 18  # The number of a context's most recent occurrences that are used.
# The entry field that links the chain of names. It is set in the entry after a name's first token,
# and at the end of a heading.
NAME_LINK = 1 + MAX_ORDER
ENTRY_SIZE = NAME_LINK + 1  # The number of int32 fields per entry.
NO_TOKEN = -1  # Pads the context of a text's first tokens.
# Row indexes of `INDEX.flags`. Each row is 1 or 0 per token, except LETTER_COUNT.
CONTINUES_WORD = 0  # The token can continue a word.
CAPITAL = 1  # The token starts with an uppercase letter, and is not "I".
NAME_LIKE = 2  # The token has CAPITAL, and is not a common word such as "The".
SENTENCE_BOUNDARY = 3  # Any word may be capitalised after the token, as after a period.
DETERMINER = 4  # A determiner such as "the", which rarely precedes a person's name.
LOCATIVE = 5  # A preposition such as "in", which mostly precedes place names.
LONE_SPACE = 6  # The token " ". It starts a name whose first token has no leading space.
LINE_BREAK = 7
BREAKS_TITLE_CASE = 8  # A comma, or a lowercase word that title case would capitalise.
NEGATION_SUFFIX = 9  # The "t" of "n't", with or without the apostrophe.
APOSTROPHE = 10
LETTER_COUNT = 11  # The token's letter count, including digits and partial characters.
_MAX_HEADING_TOKENS = 24
INDEX = np.dtype(
    [
        ("entries", np.int64),  # The address of int32 [position, ENTRY_SIZE].
        ("heads", np.int64),  # The address of int32 [order, slot]: chain heads, or 0.
        ("counts", np.int64),  # The address of float32 [token]: unigram counts of this index.
        ("flags", np.int64),  # The address of float32 [flag, token].
        # The address of sorted int64 keys: the first two ids of each capitalised common word.
        ("common_words", np.int64),
        ("common_word_count", np.int64),
        ("padded_vocab_size", np.int64),
        ("last_name", np.int64),  # The head of the chain of names.
        ("slot_count", np.int64),  # Hash slots per order; a power of two.
        ("length", np.int64),  # The entry count, including the leading context entries.
        ("offset", np.int64),  # Added to a position in this index to get the global position.
        ("earlier", np.int64),  # The address of the INDEX of the preceding text, or null.
        ("note_token_count", np.int64),  # The token count of the notes, which start the text.
        ("last_name_in_notes", np.int64),
    ],
    align=True,
)


@inline
def get_entry(index: Any, position: int) -> Any:
    return advance(cast_pointer(index.entries, np.int32), position * ENTRY_SIZE)


@inline
def get_previous_token(entry: Ids, distance: int) -> int:
    return int(advance(entry, -distance * ENTRY_SIZE)[0])


@inline
def get_flag_row(index: Any, flag: int) -> Any:
    return advance(cast_pointer(index.flags, np.float32), flag * index.padded_vocab_size)


@inline
def has_flag(index: Any, token: int, flag: int) -> bool:
    return (
        flag == SENTENCE_BOUNDARY if token == NO_TOKEN else bool(get_flag_row(index, flag)[token])
    )


@inline
def _is_common_word(index: Any, first: int, second: int) -> bool:
    pairs, key = cast_pointer(index.common_words, np.int64), first << 32 | second
    low, high = 0, index.common_word_count
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if pairs[middle] < key else (low, middle)
    return bool(low < index.common_word_count and pairs[low] == key)


@inline
def follows_name_start(index: Any, entry: Ids) -> bool:
    """Return whether the token before `entry` starts a name.

    At a sentence boundary, a capitalised word is a name only if it is not a common word.
    """
    first = get_previous_token(entry, 1)
    if has_flag(index, first, LONE_SPACE):
        return has_flag(index, entry[0], CAPITAL)
    if not has_flag(index, first, CAPITAL) or has_flag(index, first, CONTINUES_WORD):
        return False
    if has_flag(index, entry[0], CONTINUES_WORD) and has_flag(index, entry[0], CAPITAL):
        return False  # A word in capitals.
    if not has_flag(index, get_previous_token(entry, 2), SENTENCE_BOUNDARY):
        return True
    if has_flag(index, entry[0], CONTINUES_WORD):
        return not _is_common_word(index, first, entry[0])
    return has_flag(index, first, NAME_LIKE)


@inline
def get_heading_length(index: Any, position: int) -> int:
    """Return the token count of the heading that a line break at `position` ends, or 0.

    A heading is a short line in title case with no final punctuation. Its capitalised words are not
    names.
    """
    entry = get_entry(index, position)
    if not has_flag(index, entry[0], LINE_BREAK):
        return 0
    first = get_previous_token(entry, 1)
    if has_flag(index, first, SENTENCE_BOUNDARY):
        return 0
    for length in range(_MAX_HEADING_TOKENS):
        token = get_previous_token(entry, length + 1)
        is_text_start = index.offset + position - length == index.note_token_count
        if is_text_start or token == NO_TOKEN or has_flag(index, token, LINE_BREAK):
            is_lower = has_flag(index, first, CONTINUES_WORD) > has_flag(index, first, CAPITAL)
            return 0 if is_lower else length
        if has_flag(index, token, BREAKS_TITLE_CASE):
            break
        first = token
    return 0


@inline
def get_chain_head(index: Any, order: int, entry: Ids) -> Any:
    """Return the hash slot for the `order` tokens before `entry`, which may be in any index."""
    key = 0
    for distance in range(1, order + 1):
        key = (key + get_previous_token(entry, distance)) * 0x2545F4914F6CDD1D
    heads, slot = (
        advance(cast_pointer(index.heads, np.int32), (order - 1) * index.slot_count),
        key >> 36,
    )
    while True:
        head = advance(heads, slot & index.slot_count - 1)
        candidate, is_equal = get_entry(index, head[0]), head[0] != 0
        for distance in range(1, order + 1):
            is_equal = is_equal and get_previous_token(candidate, distance) == get_previous_token(
                entry, distance
            )
        if is_equal or not head[0]:
            return head
        slot += 1


@inline
def is_visible(index: Any, match: int, history: Any, position: int) -> bool:
    """Return whether `match` precedes `position`. Scoring also indexes later tokens."""
    return bool(index.entries != history.entries or match < position)


@inline
def find_matches(source: int, history: Any, position: int, order: int, matches: Floats) -> int:
    """Search `source` for the `order` tokens before `position` in `history`, newest first.

    Return the match count. `get_matched_entry` and `get_match_distance` read `matches`.
    """
    context, pairs, match_count = get_entry(history, position), cast_pointer(matches, np.int64), 0
    while source and match_count < MAX_MATCHES:
        index = cast_record(source, INDEX)
        match = get_chain_head(index, order, context)[0]
        while match and match_count < MAX_MATCHES:
            if is_visible(index, match, history, position):
                pairs[2 * match_count] = index.entries + 4 * ENTRY_SIZE * match
                pairs[2 * match_count + 1] = history.offset + position - index.offset - match
                match_count += 1
            match = get_entry(index, match)[order]
        source = index.earlier
    return match_count


@inline
def list_chains(source: int, history: Any, position: int, chains: Int64s, chain_count: int) -> int:
    """Append the chains that `find_matches` will follow to `chains`, and return the new count.

    Each chain is two int64s: the address of the first entry's link for its order, and its head.
    """
    while source:
        index = cast_record(source, INDEX)
        for order in range(1, MAX_ORDER + 1):
            chains[2 * chain_count] = index.entries + 4 * order
            chains[2 * chain_count + 1] = get_chain_head(
                index, order, get_entry(history, position)
            )[0]
            chain_count += chains[2 * chain_count + 1] != 0
        source = index.earlier
    return chain_count


@inline
def prefetch_chains(chains: Int64s, chain_count: int) -> None:
    """Traverse all `chains` in lockstep, so that their cache misses overlap."""
    for _ in range(MAX_MATCHES):
        for chain in range(chain_count):
            links = cast_pointer(chains[2 * chain], np.int32)
            chains[2 * chain + 1] = links[ENTRY_SIZE * chains[2 * chain + 1]]


@inline
def get_matched_entry(matches: Floats, match: int) -> Any:
    return cast_pointer(cast_pointer(matches, np.int64)[2 * match], np.int32)


@inline
def get_match_distance(matches: Floats, match: int) -> int:
    return int(cast_pointer(matches, np.int64)[2 * match + 1])


@inline
def append_token(index: Any, token: int) -> None:
    """Append `token`. The caller must have reserved capacity."""
    entry = get_entry(index, index.length)
    entry[0] = token
    for order in range(1, MAX_ORDER + 1):
        head = get_chain_head(index, order, entry)
        entry[order], head[0] = head[0], index.length
    if follows_name_start(index, entry) or get_heading_length(index, index.length):
        entry[NAME_LINK], index.last_name = index.last_name, index.length
        if not index.earlier and index.offset + index.length <= index.note_token_count:
            index.last_name_in_notes = index.length
    cast_pointer(index.counts, np.float32)[token] += 1
    index.length += 1


def append_tokens(index_address: int, tokens: int, token_count: int) -> None:
    """Append the int32 ids at the address `tokens` to the INDEX at `index_address`."""
    for position in range(token_count):
        append_token(cast_record(index_address, INDEX), cast_pointer(tokens, np.int32)[position])
