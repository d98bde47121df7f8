"""Tokenizers that were trained with SentencePiece's less common options."""

import pytest

from playground.tokenization.detokenizer import IncrementalDetokenizer, decode_tokens
from playground.tokenization.native_tokenizer import TextRules
from playground.tokenization.sentencepiece_tokenizer import SentencePieceTokenizer
from tests.tokenization.conftest import SENTENCES, train_sentencepiece

LOWER = [sentence.lower() for sentence in SENTENCES]


def encode_pieces(tokenizer, text):
    return [tokenizer.pieces[i] for i in tokenizer.encode(text)]


@pytest.mark.parametrize(
    "settings",
    [{"unk_piece": "[UNK]"}, {"control_symbols": ["[CLS]"]}, {"user_defined_symbols": ["SEP"]}],
)
def test_special_pieces_do_not_make_a_vocabulary_cased(settings):
    lower = SentencePieceTokenizer(train_sentencepiece(LOWER, vocab_size=80, **settings))
    assert encode_pieces(lower, "The") == ["▁the"]
    cased = SentencePieceTokenizer(train_sentencepiece(SENTENCES, vocab_size=80, **settings))
    assert "".join(encode_pieces(cased, "The")) == "▁The"


@pytest.mark.parametrize("kind", ["user_defined_symbols", "control_symbols"])
def test_newline_piece_preserves_case(kind):
    model = train_sentencepiece(LOWER, vocab_size=80, **{kind: ["<NL>"]})
    tokenizer = SentencePieceTokenizer(model, rules=TextRules(newline="<NL>"))
    ids, spans = tokenizer.encode_with_offsets("The\r\n the")
    assert [tokenizer.pieces[i] for i in ids] == ["▁the", "<NL>", "▁the"]
    assert spans == [(0, 3), (3, 5), (5, 9)]
    assert "".join(decode_tokens(tokenizer, ids)) == "the\n the"
    assert tokenizer.newline_id not in tokenizer.suppressed_ids


@pytest.mark.parametrize("heal", [False, True])
@pytest.mark.parametrize("prompt", ["", "the", "the ", "the harbour", "the harbour, ", "the hr"])
def test_suffix_space_is_emitted_once(prompt, heal):
    tokenizer = SentencePieceTokenizer(
        train_sentencepiece(LOWER, vocab_size=80, treat_whitespace_as_suffix=True)
    )
    whole = f"{prompt.strip()} was dark ".lstrip()
    start, ids = tokenizer.encode_prompt(prompt, heal), tokenizer.encode(whole)
    fed = [i for i in start.ids if i not in tokenizer.suppressed_ids]  # No text starts with id 0.
    assert ids[: len(fed)] == fed
    assert start.allowed_ids is None or ids[len(fed)] in start.allowed_ids
    decoder = IncrementalDetokenizer(tokenizer, start)
    assert prompt + "".join(map(decoder.push, ids[len(fed) :])) == whole
