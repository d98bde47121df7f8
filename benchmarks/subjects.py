"""Seeded synthetic models, tokenizers and texts for the benchmarks."""

import io
import itertools
import random

import numpy as np
import sentencepiece

from playground.architectures.lstm import LstmConfig
from playground.architectures.qrnn import QrnnConfig
from playground.architectures.transformer_xl import TransformerXlConfig
from playground.models.formats.model_directory import Manifest, ModelDirectory, write_directory
from playground.tokenization.native_tokenizer import TextRules
from playground.tokenization.sentencepiece_tokenizer import SentencePieceTokenizer
from playground.tokenization.word_tokenizer import WordTokenizer

VOCAB_SIZE = 24_000
SHAPES = {
    "lstm": (LstmConfig, {"hidden_size": 400, "layer_sizes": (1150, 1150, 400)}),
    "xl": (
        TransformerXlConfig,
        {
            "hidden_size": 410,
            "layer_count": 12,
            "head_count": 10,
            "head_size": 41,
            "intermediate_size": 2100,
        },
    ),
    # fastai's WikiText-103 model, and MultiFiT.
    "words": (LstmConfig, {"hidden_size": 400, "layer_sizes": (1152, 1152, 400)}),
    "qrnn": (QrnnConfig, {"hidden_size": 400, "layer_sizes": (1550, 1550, 1550, 400)}),
    # Nothing was tuned on these two.
    "other-lstm": (LstmConfig, {"hidden_size": 300, "layer_sizes": (777, 300)}),
    "other-xl": (
        TransformerXlConfig,
        {
            "hidden_size": 256,
            "layer_count": 6,
            "head_count": 4,
            "head_size": 64,
            "intermediate_size": 1024,
            "memory": 96,
        },
    ),
}


def _generate_words(rng, count):
    syllables = ["".join(pair) for pair in itertools.product("bdfgklmnprstvz", "aeiou")]
    return ["".join(rng.choices(syllables, k=rng.randint(2, 4))) for _ in range(count)]


def create_word_tokenizer(size=60_000):
    special = "xxunk xxpad xxbos xxeos xxfld xxmaj xxup xxrep xxwrep"
    words = dict.fromkeys([*special.split(), *_generate_words(random.Random(0), 2 * size)])
    return WordTokenizer(list(words)[:size], TextRules(language="en"))


def create_tokenizer(size=VOCAB_SIZE):
    rng = random.Random(0)
    words = _generate_words(rng, 40_000)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(rng.choices(words, k=20)) for _ in range(20_000)),
        model_writer=model,
        vocab_size=size,
        model_type="bpe",
        minloglevel=2,
    )
    return SentencePieceTokenizer(model.getvalue())


def create_untrained_model(name, tokenizer, parent):
    config_type, sizes = SHAPES[name]
    config, rng = config_type(vocab_size=len(tokenizer.pieces), **sizes), np.random.default_rng(0)
    tensors = {
        key: rng.standard_normal(size, np.float32) * np.float32(size[-1] ** -0.5)
        + np.float32(key.endswith("norm.weight"))
        for key, size in config.get_tensor_shapes().items()
    }
    tensors["decoder.bias"][list(tokenizer.end_ids)] = -20  # No text ends early.
    manifest = Manifest(network=config, text=tokenizer.rules)
    write_directory(parent / name, manifest, tensors, tokenizer)
    return ModelDirectory.open(parent / name)


def generate_text(tokenizer, token_count, seed):
    """Return about `token_count` tokens of random words, which no cache contains."""
    words = [piece[1:] for piece in tokenizer.pieces if piece[0] == "▁" and piece[1:].isalpha()]
    text = " ".join(random.Random(seed).choices(words[:4000], k=token_count))
    _, spans = tokenizer.encode_with_offsets(text)
    return text[: spans[min(token_count, len(spans)) - 1][1]]
