"""End-to-end tests of word-level vocabularies, a QRNN, and model directories of format 1."""

import re

import msgspec
import pytest

import playground
from playground.models.formats.source import ImportOptions
from playground.models.sources import find_models
from playground.sdk.local import Playground
from tests.engine.test_references import compute_logprob_errors
from tests.references import COMMON, COMMON_SCORES, DIRECTORY

WORDS_1, QRNN, WORDS_2 = COMMON


@pytest.fixture(scope="module")
def local():
    with playground.load(*COMMON.values(), precision="float32") as loaded:
        yield loaded


@pytest.mark.parametrize("name", COMMON)
def test_float32_matches_fastai_ids_and_logprobs(local, name):
    assert compute_logprob_errors(local, name, COMMON_SCORES).max() < 0.001


def test_int8_error_is_bounded():
    with playground.load(*COMMON.values()) as fast:
        assert all(
            0 < compute_logprob_errors(fast, name, COMMON_SCORES).mean() <= 0.03 for name in COMMON
        )


def test_qrnn_on_torch_matches_fastai_logprobs():
    with playground.load(COMMON[QRNN], device="cpu:0") as on_torch:
        assert compute_logprob_errors(on_torch, "lm", {"lm": COMMON_SCORES[QRNN]}).max() < 0.001


def test_format_1_directories_load_without_loss():
    with playground.load(DIRECTORY / "format1", precision="float32") as loaded:
        assert {model.description for model in loaded.models()} == {"Written by version 0.1.0"}
        assert (
            max(compute_logprob_errors(loaded, name).max() for name in ("lstm", "txl_holmes"))
            < 0.001
        )


@pytest.mark.parametrize("name", [WORDS_1, WORDS_2])
def test_word_tokens_detokenize_without_markers_or_extra_spaces(local, name):
    options = {"prompt": 'She said, "I', "models": name, "n": 300, "seed": 1, "temp": 1}
    text = local.generate(**options).text
    assert "".join(token.token for token in local.stream(**options)) == text
    assert len(text.split()) > 20
    assert not re.search(r"xx[a-z]|⁇|  | [,.;?!]| n't| 's| i ", text)


def test_score_tokens_cover_the_input_text(local):
    text = "Mr.\u00a0Holmes's  CAB,\r\n\r\nnai\u0308ve!!!! he said"
    for name in (WORDS_1, WORDS_2):
        assert "".join(token.token for token in local.score(text, models=name).tokens) == text


def test_heal_completes_partial_word(local):
    written = local.generate("He read the lette", models=WORDS_2, heal=True, n=1)
    assert written.text in ("r", "rs")


def test_bias_and_stop_apply_to_word_tokens(local):
    options = {"prompt": "It was", "models": WORDS_2, "n": 3, "temp": 0, "repetition_penalty": 0}
    assert local.generate(bias={"holmes": 100}, **options).text == " holmes holmes holmes"
    assert local.generate(bias={"holmes": 100}, stop="s h", **options).text == " holme"


@pytest.mark.parametrize(
    ("banned", "pattern"), [("Holmes", "holmes"), ("sir-holmes", "sir- ?holmes")]
)
def test_model_ban_applies_to_word_vocabulary_in_any_case(local, banned, pattern):
    bias = {"holmes": 100, "-": 97, "sir": 100, "xxmaj": 97}
    options = {"prompt": "It was", "bias": bias, "n": 60, "seed": 1, "temp": 4}
    unrestricted = local.generate(models=WORDS_1, **options).text
    assert "Holmes" in unrestricted
    assert re.search(pattern, unrestricted, re.IGNORECASE)
    (directory,) = find_models([str(COMMON[WORDS_1])], ImportOptions())
    directory.card = msgspec.structs.replace(directory.card, banned=(banned,))
    with Playground([directory]) as restricted:
        reply = restricted.generate(**options)
    assert reply.generated == 60
    assert not re.search(pattern, reply.text, re.IGNORECASE)


def test_fill_supports_word_vocabulary(local):
    filled = local.fill('It was ${how}, and "${what}" said he.', models=WORDS_2, seed=1)
    how, what = filled.slots["how"], filled.slots["what"]
    assert filled.text == f'It was {how}, and "{what}" said he.'
    assert how[0].isalpha()
    assert what == what.strip() != ""


def test_all_model_types_blend(local):
    text = local.generate("It was", models=[[1, name] for name in COMMON], n=30, seed=1).text
    assert len(text.split()) > 5
    assert "xx" not in text


def test_session_detokenizer_tracks_quotation_opened_early_in_the_text(local):
    text = 'he said, "' + "it is a very good house and " * 5 + "i like it"
    options = {"models": WORDS_2, "n": 1, "bias": {'"': 50}, "temp": 0}
    with local.session(text[:-3], **options) as session:
        assert session.generate(text[-3:]).text == local.generate(text, **options).text == '"'
