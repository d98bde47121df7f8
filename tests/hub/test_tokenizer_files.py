"""Tokenizer files of models and adapters, compared with transformers' own token ids."""

import json
import shutil
import string

import pytest
import tokenizers
import transformers
from tokenizers import decoders, normalizers

import playground
from playground.models.formats.source import ImportOptions
from playground.models.sources import find_models
from playground.protocol.errors import BadModel
from playground.protocol.options import Blending, GenerateOptions, InfillOptions
from playground.tasks.chat_context import build_chat_context
from playground.tasks.ensembles import create_ensemble
from playground.tasks.generate import Generate
from playground.tasks.infill import Infill
from playground.tokenization.chat import Message, RenderOptions
from tests.hub import tiny

MESSAGES = [
    {"role": "user", "content": "a cat"},
    {"role": "assistant", "content": "a bat"},
    {"role": "user", "content": "a hat"},
]
INSTRUCT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{% if message.role == 'user' %}"
    "[INST] {{ message.content }} [/INST]{% else %} {{ message.content + eos_token }}"
    "{% endif %}{% endfor %}"
)
THINKING_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}<think>"
FIM_TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


def read_tokenizer(path):
    return find_models([str(path)], ImportOptions())[0].tokenizer


def encode_chat(tokenizer, messages=MESSAGES):
    messages = [Message(**message) for message in messages]
    parts = tokenizer.chat_template.render(messages, tokenizer.control_tokens, 1000)
    return tokenizer.encode_chat(parts)


def encode_chat_with_transformers(path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    return tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]


def save_model_with_tokens(path, tokens, template=None):
    """Save a Llama whose tokenizer has `tokens` added, and not marked special."""
    tiny.save_model(path, tiny.make_config("llama", vocab_size=300))
    tokenizer = transformers.AutoTokenizer.from_pretrained(path, chat_template=template)
    tokenizer.add_tokens(tokens)
    tokenizer.save_pretrained(path)
    return path


def save_sentencepiece_model(path, **settings):
    """Save a Llama whose tokenizer.json prepends a space to every segment, as Llama 2's does."""
    special = ["<unk>", "<s>", "</s>"]
    pieces = [*special, "▁", *string.ascii_letters, *"[/]", "▁a", "▁["]
    vocabulary = {piece: token_id for token_id, piece in enumerate(pieces)}
    tiny.save_model(path, tiny.make_config("llama", bos_token_id=1, eos_token_id=2))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a"), ("▁", "[")]))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    backend.add_special_tokens(special)
    backend.save(str(path / "tokenizer.json"))
    settings |= {"tokenizer_class": "LlamaTokenizerFast", "chat_template": INSTRUCT_TEMPLATE}
    settings |= {"bos_token": "<s>", "eos_token": "</s>"}
    (path / "tokenizer_config.json").write_text(json.dumps(settings))
    return path


@pytest.mark.parametrize(
    "settings", [{}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False}]
)
def test_sentencepiece_chat_ids_match_transformers(tmp_path, settings):
    tokenizer = read_tokenizer(save_sentencepiece_model(tmp_path, **settings))
    ids = encode_chat(tokenizer)
    assert ids == encode_chat_with_transformers(tmp_path)
    assert tokenizer.pieces[ids[ids.index(2) + 1]] == ("▁[" if settings.get("legacy") else "[")


def test_sentencepiece_reply_has_no_leading_space(tmp_path):
    with playground.load(save_sentencepiece_model(tmp_path, legacy=False)) as served:
        ensemble = create_ensemble(served.registry, Blending())
        messages, options = [Message("user", "a")], GenerateOptions(n=2, allow="^▁a$")
        context = build_chat_context(
            ensemble,
            messages,
            RenderOptions(),
            options,
            served.registry.limits,
            lambda step: step(),
        )
        task = Generate(served.registry, options, context)
        *_, finished = served.run_task(task, streaming=False)
    assert finished.reply.text == "a a"


def test_unmarked_control_token_in_message_is_text(tmp_path):
    path = save_model_with_tokens(tmp_path, ["<think>", "</think>", "cat"], THINKING_TEMPLATE)
    tokenizer = read_tokenizer(path)
    assert encode_chat(tokenizer) == encode_chat_with_transformers(path)
    ids = encode_chat(tokenizer, [{"role": "user", "content": "<think>a</think>"}])
    assert [tokenizer.pieces[token_id] for token_id in ids] == [*"<think>a</think>", "<think>"]

    # In a plain prompt, a generated "<think>" re-encodes to its single token id.
    ids, spans = tokenizer.encode_with_offsets("a<think>b")
    assert ids == tokenizer.encode("a<think>b")
    assert [tokenizer.spellings.texts[token_id] for token_id in ids] == ["a", "<think>", "b"]
    assert spans == [(0, 1), (1, 8), (8, 9)]


@pytest.fixture(scope="module")
def saved_adapter(llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("adapter")
    tiny.save_adapter(path, llama)
    return path


@pytest.fixture
def adapter(saved_adapter, tmp_path):
    return shutil.copytree(saved_adapter, tmp_path / "adapter")


def test_adapter_template_overrides_base(llama, adapter):
    assert read_tokenizer(adapter) is read_tokenizer(llama)
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content + eos_token }}")
    tokenizer = read_tokenizer(adapter)
    assert [tokenizer.pieces[token_id] for token_id in encode_chat(tokenizer)] == [
        *"aĠcat",
        "<|end|>",
    ]
    assert read_tokenizer(llama).chat_template is None


def test_adapter_tokenizer_overrides_base(llama, adapter):
    """The adapter renames a special token, and adds a padding token with no base embedding."""
    reference = transformers.AutoTokenizer.from_pretrained(llama, pad_token="[PAD]")
    reference.chat_template = (
        "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"
    )
    reference.save_pretrained(adapter)
    for file in (
        adapter / name
        for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
    ):
        file.write_text(file.read_text("utf-8").replace("<|end|>", "<|eot|>"), "utf-8")
    tokenizer = read_tokenizer(adapter)
    assert encode_chat(tokenizer) == encode_chat_with_transformers(adapter)
    assert [tokenizer.pieces[token_id] for token_id in tokenizer.end_ids] == ["<|eot|>"]
    with playground.load(adapter) as served:
        assert served.generate("a", n=2, seed=1, allow="^b$").text == "bb"


def test_adapter_token_without_embedding_is_rejected(llama, adapter):
    transformers.AutoTokenizer.from_pretrained(llama, eos_token="<|new|>").save_pretrained(adapter)
    with pytest.raises(BadModel, match=r"adapter: .* no embedding for '<\|new\|>'"):
        read_tokenizer(adapter)


@pytest.mark.parametrize(
    ("name", "mode", "uses_fim"),
    [("Qwen2.5-0.5B", None, False), ("Qwen2.5-0.5B", "psm", True), ("Qwen2.5-Coder", None, True)],
)
def test_general_model_uses_fim_tokens_only_on_request(tmp_path, name, mode, uses_fim):
    with playground.load(save_model_with_tokens(tmp_path / name, FIM_TOKENS)) as served:
        task = Infill(served.registry, InfillOptions(prefix="a", suffix="b", mode=mode))
    assert task.prompt_tokens == (5 if uses_fim else 1)
