import pytest
from hypothesis import given
from hypothesis import strategies as st

from playground.tasks.passage import Passage


def create_passage(marked_text):
    return Passage(*marked_text.split("|"))


@pytest.mark.parametrize(
    ("marked_text", "left", "right"),
    [
        ("So. She heard |many| voices. Then none.", "She heard ", " voices."),
        ("So.| She left. |Then none.", "", ""),
        ('"Why?"\n\n|He left. It rained.|\n\nLater', "", ""),
        ('Mr. Li said, "|Go|." So', 'Mr. Li said, "', '."'),
    ],
)
def test_context_is_rest_of_sentences(marked_text, left, right):
    passage = create_passage(marked_text)
    assert (passage.left, passage.right) == (left, right)


@pytest.mark.parametrize(
    ("marked_text", "reply", "expected"),
    [
        ("a number of |reasonable| voices", ' "sensible" ', "sensible"),
        ("a number of |reasonable| voices", " sensible.", "sensible"),
        ("a number of |reasonable| voices", " sensible voices", None),
        ("a number of |reasonable| voices", " of sensible", None),
        ("a number of |reasonable| voices", " Reasonable", None),
        (
            "He |hauls| the door up and stands back.",
            " lifts the door and steps back politely",
            None,
        ),
        ("|She sat| in the sun.", " In the chair she rested", "In the chair she rested"),
        ("So. |He left.|", " off he went.", "Off he went."),
        ("So. |He left.|", " Here is the rewrite:", None),
        ("So. |He left.|", " He went", None),
        ("So. |He left.|", " He went, and the shop was closed.", None),
        ("So. |He left.|", " He went [away].", None),
        ("|“Go,” he said.|", ' "Don\'t stay," he said.', "“Don’t stay,” he said."),
        ('|"Go," he said.|', ' "Leave, he said.', None),
        ("|He left.|", " ", None),
    ],
)
def test_replacement_must_fit(marked_text, reply, expected):
    assert create_passage(marked_text).extract_replacement(reply) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("He wrote a number.", "Lo; he writeth a number."), ("He wrote; she read.", None)],
)
def test_run_on_is_cut_at_new_semicolon(text, expected):
    reply = "Lo; he writeth a number; and he saith; and"
    assert Passage("", text, "").truncate_run_on(reply) == (expected or reply)


def test_penalty_prefers_new_words_with_same_names_and_length():
    passage = Passage("", "Marco had put on weight since the funeral.", "")
    assert passage.compute_penalty("Marco had grown heavier after the burial.") == 0
    assert passage.compute_penalty("Moses had grown heavier after the burial.") > 0
    assert passage.compute_penalty("Marco had put on weight since the burial.") > 0
    assert passage.compute_penalty("Marco grew.") > 0


@given(*[st.text("ab .,\"“”'\n[]!", max_size=12)] * 4)
def test_replacement_is_new_and_has_no_outer_spaces(prefix, text, suffix, reply):
    passage = Passage(prefix, text + "a", suffix)
    assert passage.text.join(passage.outer_spaces) == text + "a"
    if (replacement := passage.extract_replacement(reply)) is not None:
        assert passage.text != replacement == replacement.strip() != ""
