"""Token healing of a prompt whose last word has several tokens."""

import pytest

import playground
from tests.references import CHECKPOINTS

GREEDY = {"heal": True, "temp": 0, "n": 4}


@pytest.fixture(scope="module")
def local():
    with playground.load("general", CHECKPOINTS["lstm"]) as loaded:
        yield loaded


@pytest.mark.parametrize("models", ["general", "general:9,lstm:1"])
@pytest.mark.parametrize(
    ("prompt", "expected"), [("I can still rememb", "er"), ("It was a beautif", "ul")]
)
def test_unfinished_word_is_completed(local, models, prompt, expected):
    text = local.generate(prompt, models=models, **GREEDY).text
    assert text.startswith(expected)
    assert not text.removeprefix(expected)[0].isalpha()


@pytest.mark.parametrize(
    "prompt", ["She picked up her phone", "He spoke to Tobias", "It was a bakery"]
)
def test_complete_word_is_not_extended(local, prompt):
    assert not local.generate(prompt, **GREEDY).text[0].isalpha()


def test_word_occurring_earlier_in_prompt_is_not_healed(local):
    assert local.generate("I can still rememb", **GREEDY).text.startswith("er ")
    context = local.create_task(
        "generate", {"prompt": "To rememb is to rememb", "heal": True}
    ).context
    assert context.list_word_splits() == []


def test_healed_session_matches_new_session_with_same_text(local):
    with local.session("I can still rememb", heal=True, temp=0, n=4) as session:
        text = "I can still rememb" + session.generate().text
        assert text.startswith("I can still remember")
        with local.session(text) as fresh:
            assert session.step().next == fresh.step().next


def test_fill_and_infill_heal_the_word(local):
    assert local.fill("I can still rememb${x}.", **GREEDY).slots["x"].startswith("er")
    infilled = local.infill("I can still rememb", " it.", samples=1, **GREEDY)
    assert infilled.candidates[0].text.startswith("er")


@pytest.mark.parametrize("options", [{"ban": "remember"}, {"allow": "^[^r]*$"}], ids=str)
def test_healing_skips_splits_excluded_by_ban_or_allow(local, options):
    reply = local.generate("I can still rememb", **GREEDY, **options)
    assert reply.generated == 4
    assert not reply.text.startswith("er ")
