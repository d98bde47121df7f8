"""Compares the outputs of LoRA adapters in peft's format with peft's outputs."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

import playground
from playground.protocol.errors import BadModel, UnknownModel
from playground.runtime import paths
from tests.hub import tiny
from tests.serving import Server

VARIANTS = {
    "every layer": ("llama", {"lora_alpha": 3}),
    "peft's default layers": ("qwen3", {"target_modules": None, "r": 5}),
    "some layers": ("mistral", {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": 1}),
    "rsLoRA": ("qwen2", {"use_rslora": True, "r": 33, "lora_alpha": 2}),
    "patterns": ("llama", {"rank_pattern": {"v_proj": 1}, "alpha_pattern": {r"1\.mlp\..*": 2}}),
    "gpt2": ("gpt2", {}),
    "an architecture that runs through torch": ("starcoder2", {}),
}


@pytest.fixture(scope="module")
def voices(llama, tmp_path_factory):
    """A directory of two adapters for the tiny Llama, one of them with a voice card."""
    directory = tmp_path_factory.mktemp("voices")
    tiny.save_adapter(directory / "one", llama, seed=1)
    tiny.save_adapter(directory / "two", llama, seed=2, r=2).half().save_pretrained(
        directory / "two"
    )
    card = {"format": 1, "description": "Déjà", "prompts": ["P"], "credit": "C", "banned": ["a"]}
    (directory / "two/voice.json").write_text(json.dumps(card), encoding="utf-8-sig")
    return directory


def copy_with_options(source, target, **options):
    shutil.copytree(source, target)
    path = target / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))
    return target


@pytest.mark.parametrize("variant", VARIANTS)
def test_adapter_matches_peft_without_modifying_base(pool, tmp_path, variant):
    (model_type, options), ids = VARIANTS[variant], tiny.make_random_ids(100)
    plain = tiny.save_model(tmp_path / "base", tiny.make_config(model_type))
    adapted = tiny.save_adapter(tmp_path / "adapter", tmp_path / "base", **options)
    for device in ("cpu", "cpu:0"):  # "cpu:0" selects the torch back end.
        adapter, base = tiny.load_networks(tmp_path / "adapter", tmp_path / "base", device=device)
        assert adapter.base is base
        logits = tiny.compute_logits(pool, adapter, ids, chunk=30)
        assert (
            tiny.measure_max_error(logits, adapted, ids)
            < 0.001
            < 0.1
            < tiny.measure_max_error(logits, plain, ids)
        )
        assert tiny.measure_max_error(tiny.compute_logits(pool, base, ids), plain, ids) < 0.001


def test_concurrent_adapter_requests_match_sequential_results(load, llama, voices):
    served = load(voices, llama)

    def generate_predictions(models):
        reply = served.generate("It was", models=models, n=70, samples=2, seed=1, alternatives=2)
        return reply.predictions

    blends = ["one", "two", "llama", "one,two", [(2, "one"), (1, "two"), (1, "llama")]]
    expected = list(map(generate_predictions, blends))
    assert len({predictions[0] for predictions in expected}) == len(blends)
    with ThreadPoolExecutor(len(blends)) as threads:
        assert list(threads.map(generate_predictions, blends)) == expected


def test_voice_card_sets_adapter_metadata(load, llama, voices):
    served = load(voices, llama)
    one, two, _ = served.models()
    assert (one.description, one.vocabulary) == ("A LoRA on llama.", two.vocabulary)
    assert (two.description, two.prompts, two.credit) == ("Déjà", ("P",), "C")
    options = {"n": 100, "seed": 1, "allow": "^[abĠ]$", "temp": 3}
    assert "a" in served.generate("b", models="one", **options).text.split()[:-1]
    assert "a" not in served.generate("b", models="two", **options).text.split()[:-1]


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("use_dora", True),
        ("bias", "all"),
        ("lora_bias", True),
        ("modules_to_save", ["lm_head"]),
        ("init_lora_weights", "pissa"),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("alora_invocation_tokens", [1]),
        ("peft_type", "IA3"),
        ("revision", "v2"),
        ("an_option_of_tomorrow", 1),
    ],
)
def test_unsupported_peft_option_is_rejected(voices, tmp_path, option, value):
    with pytest.raises(BadModel, match=f"option {option} "):
        playground.load(copy_with_options(voices / "one", tmp_path / "edited", **{option: value}))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_incompatible_adapter_is_rejected(llama, voices, tmp_path):
    tiny.save_model(tmp_path / "wide", tiny.make_config("llama", intermediate_size=64))
    tiny.save_adapter(tmp_path / "embedding", llama, target_modules=["embed_tokens"])
    tiny.save_adapter(tmp_path / "head", llama, target_modules=["q_proj", "lm_head"])
    moved = copy_with_options(voices / "one", tmp_path / "moved", base_model_name_or_path="../wide")
    pickled = copy_with_options(voices / "one", tmp_path / "pickled")
    (pickled / "adapter_model.safetensors").rename(pickled / "adapter_model.bin")
    for path, cause in {
        moved: "not of the size",
        pickled: "no adapter_model.safetensors",
        tmp_path / "embedding": "adapts embed_tokens, .* merge_and_unload",
        tmp_path / "head": "adapts lm_head, .* merge_and_unload.* without lm_head",
        copy_with_options(voices / "one", tmp_path / "rank", r=4): "of rank 4",
        copy_with_options(
            voices / "one", tmp_path / "none", base_model_name_or_path=None
        ): "base_model",
    }.items():
        with pytest.raises(BadModel, match=cause):
            playground.load(path)


def test_installed_adapter_requires_local_base(llama, voices, tmp_path, monkeypatch, caplog):
    bundled, base = tmp_path / "bundled", tmp_path / "not a repository"
    shutil.copytree(paths.BUNDLED_MODELS / "general-xl", bundled / "plain")
    copy_with_options(voices / "one", bundled / "larger", base_model_name_or_path=str(base))
    monkeypatch.setattr(paths, "BUNDLED_MODELS", bundled)
    monkeypatch.delenv("PLAYGROUND_ADAPTERS")

    def list_model_names():
        return [directory.name for directory in tiny.find_models([], tiny.ImportOptions())]

    assert (list_model_names(), caplog.text) == (["plain"], "")
    with pytest.raises(UnknownModel, match=r"larger needs its base model\. Cannot fetch"):
        playground.load("larger")
    shutil.copytree(llama, base)
    assert list_model_names() == ["plain", "larger"]
    monkeypatch.setenv("PLAYGROUND_ADAPTERS", "off")
    assert list_model_names() == ["plain"]


def test_server_loads_new_adapter(voices, tmp_path, monkeypatch):
    monkeypatch.setenv("PLAYGROUND_MODELS", str(tmp_path))
    with Server() as server:
        shutil.copytree(voices / "one", tmp_path / ".mine")
        (tmp_path / ".mine").rename(tmp_path / "mine")
        request_body = {"prompt": "It was", "n": 8, "seed": 1}
        for _ in range(2):  # Retry, since directory scans are rate-limited.
            requests.get(f"{server.url}/models")
            time.sleep(0.1)
        reply = requests.post(f"{server.url}/predict/mine", json=request_body).json()
    with playground.load(voices / "one") as loaded:
        assert reply["text"] == loaded.generate(**request_body).text
