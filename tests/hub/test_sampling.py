"""Bans, healing and bias with a byte-level BPE vocabulary."""

import re

import pytest

from playground.engine.token_ensemble import TokenSequence


@pytest.fixture
def smol(load):
    return load("hf:HuggingFaceTB/SmolLM2-135M")


def test_ban_removes_partial_contraction(smol):
    options = {"prompt": "“Sorry, I really", "n": 4, "samples": 6, "seed": 1}
    assert re.search("don['’]t", " ".join(smol.generate(**options).predictions))
    assert not re.search(
        r"\bdon['’]\s*\w", " | ".join(smol.generate(ban="don't", **options).predictions)
    )


@pytest.mark.parametrize(
    ("prompt", "pattern"),
    [
        ("She walked into the kitch", r"en\b"),
        ("I can still rememb", r"er\b"),
        ("Rememb", "er"),  # With no BOS token, nothing precedes the word.
        ("He spoke to Tobias", r"\W"),
    ],
)
def test_heal_completes_only_an_unfinished_word(smol, prompt, pattern):
    assert re.match(pattern, smol.generate(prompt, heal=True, n=2, temp=0).text)


@pytest.mark.parametrize("letter", "éłč")
def test_bias_on_letter_is_not_shadowed_by_a_raw_byte(smol, letter):
    assert letter * 2 in smol.generate("It was", bias={letter: 60}, n=5, seed=1).text


def test_retries_of_the_first_token_retain_no_discarded_state(smol, monkeypatch):
    checkpoint_counts, rewind = [], TokenSequence.rewind

    def record_rewind(sequence, *arguments):
        checkpoint_counts.append(len(sequence._checkpoints))
        return rewind(sequence, *arguments)

    monkeypatch.setattr(TokenSequence, "rewind", record_rewind)
    smol.generate("She picked up", n=1, temp=0, ban=["the", "her", "a", "his", "an", "one"])
    assert len(checkpoint_counts) >= 3
    assert max(checkpoint_counts) <= 1
