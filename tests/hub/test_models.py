"""Compares pretrained models from the Hub with transformers."""

import json
import math
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import pytest
import requests
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import playground
from playground.models.formats.source import ImportOptions
from playground.models.hub import download
from playground.models.sources import find_models
from playground.models.versions import scan_versions
from playground.protocol.errors import BadModel, BadRequest, UnknownModel
from playground.tokenization.detokenizer import decode_tokens
from playground.tokenization.normalization import normalize
from tests.hub import tiny
from tests.references import LONG_TEXT
from tests.server.websocket_client import connect_websocket
from tests.serving import Server

GPT, SMOL, T5 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", "google/flan-t5-small"
GREEDY = {"temp": 0, "repetition_penalty": 0}
STORY = "In 1887 a letter was written by Mary Morstan, who paid 3.5 pounds to send it to London."


@pytest.mark.parametrize("name", [GPT, SMOL, T5])
def test_greedy_float32_text_matches_transformers(load, name):
    prompt = "Translate to German: The café was big, and it was old."
    tokenizer = transformers.AutoTokenizer.from_pretrained(download(name))
    model_class = (
        transformers.AutoModelForSeq2SeqLM if name == T5 else transformers.AutoModelForCausalLM
    )
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = model_class.from_pretrained(download(name), dtype=torch.float32).generate(
        **inputs, max_new_tokens=24
    )
    expected = tokenizer.decode(ids[0], skip_special_tokens=True).removeprefix(prompt)
    assert load(f"hf:{name}", precision="float32").generate(prompt, n=24, **GREEDY).text == expected


@pytest.mark.parametrize(("name", "length"), [(GPT, 1024), (SMOL, 1040)])
def test_long_float32_logits_match_transformers(load, pool, name, length):
    # `text` has no run of spaces before a digit, where transformers 5 differs from tokenizer.json.
    text = "In 1887, café  №42\n\n\tor 1234567 🙂 " + " ".join(topics["types"][:7000].split())
    ids = transformers.AutoTokenizer.from_pretrained(download(name))(text).input_ids[:length]
    model = load(f"hf:{name}", precision="float32").registry.default_model
    assert model.tokenizer.encode(text)[:length] == ids
    reference = transformers.AutoModelForCausalLM.from_pretrained(download(name), dtype="float32")
    assert (
        tiny.measure_max_error(tiny.compute_logits(pool, model.network, ids), reference, ids)
        < 0.001
    )


@pytest.mark.parametrize("name", [GPT, SMOL])
def test_int8_perplexity_is_within_tolerance(load, name):
    text = topics["types"][:6000]  # Python's manual: long enough for random errors to average out.
    exact, quantized = (
        load(f"hf:{name}", precision="float32").score(text),
        load(f"hf:{name}").score(text),
    )
    assert 0 < abs(quantized.perplexity / exact.perplexity - 1) < 0.005


def test_batched_streams_match_sequential_results(load):
    served = load(f"hf:{GPT}", precision="float32")

    def generate_predictions(size):
        return served.generate(
            LONG_TEXT[:size], n=10, samples=2, seed=1, alternatives=2
        ).predictions

    sizes = [0, 20, 300, 310, 600]
    expected = list(map(generate_predictions, sizes))
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(generate_predictions, sizes)) == expected
    assert served.engine.prefix_cache.size


@pytest.mark.parametrize("words", [3, 40])
def test_every_command_reports_truncation(load, words):
    options = playground.ImportOptions(max_length=32)
    served, text = load(f"hf:{GPT}", precision="float32", import_options=options), " so" * words
    with served.session(text) as session:
        replies = [
            session.step(),
            served.fit(text),
            served.infill(text, " on", n=1, samples=1, temp=0),
            served.fill(text + "${x}", n=1, temp=0),
            served.fill(text + "${x}", {"x": [" on", " far"]}),
        ]
    assert [reply.truncated for reply in replies] == [words > 32] * len(replies)


def test_initial_choice_is_scored_after_bos(load):
    options = playground.ImportOptions(max_length=32)
    served = load(f"hf:{GPT}", precision="float32", import_options=options)
    with served.session("") as session:
        texts = served.registry.default_model.tokenizer.spellings.texts
        first, second = [item for item in session.step().next if texts[item.token_id].isalpha()][:2]
    probabilities = served.fill("${x}", {"x": [first.token, second.token]}).probabilities["x"]
    odds = probabilities[first.token] / probabilities[second.token]
    assert math.log(odds) == pytest.approx(first.logprob - second.logprob, abs=1e-3)


def test_window_truncates_from_left(load):
    options = playground.ImportOptions(max_length=32)
    served = load(f"hf:{GPT}", precision="float32", import_options=options)
    assert not served.generate("It was", n=31, **GREEDY).truncated
    words = {"allow": "^Ġ[a-z]+$", "alternatives": 1, **GREEDY}  # Whole words re-encode exactly.
    long = served.generate(STORY, n=40, **words)
    assert long.truncated
    # Generation, prompting and scoring truncate to the same window.
    first = served.generate(STORY, n=25, **words).text
    assert first + served.generate(STORY + first, n=15, **words).text == long.text
    scored = [token.logprob for token in served.score(STORY + long.text).tokens[-40:]]
    assert scored == pytest.approx([token.logprob for token in long.tokens], abs=1e-3)


@given(st.text() | st.just("a <|endoftext|> b"))
def test_tokenizer_round_trips_any_text(load, text):
    tokenizer = load(f"hf:{GPT}").registry.default_model.tokenizer
    ids, spans = tokenizer.encode_with_offsets("a" + text)
    assert "".join(decode_tokens(tokenizer, ids)) == normalize("a" + text)
    assert "".join(("a" + text)[start:end] for start, end in spans) == "a" + text
    assert tokenizer.end_ids.isdisjoint(ids)


def test_seq2seq_rejects_score_and_fill(load):
    served = load(f"hf:{T5}", precision="float32")
    for call in (lambda: served.score("a b"), lambda: served.fill("a ${b}")):
        with pytest.raises(BadRequest, match="sequence-to-sequence"):
            call()


def test_pickled_weights_and_remote_code_are_rejected(tmp_path):
    shutil.copy(download(GPT) / "config.json", tmp_path)
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(BadModel, match="no safetensors"):
        playground.load(tmp_path)
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(BadModel, match="custom code"):
        playground.load(tmp_path)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(UnknownModel, match="Cannot fetch"):
        playground.load("hf:not a name")


def test_hub_and_native_models_serve_answers_and_steering():
    with Server(f"hf:{T5}", f"hf:{GPT}", "shakespeare") as server, connect_websocket(server) as ws:
        questions = ["Who wrote the letter?", "Where was it sent?", "How many pounds were paid?"]
        request_body = {
            "request_id": "r",
            "input": [{"question": q, "context": STORY} for q in questions],
        }
        reply = requests.post(f"{server.url}/qa", json=request_body).json()
        assert (reply["request_id"], reply["model_name"]) == ("r", "flan-t5-small")
        assert [item["answer"] for item in reply["output"]] == ["Mary Morstan", "London", "3.5"]

        ws.send("select-models", models=[[1, "distilgpt2"], [1, "shakespeare"]])
        ws.send("generate", prompt="My lord,", n=6, rate=0.01, alternatives=2, seed=1)
        assert set(ws.receive()["members"]) == {"distilgpt2", "shakespeare"}
        ws.send("steer", models=[[1, "shakespeare"]], rate=None)
        assert [list(message["members"]) for message in ws.receive_until()[:-1]] == [
            ["shakespeare"]
        ] * 5


@pytest.mark.parametrize("name", [GPT, SMOL, T5])
def test_special_token_name_encodes_as_text(load, name):
    tokenizer = load(f"hf:{name}").registry.default_model.tokenizer
    typed = tokenizer.encode("a </s> b<pad><extra_id_0><|endoftext|>")
    special = {"</s>", "<pad>", "<extra_id_0>", "<|endoftext|>"}
    assert not special & {tokenizer.pieces[token_id] for token_id in typed}
    assert tokenizer.encode("a\xa0cafe\u0301\r\n") == tokenizer.encode("a café\n")


def test_openai_completion_reports_truncation():
    with Server(f"hf:{GPT}") as server:
        replies = [
            requests.post(f"{server.url}/v1/completions", json={"prompt": [13] * size}).json()
            for size in (5, 1030)
        ]
    assert [reply.get("truncated") for reply in replies] == [None, True]


@pytest.mark.parametrize("prompt", ["She smiled 😀", "Ελληνικά"])
def test_healing_emits_complete_characters(load, prompt):
    reply = load(f"hf:{GPT}").generate(prompt, heal=True, n=3, samples=8, seed=0)
    assert any(reply.predictions)
    assert "\ufffd" not in "".join(reply.predictions)


def test_healing_after_blank_line_adds_no_whitespace(load):
    prompt = "She went out.\n\nThe street was wet.\n\n"
    text = load(f"hf:{GPT}").generate(prompt, heal=True, n=3, temp=0).text
    assert not text[0].isspace()


def test_transformers_directory_in_user_models_is_discovered(llama, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PLAYGROUND_MODELS", str(tmp_path))
    shutil.copytree(llama, tmp_path / "copied")
    shutil.copytree(llama, tmp_path / "partial", ignore=shutil.ignore_patterns("*.safetensors"))
    models = {item.name: item for item in find_models([], ImportOptions())}
    assert (models["copied"].architecture, "partial" in models) == ("llama", False)
    assert "Skipping partial" in caplog.text
    assert "copied" in scan_versions()


def test_larger_voice_uses_prompt_nouns_and_speaker_names(load):
    prompt = (
        "The projector had jammed again, so Rosamund sent Thaddeus up the ladder with a torch. "
        'The audience was starting to leave.\n\n"Can you fix the projector or not?" she said.'
    )
    options = {"n": 60, "samples": 16, "seed": 0, "recall": 1}
    texts = load("shakespeare-135m").generate(prompt, **options).predictions
    assert sum(bool(re.search("projector|ladder|torch|audience", text)) for text in texts) >= 8
    assert sum(bool(re.search(r"\n[A-Z].{20,}\n[A-Z]", text)) for text in texts) >= 8  # In verse.
    speakers = re.findall(r"(?<=\n\n)\w+(?=\n)", "".join(texts))
    assert sum(name in prompt for name in speakers) > 0.8 * len(speakers)
