import itertools
import json
import time
from pathlib import Path

import pytest
import sentencepiece
from hypothesis import example, given, settings
from hypothesis import strategies as st

from playground.protocol.errors import BadModel
from playground.tokenization.native_tokenizer import TextRules
from playground.tokenization.normalization import normalize
from playground.tokenization.sentencepiece_tokenizer import SentencePieceTokenizer

REFERENCE = Path(__file__).parents[1] / "reference"
QUICK = settings(max_examples=150, derandomize=True, deadline=None, database=None)
FRAGMENTS = [
    *"aAI!/#\\. \n\t;&▁İΣéﬁ…🙂\ufdd0",
    *["The", "THE", "the ", "no ", "NO ", "McCoy", "A1", "000", "...", "  ", "xxmaj", "É"],
    *["&amp;", "&lt;", "&#39;", "&copy", "nbsp;", "<br />", "\\n", " @-@ ", "<unk>"],
]
edge_case_texts = st.lists(
    st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=25
).map("".join)


def join_pieces(tokenizer, text):
    return "".join(tokenizer.pieces[i] for i in tokenizer.encode(text)).replace("▁", " ").strip()


def get_span_texts(tokenizer, text):
    return [text[start:end] for start, end in tokenizer.encode_with_offsets(text)[1]]


@pytest.mark.parametrize(("directory", "name"), [("fastai1", "lower"), ("fastai2", "fastai2")])
def test_ids_match_fastai(tokenizers, directory, name):
    expected = json.loads((REFERENCE / directory / "expected.json").read_bytes())
    for case in itertools.chain(*expected["scores"].values()):
        assert tokenizers[name].encode(case["text"]) == case["ids"]


def test_rules_match_fastai_2(tokenizers):
    core = pytest.importorskip("fastai.text.core")
    tokenizer = tokenizers["fastai2-own-order"]
    processor = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.model)

    @settings(QUICK, max_examples=400)
    @given(edge_case_texts)
    @example("no no no no, No No No\nNO NO NO sooo /// AÉ Aé AB1 A1 I")
    def check_rules(text):
        marked = core.compose(*core.defaults.text_proc_rules)(text)
        assert tokenizer.encode(text) == processor.encode(marked)

    check_rules()


@pytest.mark.parametrize(
    ("text", "marked"),
    [
        ("Sooo SOOOO odd", "xxbos xxmaj sooo s xxrep 4 o odd"),
        ("no no no yes", "xxbos no no no yes"),
        ("no, no, no, no, yes", "xxbos xxwrep 4 no, yes"),
        ("McCoy and/or THEY...", "xxbos mccoy and / or xxup they..."),
    ],
)
def test_fastai_1_rules_insert_markers(tokenizers, text, marked):
    assert join_pieces(tokenizers["fastai1"], text) == marked


def test_markers_are_ordinary_text_in_other_vocabularies(tokenizers):
    assert join_pieces(tokenizers["lower"], "xxbos The HOUSE!!!") == "xxbos the house!!!"
    assert join_pieces(tokenizers["exact"], "The house") == "The house"


def test_marker_enables_only_its_rule(tokenizers):
    assert join_pieces(tokenizers["bare-markers"], "The END/ sooo") == "xxmaj the xxup end/ sooo"


def test_custom_text_rules_apply(tokenizers):
    tokenizer = tokenizers["home-made"]
    assert join_pieces(tokenizer, "One\r\n\nthree") == "doc one br br three"
    assert tokenizer.line_break_ids == {tokenizer.get_piece_id("▁br")}
    assert tokenizer.end_ids == {tokenizer.get_piece_id("▁eod"), tokenizer.get_piece_id("</s>")}
    assert tokenizer.get_piece_id("▁doc") in tokenizer.suppressed_ids


def test_multi_token_start_marker_is_not_suppressed(tokenizers):
    plain = tokenizers["lower"]
    marked = SentencePieceTokenizer(plain.model, rules=TextRules(start="xxbos"))
    assert marked.encode("it was") == plain.encode("xxbos it was")
    assert marked.suppressed_ids == plain.suppressed_ids
    assert SentencePieceTokenizer(plain.model, rules=TextRules(start="<s>")).encode("") == [1]


def test_rule_with_unknown_piece_is_rejected(tokenizers):
    with pytest.raises(BadModel, match=r"--newline 'house'.*Did you mean '▁house'"):
        SentencePieceTokenizer(tokenizers["lower"].model, rules=TextRules(newline="house"))


def test_special_token_ids_are_classified(tokenizers):
    def get_piece_names(name, attribute):
        return {tokenizers[name].pieces[i] for i in getattr(tokenizers[name], attribute)}

    assert get_piece_names("lower", "suppressed_ids") == {"<unk>", "<s>"}
    assert get_piece_names("lower", "end_ids") == {"</s>"}
    assert get_piece_names("fastai2", "suppressed_ids") == {"xxunk", "xxpad", "xxfake"}
    assert set(range(803, 808)) < tokenizers["fastai2"].suppressed_ids
    assert get_piece_names("fastai2", "end_ids") == {"xxbos", "▁xxbos", "xxeos"}
    assert get_piece_names("exact", "line_break_ids") == {"\n", "\n\n", "<0x0A>", "<0x0D>"}


def test_vocabulary_hash_depends_only_on_pieces(tokenizers):
    lower = tokenizers["lower"]
    assert (
        SentencePieceTokenizer(lower.model, lower.pieces, TextRules("x")).vocabulary_hash
        == lower.vocabulary_hash
    )
    assert (
        SentencePieceTokenizer(lower.model, lower.pieces[::-1]).vocabulary_hash
        != lower.vocabulary_hash
    )


@QUICK
@given(edge_case_texts)
@example("a\ud800b")
def test_spans_are_contiguous(tokenizers, text):
    for tokenizer in tokenizers.values():
        ids, spans = tokenizer.encode_with_offsets(text)
        assert ids == tokenizer.encode(text)
        assert len(spans) == len(ids)
        offsets = [0, *itertools.chain(*spans), len(text)]
        assert offsets == sorted(offsets)
    assert "".join(get_span_texts(tokenizers["exact"], text)) == text or not normalize(text)


def test_spans_index_original_text(tokenizers):
    parts = get_span_texts(tokenizers["fastai2"], "It was  the HOUSE&#39;!!! no no no and")
    assert parts[:7] == ["", "", "It", " was", "  the", "", " HOUSE"]
    assert "!!!" in parts
    assert [part.strip() for part in parts[-2:]] == ["no no no", "and"]
    assert get_span_texts(tokenizers["lower"], "İİ ﬁ The House")[-2:] == [" The", " House"]
    assert get_span_texts(tokenizers["exact"], "🙂") == ["", "", "", "", "🙂"]


def test_encode_prompt_heals_last_token(tokenizers):
    for tokenizer in tokenizers.values():
        assert tokenizer.encode_prompt("", heal=True).ids == (tokenizer.encode("") or [0])
        assert tokenizer.encode_prompt("the  ", heal=False).ids == tokenizer.encode("the")
    lower = tokenizers["lower"]
    assert lower.encode_prompt("in the", heal=True).ids == lower.encode("in")
    assert lower.encode_prompt("in the ", heal=True).ids == lower.encode("in the")
    assert lower.encode_prompt("in 🙂", heal=True).allowed_ids is None


@pytest.mark.parametrize("spaces", ["  ", "   ", "\xa0", " \u202f\u200b"])
@pytest.mark.parametrize("heal", [False, True])
def test_trailing_spaces_collapse_to_one(tokenizers, spaces, heal):
    for tokenizer in tokenizers.values():
        assert tokenizer.encode_prompt("in the" + spaces, heal) == tokenizer.encode_prompt(
            "in the ", heal
        )


def test_healing_keeps_an_indent(tokenizers):
    exact = tokenizers["exact"]
    assert [*exact.encode_prompt("in\n   ", True).ids, exact.get_piece_id("▁the")] == exact.encode(
        "in\n   the"
    )


@pytest.mark.parametrize("unit", ["AB", " ", "a ", "&", "ab, "])
def test_long_repetitive_text_takes_linear_time(tokenizers, unit):
    start_seconds = time.process_time()
    for name in ("fastai1", "fastai2"):
        tokenizers[name].encode_with_offsets("x" + unit * 30_000 + "a")
    assert time.process_time() - start_seconds < 3


def test_tokenizers_are_compared_by_content(tokenizers):
    lower = tokenizers["lower"]
    assert {lower: "found"}[SentencePieceTokenizer(lower.model)] == "found"
    other_rules = SentencePieceTokenizer(lower.model, rules=TextRules("x"))
    assert other_rules != lower
    assert other_rules.vocabulary_hash == lower.vocabulary_hash
    assert SentencePieceTokenizer(lower.model, lower.pieces[::-1]) != lower
