"""Recall, notes and the mathematics of instant voices."""

import math
import re
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import playground
from benchmarks.recall import extract_ngrams
from playground.backends.cpu.kernels.native import Floats, addressof
from playground.backends.cpu.kernels.ngrams import (
    INDEX,
    MAX_MATCHES,
    find_matches,
    get_match_distance,
)
from playground.backends.cpu.kernels.pointers import cast_record
from playground.backends.cpu.kernels.thread_pool import build_program, create_call
from playground.backends.cpu.ngram_index import CpuNgramIndex
from playground.engine.job import Job
from playground.protocol.limits import Limits
from tests.references import CHECKPOINTS

STORY = (Path(__file__).parents[2] / "benchmarks/story.txt").read_text("utf-8")
OPENING = STORY[: STORY.index("She did not sleep")]
CHARACTER_NAMES = re.compile("Noor|Tobias|Imogen|Kwame|Rafi|Delphine")
MIXTURE = [[2, "general"], [1, "austen"]]


@pytest.fixture(scope="module")
def local():
    sources = "general", "austen", CHECKPOINTS["lstm"]
    with playground.load(*sources, limits=Limits(alternatives=6000)) as loaded:
        loaded.put_model(loaded.registry.default_model.with_voice("voice", STORY))
        yield loaded


def write_match_distances(task: int, scratch: Floats, index: int, order: int, out: Floats) -> None:
    history = cast_record(index, INDEX)
    for match in range(find_matches(index, history, history.length, order, scratch)):
        out[match] = get_match_distance(scratch, match)


@settings(max_examples=60)
@given(st.lists(st.integers(0, 2), min_size=3, max_size=300), st.integers(1, 3), st.data())
def test_index_agrees_with_linear_search_for_any_split(local, ids, order, data):
    split, tokenizer = data.draw(st.integers(0, len(ids))), local.registry.default_model.tokenizer
    index = CpuNgramIndex(tokenizer, (), earlier=CpuNgramIndex(tokenizer, ids[:split]))
    # Extend in small chunks, so that `index` is resized several times.
    for start in range(split, len(ids), 7):
        index = index.fork()
        index.extend(ids[start : start + 7])
    distances = np.zeros(MAX_MATCHES, np.float32)
    local.engine.runner.pool.run(
        build_program(
            [create_call(write_match_distances, 1, index.address, order, addressof(distances))]
        )
    )
    positions = [i for i in range(order, len(ids)) if ids[i - order : i] == ids[-order:]]
    assert (
        distances[distances > 0].tolist()
        == [len(ids) - i for i in reversed(positions)][:MAX_MATCHES]
    )


@pytest.mark.parametrize("recall", [0.3, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"models": "general"},
        {"models": "voice:1,general:1,austen:1", "notes": "Noor: a baker."},
        {"models": "voice:1.5,austen:-0.5", "blend": "product"},
    ],
    ids=str,
)
def test_probabilities_sum_to_one(local, options, recall):
    next_tokens = local.score(OPENING[:60], recall=recall, alternatives=6000, **options).next
    assert sum(math.exp(token.logprob) for token in next_tokens) == pytest.approx(1, abs=1e-4)
    for name in next_tokens[0].members:
        assert sum(math.exp(t.members[name]) for t in next_tokens) == pytest.approx(1, abs=1e-4)


def test_strength_one_is_optimal_and_zero_is_identity(local):
    bits = {
        strength: local.score(STORY, recall=strength).bits_per_byte for strength in (0, 0.5, 1, 2)
    }
    assert min(bits, key=bits.get) == 1
    assert bits[1] < 0.92 * bits[0]
    assert local.score(OPENING, recall=0) == local.score(OPENING)
    assert local.fit(STORY, ["general"], recall=1).bits_per_byte == pytest.approx(bits[1])


@pytest.mark.parametrize("models", ["general", MIXTURE, "voice:1,austen:1"], ids=str)
def test_generated_and_scored_records_are_equal(local, models):
    options = {"models": models, "recall": 1, "alternatives": 1, "notes": "Delphine is a rival."}
    # `allow` admits only whole lowercase words, so the output retokenizes to the same ids.
    words = {"allow": "^▁[a-z]+$", "seed": 1, "n": 150}
    generated = local.generate(OPENING.rstrip(), **words, **options)
    scored = local.score(OPENING.rstrip() + generated.text, **options).tokens[-150:]
    assert [(t.token_id, t.logprob, t.members, t.recalled) for t in scored] == [
        (t.token_id, t.logprob, t.members, t.recalled) for t in generated.tokens
    ]
    assert local.generate(OPENING.rstrip(), samples=3, **words, **options).text == generated.text


def test_recall_generates_complete_names_without_copying(local):
    plain, recalled = (
        local.generate(OPENING, recall=strength, n=80, samples=20, seed=1).predictions
        for strength in (0, 1)
    )
    assert not any(map(CHARACTER_NAMES.search, plain))
    assert sum(bool(CHARACTER_NAMES.search(text)) for text in recalled) >= 12
    # Drop each sample's last word, which `n` may truncate.
    whole_words = " ".join(re.sub(r"\w+$", "", text) for text in recalled)
    name_prefixes = re.findall(r"\b(?:Tob|Imo|Kw|Raf|Delp)\w*", whole_words)
    assert [name for name in name_prefixes if not CHARACTER_NAMES.fullmatch(name)] == []
    assert not any(extract_ngrams(text) & extract_ngrams(OPENING) for text in recalled)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (STORY.rstrip(), "Noor"),
        ("It was late. Priya had not slept. She opened the laptop.", "Priya"),
        ("It was late when Zara came home, and the house was dark.", "Zara"),
    ],
    ids=["its first piece is a word", "it has only begun a sentence", "its capital is a byte"],
)
def test_recall_detects_ambiguous_names(local, text, name):
    generated = local.generate(text, recall=1, n=80, samples=20, seed=1).predictions
    assert sum(name in prediction for prediction in generated) >= 6


@pytest.mark.parametrize("options", [{"recall": 2}, {"models": "voice", "recall": 1}], ids=str)
def test_greedy_recall_does_not_loop(local, options):
    words = local.generate(OPENING, temp=0, n=400, **options).text.split()
    passages = [tuple(words[i : i + 12]) for i in range(len(words) - 11)]
    assert len(set(passages)) > 0.9 * len(passages)


def test_recalled_fraction_is_set_only_for_recalled_tokens(local):
    tokens = local.score(OPENING + '"Well," said Tobias, laughing', recall=1).tokens
    start = len(OPENING + '"Well," said')
    assert next(token for token in tokens if token.start == start).recalled > 0.9
    assert tokens[-1].recalled is None


def test_notes_are_recalled_after_long_text(local):
    text, name = (
        "It was a long day, and the rain did not stop. " * 400 + '"Come in," said',
        " Oyelaran",
    )

    def compute_bits(**options):
        tokens = local.score(text + name, **options).tokens
        assert "".join(token.token for token in tokens) == text + name
        return -sum(token.logprob for token in tokens if token.start >= len(text)) / math.log(2)

    notes = "Oyelaran: the harbour master.\nHe is sixty."
    assert compute_bits(notes=notes, recall=1) < compute_bits(notes=notes) - 15


@pytest.mark.parametrize("models", ["lstm", "general:1,lstm:1"])
def test_recall_supports_fastai_markers_and_byte_ensembles(local, models):
    text = OPENING[:1200]
    plain, recalled = (local.score(text, models=models, recall=strength) for strength in (0, 1))
    assert recalled.bits_per_byte < 0.97 * plain.bits_per_byte
    options = {"models": models, "recall": 1, "seed": 1, "n": 20}
    assert local.generate(text, samples=2, **options).text == local.generate(text, **options).text


def test_voices_on_one_base_share_a_forward_pass(local, monkeypatch):
    network, rows = local.registry.default_model.network, []
    kernels = network.prepare_decode
    monkeypatch.setattr(
        network, "prepare_decode", lambda *args: rows.append(len(args[1])) or kernels(*args)
    )
    local.generate("It was", models="voice:1,general:1", n=5)
    assert set(rows) == {1}


def test_voice_lowers_bits_per_byte_of_its_source(local):
    base, voice = (local.score(OPENING, models=name).bits_per_byte for name in ("general", "voice"))
    assert voice < 0.7 * base


@pytest.mark.parametrize("models", ["austen", "lstm", "austen:1,lstm:1"])
def test_finish_sentence_extends_to_sentence_end(local, models):
    for seed in range(4):
        options = {"models": models, "seed": seed, "n": 10}
        reply = local.generate("It was a very", finish_sentence=True, **options)
        assert reply.text.startswith(local.generate("It was a very", **options).text)
        assert reply.generated == 110 or re.search("[.?!][\"'”’]*$", reply.text)
        assert (reply.finish == "length") == (reply.generated == 110)


@pytest.mark.parametrize("models", [MIXTURE, [[1, "general"], [1, "lstm"]]])
def test_prompt_window_limits_models_but_not_recall(local, models):
    def get_first_logprob(start, **options):
        prompt = f"Then came {start}." + " She walked on." * 10 + " Then came"
        options |= {"models": models, "n": 1, "temp": 0, "alternatives": 1}
        return local.generate(prompt, **options).tokens[0].logprob

    assert get_first_logprob("king the") != get_first_logprob("the king")
    assert get_first_logprob("king the", prompt_window=16) == get_first_logprob(
        "the king", prompt_window=16
    )
    for options in [{"recall": 1}, {"notes": "The king came."}]:
        assert get_first_logprob("king the", prompt_window=16, **options) != get_first_logprob(
            "king the", prompt_window=16
        )


def test_steering_reuses_the_prompt_index(local, monkeypatch):
    extend_sizes, extend = [], CpuNgramIndex.extend
    monkeypatch.setattr(
        CpuNgramIndex,
        "extend",
        lambda index, ids: extend_sizes.append(len(ids)) or extend(index, ids),
    )
    task, events = (
        local.create_task("generate", {"prompt": STORY, "recall": 1, "samples": 4}),
        SimpleQueue(),
    )
    job = Job(local.engine, task.run, events.put)
    job.steer(task.prepare_steering({"temp": 1}))
    job.start()
    assert events.get().reply.generated == 400
    assert sum(size > 1000 for size in extend_sizes) == 1


@pytest.mark.parametrize("models", ["voice", "voice:9,lstm:1"])
@pytest.mark.parametrize("ending", ["want to throw things.", "Her phone buzzed.", "seen him"])
def test_copy_penalty_excludes_the_healed_token(local, models, ending):
    prompt = STORY[: STORY.index(ending) + len(ending)][-400:]
    options = {"models": models, "heal": True, "n": 1, "samples": 6, "seed": 1, "alternatives": 1}
    tokens = local.generate(prompt, **options).tokens
    assert not [token.token for token in tokens if re.match(r'["”\].—]|self', token.token)]


def test_copy_penalty_excludes_punctuation(local):
    prompt = STORY[: STORY.index("want to throw things.") + len("want to throw things")]
    options = {"models": "voice", "n": 1, "temp": 0, "allow": r"^\."}
    assert local.generate(prompt, **options).text == "."


POEM = "The tide comes in at night\nand leaves its salt on the stones.\nI count the boats.\n\n"


@pytest.mark.parametrize("notes", [None, "A poem."])
@pytest.mark.parametrize("title", ["Still Water", "The Weight of Water", "# Salt Water"])
def test_heading_words_are_not_recalled_as_names(local, title, notes):
    def count_recalls(first_line):
        options = {"recall": 1, "notes": notes, "n": 60, "samples": 20, "seed": 1}
        predictions = local.generate(f"{first_line}\n\n{POEM}", **options).predictions
        return sum("Water" in prediction for prediction in predictions)

    assert count_recalls(title) <= 2
    assert count_recalls("She sang it for Water") >= 10


def test_generated_and_scored_logprobs_match_after_headings(local):
    options = {"recall": 1, "alternatives": 1}
    prompt = f"Tobias left.\nStill Water\n{POEM}The Weight of Water\nShe"
    generated = local.generate(prompt, allow="^▁[a-z]+$", n=20, seed=1, **options)
    scored = local.score(prompt + generated.text, **options).tokens
    assert [t.logprob for t in scored[-20:]] == [t.logprob for t in generated.tokens]
    title = local.score("Tobias left.\nStill Water", **options).tokens
    assert [t.logprob for t in scored[: len(title)]] == [t.logprob for t in title]


@pytest.mark.parametrize("apostrophe", "'’")
def test_negation_suffix_is_not_recalled_after_a_name(local, apostrophe):
    text = "Maren opened the door. “Didn’t you? They aren’t here,” said Maren. “Can you wait?” "

    def generate_suffix(word):
        prompt = (text + word + "’").replace("’", apostrophe)
        return local.generate(prompt, recall=1, n=1, temp=0, bias={"t": 4}).text

    assert [generate_suffix(word) for word in ("Maren", "Didn", "Can")] == ["s", "t", "t"]
