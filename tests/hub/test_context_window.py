"""Truncation of prompts and chats that exceed the context window."""

import pytest
import tokenizers
import transformers

import playground
from playground.engine.window import WindowPolicy
from playground.protocol.errors import BadRequest
from playground.protocol.options import Blending, GenerateOptions
from playground.tasks.chat_context import build_chat_context
from playground.tasks.ensembles import create_ensemble
from playground.tasks.generate import Generate
from playground.tokenization.chat import Message, RenderOptions
from tests.hub import tiny

WINDOW = 200
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role[0] }}]{{ message.content }};"
    "{% endfor %}{% if add_generation_prompt %}[a]{% endif %}"
)
SYSTEM = Message("system", "You are Marigold")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A tiny Llama with one token per byte, a BOS token and a chat template."""
    path = tmp_path_factory.mktemp("window") / "llama"
    tiny.save_model(path, tiny.make_config("llama", vocab_size=258))
    tokenizer = transformers.AutoTokenizer.from_pretrained(path, bos_token="<s>")
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(path)
    options = playground.ImportOptions(max_length=WINDOW)
    with playground.load(path, "holmes", import_options=options) as loaded:
        yield loaded


@pytest.fixture
def prefilled(served, monkeypatch):
    """The text of each prefill of the Llama, in order."""
    texts, truncate, pieces = (
        [],
        WindowPolicy.truncate,
        served.registry.default_model.tokenizer.pieces,
    )

    def record_truncation(policy, tokens, window, is_seq2seq):
        tokens = truncate(policy, tokens, window, is_seq2seq)
        if window:
            texts.append("".join(pieces[token_id] for token_id in tokens).replace("Ġ", " "))
        return tokens

    monkeypatch.setattr(WindowPolicy, "truncate", record_truncation)
    return texts


def make_conversation(turn_count):
    messages = [SYSTEM]
    for index in range(turn_count):
        messages += [Message("user", f"question {index}"), Message("assistant", f"answer {index}")]
    return [*messages, Message("user", "Who?")]


def run_chat(served, messages, n, models="llama"):
    options = GenerateOptions(models=[(1, name) for name in models.split()], n=n, regex="y{999}")
    ensemble = create_ensemble(served.registry, Blending(models=options.models))
    context = build_chat_context(
        ensemble, messages, RenderOptions(), options, served.registry.limits, lambda step: step()
    )
    list(served.run_task(Generate(served.registry, options, context), streaming=False))


@pytest.mark.parametrize("options", [{}, {"prompt_window": 16}, {"models": "holmes,llama"}])
def test_truncation_keeps_bos_token(served, prefilled, options):
    served.generate("a" * 500 + " z", n=WINDOW, regex="b{999}", seed=1, **options)
    assert len(prefilled) > 1
    assert all(text.startswith(("<s>a", "<s>b")) for text in prefilled)


def test_chat_that_fits_is_not_truncated(served, prefilled):
    run_chat(served, make_conversation(1), n=5)
    assert prefilled == ["<s>[s]You are Marigold;[u]question 0;[a]answer 0;[u]Who?;[a]"]


@pytest.mark.parametrize("models", ["llama", "holmes llama"])
@pytest.mark.parametrize("turn_count", [6, 7, 300])
def test_long_chat_drops_whole_turns_and_reserves_reply(served, prefilled, turn_count, models):
    run_chat(served, make_conversation(turn_count), n=20, models=models)
    (text,) = prefilled
    assert text.startswith("<s>[s]You are Marigold;[u]question ")
    assert text.endswith(f"[a]answer {turn_count - 1};[u]Who?;[a]")
    assert WINDOW // 3 < len(text) - len("s>") <= WINDOW - 20


def test_reply_exceeding_window_keeps_system_message_and_question(served, prefilled):
    run_chat(served, make_conversation(30), n=2 * WINDOW)
    assert len(prefilled) > 3
    for text in prefilled:
        assert text.startswith("<s>[s]You are Marigold;[u]")
        assert "[u]Who?;[a]" in text


def test_growing_chat_reuses_its_prefix(served, prefilled):
    for turn_count in range(30, 42):
        run_chat(served, make_conversation(turn_count), n=1)
    assert len({text[:40] for text in prefilled}) <= 5


def test_oversized_last_message_is_left_truncated(served, prefilled):
    run_chat(served, [*make_conversation(2)[:-1], Message("user", "a" + "b" * 500 + "?")], n=1)
    assert prefilled[0].startswith("<s>[s]You are Marigold;[u]bbb")
    assert prefilled[0].endswith("b?;[a]")


def test_oversized_system_message_is_rejected(served):
    with pytest.raises(BadRequest, match=r"system message takes \d+ tokens.* window of 200"):
        run_chat(served, [Message("system", "s" * 300), Message("user", "Who?")], n=1)
