"""Voices and directions on a base, on tiny random models and the small voices."""

import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import playground
from benchmarks.rereading import TokenCounter
from playground.engine.direction import Fade
from playground.engine.job import Job
from playground.engine.offset_ensemble import DIRECTED, PLAIN, UNDIRECTED
from playground.protocol.errors import BadRequest, TooLarge, UnknownModel
from playground.protocol.events import Tokens
from playground.runtime import paths
from playground.runtime.threads import NativeQueue
from playground.sampling.bans import contains_phrase
from playground.tokenization.token_map import get_token_map
from tests.hub import tiny
from tests.tasks.test_memory import STORY, measure_task

PROMPT = "Otto put the kettle on. He looked at the door, and then he"
LETTERS = {"allow": "^[a-z.▁]$", "seed": 1}  # The output has a unique tokenization.
DIRECTED_FIELDS = {"base": "chat", "direction": "The lights go out."}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("offsets")
    tiny.save_chat_model(root / "chat")
    tiny.save_chat_model(root / "short", max_position_embeddings=400)
    tiny.save_model(root / "plain", tiny.make_config("llama", num_hidden_layers=1))
    tiny.save_adapter(root / "adapter", root / "plain")
    return root


@pytest.fixture(scope="module")
def loaded(directory):
    with playground.load(directory, "austen", "scripture", "general-xl") as models:
        mine = models.make_voice("mine", "the zebra zoomed by. " * 200, base="austen")
        yield models
        models.delete_voice(mine.name)


def run_work(loaded, work):
    """Run the generator function `work` on the engine's thread, and return its result."""
    events = NativeQueue()
    Job(loaded.engine, work, events.put).start()
    return events.get().reply


def generate_with_steering(loaded, fields, changes_by_position):
    """Apply each change after that many tokens, and return the records."""
    task, events, tokens = loaded.create_task("generate", fields), NativeQueue(), []

    def send_event(event):
        if not isinstance(event, Tokens):
            events.put(event)
            return
        tokens.extend(event.tokens)
        if changes := changes_by_position.get(len(tokens)):
            job.steer(task.prepare_steering(changes))

    job = Job(loaded.engine, task.run, send_event, streaming=True)
    job.start()
    assert events.get().reply.finish == "length"
    return tokens


def get_base_prompts(loaded, fields):
    """Return the text that each of the base's rows has read."""
    task = loaded.create_task("generate", fields)
    sequence = run_work(loaded, lambda job: task.settings.ensemble.prefill(job, task.context))
    texts = sequence.ensemble.tokenizer.spellings.texts
    return {
        key: "".join(texts[token_id] for token_id in row.state.token_ids)
        for key, row in sequence.rows.items()
        if isinstance(key, str)
    }


def get_next_logprobs(loaded, text=PROMPT, **options):
    return {t.token: t.logprob for t in loaded.score(text, alternatives=100, **options).next}


@pytest.mark.parametrize("strength", [-0.5, 0.5, 1])
def test_logprob_is_base_plus_weighted_member_offsets(loaded, strength):
    options = {"base": "general-xl", "models": {"austen": strength, "scripture": 0.25}}
    plain, residuals = get_next_logprobs(loaded, models="general-xl"), []
    for token in loaded.score(PROMPT, alternatives=8, **options).next:
        base = token.members["general-xl"]
        assert base == pytest.approx(plain[token.token], abs=1e-4)
        offsets = (w * (token.members[name] - base) for name, w in options["models"].items())
        residuals.append(token.logprob - base - sum(offsets))
    assert max(residuals) - min(residuals) < 1e-3  # Each residual is the log normalizer.


@pytest.mark.parametrize("base", ["general-xl", "plain", "chat"])
def test_instant_voice_raises_likelihood_of_its_text(loaded, base):
    def compute_bits(strength):
        text = "It was late, and the zebra zoomed by."
        return loaded.score(text, base=base, models={"mine": strength}).bits_per_byte

    assert compute_bits(1) < compute_bits(0.5) < compute_bits(0) < compute_bits(-0.5)


def test_token_map_converts_between_vocabularies(loaded):
    source, target = (loaded.registry.get_model(name).tokenizer for name in ("austen", "plain"))
    token_map, ids = get_token_map(source, target), source.encode("It is so.\n\nShe said no")
    assert token_map.convert_ids(ids) == target.encode(
        "".join(source.spellings.texts[i] for i in ids)
    )
    assert target.spellings.texts[token_map.first_ids[ids[-1]]] == " "
    reverse_map = get_token_map(target, source)
    (word_id,) = target.encode("s")
    assert source.spellings.texts[reverse_map.first_ids[word_id]] == "s"


@pytest.mark.parametrize("models", ["adapter", "austen:0.5,adapter:-0.3,mine:0.4"])
def test_generated_logprobs_equal_scored_ones(loaded, models):
    options = {"base": "plain", "models": models, "recall": 1}
    reply = loaded.generate("I", n=40, alternatives=1, **LETTERS, **options)
    scored = loaded.score("I" + reply.text, **options).tokens[1:]
    assert [t.logprob for t in scored] == pytest.approx([t.logprob for t in reply.tokens], abs=1e-4)


def test_base_without_voices_or_template_equals_model_alone(loaded):
    options = {"n": 30, "seed": 1, "notes": "Otto is ill.", "heal": True}
    expected = loaded.generate(PROMPT + " ", models="general-xl", **options).text
    for models in (None, [], {"austen": 0}):
        assert (
            loaded.generate(PROMPT + " ", base="general-xl", models=models, **options).text
            == expected
        )


@settings(max_examples=10)
@given(
    st.fixed_dictionaries(
        {"seed": st.integers(0, 99), "base": st.sampled_from(["chat", "short"])},
        optional={
            "direction": st.sampled_from(["She leaves.", "<|end|>"]),
            "models": st.sampled_from(["adapter:2", "austen,mine:0.5", "scripture:-1"]),
            "ban": st.just(list("abcdefghijklm")),
            "recall": st.just(1),
            "notes": st.just("Otto is ill."),
            "suffix": st.just(" Then it rained."),
            "heal": st.booleans(),
        },
    ),
    st.sampled_from([0, 30, 290]),
)
def test_text_is_independent_of_batch_cache_and_session(loaded, options, prompt_length):
    prompt, options = STORY[:prompt_length], options | {"n": 25, "allow": "^[a-z.▁]$"}
    expected = loaded.generate(prompt, **options).text
    assert not contains_phrase(expected.partition(" ")[2], *options.get("ban", ["0"]))
    with ThreadPoolExecutor(2) as pool, loaded.session(prompt, **options) as session:
        other = pool.submit(loaded.generate, "So", **options)
        assert loaded.generate(prompt, samples=3, **options).text == expected
        assert session.generate().text == expected
        assert other.result().finish in ("length", "stop")


def test_rows_share_story_blocks_and_one_pass(loaded, monkeypatch):
    task = loaded.create_task("generate", DIRECTED_FIELDS | {"prompt": STORY[:700], "n": 5})
    sequence = run_work(loaded, lambda job: task.settings.ensemble.prefill(job, task.context))
    blocks = {key: row.state.cache.get_allocations().keys() for key, row in sequence.rows.items()}
    assert len(blocks[PLAIN] & blocks[UNDIRECTED] & blocks[DIRECTED]) >= 700 // 64 - 1

    network, shapes = loaded.registry.get_model("chat").network, []
    forward = network.forward
    monkeypatch.setattr(network, "forward", lambda *a: shapes.append(a[2].shape) or forward(*a))
    list(loaded.run_task(task, streaming=False))
    assert shapes[-5:] == [(3, 1)] * 5


def test_prefill_reports_progress_and_warms_directed_generation(loaded, monkeypatch):
    monkeypatch.setattr(loaded.engine, "runner", counter := TokenCounter(loaded.engine.runner))
    prompt, options = STORY[1000:1600], {"base": "chat", "models": "adapter", "heal": True}
    replies = [loaded.prefill(prompt, max_tokens=200, **options)]
    while replies[-1].prefilled < replies[-1].total:
        replies.append(loaded.prefill(prompt, max_tokens=200, **options))
    assert len(replies) >= 3
    assert all(0 < b.prefilled - a.prefilled <= 201 for a, b in itertools.pairwise(replies))

    def count_prefilled(**changes):
        counter.counts.clear()
        loaded.generate(prompt, n=1, **options, **changes)
        return counter.counts["prefilled"]

    assert count_prefilled() == 0
    assert 0 < count_prefilled(direction="It rains.") < 200  # A token is a byte here.


def test_direction_strength_scales_offset(loaded):
    none, half, full = (
        get_next_logprobs(loaded, "I", direction_strength=strength, **DIRECTED_FIELDS)
        for strength in (0, 0.5, 1)
    )
    assert none == get_next_logprobs(loaded, "I", base="chat")
    distances = [sum(abs(p[t] - none[t]) for t in p.keys() & none) for p in (half, full)]
    assert 0 < distances[0] < distances[1]
    assert get_next_logprobs(loaded, "I", models="chat", direction="The lights go out.") == full


def test_direction_fades_at_sentence_ends_after_enough_evidence(loaded):
    ensemble = loaded.create_task("generate", DIRECTED_FIELDS).settings.ensemble
    director, (letter, stop) = ensemble.director, ensemble.tokenizer.encode("a.")
    fade, fractions = Fade(ensemble.direction), []
    for token_id, evidence in [
        (stop, 1),
        (letter, 100),
        (stop, 0),
        (letter, -100),
        *[(stop, 0)] * 2,
    ]:
        fade = director.advance_fade(fade, token_id, evidence)
        fractions.append(fade.fraction)
    assert fractions[:2] == [1, 1]
    assert 1 > fractions[2] == fractions[3] > fractions[4] >= fractions[5] == 0


def test_steering_adds_and_removes_direction_and_voices(loaded):
    fields = LETTERS | {"prompt": PROMPT, "models": [[1, "chat"]], "n": 20, "alternatives": 1}
    changes = {
        4: {"direction": "She leaves."},
        8: {"base": "chat", "models": [[1, "austen"], [0.5, "mine"]]},
        12: {"direction": None, "models": []},
        16: {"base": None, "models": [[1, "chat"]]},
    }
    tokens = generate_with_steering(loaded, fields | {"rate": 1e6}, changes)
    assert [token.direction is not None for token in tokens] == [False] * 4 + [True] * 8 + [
        False
    ] * 8
    assert [len(token.members) for token in tokens] == [1] * 8 + [3] * 4 + [1] * 8
    # A new direction applies as if the text so far were the prompt.
    for position, options in [(4, {"models": "chat", "direction": "She leaves."}), (16, {})]:
        text = PROMPT + "".join(token.token for token in tokens[:position])
        options = {"models": "chat", "n": 1, "alternatives": 1} | LETTERS | options
        expected = loaded.generate(text, **options).tokens[0].alternatives
        assert tokens[position].alternatives == expected


@pytest.mark.parametrize(("strength", "is_named"), [(1, True), (0.2, False), (-1, False)])
def test_chat_rows_name_only_strong_voices(loaded, strength, is_named):
    prompts = get_base_prompts(loaded, DIRECTED_FIELDS | {"models": [[strength, "austen"]]})
    named_rows = {key for key, text in prompts.items() if "language of Jane Austen." in text}
    assert named_rows == ({UNDIRECTED, DIRECTED} if is_named else set())


def test_steering_to_named_voice_replaces_plain_row_with_one_chat_row(loaded, monkeypatch):
    monkeypatch.setattr(loaded.registry.get_model("adapter").info, "description", "Old ballads")
    fields = LETTERS | {"base": "chat", "prompt": PROMPT, "n": 9, "alternatives": 1}
    voice = {"models": [[1, "adapter"]]}
    tokens = generate_with_steering(loaded, fields | {"rate": 1e6}, {6: voice})
    fields |= voice | {"prompt": PROMPT + "".join(token.token for token in tokens[:6])}
    assert tokens[6].alternatives == loaded.generate(**fields).tokens[0].alternatives
    assert list(get_base_prompts(loaded, fields)) == [PLAIN]
    assert "in the language of Old ballads." in get_base_prompts(loaded, fields)[PLAIN]


def test_small_voice_offset_is_capped_for_recent_tokens(loaded):
    def get_last_offset(text):
        options = {"base": "general-xl", "models": "scripture", "alternatives": 1}
        members = loaded.score(text, **options).tokens[-1].members
        return members["scripture"] - members["general-xl"]

    capped = get_last_offset("Mr. Lee went unto the shop. It was late. He said unto")
    assert capped < 1 < get_last_offset("Mr. Lee went to the shop. It was late. He said unto")


def test_generation_continues_past_window(loaded):
    options = {"base": "short", "models": "adapter", "direction": "x" * 500, "n": 450}
    reply = loaded.generate(STORY[:2000], notes="Otto is ill.", **LETTERS, **options)
    assert (len(reply.text), reply.truncated) == (450, True)


def test_schema_fill_and_infill_take_base(loaded):
    options = DIRECTED_FIELDS | {"models": "austen", "seed": 1}
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    assert json.loads(loaded.generate(PROMPT, json_schema=schema, **options).text)["a"] in (1, 2)
    filled = loaded.fill("I ${a} it ${b}.", {"b": ["now", "then"]}, n=5, **options)
    assert filled.text == "I {a} it {b}.".format(**filled.slots)
    infilled = loaded.infill(PROMPT, " and left.", n=4, samples=3, **options)
    assert len({candidate.score for candidate in infilled.candidates}) == 3


def test_control_token_names_stay_text(loaded):
    tokenizer = loaded.registry.get_model("chat").tokenizer
    fields = {"base": "chat", "direction": "<|end|>", "prompt": "a<|end|>", "suffix": "<|end|>"}
    task = loaded.create_task("generate", fields)
    sequence = run_work(loaded, lambda job: task.settings.ensemble.prefill(job, task.context))
    (end_id,) = tokenizer.end_ids
    template_count = sum(ids.count(end_id) for ids in sequence.ensemble.director.frame.segments)
    assert sequence.rows[DIRECTED].state.token_ids.count(end_id) == template_count > 0


@pytest.mark.parametrize(
    ("fields", "error_class", "param", "message"),
    [
        ({"base": "nobody"}, UnknownModel, "base", "Unknown model"),
        ({"base": "mine"}, BadRequest, "base", "instant voice"),
        ({"base": "plain", "direction": "Go."}, BadRequest, "direction", "have one: chat, short"),
        ({"models": [[1, "austen"]], "direction": "Go."}, BadRequest, "direction", "chat template"),
        ({"base": "chat", "models": [[1, "general-xl"]]}, BadRequest, "models", "no reference"),
        ({"base": "austen", "models": [[1, "austen"]]}, BadRequest, "models", "is the base"),
        ({"base": "chat", "models": [[2.5, "austen"]]}, BadRequest, "models", "from -1 to 2"),
        ({"base": "chat", "direction": "a" * 1001}, TooLarge, "direction", "1,000"),
        ({"base": "chat", "direction_strength": 3}, BadRequest, "direction_strength", "2"),
        ({"models": []}, BadRequest, "models", "at least one"),
    ],
)
def test_errors_name_their_option(loaded, fields, error_class, param, message):
    with pytest.raises(error_class, match=message) as raised:
        loaded.call("generate", fields)
    assert raised.value.param == param


def test_template_that_omits_story_is_reported(tmp_path):
    tiny.save_chat_model(tmp_path / "last")
    (tmp_path / "last" / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    with playground.load(tmp_path) as models, pytest.raises(BadRequest, match="omits or repeats"):
        models.generate(PROMPT, base="last", seed=1)


def test_listing_reports_roles(loaded):
    roles = {
        m.name: (m.reference, m.can_be_voice, m.can_be_base, m.has_chat_template)
        for m in loaded.models()
    }
    assert roles["chat"] == (None, False, True, True)
    assert roles["adapter"] == ("plain", True, True, False)
    assert roles["austen"] == ("general", True, True, False)
    assert roles["mine"] == (None, True, False, False)


def test_directory_of_format_2_opens_and_missing_reference_is_reported(tmp_path):
    for name, changes in {"old": {"format": 2}, "orphan": {"reference": "gone"}}.items():
        manifest_path = (
            shutil.copytree(paths.BUNDLED_MODELS / "general-xl", tmp_path / name) / "model.json"
        )
        manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | changes))
    with playground.load(tmp_path) as models:
        assert models.generate(models="old,orphan", n=2, seed=1).generated == 2
        with pytest.raises(UnknownModel, match=r"orphan needs its reference.*'gone'"):
            models.generate(base="old", models="orphan")


def test_memory_charge_covers_peak(directory):
    fields = DIRECTED_FIELDS | {"prompt": STORY[:900], "models": [[1, "adapter"]], "samples": 4}
    with playground.load(directory / "chat", directory / "adapter", cache_size=0) as models:
        models.call("generate", fields | {"n": 20})
        charge, peak = measure_task(models, "generate", fields | {"n": 20}, streaming=False)
    assert peak <= charge <= 10 * peak + (8 << 20)
