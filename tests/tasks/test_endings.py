"""Where a continuation ends, by its quotations and its suffix, and how samples are ranked."""

import re
from types import SimpleNamespace

import pytest

from playground.tasks.ranking import is_broken, rank_samples
from playground.tokenization.punctuation import find_missing_quotes


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('He said, "Go.', '"'),
        ("He said, “Go.", "”"),
        ("“She said ‘no.", "’”"),
        ("'She said \"no.", "\"'"),
        ("«Non.", "»"),
        ("„Nein.", "“"),
        ("„Nein.“ Er ging.", ""),
        ('“Go," he said.', ""),
        ('"Go.\n\nHe went.', ""),
        ("'Tis late, and 'twas the dogs' in the '90s.", ""),
        ("“Get ’em, it’s late.", "”"),
        ('It is 6" long.', ""),
    ],
)
def test_missing_quotes_are_found(text, expected):
    assert find_missing_quotes(text[:3], text[3:]) == expected


def test_finished_sentence_closes_quotation_and_changes_nothing_else(served):
    prompt, closed_count = '"I am sure', 0
    for seed in range(10):
        options = {"n": 4, "seed": seed, "finish_sentence": True}
        reply = served.generate(prompt, alternatives=1, **options)
        assert (prompt + reply.text).count('"') % 2 == 0
        assert "".join(token.token for token in served.stream(prompt, **options)) == reply.text
        sampled_text = "".join(t.token for t in reply.tokens if t.token_id is not None)
        assert served.generate(prompt, n=reply.generated, seed=seed).text == sampled_text
        closed_count += sampled_text != reply.text
    assert closed_count


@pytest.mark.parametrize("models", ["austen", "austen,lstm"])
@pytest.mark.parametrize(
    ("suffix", "pattern"),
    [
        ("She went home.", r"(?s).+[.!?]\W* "),
        ("\n\nShe went home.", r"(?s).+[.!?]\S*"),
        ("and went home.", r"(?!.* and )[^.!?]+ "),
        (", and went home.", r"[^.!?]*\w[^.!?, ]*"),
    ],
)
def test_continuation_joins_suffix(served, models, suffix, pattern):
    for seed in range(3):
        reply = served.generate("Emma was", suffix=suffix, models=models, n=8, seed=seed)
        assert re.fullmatch(pattern, reply.text)


def test_suffix_raises_likelihood_of_following_text(served):
    def compute_logprob(suffix, seed):
        text = "Emma was" + served.generate("Emma was", suffix=suffix, n=12, seed=seed).text
        tokens = served.score(text + " and went home.").tokens
        return sum(token.logprob for token in tokens if token.start >= len(text))

    joined = sum(compute_logprob(" and went home.", seed) for seed in range(8))
    assert joined > sum(compute_logprob(None, seed) for seed in range(8)) + 8


def test_quotation_that_suffix_closes_stays_open(served):
    options = {"allow": '^[^"]*$', "stop": "\n", "n": 3, "seed": 1}
    assert served.generate('"I am', suffix='Go home," he said.', **options).text[-2:] != '" '
    assert served.generate('"I am', suffix='He left. "Go."', **options).text[-2:] == '" '


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" ...", True),
        ("He ran and ran and ran and ran and ran.", True),
        ("**Chapter 2**", True),
        ("He \ufffd left.", True),
        ("No, no, no. He ran, and he ran.", False),
    ],
)
def test_degenerate_texts_are_detected(text, expected):
    assert is_broken(text, "It was late.") == expected


def test_ranking_drops_copies_and_duplicates_and_keeps_one():
    prompt = "One two three four five six seven eight nine."
    logprobs = {"He left.": -4, prompt: -1, "She stayed.": -2, "he left": -6, "": 0}
    samples = [SimpleNamespace(text=t, logprob=p, token_count=2) for t, p in logprobs.items()]
    assert rank_samples(prompt, samples) == [2, 0]
    assert rank_samples(prompt, [samples[4], samples[1]]) == [1]


def test_rank_reorders_same_samples(served):
    options = {"samples": 5, "n": 12, "seed": 1, "alternatives": 1}
    plain, ranked = (served.generate("It was", rank=rank, **options) for rank in (False, True))
    assert ranked.predictions == [plain.predictions[index] for index in ranked.ranking]
    assert ranked.prediction == ranked.predictions[0]
    totals = [sum(t.logprob for t in plain.tokens if t.sample == i) for i in ranked.ranking]
    assert totals == sorted(totals, reverse=True)
    assert ranked.ranking != sorted(ranked.ranking)
