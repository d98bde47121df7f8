"""Compares the engine with logprobs recorded from fastai."""

import math

import numpy as np
import pytest

from tests.references import BLENDS, SCORES


def compute_logprob_errors(served, name, scores=SCORES):
    errors = []
    for row in scores[name]:
        scored = served.score(text=row["text"], models=[[1, name]], alternatives=40)
        assert [token.token_id for token in scored.tokens] == row["ids"]
        assert scored.tokens[0].logprob is None
        errors += list(np.subtract([token.logprob for token in scored.tokens[1:]], row["logprobs"]))
        next_logprobs = {token.token_id: token.logprob for token in scored.next}
        errors += [next_logprobs[token_id] - logprob for token_id, logprob in row["next"]]
    return np.abs(errors)


@pytest.mark.parametrize("name", SCORES)
def test_float32_matches_fastai_within_tolerance(exact, name):
    assert compute_logprob_errors(exact, name).max() < 0.001


@pytest.mark.parametrize("name", SCORES)
def test_int8_error_is_within_tolerance(fast, name):
    assert 0 < compute_logprob_errors(fast, name).mean() <= 0.03


@pytest.mark.parametrize("blend", BLENDS, ids=lambda blend: str(blend["models"]))
def test_greedy_blend_matches_reference_tokens(exact, blend):
    options = {name: blend[name] for name in ("models", "prompt", "repetition_penalty")}
    reply = exact.generate(n=len(blend["ids"]), temp=0, alternatives=1, **options)
    assert [token.token_id for token in reply.tokens] == blend["ids"]
    assert [token.token for token in reply.tokens] == blend["tokens"]


def test_perplexity_and_bits_per_byte_match_logprobs(exact):
    row = SCORES["lstm_austen"][3]
    scored = exact.score(text=row["text"])
    assert "".join(token.token for token in scored.tokens) == row["text"]
    assert scored.perplexity == pytest.approx(math.exp(-np.mean(row["logprobs"])), rel=1e-4)
    byte_count = len(row["text"].removeprefix("a").encode())
    bits = -sum(row["logprobs"]) / math.log(2) / byte_count
    assert scored.bits_per_byte == pytest.approx(bits, rel=1e-4)


def test_fit_matches_grid_search(exact):
    names, text = ["lstm_austen", "txl_holmes"], SCORES["lstm_austen"][1]["text"]
    first, second = (np.exp(SCORES[name][1]["logprobs"]) for name in names)
    grid_weights = np.linspace(0, 1, 1001)
    best = grid_weights[
        np.argmax([np.log(w * first + (1 - w) * second).sum() for w in grid_weights])
    ]
    fitted = exact.fit(text=text, models=names)
    assert [weight for weight, _ in fitted.models] == pytest.approx([best, 1 - best], abs=0.01)
    scored = exact.score(text=text, models=fitted.models)
    assert fitted.bits_per_byte == pytest.approx(scored.bits_per_byte, rel=1e-4)
