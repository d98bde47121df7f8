import itertools

import pytest

from playground.tokenization.sentences import ends_sentence, expects_capital, find_sentence_ends


@pytest.mark.parametrize(
    ("text", "following", "expected"),
    [
        ("She left.", " Then", True),
        ("She left.", "\n", True),
        ('"Go home.', '"', False),
        ("“Go home.”", " He", True),
        ('"Who?"', " she", False),
        ("said Mr.", " Holmes", False),
        ("by H. G.", " Wells", False),
        ("and so did I.", " Then", True),
        ("It cost 3.", "5", False),
        ("a line of verse,", "\n", False),
        ("终于到了。", "他", True),
        ("终于到了。", "」", False),
    ],
)
def test_sentence_end_depends_on_preceding_and_following_text(text, following, expected):
    assert ends_sentence(text, following) == expected


@pytest.mark.parametrize(
    "sentences",
    [
        ["Prof. Hale met Dr. H. G. Wells.", " “Who?” she said...", " It cost 3.5!"],
        ["他说：「到了。」", "真的吗？！", "是。"],
    ],
)
def test_find_sentence_ends_splits_a_text(sentences):
    expected = list(itertools.accumulate(map(len, sentences)))
    assert find_sentence_ends("".join(sentences) + " And") == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, True) for text in ("", "a\n“", "left.", 'left." "', "Prof.", "到了。")),
        *((text, False) for text in ("left,", 'said, "', "e.g.", "who?”", "and…")),
    ],
)
def test_capital_is_expected_after_sentence_end_or_title(text, expected):
    assert expects_capital(text) == expected
