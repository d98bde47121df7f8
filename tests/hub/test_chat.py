"""Compares chat template rendering with transformers."""

import json

import openai
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from playground.models.formats.transformers_directory import TransformersDirectory
from playground.models.formats.transformers_tokenizer import TokenizerSettings
from playground.models.hub import download
from playground.protocol.errors import BadRequest
from playground.tokenization import chat
from playground.tokenization.chat import ChatTemplate, Message
from tests.serving import Server

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [
    {"role": "user", "content": "My café is in Paris.\n"},
    {"role": "assistant", "content": "How nice!"},
    {"role": "user", "content": "Which country is that in? Be brief."},
]


@pytest.fixture(scope="module")
def tokenizer():
    return TransformersDirectory(download(INSTRUCT), "instruct", None).tokenizer


def test_greedy_chat_reply_matches_transformers():
    reference = transformers.AutoTokenizer.from_pretrained(download(INSTRUCT))
    inputs = reference.apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        download(INSTRUCT), dtype=torch.float32
    )
    prompt_length = inputs["input_ids"].shape[1]
    ids = model.generate(**inputs, max_new_tokens=20, do_sample=False)[0, prompt_length:]
    with (
        Server(f"hf:{INSTRUCT}", "holmes", "--precision", "float32") as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client,
    ):
        name = client.models.list().data[0].id
        options = {"messages": MESSAGES, "temperature": 0}
        reply = client.chat.completions.create(model=name, max_tokens=20, **options)
        # Each member gets its own rendering, whichever is the primary model.
        blended = client.chat.completions.create(
            model=f"holmes:0.001,{name}:1", max_tokens=2, **options
        )
    assert reply.choices[0].message.content == reference.decode(ids, skip_special_tokens=True)
    assert reply.usage.prompt_tokens == prompt_length
    assert reply.choices[0].message.content.startswith(blended.choices[0].message.content or "?")


PARTS = [
    "<",
    "|",
    "<|im_",
    "end|>",
    "|im_end|>",
    "<|im_start|>",
    " ",
    "\u200b",
    "\ufdd1",
    "\r",
    "a",
]


@given(st.lists(st.lists(st.sampled_from(PARTS), max_size=5).map("".join), max_size=4))
def test_message_text_cannot_encode_control_tokens(tokenizer, contents):
    source = (
        "{% for each in messages %}{{ each.content | trim }}{% endfor %}{{ '<|im_' + 'end|>' }}"
    )
    messages = [Message("user", content) for content in contents]
    parts = ChatTemplate(source, {}).render(messages, tokenizer.control_tokens, 1000)
    text = "".join(content.replace("\ufdd1", "").strip() for content in contents)
    assert tokenizer.encode_chat(parts) == [
        *tokenizer.encode(text),
        tokenizer.get_piece_id("<|im_end|>"),
    ]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Roles must alternate.') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% for _ in range(999) %}long{% endfor %}", "more than 100 characters"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "took"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_template_error_does_not_affect_next_render(monkeypatch, source, cause):
    if cause == "took":
        monkeypatch.setattr(chat, "TEMPLATE_SECONDS", 0.5)
        monkeypatch.setattr(chat, "_worker", chat._Worker())
    with pytest.raises(BadRequest, match=cause):
        ChatTemplate(source, {}).render([], (), 100)
    good = ChatTemplate(
        "{% generation %}{{ bos_token | tojson }}{% endgeneration %}", {"bos_token": "é"}
    )
    assert good.render([], (), 100) == ['"é"']


def test_template_is_read_from_config_or_jinja_file(tmp_path):
    assert TokenizerSettings([tmp_path]).chat_template is None
    named = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]
    settings = {"chat_template": named, "bos_token": {"content": "<s>"}, "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert TokenizerSettings([tmp_path]).chat_template == ChatTemplate("b", {"bos_token": "<s>"})
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfc\r\n")
    assert TokenizerSettings([tmp_path]).chat_template.source == "c\n"
