import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from playground.tokenization.normalization import normalize

# Unordered combining marks, Hangul jamo, two-part vowels and characters that NFC replaces.
COMPOSING = "ae \u0301\u0323\u0308é\u1100\u1161\u11a8\u0b47\u0b3e\u0f71\u0f73\u212b\u0958и\u0306"


@given(st.text(COMPOSING, max_size=12))
def test_composition_matches_nfc(text):
    assert normalize(text) == unicodedata.normalize("NFC", text)


def test_whitespace_and_invisible_characters_are_normalized():
    assert (
        normalize("\ufeffa\r\nb\rc\u2028d\xa0e\u2009f\xadg\t👩\u200d🚀")
        == "a\nb\nc\nd e fg\t👩\u200d🚀"
    )


def test_offsets_index_unnormalized_text(tokenizers):
    text = "\ufeffthe\xa0the\r\ne\u0301 the"
    ids, spans = tokenizers["exact"].encode_with_offsets(text)
    assert ids == tokenizers["exact"].encode("the the\né the")
    parts = [text[start:end] for start, end in spans]
    assert parts == ["\ufeffthe", "\xa0the", "\r\n", "", "e\u0301", " the"]
