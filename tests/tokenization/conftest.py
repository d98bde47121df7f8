import io
import pickle
from pathlib import Path

import pytest
import sentencepiece

from playground.tokenization.native_tokenizer import TextRules
from playground.tokenization.sentencepiece_tokenizer import SentencePieceTokenizer

REFERENCE = Path(__file__).parents[1] / "reference"
SENTENCES = [
    "The harbour was dark, and the house by the harbour was darker.",
    "Then there were three of them there, in 1890!",
    "  She said that he had never seen the other one.",
]


def train_sentencepiece(lines, **settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines * 20),
        model_writer=model,
        model_type="bpe",
        hard_vocab_limit=False,
        minloglevel=2,
        **settings,
    )
    return model.getvalue()


@pytest.fixture(scope="session")
def tokenizers():
    """One tokenizer for each supported SentencePiece configuration."""
    lower = (REFERENCE / "fastai1/lower.model").read_bytes()
    fastai2 = (REFERENCE / "fastai2/tmp/spm.model").read_bytes()
    plain = [*map(str.lower, SENTENCES), "abcdefghijklmnopqrstuvwxyz 0123456789 /#\\&'"]
    names = ["xxunk", "xxpad", "xxbos", "xxeos", "xxfld", "xxmaj", "xxup", "xxrep", "xxwrep"]
    exact = train_sentencepiece(
        SENTENCES,
        vocab_size=360,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        user_defined_symbols=["\n", "\n\n"],
    )
    home_made = train_sentencepiece(
        plain, vocab_size=90, user_defined_symbols=["▁br", "▁eod", "▁doc"]
    )
    return {
        "lower": SentencePieceTokenizer(lower),
        "fastai1": SentencePieceTokenizer(
            train_sentencepiece(
                plain, vocab_size=110, user_defined_symbols=["▁" + name for name in names]
            )
        ),
        "fastai2": SentencePieceTokenizer(
            fastai2, pickle.loads((REFERENCE / "fastai2/vocab.pkl").read_bytes())
        ),
        "fastai2-own-order": SentencePieceTokenizer(fastai2),
        "bare-markers": SentencePieceTokenizer(
            train_sentencepiece(plain, vocab_size=90, user_defined_symbols=["xxmaj", "xxup"])
        ),
        "exact": SentencePieceTokenizer(exact),
        "home-made": SentencePieceTokenizer(home_made, rules=TextRules("doc", "▁br", "▁eod")),
    }
