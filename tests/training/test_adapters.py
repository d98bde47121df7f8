"""`playground train` on a transformers model."""

import json
import signal
import statistics

import pytest
import safetensors.numpy
import tokenizers
import torch
from click.testing import CliRunner

import playground
from playground.cli import train
from playground.models.formats.transformers_directory import TransformersDirectory
from playground.protocol.errors import BadModel, BadRequest
from playground.training import evaluation
from playground.training.adapter_batches import Branch, iterate_example_rows, pack_row
from playground.training.examples import Example
from playground.training.settings import Hyperparameters
from playground.training.trainable_adapter import AdapterSpec

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

CONFIGS = {
    "llama": lambda vocab_size: transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.2,
    ),
    "gpt2": lambda vocab_size: transformers.GPT2Config(
        vocab_size=vocab_size, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    ),
}


@pytest.fixture(scope="module")
def bases(story, tmp_path_factory):
    torch.manual_seed(0)
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([story], 400, special_tokens=["<end>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()), eos_token="<end>"
    )
    directories = {family: tmp_path_factory.mktemp(family) for family in CONFIGS}
    for family, directory in directories.items():
        config = CONFIGS[family](len(tokenizer))
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
        tokenizer.save_pretrained(directory)
    return directories


@pytest.fixture
def command(bases, story, tmp_path, monkeypatch):
    (tmp_path / "story.txt").write_text(story)
    # Sampling dominates a tiny run's time.
    monkeypatch.setattr(evaluation, "generate_sample", lambda *_: "")

    def invoke_command(*flags):
        arguments = [tmp_path / "story.txt", "--from", bases["llama"], "--out", tmp_path / "voice"]
        arguments += ["--minutes", 60, "--passes", 0.2, *flags]
        return CliRunner().invoke(
            train.train_model, list(map(str, arguments)), catch_exceptions=False
        )

    return invoke_command


@pytest.mark.parametrize("family", CONFIGS)
@torch.no_grad()
def test_packed_branch_logits_match_unpacked(bases, family):
    hyperparameters = Hyperparameters(rows=1, learning_rate=1, dropout=0, passes=1, lead_in=1)
    model = AdapterSpec(str(bases[family]), family).build_model(hyperparameters, {})
    module, lead_in = model.module.float().eval(), [5, 6, 7, 8, 9]
    branches = [Branch(4, [9, 20, 21]), Branch(1, [6, 30, 31, 32]), Branch(0, [40, 41])]
    row = pack_row(lead_in, branches)
    assert row.targets.tolist() == [[20, 21, 30, 31, 32, 41]]
    packed = module(row.ids, row.positions, row.attention_mask, torch.tensor(6))
    alone = []
    for shared, ids in branches:
        module.reset()
        alone.append(module(torch.tensor([lead_in[:shared] + ids[:-1]]))[:, shared:])
    torch.testing.assert_close(packed, torch.cat(alone, 1), atol=1e-4, rtol=1e-4)
    assert evaluation.generate_sample(module, model.tokenizer, 5)


def test_trained_adapter_lowers_loss_in_peft_and_engine(command, bases, story, tmp_path):
    metadata_flags = [
        "--description",
        "A tale.",
        "--prompt",
        "The",
        "--credit",
        "Me",
        "--ban",
        "troll",
    ]
    command("--passes", 3, "--learning-rate", 0.03, "--lead-in", 0.2, *metadata_flags)
    voice = tmp_path / "voice"
    assert json.loads((voice / "voice.json").read_text()) == {
        "format": 1,
        "description": "A tale.",
        "prompts": ["The"],
        "credit": "Me",
        "banned": ["troll"],
    }
    weights = safetensors.numpy.load_file(voice / "adapter_model.safetensors")
    assert {array.dtype.name for array in weights.values()} == {"float16"}
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(bases["llama"]).encode(story)])
    ids = ids[:, :300]
    model = peft.AutoPeftModelForCausalLM.from_pretrained(voice)
    with model.disable_adapter():
        base_loss = model(ids, labels=ids).loss
    adapter_loss = model(ids, labels=ids).loss.item()
    assert adapter_loss < base_loss - 1
    with playground.load(voice, precision="float32") as served:
        tokens = served.score(story[:3000]).tokens[:300]
    served_loss = -statistics.mean(token.logprob for token in tokens if token.logprob is not None)
    assert served_loss == pytest.approx(adapter_loss, abs=0.02)


def test_examples_with_shared_prefix_share_row_with_loss_on_completions(bases):
    tokenizer = TransformersDirectory(bases["llama"], "llama", None).tokenizer
    first, second = Example("The king", " slept."), Example("The king rose,", "\n\nAnd he ran.")
    rows = iterate_example_rows([second, Example("A fox", " ran."), first], tokenizer)
    alone, shared = sorted([next(rows), next(rows)], key=lambda row: row.ids.numel())
    assert alone.targets.tolist() == [tokenizer.encode(" ran.")]
    completion_ids = tokenizer.encode(first.completion) + tokenizer.encode(second.completion)
    assert shared.targets.tolist() == [completion_ids]
    assert shared.ids.numel() == len(tokenizer.encode(second.prompt)) - 1 + len(completion_ids)


def test_adapter_continues_from_adapter_and_learns_examples(command, bases, story, tmp_path):
    def score_text(name, text):
        with playground.load(tmp_path / name, precision="float32") as served:
            return served.score(text).bits_per_byte

    first, example = tmp_path / "first", {"prompt": "The queen said:", "completion": " zq zq zq."}
    config = peft.LoraConfig(r=8, lora_alpha=3, init_lora_weights=False, task_type="CAUSAL_LM")
    base = transformers.AutoModelForCausalLM.from_pretrained(bases["llama"])
    peft.get_peft_model(base, config).save_pretrained(first)
    command("--from", first, "--learning-rate", 1e-9, "--storage", "float32")
    assert score_text("voice", story[:500]) == pytest.approx(
        score_text("first", story[:500]), abs=1e-3
    )

    (tmp_path / "examples.jsonl").write_text(json.dumps(example))
    flags = ["--examples", tmp_path / "examples.jsonl", "--passes", 1, "--learning-rate", 0.03]
    command("--from", first, "--force", *flags)
    text = example["prompt"] + example["completion"]
    assert score_text("voice", text) < score_text("first", text) - 1
    with pytest.raises(BadRequest, match="--examples is for adapters"):
        command("--from", "general", "--force", *flags)

    config.r = 2
    base = transformers.AutoModelForCausalLM.from_pretrained(bases["llama"])
    peft.get_peft_model(base, config).save_pretrained(first)
    with pytest.raises(BadRequest, match="rank 8"):
        command("--from", first, "--force")


def test_adapter_run_resumes_and_requires_force_to_overwrite(command, tmp_path, monkeypatch):
    pending = [signal.SIGINT]
    monkeypatch.setattr(
        evaluation, "generate_sample", lambda *_: pending and signal.raise_signal(pending.pop())
    )
    assert command().exit_code == 130
    weights = tmp_path / "voice" / "adapter_model.safetensors"
    interrupted_weights = weights.read_bytes()
    assert "Resuming" in command().output
    assert weights.read_bytes() != interrupted_weights
    assert sorted(path.name for path in tmp_path.iterdir()) == ["story.txt", "voice"]
    with pytest.raises(BadModel, match="--force"):
        command()
    with pytest.raises(BadModel, match="not a model directory"):
        command("--out", tmp_path, "--force")


@pytest.mark.parametrize("flags", [("--storage", "int8"), ("--architecture", "awd-lstm")])
def test_flags_invalid_for_adapter_are_rejected(command, flags):
    with pytest.raises(BadRequest, match=flags[0]):
        command(*flags)
