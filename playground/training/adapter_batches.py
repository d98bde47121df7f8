"""Adapter training batches. A batch is one packed row, whose passages may share a lead-in."""

import random
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from playground.tokenization.tokenizer import Tokenizer
from playground.training.batches import IGNORE_INDEX, encode_row, iterate_passages
from playground.training.characters import CharacterRenamer
from playground.training.examples import Example, group_by_prefix
from playground.training.lead_ins import LeadIn, choose_splice, load_lead_ins
from playground.training.vocabulary import estimate_token_count

_ROW_TOKENS = 448  # Tokens per row; small because attention is quadratic in length.
_BRANCH_TOKENS = 80
_BRANCHES_PER_ROW = 4
_MAX_RENAME_ATTEMPTS = 3


class Branch(NamedTuple):
    """The `ids` that follow `prefix_length` lead-in tokens. `ids[1:]` are the loss targets."""

    prefix_length: int
    ids: list[int]


class PackedRow(NamedTuple):
    ids: Tensor  # [1, tokens]
    positions: Tensor  # [1, tokens]
    attention_mask: Tensor  # [tokens, tokens]: whether a query may attend to a key.
    targets: Tensor  # [1, target count]: the targets of the row's last positions.


def pack_row(lead_in: list[int], branches: list[Branch]) -> PackedRow:
    """Pack a row in which each branch attends only to its prefix of `lead_in` and to itself."""
    ids = lead_in[: max(branch.prefix_length for branch in branches)]
    positions, targets = list(range(len(ids))), []
    token_count = len(ids) + sum(len(branch.ids) - 1 for branch in branches)
    attention_mask = torch.ones(token_count, token_count, dtype=torch.bool).tril()
    for prefix_length, (*inputs, last_id) in branches:
        start = len(ids)
        attention_mask[start : start + len(inputs), prefix_length:start] = False
        ids = ids + inputs
        positions += range(prefix_length, prefix_length + len(inputs))
        targets += [*inputs[1:], last_id]
    return PackedRow(
        torch.tensor([ids]), torch.tensor([positions]), attention_mask, torch.tensor([targets])
    )


def iterate_text_rows(
    text: str, tokenizer: Tokenizer, lead_in_fraction: float
) -> Iterator[PackedRow]:
    stride = int(_ROW_TOKENS * len(text) / estimate_token_count(tokenizer, text))
    passages, renamer = iterate_passages(text, stride), CharacterRenamer(text)
    while True:
        if random.random() < lead_in_fraction:
            lead_in = random.choice(load_lead_ins())
            branches = [
                _sample_spliced_branch(lead_in, text, renamer, tokenizer)
                for _ in range(_BRANCHES_PER_ROW)
            ]
            yield pack_row(tokenizer.encode(lead_in.text), branches)
        else:
            yield pack_row([], [Branch(0, tokenizer.encode(next(passages))[: _ROW_TOKENS + 1])])


def iterate_example_rows(examples: Iterable[Example], tokenizer: Tokenizer) -> Iterator[PackedRow]:
    """Yield shuffled rows forever. Examples whose prompts share a prefix share a row."""
    groups = group_by_prefix(examples, max_size=_BRANCHES_PER_ROW)
    while True:
        for group in random.sample(groups, len(groups)):
            branches = [
                _encode_branch(tokenizer, example.prompt, example.completion) for example in group
            ]
            yield pack_row(tokenizer.encode(group[-1].prompt), branches)


def _encode_branch(
    tokenizer: Tokenizer, prefix: str, passage: str, max_tokens: int = _ROW_TOKENS
) -> Branch:
    row = encode_row(tokenizer, prefix, passage)
    # The last prefix token is the input for the first target.
    prefix_length = row.labels.count(IGNORE_INDEX) - 1
    return Branch(prefix_length, row.ids[prefix_length : prefix_length + max_tokens + 1])


def _sample_spliced_branch(
    lead_in: LeadIn, text: str, renamer: CharacterRenamer, tokenizer: Tokenizer
) -> Branch:
    """Sample a passage with the names of `lead_in`, so that the model learns to reuse names."""
    for _ in range(_MAX_RENAME_ATTEMPTS):
        cut, start = choose_splice(lead_in.text, text)
        prefix, original = lead_in.text[:cut], text[start : start + 5 * _BRANCH_TOKENS]
        women = [name for name in lead_in.women if name in prefix]
        men = [name for name in lead_in.men if name in prefix]
        passage = renamer.replace_names(original, women, men)
        if passage != original:
            break
    return _encode_branch(tokenizer, prefix, passage, _BRANCH_TOKENS)
