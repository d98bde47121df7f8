"""Trains a SentencePiece vocabulary, and estimates token counts."""

import io
import random

import sentencepiece

from playground.tokenization.tokenizer import Tokenizer

_MAX_TRAINING_CHARACTERS = 4_000_000  # A larger sample is slower, and yields similar pieces.
_MAX_LINE_LENGTH = 1000


def estimate_token_count(tokenizer: Tokenizer, text: str) -> float:
    """Extrapolate the token count of `text` from 50 evenly spaced 1,000-character samples."""
    probes = [text[start : start + 1000] for start in range(0, len(text), len(text) // 50 + 1)]
    return len(text) * sum(len(tokenizer.encode(probe)) for probe in probes) / sum(map(len, probes))


def train_vocabulary(text: str, vocab_size: int) -> bytes:
    """Return a serialized model of about `vocab_size` pieces that round-trips any text."""
    lines = [
        line[start : start + _MAX_LINE_LENGTH]
        for line in text.split("\n")
        for start in range(0, len(line), _MAX_LINE_LENGTH)
    ]
    if len(text) > _MAX_TRAINING_CHARACTERS:
        lines = random.Random(0).sample(lines, len(lines) * _MAX_TRAINING_CHARACTERS // len(text))
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type="bpe",
        # Every byte and every common character needs a piece, and Chinese has thousands.
        vocab_size=max(vocab_size, 300 + len(set(text))),
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=True,
        user_defined_symbols=["\n"],
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    return model.getvalue()
