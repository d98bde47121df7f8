import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from playground.engine.tokenized_text import TokenizedText
from playground.models.formats.source import ImportOptions
from playground.models.sources import find_models
from tests import references

_WORDS = ["the", " ", " very", "ing", " HOUSE", " Miss", "!", "\n", "é🙂", " it was a long day" * 4]


@pytest.fixture(scope="module")
def tokenizers():
    directories = references.find_checkpoints()[2:] + find_models(["austen"], ImportOptions())
    return [directory.tokenizer for directory in directories]


@settings(max_examples=300)
@given(st.integers(0, 2), st.lists(st.tuples(st.sampled_from(_WORDS), st.booleans()), max_size=25))
def test_incremental_tokenization_equals_whole_text_tokenization(tokenizers, index, parts):
    context = TokenizedText(tokenizers[index], "")
    for part, heal in parts:
        context = context.with_text(part, heal)
        assert list(context.ids) == tokenizers[index].encode_prompt(context.text, heal).ids
    assert context.text == "".join(part for part, _ in parts)
