"""Byte-level ensembles of models with different vocabularies."""

import functools
import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import playground
from playground.backends.sequence_state import ModelSequenceState
from playground.engine import byte_beam
from playground.engine.byte_beam import END, ByteBeam
from playground.protocol.errors import BadRequest
from playground.protocol.options import Sampling
from playground.tokenization.hub_tokenizer import TableTokenizer
from tests.engine.test_engine import exhaust_generator
from tests.references import CHECKPOINTS

MIXED_VOCABULARIES = [[1, "austen"], [1, "lstm_austen"], [1, "lstm"]]
TEXT = 'It was late.\n\n"Miss Bennet," said he, "the café 🙂 is NOT open."  She went home.'


class FakeModel:
    """A fake model whose logits are random numbers, seeded by the preceding token ids."""

    def __init__(self, pieces):
        self.tokenizer = TableTokenizer(["</s>", *pieces], [b"", *map(str.encode, pieces)], [0])

    # `FakeModel` also implements the network, ensemble and runner interfaces.
    window = blend = None

    def compute_logits(self, tokens):
        return np.random.default_rng(tokens).normal(size=len(self.tokenizer.pieces)).astype("f4")

    def predict(self, blend, sequences, is_healing):
        return np.array(
            [[self.compute_logits(s.states[0].token_ids.tolist())] * 2 for s in sequences]
        )

    def compute_probability(self, text, is_complete, temp, tokens=(0,)):
        """Sum P(output starts with `text`), or equals it if `is_complete`, over tokenizations."""
        probs = np.exp(self.compute_logits(tokens).astype(float) / temp)
        probs /= probs.sum()
        if not text:
            return probs[0] if is_complete else 1
        total = 0
        for token, piece in enumerate(self.tokenizer.pieces[1:], 1):
            if text.startswith(piece):
                total += probs[token] * self.compute_probability(
                    text[len(piece) :], is_complete, temp, (*tokens, token)
                )
            elif piece.startswith(text) and not is_complete:
                total += probs[token]
        return total


@settings(max_examples=60)
@given(st.sets(st.text("ab", min_size=2, max_size=4), max_size=6), st.text("ab", max_size=7))
def test_byte_probabilities_equal_brute_force(extra_pieces, text):
    model = FakeModel(["a", "b", *sorted(extra_pieces)])
    beam = ByteBeam(model, ModelSequenceState(model, [0]), None, None)
    beam.options = Sampling(temp=0.5, repetition_penalty=0)
    job = SimpleNamespace(engine=SimpleNamespace(runner=model))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(byte_beam, "BEAM_WIDTH", 1000)
        patch.setattr(byte_beam, "MIN_HYPOTHESIS_MASS", 0)
        for byte in text.encode():
            exhaust_generator(beam.predict_next_byte(job))
            assert beam.feed_byte(byte, generated=True)
        actual = exhaust_generator(beam.predict_next_byte(job))
    for row, temp in zip(actual, (1, 0.5), strict=True):
        compute_probability = functools.partial(model.compute_probability, temp=temp)
        expected = np.array(
            [
                compute_probability(text + "a", False),
                compute_probability(text + "b", False),
                compute_probability(text, True),
            ]
        )
        assert row[[*b"ab", END]] == pytest.approx(
            expected / compute_probability(text, False), rel=1e-6
        )


@pytest.fixture(scope="module")
def served():
    with playground.load("austen", CHECKPOINTS["lstm_austen"], CHECKPOINTS["lstm"]) as loaded:
        yield loaded


def test_byte_level_score_matches_token_level_score(served):
    text = (
        "It was late in the evening when the letter arrived, and nobody in the house would open it."
    )
    byte_result = served.score(text, models=[[1, "austen"], [1e-9, "lstm"]])
    assert byte_result.bits_per_byte == pytest.approx(served.score(text).bits_per_byte, rel=0.05)


def test_members_recover_after_case_folding_and_unknown_characters(served):
    tokens = served.score(TEXT, models=MIXED_VOCABULARIES, alternatives=2).tokens
    assert "".join(token.token for token in tokens) == TEXT
    assert all(math.isfinite(token.logprob) for token in tokens[1:])
    assert len({round(logprob, 3) for logprob in tokens[-3].members.values()}) == 3

    # A token's probability includes its boundary, which byte scoring assigns to the next token.
    # The sums are therefore compared between two commas, which are always token boundaries.
    text = "the café 🙂 is shut, and she went home and sat down,"
    start, tokens = (
        text.index(" and"),
        served.score(text, models=MIXED_VOCABULARIES, alternatives=1).tokens,
    )
    for name in ("lstm_austen", "lstm"):
        token_logprob = sum(
            t.logprob for t in served.score(text, models=name).tokens if t.start >= start
        )
        byte_result = sum(token.members[name] for token in tokens if token.start >= start)
        assert token_logprob < -30
        assert byte_result == pytest.approx(token_logprob, abs=0.3)


@pytest.mark.parametrize("options", [{}, {"temp": 0}, {"blend": "product", "top_p": 0.9}], ids=str)
def test_n_counts_tokens_of_primary_model(served, options):
    options = {"models": MIXED_VOCABULARIES, "n": 40, "seed": 1, "alternatives": 3, **options}
    reply = served.generate("It was a very", **options)
    assert reply.generated == len(reply.tokens) == 40
    assert 34 <= len(served.registry.default_model.tokenizer.encode(reply.text)) <= 48
    assert reply.text.isascii()
    assert served.generate("It was a very", samples=2, **options).text == reply.text
    stop = reply.text[20:24]
    assert served.generate("It was a very", stop=stop, **options).text == reply.text.split(stop)[0]


def test_output_is_valid_utf8(served):
    reply = served.generate("é🙂", models="austen:9,lstm", temp=50, n=1000, seed=1)
    assert not reply.text.isascii()
    assert "\ufffd" not in reply.text


def test_fit_weights_lower_loss_model_higher(served):
    weights = served.fit(TEXT, ["lstm_austen", "austen"]).models
    assert weights[1][0] > 0.6


@pytest.mark.parametrize(
    "option",
    [{"end": "▁the"}, {"bias": {"▁the": 1}}, {"bias": {"<0x61>": 1}}, {"allow": "e"}],
    ids=str,
)
def test_options_that_name_pieces_are_rejected(served, option):
    with pytest.raises(BadRequest, match=f"option {next(iter(option))}"):
        served.generate(models=MIXED_VOCABULARIES, **option)
