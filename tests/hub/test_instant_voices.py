"""Instant voices on models in transformers' format."""

import pytest

import playground
from playground.models.formats.source import ImportOptions
from playground.models.sources import find_base, get_reference
from playground.protocol.errors import BadModel
from tests.hub import tiny
from tests.hub.test_models import GPT, T5
from tests.server.http.test_voices import TEXT


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAYGROUND_MODELS", str(tmp_path / "models"))


def test_voice_on_adapter_reloads_by_name(llama, tmp_path):
    tiny.save_adapter(tmp_path / "lora", llama)
    with playground.load(tmp_path / "lora") as loaded:
        assert loaded.make_voice("mine", TEXT, base="lora").base == "lora"
        scored = loaded.score(TEXT[:99], models="mine")
        assert scored.bits_per_byte < loaded.score(TEXT[:99]).bits_per_byte
    with playground.load("mine") as loaded:
        assert loaded.score(TEXT[:99]) == scored


def test_hub_model_reference_is_repository_name():
    assert get_reference(find_base(f"hf:{GPT}", ImportOptions())) == f"hf:{GPT}"


def test_seq2seq_base_is_rejected():
    with pytest.raises(BadModel, match="sequence-to-sequence"):
        find_base(f"hf:{T5}", ImportOptions())
