from string import Template

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from playground.engine.tokenized_text import TokenizedText
from playground.protocol.errors import BadRequest
from playground.protocol.options import GenerateOptions
from playground.tasks.generate import Generate
from playground.tasks.generation_loop import GenerationLoop

TEMPLATES = [
    "it was ${what}, and she said ${words}.",
    "${first} ${last} came home",
    '"${a}${b}" said he\n${c}',
    "the ${x} and the ${x}",
]


@settings(max_examples=150)
@given(
    st.sampled_from(TEMPLATES),
    st.sampled_from(["austen", "lstm", "txl_holmes"]),
    st.sampled_from([1, 2, 30]),
    st.sampled_from([0, 0.7, 2]),
    st.integers(0, 1000),
)
def test_slots_are_non_empty_and_stream_equals_text(served, template, model, n, temp, seed):
    options = {"template": template, "models": [[1, model]], "n": n, "temp": temp, "seed": seed}
    *groups, finished = served.stream_events("fill", options, streaming=True)
    filled = finished.reply
    assert filled.text == Template(template).substitute(filled.slots)
    assert all(text.strip() and "\n" not in text for text in filled.slots.values())
    assert "".join(token.token for group in groups for token in group.tokens) == filled.text
    assert served.fill(**options) == filled


def test_slot_ends_at_following_fixed_text(served):
    for seed in range(20):
        filled = served.fill("She was ${how}, and he was ${first} ${second}.", seed=seed)
        assert "," not in filled.slots["how"]
        assert " " not in filled.slots["first"]
        assert "  " not in filled.text


def test_per_slot_options_and_choices_apply(served):
    slots = {"title": ["Mr", "table", "xq"], "name": {"allow": "^▁[A-Z][a-z]+$", "n": 1}}
    filled = served.fill("It was a letter from ${title}. ${name}, at $${home}", slots, seed=1)
    assert filled.slots["title"] == "Mr"
    assert filled.slots["name"].istitle()
    assert filled.text.endswith(", at ${home}")


@pytest.mark.parametrize(
    ("template", "slots", "cause"),
    [
        ("a ${b c}", {}, "not a slot"),
        ("a ${b}", {"c": {}}, "no slot 'c'"),
        ("a ${b}", {"b": {"temp": -1}}, "In slots, b: Bad option temp"),
        ("a ${b}", {"b": []}, "choices"),
    ],
)
def test_invalid_template_error_names_cause(served, template, slots, cause):
    with pytest.raises(BadRequest, match=cause):
        served.fill(template, slots)


@pytest.mark.parametrize("options", [{}, {"end": "▁the"}, {"stop": " th"}], ids=str)
def test_infill_ranks_by_the_likelihood_of_the_suffix(served, options):
    prefix, suffix = "it was a very", " in the house"
    options = {"models": "txl_holmes", "samples": 6, "n": 6, "seed": 1, **options}
    candidates = served.infill(prefix, suffix, **options).candidates
    predictions = served.generate(prefix, **options).predictions
    assert sorted(candidate.text.strip() for candidate in candidates) == sorted(predictions)
    scores = [candidate.score for candidate in candidates]
    assert scores == sorted(scores, reverse=True)

    def score_suffix(text):
        tokens = served.score(prefix + text + suffix, models="txl_holmes").tokens
        return np.mean([token.logprob for token in tokens[-3:]])

    # Most candidates have the canonical tokenization, and so get exactly the same score.
    assert (
        np.median([abs(score_suffix(candidate.text) - candidate.score) for candidate in candidates])
        < 1e-5
    )


def test_infill_candidates_have_single_boundary_spaces(served):
    for candidate in served.infill("She was ", "and went home.", seed=1).candidates:
        assert candidate.text == candidate.text.lstrip(" ")
        assert candidate.text[-1].isspace()


def test_choice_scoring_yields_to_scheduler(served, monkeypatch):
    calls, with_text, resume = [], TokenizedText.with_text, served.engine._resume_job
    monkeypatch.setattr(
        TokenizedText, "with_text", lambda *a: calls.append("text") or with_text(*a)
    )
    monkeypatch.setattr(served.engine, "_resume_job", lambda *a: calls.append(" ") or resume(*a))
    served.fill("it was ${x}.", {"x": list("abcdefgh")})
    assert set("".join(calls).split()) == {"text"}


@pytest.mark.parametrize(
    ("before", "choices", "after"),
    [
        ("They saw two ", ["horse", "man", "book"], "s there."),
        ("He ", ["walk", "jump", "want"], "ed home."),
        ("It was ", ["very ", "not "], "good."),
        ("It was ", ["very", "not"], " good."),
        ("And ", ["he", "it"], "’s café"),
    ],
)
def test_choice_probabilities_match_whole_text_scores(served, before, choices, after):
    texts = (served.score(before + choice + after).tokens for choice in choices)
    likelihoods = np.exp([sum(token.logprob or 0 for token in tokens) for tokens in texts])
    probabilities = served.fill(before + "${x}" + after, {"x": choices}).probabilities["x"]
    assert list(probabilities.values()) == pytest.approx(likelihoods / likelihoods.sum(), rel=1e-3)


def test_slot_accepts_maximum_stop_string_count(served):
    stops = [f"zz{i}" for i in range(served.registry.limits.stops)]
    assert served.fill("${a}", stop=stops, n=2, seed=1) == served.fill("${a}", n=2, seed=1)


@pytest.mark.parametrize(("prefix", "text"), [("She was", " "), ("She was ", ""), ("", "")])
def test_empty_candidate_preserves_word_boundary(served, prefix, text):
    reply = served.infill(prefix, "happy.", stop=[" t", "t"], allow="^▁the$", samples=1, temp=0)
    assert reply.candidates[0].text == text


def test_unused_token_records_are_discarded(served, monkeypatch):
    record_counts, send = [], GenerationLoop.send_records
    monkeypatch.setattr(
        GenerationLoop,
        "send_records",
        lambda w, job: send(w, job) or record_counts.append(len(w.unsent_records)),
    )
    options = {"n": 5, "alternatives": 3, "temp": 0}
    served.infill("It was", " good.", **options)
    served.fill("It was ${x}", **options)
    assert set(record_counts) == {0}
    served.generate("It was", **options)
    assert record_counts[-1] == 5


def test_output_bytes_estimate_uses_maximum_token_count(served):
    def get_output_bytes(**options):
        task = Generate(served.registry, GenerateOptions(alternatives=100, **options))
        return task.output_bytes

    assert get_output_bytes(n=0) == get_output_bytes(n=served.registry.limits.n)
    assert get_output_bytes(n=1, finish_sentence=True) == get_output_bytes(n=101)


@pytest.mark.parametrize("stop", [".\0", [". \0", "!\0", "?\0"]], ids=repr)
def test_finish_sentence_ignores_partial_stop_match(served, stop):
    options = {"prompt": "It was", "n": 3, "seed": 1, "samples": 4, "finish_sentence": True}
    assert served.generate(stop=stop, **options) == served.generate(**options)


def test_step_token_follows_or_completes_healed_prompt(served):
    for word, text in [("the", "It was a the"), ("and", "It was and")]:
        with served.session("It was a", heal=True) as healed, served.session(text) as fresh:
            stepped = healed.step(token_id=served.tokenize(word).ids[-1])
            assert (healed.get().text, stepped.next) == (text, fresh.step().next)


def test_recall_in_empty_healed_session_matches_new_session(served):
    options = {"recall": 1, "notes": "Priya bakes bread."}
    with served.session("", heal=True, **options) as extended:
        stepped = extended.step("Noor met Tobias by the mill. Then")
    with served.session(stepped.added, **options) as fresh:
        assert stepped.next == fresh.step().next
