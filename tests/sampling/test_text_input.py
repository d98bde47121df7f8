"""Unnormalised text, healing and byte pieces, in one model and in a byte ensemble."""

import re

import pytest

import playground
from playground.protocol.errors import BadRequest
from tests.references import CHECKPOINTS

CLEAN = '"Is it a café?"\n"It is."\nIt was a '
UNNORMALIZED = '\ufeff"Is it a cafe\u0301?"\r\n"It\u202fis."\rIt was a\xa0'
BLENDS = ["austen", "austen:1,lstm:1"]


@pytest.fixture(scope="module")
def local():
    with playground.load("austen", CHECKPOINTS["lstm"]) as loaded:
        yield loaded


@pytest.mark.parametrize("models", BLENDS)
def test_equivalent_texts_give_equal_scores_and_output(local, models):
    clean, unnormalized = (local.score(text, models=models) for text in (CLEAN, UNNORMALIZED))
    assert unnormalized.bits_per_byte == clean.bits_per_byte
    assert (
        "".join(UNNORMALIZED[token.start : token.end] for token in unnormalized.tokens)
        == UNNORMALIZED
    )
    for heal in (False, True):
        options = {"models": models, "heal": heal, "n": 8, "seed": 0}
        assert local.generate(UNNORMALIZED, **options).text == local.generate(CLEAN, **options).text


@pytest.mark.parametrize("heal", [False, True])
@pytest.mark.parametrize("prompt", ["She smiled 😀", "Ελληνικά"])
def test_output_has_only_complete_characters(local, prompt, heal):
    pieces = local.registry.default_model.tokenizer.spellings.token_bytes
    bias = {f"<0x{byte:02X}>": 12 for byte in range(128, 256)}
    reply = local.generate(prompt, heal=heal, n=5, samples=16, seed=0, bias=bias, alternatives=1)
    assert not "".join(reply.predictions).isascii()
    for sample, text in enumerate(reply.predictions):
        sampled_bytes = b"".join(pieces[t.token_id] for t in reply.tokens if t.sample == sample)
        # Only the last UTF-8 character may be incomplete, and `text` omits it.
        assert sampled_bytes.decode(errors="replace").removesuffix("\ufffd").strip() == text


@pytest.mark.parametrize(
    ("prompt", "allow", "pattern"),
    [
        ("It cost ", "^[xyz]$", "[xyz]+"),
        ("It cost ", "^[0-9]+$", "[0-9]+"),
        ("It was th", "^[xyz]$", "[xyz]+"),
        ("It was the", "^[^e]*$", "[^e]+"),
    ],
)
def test_allow_applies_to_text_after_healed_prefix(local, prompt, allow, pattern):
    reply = local.generate(prompt, heal=True, allow=allow, n=4, samples=8, seed=0, temp=2)
    assert all(re.fullmatch(pattern, text) for text in reply.predictions)


def test_allow_restricts_slot_to_digits(local):
    for n in (1, 3):
        assert local.fill("It cost ${x}", allow="^[0-9]+$", n=n, seed=0).slots["x"].isdecimal()


def test_bias_and_allow_match_byte_piece_as_character(local):
    for name in ("7", "<0x37>"):
        assert local.generate("It cost", bias={name: 100}, n=2).text == "77"
    assert "e" not in local.generate("It", allow="^[^e]*$", bias={"<0x65>": 100}, n=5).text
    by_bytes = {"bias": {"<0xC3>": 100, "<0xA9>": 100}, "n": 2}
    assert local.generate("It", allow="^[^e]*$", **by_bytes).text == "é"
    assert "é" not in local.generate("It", allow="^[^é]*$", **by_bytes).text
    with pytest.raises(BadRequest, match="matches no piece"):
        local.generate("It", allow="^<0x")
