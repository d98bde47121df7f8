"""Architectures on the torch back end match transformers, or are rejected by name."""

import json

import pytest
import torch
import transformers

import playground
from playground.protocol.errors import BadModel
from tests.hub import tiny

SMALL = {"vocab_size": tiny.PIECES, "hidden_size": 32, "num_hidden_layers": 2}
HEADS = SMALL | {"num_attention_heads": 4}
GROUPS = HEADS | {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 48}
SUPPORTED_CONFIGS = {
    "mamba": SMALL,
    "rwkv": SMALL,
    "mpt": HEADS | {"max_seq_len": 150},
    "gemma2": GROUPS | {"sliding_window": 60},
    "gpt_neo": HEADS | {"attention_types": [[["global", "local"], 1]], "window_size": 60},
}


def save_tiny_model(path, model_type, options, **save_options):
    return tiny.save_model(
        path, transformers.AutoConfig.for_model(model_type, **options), **save_options
    )


@pytest.mark.parametrize("model_type", SUPPORTED_CONFIGS)
def test_chunked_and_forked_logits_match_transformers(pool, tmp_path, model_type):
    model, ids = (
        save_tiny_model(tmp_path, model_type, SUPPORTED_CONFIGS[model_type]),
        tiny.make_random_ids(140),
    )
    (network,) = tiny.load_networks(tmp_path)
    state = network.create_cache()
    first = tiny.compute_logits(pool, network, ids[:70], 37, state)
    tiny.compute_logits(pool, network, ids[:5], state=state.fork())
    logits = tiny.np.vstack([first, tiny.compute_logits(pool, network, ids[70:], 37, state)])
    assert tiny.measure_max_error(logits, model, ids) < 0.001


def test_mpt_window_comes_from_config(tmp_path):
    save_tiny_model(tmp_path, "mpt", SUPPORTED_CONFIGS["mpt"])
    with playground.load(tmp_path) as served:
        assert not served.generate("a" * 140, n=5).truncated
        assert served.generate("a" * 160, n=5).truncated


@pytest.mark.parametrize("model_type", ["bert", "openai-gpt"])
def test_architecture_without_cache_is_rejected(tmp_path, model_type):
    save_tiny_model(tmp_path, model_type, HEADS)
    with pytest.raises(BadModel, match=f"architecture {model_type} "):
        playground.load(tmp_path)


def test_every_eos_id_stops_generation(tmp_path):
    tiny.save_model(tmp_path, tiny.make_config("llama"))
    greedy = {"n": 8, "temp": 0, "repetition_penalty": 0, "alternatives": 1, "allow": "^[a-z]$"}
    with playground.load(tmp_path) as served:
        ids = [token.token_id for token in served.generate("It was\n", **greedy).tokens]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, ids[4]]}))
    with playground.load(tmp_path) as served:
        assert served.generate("It was\n", **greedy).generated <= ids.index(ids[4]) + 1 < 8


def test_bart_decoder_starts_with_forced_bos(pool, tmp_path):
    sizes = {"vocab_size": tiny.PIECES, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    sizes |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    model = save_tiny_model(tmp_path, "bart", sizes, model_class=transformers.AutoModelForSeq2SeqLM)
    stated = {"decoder_start_token_id": 2, "forced_bos_token_id": 0}
    (tmp_path / "generation_config.json").write_text(json.dumps(stated))
    (network,), ids = tiny.load_networks(tmp_path), tiny.make_random_ids(10)
    expected = model(torch.tensor(ids).long()[None], decoder_input_ids=torch.tensor([[2, 0]]))
    logits = tiny.compute_logits(pool, network, ids)[-1, : tiny.PIECES]
    assert logits == pytest.approx(expected.logits[0, -1].numpy(), abs=1e-4)


def test_ban_retry_of_seq2seq_model_continues_the_same_answer(tmp_path):
    sizes = {"vocab_size": tiny.PIECES, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    sizes |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    model = save_tiny_model(tmp_path, "bart", sizes, model_class=transformers.AutoModelForSeq2SeqLM)
    (tmp_path / "generation_config.json").write_text(json.dumps({"decoder_start_token_id": 2}))
    options = {"prompt": "It was", "n": 16, "allow": "^[ab,]$", "temp": 5, "alternatives": 1}
    with playground.load(tmp_path) as served:
        plain = served.generate(seed=1, **options)
        reply = served.generate(seed=1, ban=[w for w in plain.text.split(",") if w][1], **options)
        prompt_ids = [*served.tokenize("It was").ids, model.config.eos_token_id]
    assert reply.text != plain.text
    ids = [token.token_id for token in reply.tokens]
    logits = model(torch.tensor([prompt_ids]), decoder_input_ids=torch.tensor([[2, *ids]])).logits
    expected = logits[0].log_softmax(-1)[range(len(ids)), ids].tolist()
    assert [token.logprob for token in reply.tokens] == pytest.approx(expected, abs=1e-3)
