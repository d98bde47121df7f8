"""Splits a text into validation passages and training batches."""

import random
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from playground.tokenization.tokenizer import Tokenizer
from playground.training.lead_ins import choose_splice, load_lead_ins
from playground.training.vocabulary import estimate_token_count

IGNORE_INDEX = -100  # The target that torch's cross-entropy ignores.
BPTT_LENGTH = 64  # Tokens per window of truncated backpropagation through time.
WINDOWS_PER_ROW = 16  # The recurrent state carries over between a row's windows.
_ROW_TOKENS = BPTT_LENGTH * WINDOWS_PER_ROW
_VALIDATION_PASSAGE_COUNT = 8
_MAX_VALIDATION_CHARACTERS = 24_000


def _find_boundary(text: str, offset: int, max_distance: int) -> int:
    """Return the start of the paragraph, or else the line or word, that contains `offset`."""
    for separator in ("\n\n", "\n", " "):
        index = text.rfind(separator, max(offset - max_distance, 0), offset)
        if index >= 0:
            return index + len(separator)
        if offset <= max_distance:
            return 0
    return offset


def split_validation(text: str) -> tuple[str, list[str]]:
    """Return the training text, and validation passages spaced evenly through `text`."""
    size = min(len(text) // 20, _MAX_VALIDATION_CHARACTERS) // _VALIDATION_PASSAGE_COUNT
    training_parts, validation_passages, start = [], [], 0
    for part in range(1, _VALIDATION_PASSAGE_COUNT + 1):
        end = _find_boundary(text, len(text) * part // _VALIDATION_PASSAGE_COUNT, size // 2)
        cut = _find_boundary(text, end - size, size // 2)
        training_parts.append(text[start:cut])
        validation_passages.append(text[cut:end])
        start = end
    return "".join(training_parts) + text[start:], validation_passages


class Row(NamedTuple):
    ids: list[int]
    labels: list[int]  # `ids`, with IGNORE_INDEX where there is no loss.


def encode_row(tokenizer: Tokenizer, lead_in: str, passage: str) -> Row:
    """Encode `lead_in + passage`, with a loss on `passage` only."""
    ids = tokenizer.encode(lead_in + passage)
    prefix_length = len(tokenizer.encode(lead_in)) if lead_in else 0
    return Row(ids, [IGNORE_INDEX] * prefix_length + ids[prefix_length:])


def split_windows(rows: list[Row], length: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield inputs and next-token targets, each [rows, BPTT_LENGTH], over `length` tokens."""
    padding = [IGNORE_INDEX] * (length + 1)
    inputs = torch.tensor([(row.ids + padding)[:length] for row in rows]).clamp(min=0)
    targets = torch.tensor([(row.labels + padding)[1 : length + 1] for row in rows])
    for start in range(0, length, BPTT_LENGTH):
        yield inputs[:, start : start + BPTT_LENGTH], targets[:, start : start + BPTT_LENGTH]


def iterate_passages(text: str, stride: int) -> Iterator[str]:
    """Yield shuffled passages indefinitely: 2 × `stride` characters from a paragraph start."""
    # Wrap around, so that both ends are sampled as often as the middle.
    circular_text = text + "\n\n" + text[: 2 * stride]
    while True:
        first_offset = random.randrange(min(stride, len(text)))
        starts = list(range(first_offset, len(text), stride))
        random.shuffle(starts)
        for offset in starts:
            start = _find_boundary(circular_text, offset, stride // 2)
            yield circular_text[start : start + 2 * stride]


def iterate_windows(
    text: str, tokenizer: Tokenizer, row_count: int, lead_in: float = 0
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches for a native network forever. The fraction `lead_in` of rows have lead-ins.

    Each row starts from a reset state and is encoded separately, as a prompt is, so that the
    network is trained on the start of a prompt.
    """
    stride = int(_ROW_TOKENS * len(text) / estimate_token_count(tokenizer, text))  # In characters.
    passages, lacks_start_token = iterate_passages(text, stride), not tokenizer.encode("")

    def sample_row() -> Row:
        if lead_in and random.random() < lead_in:
            return _sample_row_with_lead_ins(text, tokenizer, stride // 5)
        ids = tokenizer.encode(next(passages))
        # Without a BOS token, an empty prompt encodes to `[0]` and other prompts have no prefix, so
        # train on both forms.
        if lacks_start_token and random.random() < 0.5:
            ids = [0, *ids]
        return Row(ids, ids)

    while True:
        yield from split_windows([sample_row() for _ in range(row_count)], _ROW_TOKENS)


def _sample_row_with_lead_ins(text: str, tokenizer: Tokenizer, passage_length: int) -> Row:
    """Return a row of alternating lead-ins and short passages, to train on many transitions."""
    row = Row([], [])
    while len(row.ids) <= _ROW_TOKENS:
        lead_in = random.choice(load_lead_ins()).text
        cut, start = choose_splice(lead_in, text)
        passage = text[start : start + passage_length]
        separator = "\n\n" if row.ids else ""
        part = encode_row(tokenizer, separator + lead_in[:cut], passage.rsplit(" ", 1)[0])
        row = Row(row.ids + part.ids, row.labels + part.labels)
    return row
