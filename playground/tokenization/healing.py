"""Enumerate the tokenizations of a prompt whose last word may be unfinished."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from playground.tokenization.tokenizer import Tokenizer

# Maximum lengths in characters of the last word, of the re-encoded tail, and of the text that is
# searched for earlier uses of the word.
_MAX_WORD_LENGTH, _TAIL_LENGTH, _SEARCH_LENGTH = 24, 100, 20_000
# The logprob margin in nats by which another split must exceed the prompt's own. Another split
# forces the word to continue, which is wrong for a complete word that is a prefix of a common one.
# Multi-token splits need a larger margin, since a small model finds one for any rare word.
_SINGLE_TOKEN_MARGIN, _MULTI_TOKEN_MARGIN = 3.0, 8.0
_WORD_TOKEN = re.compile(r" [^\W\d_]*|[^\W\d_]+")


class WordSplit(NamedTuple):
    """A word split into input `head_ids` and a `suffix`, with which all `allowed_ids` start."""

    head_ids: list[int]
    suffix: str
    allowed_ids: list[int]


type SplitFilter = Callable[[WordSplit], bool]


def list_word_splits(
    tokenizer: Tokenizer, text: str, ids: Sequence[int], healed_prefix: str
) -> list[WordSplit]:
    """Return the splits of the last word of `text`, with the current one first.

    `ids` are the prompt's ids without the last token, whose text is `healed_prefix`. The result is
    empty for a word of one token, which token healing has already removed, and for a word that
    occurs earlier in `text` and is therefore complete.
    """
    texts, word, head_length = tokenizer.spellings.texts, healed_prefix, 0
    for token_id in reversed(ids[-_MAX_WORD_LENGTH:]):
        is_in_word = word.isalpha() and _WORD_TOKEN.fullmatch(texts[token_id])
        if not is_in_word or len(word) + len(texts[token_id]) > _MAX_WORD_LENGTH:
            break
        word, head_length = texts[token_id] + word, head_length + 1
    earlier_use = rf"\b{re.escape(word.strip())}(?=[^\w'’])"
    if not head_length or re.search(earlier_use, text[-_SEARCH_LENGTH:], re.IGNORECASE):
        return []

    def find_completions(suffix: str) -> list[int]:
        token_ids = tokenizer.spellings.find_ids_with_prefix(suffix)
        return [token_id for token_id in token_ids if token_id not in tokenizer.suppressed_ids]

    splits = [WordSplit(list(ids[-head_length:]), healed_prefix, find_completions(healed_prefix))]
    for offset in range(len(word)):
        head, suffix = word[:offset], word[offset:]
        if suffix != healed_prefix and (allowed_ids := find_completions(suffix)):
            prefix_ids = tokenizer.encode(text[-_TAIL_LENGTH : -len(suffix)]) if head else []
            head_ids, spelling = list[int](), ""
            while prefix_ids and len(spelling) < len(head):
                head_ids.insert(0, prefix_ids.pop())
                spelling = texts[head_ids[0]] + spelling
            if spelling == head:
                splits.append(WordSplit(head_ids, suffix, allowed_ids))
    return splits


def select_split(alternatives: list[WordSplit], logprobs: list[float]) -> WordSplit | None:
    """Return the best of `alternatives`, or None to keep the current split, `logprobs[0]`."""
    scores = [logprobs[0]]
    for split, logprob in zip(alternatives, logprobs[1:], strict=True):
        scores.append(logprob - (_MULTI_TOKEN_MARGIN if split.head_ids else _SINGLE_TOKEN_MARGIN))
    return [None, *alternatives][scores.index(max(scores))]
