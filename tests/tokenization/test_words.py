"""Compares the word tokenizer with fastai 2's, and tests its detokenization."""

import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from playground.protocol.errors import BadModel
from playground.tokenization.detokenizer import IncrementalDetokenizer, decode_tokens
from playground.tokenization.native_tokenizer import TextRules
from playground.tokenization.word_splitter import get_splitter, guess_language
from playground.tokenization.word_tokenizer import WordTokenizer

SPECIAL = {
    1: "xxunk xxpad xxbos xxeos xxfld xxmaj xxup xxrep xxwrep",
    2: "xxunk xxpad xxbos xxeos xxfld xxrep xxwrep xxup xxmaj",
}
WORDS = "The the I a can't Mr. U.S. NASA McKay İz é 3.50 ooo 's &amp;"
FRAGMENTS = [*WORDS.split(), *"-—.,!()/'\"\n\t", *" " * 12]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join)


def make_tokenizer(words, version=2, language="en", **rules):
    pieces = dict.fromkeys([*SPECIAL[version].split(), *["the"] * (language == "en"), *words])
    return WordTokenizer(list(pieces), TextRules(language=language, **rules))


def make_tokenizer_for_text(text, version, language="en"):
    splitter = get_splitter(language)
    forms = [text, text.lower(), text.replace("\n", " \n "), " ".join(text), "\n \n 1 3 4 s and or"]
    words = [
        form[start:end].lower() for form in forms for start, end in splitter.iterate_spans(form)
    ]
    return make_tokenizer(["\n \n ", "\n ", *words], version, language)


def continue_text(tokenizer, text, tokens, heal=False):
    decoder = IncrementalDetokenizer(tokenizer, tokenizer.encode_prompt(text, heal))
    return text + "".join(decoder.push(tokenizer.get_piece_id(token)) for token in tokens.split())


@pytest.fixture(scope="module")
def fastai_tokenizer():
    with warnings.catch_warnings(action="ignore"):
        core = pytest.importorskip("fastai.text.core")
    return core.TokenizeWithRules(core.SpacyTokenizer())


@settings(max_examples=200)
@given(texts.filter(str.strip))
def test_tokenization_matches_fastai_2(fastai_tokenizer, text):
    (expected,) = fastai_tokenizer([text])
    tokenizer = make_tokenizer(expected)
    assert [tokenizer.pieces[i] for i in tokenizer.encode(text)] == list(expected)


@given(texts, st.sampled_from([1, 2]), st.booleans(), st.randoms())
def test_prompt_has_ordered_spans_and_accepts_any_tokens(text, version, heal, random):
    tokenizer = make_tokenizer_for_text(text, version)
    ids, spans = tokenizer.encode_with_offsets(text)
    offsets = [offset for span in spans for offset in span]
    assert (ids, offsets) == (tokenizer.encode(text), sorted(offsets))
    decoder, written = IncrementalDetokenizer(tokenizer, tokenizer.encode_prompt(text, heal)), ""
    for _ in range(12):
        token_id = random.choice(decoder.allowed_ids or range(1, len(tokenizer.pieces)))
        expected = decoder.peek(token_id)
        assert decoder.push(token_id) == expected
        written += expected
    assert "xx" not in written
    assert "  " not in text[-1:] + written


def test_fastai_1_marks_each_token_and_keeps_line_breaks():
    tokenizer = make_tokenizer_for_text(text := "\"You NASA's,\n\nHalf-Way I\n", 1)
    assert "|".join(tokenizer.pieces[i] for i in tokenizer.encode(text)) == (
        "xxbos|\"|xxmaj|you|xxup|nasa|'s|,|\n \n |xxmaj|half|-|xxmaj|way|i|\n "
    )


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("en", "\"I can't say; we won't know till Mr. Holmes's train is in,\" she said (coldly)."),
        ("en", 'It cost £3.50, i.e. half-a-crown. A man said, "and/or." "No!" he said—twice.'),
        ("en", "“The boys' hats,” said he, “cannot be 'found' at 5%.”\n\nA goin' concern"),
        ("en", "I DON'T know, no no no no more!!!! It is soooo far."),
        ("en", "An American not long ago"),
        ("fr", "Il dit : « l'homme n'est pas là ! »"),
        ("de", "Er sagte „nein“ und ging."),
    ],
)
def test_detokenization_round_trips(version, language, text):
    tokenizer = make_tokenizer_for_text(text, version, language)
    assert "".join(decode_tokens(tokenizer, tokenizer.encode(text))) == text


@pytest.mark.parametrize(
    ("prompt", "tokens", "expected"),
    [
        ('He said, "No', '. " xxmaj he', 'He said, "No." He'),
        ('"No." He said,', '" no', '"No." He said, "no'),
        ('He said, "', "no", 'He said, "no'),
        ('"No,"', "he", '"No," he'),
        ('"No\n\nHe said', '" no', '"No\n\nHe said "no'),
        ("He said (", "no )", "He said (no)"),
        ("He ", "xxmaj no", "He No"),
        ("No.\r\n", "a", "No.\r\nA"),
        ("It's the boys'", "no", "It's the boys' no"),
        ("", "xxmaj he", "He"),
    ],
)
def test_continuation_joins_prompt_correctly(prompt, tokens, expected):
    assert (
        continue_text(make_tokenizer(['"', ".", ")", "he", "no", "a"]), prompt, tokens) == expected
    )


def test_healing_completes_words_but_not_names():
    tokenizer = make_tokenizer(["to", "tomorrow", "\n"])
    assert continue_text(tokenizer, "See To", "tomorrow", heal=True) == "See Tomorrow"
    assert continue_text(tokenizer, "see TO", "tomorrow to", heal=True) == "see TOMORROW to"
    assert tokenizer.encode_prompt("see tom", True).allowed_ids == [
        tokenizer.get_piece_id("tomorrow")
    ]
    assert tokenizer.encode_prompt("see Tom", True).allowed_ids is None
    assert tokenizer.encode_prompt("to\n", False).ids[-1] == tokenizer.get_piece_id("\n")


def test_custom_rules_apply_to_word_vocabulary():
    tokenizer = make_tokenizer(["<eol>", "no"], newline="<eol>", start="", end="no")
    ids = tokenizer.encode("the\nthe")
    assert [tokenizer.pieces[i] for i in ids] == ["the", "<eol>", "the"]
    assert "".join(decode_tokens(tokenizer, ids)) == "the\nthe"
    assert tokenizer.get_piece_id("no") in tokenizer.end_ids


def test_language_is_detected_from_vocabulary():
    french = ["xxunk", "de", "la", "le", "et", "les", "dans", "nous", "avec", "cette", "pour"]
    assert guess_language([*french, "l'", "qu'", "homme"]) == "fr"
    assert guess_language([*french, "l'homme", "qu'il"]) == "en"
    with pytest.raises(BadModel, match="cannot split the language 'klingon'"):
        make_tokenizer([], language="klingon")
