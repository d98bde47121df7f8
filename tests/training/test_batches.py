import random
import unicodedata
from itertools import groupby, islice

import pytest
import torch

from playground.tokenization.detokenizer import IncrementalDetokenizer
from playground.tokenization.native_tokenizer import TextRules
from playground.tokenization.sentencepiece_tokenizer import SentencePieceTokenizer
from playground.training.batches import (
    BPTT_LENGTH,
    IGNORE_INDEX,
    WINDOWS_PER_ROW,
    iterate_windows,
    split_validation,
)
from playground.training.lead_ins import load_lead_ins
from playground.training.loop import CrossEntropy
from playground.training.vocabulary import train_vocabulary


def decode_ids(tokenizer, ids):
    decoder = IncrementalDetokenizer(tokenizer, tokenizer.encode_prompt("", heal=False))
    return "".join(map(decoder.push, ids)) + decoder.flush()


def test_trained_vocabulary_round_trips_any_text(story):
    tokenizer = SentencePieceTokenizer(train_vocabulary(story, 400))
    text = "McQUEEN  said:\n\n\tﬁne… Ää e\u0301 漢字 🙂 <unk> ▁ \n"
    assert decode_ids(tokenizer, tokenizer.encode(text)) == unicodedata.normalize("NFC", text)


def test_vocabulary_grows_for_large_alphabet():
    text = "".join(chr(0x4E00 + index * 7 % 1500) for index in range(12_000))
    assert len(SentencePieceTokenizer(train_vocabulary(text, 512)).encode(text)) <= len(text) * 1.01


def test_validation_passages_are_excluded_from_training(story):
    training_text, validation_passages = split_validation(story)
    assert len(training_text) + sum(map(len, validation_passages)) == len(story)
    assert 0.03 < 1 - len(training_text) / len(story) < 0.08
    for day in range(200):
        assert (f" {day}." in training_text) != any(
            f" {day}." in passage for passage in validation_passages
        )


@pytest.mark.parametrize("start", [None, "\n"])
def test_rows_start_with_prompt_encoding(story, start):
    tokenizer = SentencePieceTokenizer(train_vocabulary(story, 400), rules=TextRules(start=start))
    windows = islice(iterate_windows(story, tokenizer, row_count=40), WINDOWS_PER_ROW)
    inputs, targets = (torch.cat(parts, 1) for parts in zip(*windows, strict=True))
    assert torch.equal(inputs[:, 1:], targets[:, :-1])
    (start_id,) = tokenizer.encode_prompt("", heal=False).ids
    rows = inputs.tolist()
    assert {row[0] == start_id for row in rows} == ({True} if start else {True, False})
    for row in rows:
        text = decode_ids(tokenizer, row[1:] if row[0] == start_id else row)
        assert f"\n\n{text}" in f"\n\n{story}" * 2


@pytest.mark.parametrize("offset", [0, 1, 5, 50])
def test_passage_near_offset_zero_starts_at_text_start(story, offset, monkeypatch):
    monkeypatch.setattr(random, "randrange", lambda _: offset)
    monkeypatch.setattr(random, "shuffle", lambda _: None)
    tokenizer = SentencePieceTokenizer(train_vocabulary(story, 400), rules=TextRules(start="\n"))
    inputs, _ = next(iterate_windows(story, tokenizer, row_count=1))
    assert inputs[0].tolist() == tokenizer.encode(story)[:BPTT_LENGTH]


def test_lead_in_tokens_are_excluded_from_loss(story):
    tokenizer = SentencePieceTokenizer(train_vocabulary(story, 400))
    windows = islice(iterate_windows(story, tokenizer, row_count=10, lead_in=1), WINDOWS_PER_ROW)
    inputs, targets = (torch.cat(parts, 1) for parts in zip(*windows, strict=True))
    for ids, labels in zip(inputs.tolist(), targets.tolist(), strict=True):
        first = next(index for index, label in enumerate(labels) if label != IGNORE_INDEX)
        prefix = decode_ids(tokenizer, ids[: first + 1])
        assert any(lead_in.text.startswith(prefix) for lead_in in load_lead_ins())
        for is_ignored, label_run in groupby(labels, IGNORE_INDEX.__eq__):
            assert is_ignored or decode_ids(tokenizer, label_run).strip() in story


def test_cross_entropy_and_gradient_match_torch():
    logits = torch.randn(2, 3, 7, requires_grad=True)
    targets = torch.tensor([[1, 0, 6], [2, IGNORE_INDEX, IGNORE_INDEX]])
    actual = CrossEntropy.apply(logits, targets)
    expected = torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none").mean()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (actual, expected)))
