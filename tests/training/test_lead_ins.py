import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from playground.training.characters import CharacterRenamer
from playground.training.lead_ins import choose_splice, load_lead_ins

LEAD_IN = "x" * 100 + ' Ada saw the boat. "Row, and be quick," she said.'


def test_lead_in_contains_its_listed_names():
    for lead_in in load_lead_ins():
        assert all(name in lead_in.text for name in lead_in.women + lead_in.men)


def test_splice_matches_punctuation_and_quotation_state():
    text = 'A wolf ran, and fell. "Run, wolf!" we cry.\n' * 50
    word_pairs = set()
    for _ in range(120):
        cut, start = choose_splice(LEAD_IN, text)
        word_pairs.add((LEAD_IN[:cut].split()[-1], text[start:].split()[0]))
    assert ('"Row,', 'wolf!"') in word_pairs
    assert {before for before, _ in word_pairs} == {"boat.", '"Row,'}
    assert ('"Row,', "and") not in word_pairs  # The comma before "and" is outside a quotation.


def test_splice_maximizes_word_overlap():
    sentences = ["Wolves howl all night."] * 49 + ["Ada saw a boat."]
    text = " ".join(sentences * 20)
    starts = [choose_splice(LEAD_IN, text).start for _ in range(40)]
    assert sum("boat" in text[start : start + 300] for start in starts) > 35  # Chance gives 11.


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.text('ab .,"“\n漢', min_size=2), st.sampled_from(load_lead_ins()))
def test_splice_offsets_are_in_range_for_any_text(text, passage):
    random.seed(0)
    lead_in = passage.text
    cut, start = choose_splice(lead_in, text)
    assert 100 <= cut <= len(lead_in)
    assert 0 <= start <= len(text)


BOOK = (
    '"Go," said Emma, and she sat. "No," said the King, for a king he was. Tom said he would. '
    "Mr. Knightley came from London, and he bowed. Tom Knightley said so. Mrs. Knightley wept."
)


@pytest.mark.parametrize(
    ("passage", "expected"),
    [
        ("Emma's friend met Tom in London.", "Noor's friend met Gus in London."),
        ("Mrs. Knightley and Mr. Knightley", "Mrs. Noor and Mr. Gus"),
        ("Then Tom Knightley saw the King.", "Then Gus saw the King."),
        ("EMMA\nWho calls Emma?", "NOOR\nWho calls Noor?"),
        ("Tom met Knightley, and Tomorrow came.", "Gus met Knightley, and Tomorrow came."),
    ],
)
def test_names_are_replaced_with_lead_in_names(passage, expected):
    assert CharacterRenamer(BOOK).replace_names(passage, women=["Noor"], men=["Gus"]) == expected


def test_text_without_detected_names_is_unchanged():
    assert (
        CharacterRenamer("it rained.").replace_names("Mr. Day came.", ["Noor"], ["Gus"])
        == "Mr. Day came."
    )
