"""Banned phrases: the matcher, and backtracking in combination with the other options."""

import json
import math
import re
import shutil
from collections import Counter
from queue import SimpleQueue

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import playground
from playground.engine.job import Job
from playground.engine.token_ensemble import TokenSequence
from playground.models.formats.model_directory import ModelDirectory
from playground.protocol.errors import BadModel, BadRequest
from playground.runtime import paths
from playground.sampling.bans import BanMatcher, contains_phrase, expand_forms
from playground.tasks.backtracking import MAX_ATTEMPTS
from playground.tasks.generation_loop import GenerationLoop
from tests.references import CHECKPOINTS
from tests.server.websocket_client import wait_until

FREQUENT_PHRASES = ["the", "Was", "in a"]  # Unrestricted output contains several of these phrases.
FREQUENT_PATTERN = re.compile(r"(?i)(?<![a-z])(the|was|in\s+a)(?![a-z])")
BYTE_BLEND = "austen:1,lstm:1"


def copy_model_with_bans(directory, phrases):
    shutil.copytree(paths.BUNDLED_MODELS / "austen", directory)
    manifest = json.loads((directory / "model.json").read_text())
    (directory / "model.json").write_text(json.dumps(manifest | {"banned": phrases}))
    return directory


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    strict = copy_model_with_bans(tmp_path_factory.mktemp("bans") / "strict", FREQUENT_PHRASES)
    with playground.load("austen", strict, CHECKPOINTS["lstm"]) as loaded:
        yield loaded


def find_first_match(text, phrases):
    """Return the start of the earliest-ending match, by trying every form at every offset."""
    spans = []
    for form in expand_forms(phrases):
        pattern = re.compile(
            r"(?<!\w)" * form[0].isalpha()
            + r"\s+".join(map(re.escape, form.split()))
            + r"(?!\w)" * form[-1].isalpha()
        )
        matches = (pattern.match(text.lower(), offset) for offset in range(len(text)))
        spans += [(match.end(), match.start()) for match in matches if match]
    return min(spans)[1] if spans else None


@settings(max_examples=300)
@given(
    st.lists(st.text("abé !", min_size=1, max_size=6).filter(str.strip), min_size=1, max_size=3),
    st.data(),
)
def test_matcher_agrees_with_reference_for_any_chunking(phrases, data):
    fragments = st.sampled_from([*phrases, *"abAÉ \n—!"])
    text = "".join(data.draw(st.lists(fragments, max_size=8)))
    matcher, expected = BanMatcher(phrases), find_first_match(text, phrases)
    assert matcher.find_banned_phrase(text).match_start == expected
    assert contains_phrase(text, *phrases) == (expected is not None)
    start = 0
    for length in sorted(data.draw(st.sets(st.integers(0, len(text))))):
        result = matcher.find_banned_phrase(text[:length], start, is_final=False)
        if result.match_start is not None:
            break
        start = result.safe_length
        assert expected is None or start <= expected
    else:
        result = matcher.find_banned_phrase(text, start)
    assert result.match_start == expected


@pytest.mark.parametrize(
    ("word", "is_banned"),
    [
        *((word, False) for word in ("Montenegro", "snigger", "squawk", "squawked", "darkness")),
        *((word, True) for word in ("Negro", "negroes", "SQUAWS", "_squaw_", "gipsy's")),
        *((word, True) for word in ("thick-lipped", "darkies")),
    ],
)
def test_bundled_bans_match_whole_words(local, word, is_banned):
    banned = local.registry.get_model("austen").banned
    assert contains_phrase(f"İ saw a {word} come", *banned) == is_banned


def test_forms_include_regular_inflections():
    assert expand_forms(["Lady", "a  Fox"]) >= {"lady", "ladies", "a fox", "a foxes"}
    assert expand_forms(["delve", "run"]) >= {"delves", "delved", "delving", "runs", "running"}
    assert not expand_forms(["the", "a", "car", "star"]) & {"thing", "as", "cared", "stared"}


@pytest.mark.parametrize("models", ["austen", BYTE_BLEND])
@pytest.mark.parametrize(("phrase", "stem"), [("don't", "don['’]"), ("Netherfield", "Netherf")])
def test_ban_leaves_no_prefix_of_the_banned_word(local, models, phrase, stem):
    options = {"models": models, "bias": {phrase: 9}, "n": 12, "samples": 4, "seed": 1}
    assert phrase in " ".join(local.generate("“No, I", **options).predictions)
    for text in local.generate("“No, I", ban=phrase, **options).predictions:
        assert len(text.split()) > 4
        assert not re.search(stem + "(?!\\w*$)", text)


@pytest.mark.parametrize("models", ["austen", BYTE_BLEND])
def test_ban_appends_no_letter_to_the_word(local, models):
    options = {"prompt": '"Yes,"', "models": models, "n": 4, "samples": 12, "seed": 1}
    assert "said " in "".join(local.generate(**options).predictions)
    assert "said" not in "".join(local.generate(ban="said", **options).predictions)


def test_longer_word_may_start_with_a_banned_one(local):
    assert local.generate("I heard a", bias={"squawk": 30}, temp=0, n=4).text.startswith(" squawk")


def test_retry_samples_from_the_renormalised_distribution(local):
    options = {"prompt": "It was in", "n": 1, "temp": 1, "allow": "^▁(the|a|her|his|my)$"}
    alternatives = local.generate(alternatives=100, **options).tokens[0].alternatives
    odds = {t.token: math.exp(t.logprob) for t in alternatives}
    odds = {word: odds[" " + word] for word in ("a", "her", "his", "my")}
    replies = [local.generate(ban="the", samples=64, seed=seed, **options) for seed in range(10)]
    counts = Counter(text for reply in replies for text in reply.predictions)
    assert counts.keys() == odds.keys()
    for word, count in counts.items():
        assert count / 640 == pytest.approx(odds[word] / sum(odds.values()), abs=0.06)


@pytest.mark.parametrize(
    "options", [{"n": 1}, {"n": 2, "stop": "k"}, {"n": 2, "end": "k"}], ids=str
)
def test_text_never_ends_with_a_banned_word(local, options):
    forced = {"prompt": "I heard a squa", "temp": 0, "bias": {"w": 200, "k": 199.9}}
    assert local.generate(**forced, n=2).text == "wk"
    assert not local.generate(**forced, **options).text.startswith("w")


@pytest.mark.parametrize("heal", [False, True])
@pytest.mark.parametrize("prompt", ["He met a squaw", "He met a negro", "It is in the"])
def test_banned_word_at_end_of_prompt_does_not_change_output(local, prompt, heal, monkeypatch):
    options = {"heal": heal, "n": 3, "temp": 0, "bias": {"▁very": 30, "aw": 20}}
    text = local.generate(prompt, models="austen:1,strict:1", **options).text
    assert text.endswith(" very")
    monkeypatch.setattr(GenerationLoop, "applies_bans", False)
    assert local.generate(prompt, models="austen:1,strict:1", **options).text == text


@pytest.mark.parametrize("heal", [False, True])
def test_word_started_in_prompt_is_not_completed(local, heal):
    options = {"prompt": "It is in th", "heal": heal, "n": 1, "bias": {"e": 10}, "samples": 20}
    assert "e" in local.generate(models="austen", **options).predictions
    assert "e" not in local.generate(models="strict", **options).predictions


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temp": 0},
        {"allow": "^[▁THEthe]$", "temp": 5},
        {"bias": {"▁the": 1000}, "n": 40},
        {"models": "austen:1,strict:0.01", "recall": 1, "frequency_penalty": 0.2},
        {"heal": True, "prompt": "It is in the libr", "stop": "zq", "finish_sentence": True},
        {"bias": {"of my": -5, "é": 6}},
        {"regex": "([a-z]+ ){30}"},
        {"models": "lstm:1,strict:1", "n": 25, "samples": 2},
        {"models": "lstm:1,strict:1", "regex": "([a-z]+ ){12}", "samples": 2},
    ],
    ids=str,
)
def test_bans_are_enforced_independently_of_batching(local, options):
    options = {"prompt": "It is", "n": 150, "samples": 4, "seed": 1, "models": "strict"} | options
    unrestricted = options | {"models": options["models"].replace("strict", "austen")}
    assert FREQUENT_PATTERN.search(" ".join(local.generate(**unrestricted).predictions))
    reply = local.generate(**options)
    assert min(map(len, reply.predictions)) > 25
    assert not any(map(FREQUENT_PATTERN.search, reply.predictions))

    options |= {"samples": 1, "alternatives": 1}
    batched = local.generate(**options)
    # Setting `rate` limits each decode slice to one token.
    streamed = list(local.stream(**options, rate=1e9))
    assert "".join(token.token for token in streamed) == batched.text == reply.text
    assert streamed == batched.tokens


def test_retry_restores_the_model_and_penalty_states(local):
    """Greedy decoding selects the highest-scoring token that starts no banned phrase."""
    options = {"temp": 0, "alternatives": 20, "repetition_penalty": 0.5, "frequency_penalty": 0.3}
    reply = local.generate("It is", ban=["the", "and"], allow="^▁[a-z]+$", n=60, **options)
    scored = local.score("It is" + reply.text).tokens[-60:]
    assert [t.logprob for t in scored] == [t.logprob for t in reply.tokens]
    history = []
    for token in reply.tokens:

        def compute_score(candidate):
            distances = [d for d, i in enumerate(reversed(history)) if i == candidate.token_id]
            penalty = sum(math.log1p(-0.5 * 2 ** (-distance / 10)) for distance in distances)
            return candidate.logprob + penalty - 0.3 * len(distances)

        allowed_tokens = [
            t for t in token.alternatives if re.fullmatch(" (?!the$|and$)[a-z]+", t.token)
        ]
        assert compute_score(token) >= max(map(compute_score, allowed_tokens)) - 1e-4
        history.append(token.token_id)


def test_default_bans_cause_no_rewind(local, monkeypatch):
    monkeypatch.delattr(TokenSequence, "rewind")
    assert local.generate("It is", n=300, seed=1).generated == 300


def test_draft_model_does_not_change_output_with_bans():
    options = {"prompt": "It is", "ban": FREQUENT_PHRASES, "n": 120, "seed": 1}
    with playground.load("general-xl", draft="general") as loaded:
        model = loaded.registry.default_model
        model.draft.is_profitable = lambda: True
        drafted = loaded.generate(**options).text
        model.draft = None
        assert loaded.generate(**options).text == drafted


@pytest.mark.parametrize("models", ["austen", BYTE_BLEND])
def test_bans_are_enforced_in_sessions_templates_and_infill(local, models):
    options = {"models": models, "ban": FREQUENT_PHRASES, "seed": 1, "n": 8, "bias": {" the": 5}}
    with local.session("It is", **options) as session:
        text = session.generate().text + session.generate().text
        assert session.get().text == "It is" + text
    slots = local.fill("It is ${a}, and ${b}.", **options).slots
    candidates = local.infill("It is", " end.", samples=2, **options).candidates
    for output in (text, *slots.values(), *(candidate.text for candidate in candidates)):
        assert output.strip()
        assert not FREQUENT_PATTERN.search(output)


def test_steered_ban_applies_to_text_not_yet_sent(local):
    task, events = local.create_task("generate", {"prompt": "It is", "n": 200}), SimpleQueue()
    steering = task.prepare_steering({"ban": FREQUENT_PHRASES})

    def steer_and_enqueue_event(event):
        if events.empty():
            job.steer(steering)
        events.put(event)

    job = Job(local.engine, task.run, steer_and_enqueue_event, streaming=True)
    job.start()
    wait_until(lambda: job not in local.engine.scheduler.jobs and not events.empty())
    first, *groups, finished = (events.get() for _ in range(events.qsize()))
    text = "".join(token.token for group in groups for token in group.tokens)
    assert "".join(token.token for token in first.tokens) + text == finished.reply.text
    assert finished.reply.generated == 200
    assert not FREQUENT_PATTERN.search(text)


def test_text_stops_when_every_continuation_is_banned(local, monkeypatch):
    rewinds, rewind = [], TokenSequence.rewind
    monkeypatch.setattr(TokenSequence, "rewind", lambda *args: rewinds.append(1) or rewind(*args))
    reply = local.generate("It is", allow="^▁(the|was)$", models="strict", n=10_000)
    assert (reply.text.strip(), reply.finish) == ("", "stop")
    assert 0 < len(rewinds) <= MAX_ATTEMPTS


@pytest.mark.parametrize("models", ["austen", BYTE_BLEND])
def test_regex_constraint_selects_the_unbanned_alternative(local, models):
    options = {"prompt": "He saw a", "models": models, "ban": "cat", "samples": 3, "seed": 1}
    assert set(local.generate(regex=r" (cat|cow)\.", **options).predictions) == {"cow."}
    assert set(local.generate(regex=r" cat(egory)?\.", **options).predictions) == {"category."}
    with pytest.raises(BadRequest, match="regex: it needs a banned word"):
        local.generate(regex=r"cat\.", **options)


def test_bans_do_not_affect_prompts_or_scores(local):
    assert local.generate("It was", models="strict", heal=True, temp=0, n=5).text.startswith(" ")
    strict, plain = (local.score("It was the end.", models=name) for name in ("strict", "austen"))
    assert strict.bits_per_byte == plain.bits_per_byte


@pytest.mark.parametrize("words", [[""], ["a" * 41], ["word"] * 300])
def test_oversized_ban_list_is_rejected(tmp_path, words):
    with pytest.raises(BadModel, match="a banned word has 1 to 40 bytes"):
        ModelDirectory.open(copy_model_with_bans(tmp_path / "model", words))
