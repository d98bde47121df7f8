"""Sampled tokens, compared with the documented formula implemented in plain NumPy."""

import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from playground.protocol.errors import BadRequest
from playground.protocol.limits import Limits
from playground.protocol.options import Compute
from playground.sdk.local import Playground
from tests import references
from tests.references import BOTH

PROMPT = "it was a very"


@pytest.fixture(scope="module")
def local():
    with Playground(
        references.find_checkpoints(), Compute("float32"), limits=Limits(alternatives=1000)
    ) as loaded:
        yield loaded


def collect_logprobs(tokens, name=None):
    logprobs = np.zeros(len(tokens))
    for token in tokens:
        logprobs[token.token_id] = token.members[name] if name else token.logprob
    return logprobs


def compute_expected_probs(tokenizer, logprobs, history=(), **options):
    p = np.exp(logprobs)
    p[list(tokenizer.suppressed_ids)] = 0
    for piece, amount in options.get("bias", {}).items():
        p[tokenizer.get_piece_id(piece)] *= np.exp(amount)
    p *= [bool(re.search(options.get("allow", ""), piece)) for piece in tokenizer.pieces]
    for distance, token in enumerate(reversed(history)):
        p[token] *= 1 - options.get("repetition_penalty", 0.7) * 2 ** (-distance / 10)
    p **= 1 / options.get("temp", 0.7)
    order = np.argsort(-p)
    p[order[options.get("top_k", len(p)) :]] = 0
    p[order[np.cumsum(p[order]) - p[order] >= options.get("top_p", 2) * p.sum()]] = 0
    p[p < options.get("min_p", 0) * p.max()] = 0
    return p / p.sum()


def assert_matches_distribution(sampled_ids, p):
    counts = np.bincount(sampled_ids, minlength=len(p))
    assert not counts[p == 0].any()
    expected = p * len(sampled_ids)
    common = expected >= 10
    rare = counts[~common].sum() - expected[~common].sum()
    chi2 = ((counts - expected)[common] ** 2 / expected[common]).sum()
    chi2 += rare**2 / max(expected[~common].sum(), 1)
    assert chi2 < common.sum() + 5 * (2 * common.sum()) ** 0.5


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temp": 1.5},
        {"temp": 0.2},
        {"top_k": 7},
        {"top_p": 0.5},
        {"min_p": 0.2},
        {"top_k": 30, "top_p": 0.8, "min_p": 0.15, "temp": 1},
        {"bias": {"▁the": 4, "▁very": -100}, "allow": "^▁[a-v]"},
        {"models": BOTH},
        {"models": [[1.5, "lstm_austen"], [-0.5, "txl_holmes"]], "blend": "product"},
    ],
    ids=str,
)
def test_first_token_follows_the_documented_distribution(local, options):
    options = {"prompt": PROMPT, "n": 1, **options}
    alternatives = local.generate(alternatives=1000, seed=0, **options).tokens[0].alternatives
    sampled_ids = [
        token.token_id
        for seed in range(100)
        for token in local.generate(samples=64, seed=seed, alternatives=1, **options).tokens
    ]
    assert_matches_distribution(
        sampled_ids,
        compute_expected_probs(
            local.registry.default_model.tokenizer, collect_logprobs(alternatives), **options
        ),
    )


def test_repetition_penalty_decays_and_accumulates(local):
    options = {"repetition_penalty": 0.5, "allow": "^▁(the|a|and|of)$"}
    tokens = local.generate(n=300, temp=0, alternatives=1000, **options).tokens
    ids = [token.token_id for token in tokens]
    assert len(Counter(ids)) > 2
    for position, token in enumerate(tokens):
        logprobs = collect_logprobs(token.alternatives)
        p = compute_expected_probs(
            local.registry.default_model.tokenizer, logprobs, ids[:position], **options
        )
        assert p[token.token_id] == pytest.approx(p.max(), rel=1e-4)


@pytest.mark.parametrize(
    ("blend", "weights"), [("mixture", (3, 1)), ("product", (0.5, 0.8)), ("product", (2, -1))]
)
def test_alternatives_report_the_blended_distribution(local, blend, weights):
    names = ["lstm_austen", "txl_holmes"]
    options = {"models": list(zip(weights, names, strict=True)), "blend": blend}
    next_tokens = local.score(text=PROMPT, alternatives=1000, **options).next
    members = np.array([collect_logprobs(next_tokens, name) for name in names])
    if blend == "mixture":
        p = np.dot(weights, np.exp(members))
    else:
        floors = np.where(np.less(weights, 0), -np.log(len(next_tokens)), -np.inf)[:, None]
        p = np.exp(np.dot(weights, np.maximum(members, floors)))
    assert collect_logprobs(next_tokens) == pytest.approx(np.log(p / p.sum()), abs=1e-4)
    assert [t.logprob for t in next_tokens] == sorted(
        (t.logprob for t in next_tokens), reverse=True
    )
    generated = local.generate(prompt=PROMPT, n=1, alternatives=5, top_k=2, temp=3, **options)
    assert generated.tokens[0].alternatives == next_tokens[:5]


@pytest.mark.parametrize("options", [{"temp": 1e-300}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_extreme_filters_equal_greedy_decoding(local, options):
    greedy = local.generate(prompt=PROMPT, temp=0)
    assert local.generate(prompt=PROMPT, **options).text == greedy.text


def test_allow_matching_no_token_is_rejected(local):
    with pytest.raises(BadRequest, match="allow: it matches no piece"):
        local.generate(allow="^<unk>$")


def test_allow_accepts_exponential_backtracking_pattern(local):
    assert local.generate(n=5, allow="^(.*){20}(.*)*e$").text.endswith("e")


def test_end_token_is_not_sent(local):
    full = local.generate(prompt=PROMPT, seed=1)
    ended = local.generate(prompt=PROMPT, seed=1, end="▁the")
    assert (ended.finish, full.finish) == ("stop", "length")
    assert full.text.startswith(ended.text + " the")


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.integers(0, 150), st.integers(1, 9))
def test_stop_string_truncates_the_same_text(local, seed, start, size):
    full = local.generate(prompt=PROMPT, seed=seed).text
    stop = full[start : start + size]
    truncated = local.generate(prompt=PROMPT, seed=seed, stop=[stop])
    assert (truncated.text, truncated.finish) == (full[: full.index(stop)], "stop")


@settings(max_examples=20)
@given(st.integers(0, 2**32))
def test_joined_stream_equals_batch_decoding(local, seed):
    tokenizer = local.registry.default_model.tokenizer
    options = {"prompt": PROMPT, "seed": seed, "temp": 1.2, "allow": "[^▁]"}
    *groups, _ = local.stream_events("generate", options, streaming=True)
    tokens = [token for group in groups for token in group.tokens]
    full = tokenizer._processor.decode(tokenizer.encode(PROMPT) + [t.token_id for t in tokens])
    assert PROMPT + "".join(token.token for token in tokens) == full


def test_healing_extends_the_last_token(local):
    healed = local.generate(prompt="she was the", heal=True, samples=64, n=1, temp=2, seed=0)
    assert len(set(healed.predictions)) > 1
    assert {"the" + rest for rest in healed.predictions} <= {
        piece.removeprefix("▁") for piece in local.registry.default_model.tokenizer.pieces
    }
