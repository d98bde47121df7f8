"""Speculative decoding."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import playground
from playground.models.draft import Draft
from playground.protocol.errors import BadModel
from tests.references import CHECKPOINTS, LONG_TEXT


def test_speculative_decoding_preserves_seeded_output(fast, monkeypatch):
    token_counts = []

    def record_timing(_, tokens, seconds, speculated):
        token_counts.extend([tokens] * speculated)

    monkeypatch.setattr(Draft, "is_profitable", lambda _: True)
    monkeypatch.setattr(Draft, "add_timing", record_timing)
    requests = [
        {"prompt": LONG_TEXT[: 40 * seed], "seed": seed, "n": 200, "alternatives": 1, **options}
        for seed, options in enumerate([{}, {"temp": 0}, {"top_p": 0.8}, {"stop": " and the"}] * 2)
    ]
    expected = [fast.generate(models="txl_holmes", **options) for options in requests]
    with playground.load(CHECKPOINTS["txl_holmes"], draft=CHECKPOINTS["lstm_holmes"]) as drafted:
        assert [drafted.generate(**options) for options in requests] == expected
        with ThreadPoolExecutor(2) as pool:  # Requests enter and leave a shared batch.
            assert list(pool.map(lambda options: drafted.generate(**options), requests)) == expected
    assert set(token_counts) == {1, 2, 3, 4}


def test_draft_with_other_vocabulary_is_rejected():
    with pytest.raises(BadModel, match="vocabulary"):
        playground.load(CHECKPOINTS["txl_holmes"], draft=CHECKPOINTS["lstm"])
