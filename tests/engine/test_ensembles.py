"""Zero-weight and cancelling members, and byte ensembles in every task."""

import itertools
import shutil
import string
from queue import SimpleQueue

import pytest

import playground
from playground.engine.job import Job
from playground.engine.token_ensemble import TokenEnsemble
from playground.models.formats.model_directory import ModelDirectory
from playground.models.formats.source import ImportOptions
from playground.models.sources import find_models
from playground.runtime import paths
from playground.tasks.generate import Generate
from playground.tokenization.sentencepiece_tokenizer import SentencePieceTokenizer
from tests.references import CHECKPOINTS
from tests.sampling.test_bans import copy_model_with_bans

MIXED_VOCABULARIES = [[2, "austen"], [1, "lstm"]]
OTHER_CHECKPOINTS = CHECKPOINTS["lstm"], CHECKPOINTS["lstm_austen"]
PROMPT = "It was late when she came home, and"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    parent = tmp_path_factory.mktemp("members")
    strict = copy_model_with_bans(parent / "strict", ["the", "and", "she"])
    twin = shutil.copytree(paths.BUNDLED_MODELS / "austen", parent / "twin")
    directories = find_models(
        ["austen", str(strict), *map(str, OTHER_CHECKPOINTS)], ImportOptions()
    )
    directories.append(copy := ModelDirectory.open(twin))
    # An equal tokenizer, but a distinct object.
    copy.tokenizer = SentencePieceTokenizer(directories[0].tokenizer.model)
    with playground.Playground(directories) as loaded:
        yield loaded


def run_command(served, command, **fields):
    *_, finished = served.stream_events(command, fields, streaming=False)
    return finished.reply


@pytest.mark.parametrize("alternatives", [0, 2])
@pytest.mark.parametrize("blend", ["mixture", "product"])
@pytest.mark.parametrize(
    ("members", "unweighted"),
    [([[1, "austen"]], "lstm"), ([[1, "austen"]], "strict"), (MIXED_VOCABULARIES, "strict")],
)
def test_zero_weight_member_does_not_change_output(
    served, members, unweighted, blend, alternatives
):
    options = {"seed": 3, "n": 25, "blend": blend}
    expected = served.generate(PROMPT, models=members, **options).text
    for models in ([[0, unweighted], *members], [*members, [0, unweighted]]):
        reply = served.generate(PROMPT, models=models, alternatives=alternatives, **options)
        assert reply.text == expected


def test_zero_weight_member_is_reported_if_vocabulary_matches(served):
    models = [[1, "austen"], [0, "lstm"], [0, "twin"]]
    (token,) = served.generate(PROMPT, models=models, n=1, alternatives=1).tokens
    assert token.members == {"austen": token.logprob, "twin": token.logprob}


def test_equal_tokenizers_share_context_ids(served):
    registry = served.registry
    tokenizer = registry.default_model.tokenizer
    assert registry.get_model("twin").tokenizer is not tokenizer
    # A non-canonical tokenization of "the".
    piece_ids = list(map(tokenizer.get_piece_id, ("▁t", "h", "e")))
    task = served.create_task(
        "generate", {"models": [[1, "austen"], [1, "twin"]], "alternatives": 1}
    )
    context = type(task.context)(tokenizer, "the", ids=piece_ids)
    (finished,) = served.run_task(Generate(registry, task.options, context), streaming=False)
    assert all(token.members["austen"] == token.members["twin"] for token in finished.reply.tokens)

    template, slots = "She had never be${x} so happy", {"x": ["en", "d", "ll", "fore"]}
    assert served.fill(template, slots, models="austen:0.01,twin:1").slots == {"x": "en"}


@pytest.mark.parametrize("rest", [[[1, "lstm"]], [[1, "lstm"], [0.5, "lstm_austen"]]])
def test_opposite_weights_cancel_in_product(served, rest):
    options = {"blend": "product", "seed": 1, "n": 20, "alternatives": 1}
    expected = served.generate(PROMPT, models=rest, **options).text
    for pair in ([[1, "austen"], [-1, "austen"]], [[1, "austen"], [-1, "twin"]]):
        assert served.generate(PROMPT, models=pair + rest, **options).text == expected


def test_byte_ensemble_fills_template(served):
    template = "She was ${how}, and ${title}. ${first} ${second} came"
    for seed in range(3):
        slots = {"title": ["xq", "Mr", "table"]}
        filled = served.fill(template, slots, models=MIXED_VOCABULARIES, seed=seed, n=20)
        assert filled.text == template.replace("${", "{").format(**filled.slots)
        assert filled.slots["title"] == "Mr"
        assert all(text.strip() for text in filled.slots.values())
        assert "," not in filled.slots["how"]
        assert " " not in filled.slots["first"]


def test_byte_ensemble_ranks_infill_by_suffix_logprob(served):
    prefix, suffix = "It was a very", ", and she said"
    # `score` also sums over other tokenizations, which affect only the low-weight model.
    options = {"models": "austen:1,lstm:0.01", "notes": "A letter."}
    candidates = served.infill(prefix, suffix, samples=3, n=3, seed=1, **options).candidates
    assert len({candidate.text for candidate in candidates}) > 1
    for candidate in candidates:
        scored = served.score(prefix + candidate.text + suffix, **options).tokens[-4:]
        assert candidate.score == pytest.approx(
            sum(token.logprob for token in scored) / 4, abs=0.02
        )


def test_byte_ensemble_supports_sessions(served):
    session = run_command(served, "start", prompt="It was a", models=MIXED_VOCABULARIES)["session"]
    stepped = run_command(served, "step", session=session, text=" very", alternatives=3)
    assert stepped.next[0].token == " "
    fork = run_command(served, "fork", session=session)["session"]
    first = run_command(served, "generate", session=session, n=5, seed=1).text
    assert first == served.generate("It was a very", models=MIXED_VOCABULARIES, n=5, seed=1).text
    second = run_command(served, "generate", session=session, n=5, seed=2).text
    assert (
        second
        == served.generate("It was a very" + first, models=MIXED_VOCABULARIES, n=5, seed=2).text
    )
    assert run_command(served, "generate", session=fork, n=5, seed=1).text == first


def test_fit_accepts_more_models_than_ensemble_limit():
    (holmes,), (austen,) = (find_models([name], ImportOptions()) for name in ("holmes", "austen"))
    copies = [ModelDirectory(holmes.path, f"copy{i}", holmes.manifest) for i in range(17)]
    with playground.Playground([*copies, austen]) as served:
        text = "Elizabeth and Mrs. Bennet were at Longbourn with Mr. Darcy and Miss Bingley."
        fitted = served.fit(text)
        assert max(fitted.models)[1] == "austen"
        scored = served.score(text, models=fitted.models)
        assert scored.bits_per_byte == pytest.approx(fitted.bits_per_byte, abs=1e-3)


def test_byte_ensemble_defers_steering_to_character_boundary(served):
    fields = {
        "prompt": "He said, “Go.” She said, “No.” He said,",
        "models": MIXED_VOCABULARIES,
        "temp": 0,
        "n": 3,
    }
    task = served.create_task("generate", fields | {"bias": {" “": 50}})
    job, texts = Job(served.engine, task.run, print), SimpleQueue()

    def steer_job_at_every_step(_):
        for strength in itertools.cycle([0.01, 0.02]):
            try:
                request = next(job.work)
            except StopIteration as finished:
                return finished.value.text
            yield request
            if request:
                job.pending_settings.append(task.prepare_steering({"recall": strength}))

    Job(served.engine, steer_job_at_every_step, texts.put).start()
    assert set(texts.get().reply) - set(string.printable) == {"“"}


def test_infill_timeout_in_prefill_skips_scoring(served, monkeypatch):
    monkeypatch.setattr(
        TokenEnsemble, "score", lambda *_: pytest.fail("score was called after the timeout.")
    )
    candidates = served.infill("it was so " * 20_000, " and", timeout=1e-6).candidates
    assert {(candidate.text, candidate.finish) for candidate in candidates} == {("", "timeout")}
