"""A request's banned words, a bias on words, and OpenAI's two penalties."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import playground
from playground.protocol.errors import BadRequest
from playground.sampling.word_bias import build_word_trie
from tests.cli.test_commands import run_cli
from tests.references import CHECKPOINTS
from tests.server.websocket_client import connect_websocket

# The last entry is a byte-level ensemble.
MODELS = ["austen:1,holmes:1", "lstm", "lstm:1,austen:1"]
BATCH_OPTIONS = {"prompt": "It was late, and", "n": 30, "samples": 6, "seed": 1}


@pytest.fixture(scope="module")
def local():
    with playground.load("austen", "holmes", CHECKPOINTS["lstm"]) as loaded:
        yield loaded


def count_matches(pattern, reply):
    return len(re.findall(rf"\b({pattern})\b", " | ".join(reply.predictions)))


@pytest.mark.parametrize("models", MODELS)
def test_request_ban_overrides_positive_bias(local, models):
    pattern = r"(?i:the|and|of\s+a|priyas?)"
    assert count_matches(pattern, local.generate(models=models, **BATCH_OPTIONS)) > 5
    options = {"ban": ["The", "and", "of a", "Priya"], "bias": {"Priya": 3}}
    assert count_matches(pattern, local.generate(models=models, **options, **BATCH_OPTIONS)) == 0


@pytest.mark.parametrize("models", MODELS)
@pytest.mark.parametrize("word", ["Priya", "purple cow"])
def test_positive_bias_completes_the_word(local, models, word):
    reply = local.generate(models=models, bias={word: 10}, **BATCH_OPTIONS)
    assert count_matches(word, reply) >= 6
    assert count_matches(word, reply) >= 0.8 * count_matches(word[:3] + r"\w*(?=[ ,.][^|])", reply)


def test_positive_bias_does_not_apply_to_words_with_same_prefix(local):
    def count_words(bias):
        replies = (
            local.generate("It was", n=6, samples=64, seed=s, temp=1, bias=bias) for s in range(6)
        )
        return np.sum(
            [
                (count_matches("Priya", r), count_matches(r"P(?!riya)\w*(?=[ ,.][^|])", r))
                for r in replies
            ],
            axis=0,
        )

    target_count, other_count = count_words({"Priya": 6})
    assert target_count > 50
    assert other_count < 0.2 * target_count


@pytest.mark.parametrize("models", MODELS)
def test_negative_bias_applies_to_phrase_not_its_prefix(local, models):
    options = BATCH_OPTIONS | {"models": models, "prompt": "He was at the end", "n": 3, "temp": 0.3}
    assert count_matches("of the", local.generate(**options)) > 2
    reply = local.generate(bias={"of the": -100}, **options)
    assert (count_matches("of the", reply), count_matches("of", reply) > 2) == (0, True)


def test_bias_applies_to_multibyte_character(local):
    assert "ω" in local.generate("It was", bias={"ω": 30}, n=6, seed=1).text


@pytest.mark.parametrize(
    "options",
    [{"ban": ["a" * 41]}, {"ban": [""]}, {"bias": {"a b" * 20: 1}}, {"bias": {"ω": 1}}],
    ids=str,
)
def test_invalid_word_error_names_the_option(local, options):
    with pytest.raises(BadRequest, match=f"Bad option {next(iter(options))}"):
        local.generate(models="lstm", **options)


def test_slot_skips_banned_choice(local):
    slots = {"x": ["the", "xq"]}
    assert local.fill("It was ${x} end", slots, ban="the").slots == {"x": "xq"}
    with pytest.raises(BadRequest, match="none of the choices"):
        local.fill("It was ${x} end", slots, ban=["the", "xq"])


def test_cli_ban_flag_is_repeatable(local):
    result = run_cli(
        "generate", "It was", "-m", "austen", "--ban", "a", "--ban", "the", "--seed", 1
    )
    assert result.stdout == local.generate("It was", ban=["a", "the"], seed=1).text + "\n"


def test_steered_ban_applies_to_queued_request(reference_server):
    request = {"prompt": "i heard a squa", "bias": {"w": 200}, "n": 1}
    with connect_websocket(reference_server) as ws:
        assert ws.generate_text(**request) == "w"
        ws.send("generate", n=3, rate=10)  # This slow request keeps the next one queued.
        ws.send("generate", **request)
        ws.send("steer", ban=["squaw"])
        ws.receive_until()
        assert "".join(event.get("token", "") for event in ws.receive_until()) not in ("", "w")


@settings(max_examples=10)
@given(st.floats(-2, 2), st.floats(-2, 2))
def test_penalties_follow_openai_formula(fast, presence, frequency):
    penalties = {"presence_penalty": presence, "frequency_penalty": frequency}
    limits = fast.registry.limits
    reply = fast.generate(
        "it was", n=20, temp=0, repetition_penalty=0, alternatives=limits.alternatives, **penalties
    )
    history = []
    for token in reply.tokens:

        def compute_score(candidate):
            occurrences = history.count(candidate.token_id)
            return candidate.logprob - frequency * occurrences - presence * (occurrences > 0)

        assert compute_score(token) >= max(map(compute_score, token.alternatives)) - 1e-4
        history.append(token.token_id)


def test_penalties_apply_in_byte_ensemble(local):
    def count_distinct_words(penalty):
        options = {"temp": 0, "repetition_penalty": 0, "frequency_penalty": penalty}
        return len(set(local.generate("It was", models=MODELS[2], n=30, **options).text.split()))

    assert count_distinct_words(-2) < count_distinct_words(0) < count_distinct_words(2)


@pytest.mark.parametrize(
    ("allow", "pattern"),
    [("^[α-ω]+$", "[α-ω]{10,}"), ("^[é€🙂]$", "[é€🙂]{7,}"), (r"^\p{Han}$", "[\u2e80-\ufaff]+")],
)
def test_allow_matches_multibyte_character(local, allow, pattern):
    for prediction in local.generate(allow=allow, temp=2, **BATCH_OPTIONS).predictions:
        assert re.fullmatch(pattern, prediction)
    slot = local.fill("It was ${x}.", allow=allow, n=30, seed=1).slots["x"]
    assert re.fullmatch(pattern, slot)


@pytest.mark.parametrize("banned", "'’")
@pytest.mark.parametrize("written", "'’")
def test_ban_matches_either_apostrophe(local, banned, written):
    options = {"prompt": f"No, I don{written}", "n": 1, "temp": 0, "bias": {"t": 30}}
    assert local.generate(**options).text == "t"
    assert local.generate(ban=f"don{banned}t", **options).text != "t"
    choices = {"x": [f"don{written}t", "zebra"]}
    assert local.fill("I ${x} know", choices, ban=f"don{banned}t").slots == {"x": "zebra"}


def test_negative_bias_matches_either_apostrophe(local):
    options = {"prompt": "No, I", "n": 3, "temp": 0}
    assert local.generate(bias={"don't": 20}, **options).text == " don't"
    assert local.generate(bias={"don't": 20, "don’t": -200}, **options).text != " don't"


@pytest.mark.parametrize(("models", "key"), [(MODELS[0], " a"), (MODELS[2], "a")])
def test_bias_on_one_letter_word_does_not_affect_other_words(local, models, key):
    options = BATCH_OPTIONS | {"models": models, "prompt": "It was", "n": 12}
    assert count_matches("a", local.generate(**options))
    reply = local.generate(bias={key: -100}, **options)
    assert not count_matches("a(?= [^|])", reply)
    assert count_matches(r"a\w+", reply)
    assert count_matches(r"\w+a\w*", reply)


def test_word_trie_size_is_linear_in_word_count(local):
    tokenizer = local.registry.default_model.tokenizer
    words = [text[1:] for text in tokenizer.spellings.texts if re.fullmatch(" [a-z]{6}", text)]
    small, large = (
        build_word_trie(tokenizer, tuple((word, -1) for word in words[:word_count]))
        for word_count in (14, 140)
    )
    assert large.nbytes < 12 * small.nbytes
    assert large.nbytes < 100_000
