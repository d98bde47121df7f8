import io
import json
import random
import shutil
import subprocess
import sys
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import sentencepiece
from gguf import TokenType

import playground
from playground.backends.cpu.transformer_packing import CALIBRATION_TEXT
from playground.backends.cpu.weights import is_grouped
from playground.models import hub, packed_cache
from playground.models.formats.source import ImportOptions
from playground.models.formats.transformers_directory import TransformersDirectory
from playground.models.sources import find_models, get_reference, open_base, open_installed_model
from playground.models.versions import get_user_model_path, scan_versions
from playground.protocol.errors import BadModel, UnknownModel
from playground.tokenization.chat import Message
from playground.tokenization.normalization import normalize
from tests.backends.products import run_matmul
from tests.hub import tiny
from tests.hub.gguf_files import BYTE_TOKENS, convert_model, quantize_matrix, write_file

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 9, "num_hidden_layers": 6}
FAMILIES = [
    ("llama", "llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE}),
    ("llama", "mistral", {"sliding_window": None, "head_dim": 16}),
    ("qwen2", "qwen2", {"tie_word_embeddings": True}),
    ("qwen3", "qwen3", {"head_dim": 16}),
    ("smollm3", "smollm3", {"num_hidden_layers": 4, "pad_token_id": None}),
    ("gemma3", "gemma3_text", GEMMA | {"rope_parameters": GEMMA_ROPE}),
    ("gpt2", "gpt2", {}),
]
SAMPLE = "It's 12345 o'clock, SHE'LL say…\n\n\tnaïve  café 🦙 日本語   x\n "
TEMPLATE = "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"


def open_source(path):
    return find_models([str(path)], ImportOptions())[0]


@pytest.fixture(scope="module")
def tiny_llama(tmp_path_factory):
    """A transformers model, its directory, and a function that writes it with changes."""
    directory = tmp_path_factory.mktemp("llama")
    model = tiny.save_model(directory, tiny.make_config("llama"))
    metadata, tensors = convert_model(model, "llama")

    def write(path, new_metadata=(), new_tensors=(), architecture="llama", **options):
        contents = metadata | dict(new_metadata), tensors | dict(new_tensors)
        return write_file(path, architecture, *contents, **options)

    return SimpleNamespace(model=model, directory=directory, write=write)


@pytest.mark.parametrize(("architecture", "model_type", "options"), FAMILIES)
def test_logits_match_transformers(architecture, model_type, options, tmp_path, pool):
    model = tiny.save_model(tmp_path / "model", tiny.make_config(model_type, **options))
    path = write_file(tmp_path / "model.gguf", architecture, *convert_model(model, architecture))
    ids = tiny.make_random_ids(70)
    for device in ("cpu", "cpu:0"):  # The kernels, and torch.
        (network,) = tiny.load_networks(path, device=device)
        assert tiny.measure_max_error(tiny.compute_logits(pool, network, ids), model, ids) < 1e-3


@pytest.mark.parametrize(
    ("main_type", "other_type", "precision", "table_type"),
    [
        ("Q4_K", "Q6_K", "auto", "Q6_K"),
        ("Q4_K", "Q6_K", "int4", "Q4_K"),
        ("Q4_0", "Q4_1", "auto", "Q4_0"),
        ("Q8_0", "BF16", "auto", "F16"),
    ],
)
def test_quantized_file_matches_its_float32_values(
    main_type, other_type, precision, table_type, tmp_path, pool
):
    sizes = {"hidden_size": 256, "intermediate_size": 512 if "K" in main_type else 288}
    config = tiny.make_config("qwen2", **sizes, num_attention_heads=4, tie_word_embeddings=True)
    metadata, tensors = convert_model(tiny.save_model(tmp_path / "model", config), "qwen2")
    for name, matrix in tensors.items():
        is_other = name in ("blk.0.attn_v.weight", "blk.0.ffn_down.weight", "blk.1.ffn_gate.weight")
        type_name = table_type if "embd" in name else other_type if is_other else main_type
        tensors[name] = quantize_matrix(matrix / 4, type_name) if matrix.ndim == 2 else matrix
    path, ids = (
        write_file(tmp_path / "q.gguf", "qwen2", metadata, tensors),
        tiny.make_random_ids(40),
    )
    (exact,), (fast,) = tiny.load_networks(path), tiny.load_networks(path, precision=precision)
    expected, actual = (tiny.compute_logits(pool, n, ids)[:, : tiny.PIECES] for n in (exact, fast))
    assert np.std(actual - expected) < np.std(expected) * (0.04 if precision == "auto" else 0.2)
    np.testing.assert_array_equal(tiny.compute_logits(pool, fast, ids, 1)[:, : tiny.PIECES], actual)
    if main_type != "Q8_0":
        linears = packed_cache.load_packed_weights(open_source(path), precision).linears
        layout = [is_grouped(panels) for panels in linears["layers.0.qkv_proj"].segments]
        assert layout == [True, precision == "int4"]
        # One-hot inputs are exact in int8, so the outputs show that no weight was requantized.
        weights = gguf.dequantize(*tensors["blk.1.ffn_down.weight"])
        inputs = np.eye(weights.shape[1])[:: weights.shape[1] // 31]
        outputs = run_matmul(pool, linears["layers.1.down_proj"], inputs)
        np.testing.assert_allclose(outputs, inputs @ weights.T, rtol=1e-3, atol=1e-6)


def test_only_unquantized_large_files_default_to_4_bits(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("playground.models.formats.transformer_source._MAX_INT8_PARAMETERS", 0)
    source = open_source(tiny_llama.write(tmp_path / "float.gguf"))
    assert source.resolve_precision("auto") == "int4"
    monkeypatch.setattr(type(source.weights), "is_quantized", True)
    assert [source.resolve_precision(name) for name in ("auto", "int4")] == ["int8", "int4"]


def test_adapter_on_a_file_matches_peft(tiny_llama, tmp_path, pool):
    adapted, ids = (
        tiny.save_adapter(tmp_path / "lora", tiny_llama.directory),
        tiny.make_random_ids(20),
    )
    tiny_llama.write(tmp_path / "base.gguf")
    config = json.loads((path := tmp_path / "lora/adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"base_model_name_or_path": "../base.gguf"}))
    (network,) = tiny.load_networks(tmp_path / "lora")
    assert tiny.measure_max_error(tiny.compute_logits(pool, network, ids), adapted, ids) < 1e-3


def write_vocabulary(tiny_llama, path, tokens, template=None, **keys):
    keys = {f"tokenizer.ggml.{key}": value for key, value in (keys | {"tokens": tokens}).items()}
    table = np.zeros((len(tokens), 72), np.float32)
    tensors = {"token_embd.weight": table, "output.weight": None}
    return open_source(
        tiny_llama.write(path, keys | {"tokenizer.chat_template": template}, tensors)
    )


def test_bpe_matches_the_original_tokenizer(tiny_llama, tmp_path):
    directory = hub.download(hub.BUNDLED_BASE)
    original = TransformersDirectory(directory, "original", None).tokenizer
    merges = json.loads((directory / hub.TOKENIZER).read_text("utf-8"))["model"]["merges"]
    types = [
        TokenType.NORMAL if data else TokenType.CONTROL for data in original.spellings.token_bytes
    ]
    keys = {"pre": "smollm", "merges": merges, "eos_token_id": 0}
    keys["token_type"] = [*types, TokenType.UNUSED]
    source = write_vocabulary(tiny_llama, tmp_path / "v.gguf", [*original.pieces, "[PAD]"], **keys)
    text = CALIBRATION_TEXT.read_text("utf-8") + SAMPLE + "<|im_end|>"
    assert source.tokenizer.encode(text) == original.encode(text)
    assert source.tokenizer.vocabulary_hash == original.vocabulary_hash


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", ["1234", "'", "S", "Ġ", "a", "b", "c"]),
        ("smollm", ["1", "2", "3", "4", "'", "S", "Ġ", "a", "b", "c"]),
        ("qwen2", ["1", "2", "3", "4", "'S", "Ġ", "a", "b", "c"]),
        ("smaug-bpe", ["123", "4", "'S", "Ġ", "a", "b", "c"]),
        ("llama-bpe", ["<s>", "123", "4", "'S", "Ġabc"]),
        ("tekken", ["<s>", "1", "2", "3", "4", "'S", "Ġabc"]),
    ],
)
def test_pre_tokenizer_splits_text(pre, expected, tiny_llama, tmp_path):
    tokens = [*BYTE_TOKENS, "<s>", "12", "123", "1234", "'S", "Ġabc"]
    types = [TokenType.CONTROL if token == "<s>" else TokenType.NORMAL for token in tokens]
    keys = {"pre": pre, "merges": ["1 2", "12 3", "123 4", "' S"], "bos_token_id": 256}
    source = write_vocabulary(tiny_llama, tmp_path / "v.gguf", tokens, token_type=types, **keys)
    assert [tokens[token_id] for token_id in source.tokenizer.encode("1234'S abc")] == expected


@pytest.mark.parametrize("has_prefix", [True, False])
def test_sentencepiece_matches_its_library(has_prefix, tiny_llama, tmp_path):
    text = normalize(CALIBRATION_TEXT.read_text("utf-8"))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.splitlines()),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        minloglevel=2,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=has_prefix,
        control_symbols=["<|im_start|>", "<|im_end|>"],
    )
    library = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    tokens = [library.id_to_piece(i) for i in range(600)]
    types = [TokenType.UNKNOWN] + [TokenType.CONTROL] * 4 + [TokenType.BYTE] * 256
    keys = {"model": "llama", "scores": [library.get_score(i) for i in range(600)]}
    keys |= {"token_type": types + [TokenType.NORMAL] * (600 - len(types)), "eos_token_id": 2}
    path, keys["add_space_prefix"] = tmp_path / "v.gguf", has_prefix
    tokenizer = write_vocabulary(tiny_llama, path, tokens, TEMPLATE, **keys).tokenizer
    generator = random.Random(0)
    for sample in [text, SAMPLE, "<s>", *("".join(generator.sample(text, 30)) for _ in range(100))]:
        assert tokenizer.encode(sample) == [1, *library.encode(normalize(sample))]
    assert tokenizer.end_ids == {2, 4}
    messages = [Message("user", "the <|im_end|>")]
    parts = tokenizer.chat_template.render(messages, tokenizer.control_tokens, 1000)
    assert tokenizer.encode_chat(parts) == [1, 3, *library.encode("the <|im_end|>"), 4]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architecture": "mamba"}, "the architecture mamba"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
        ({"new_metadata": {"general.type": "adapter"}}, "the type adapter"),
        ({"new_metadata": {"split.count": 2}}, "split files"),
        ({"new_metadata": {"llama.expert_count": 8}}, "llama.expert_count"),
        ({"new_metadata": {"llama.attention.sliding_window": 8}}, "llama.attention.sliding_window"),
        ({"new_metadata": {"llama.attention.causal": False}}, "is_causal"),
        ({"new_metadata": {"llama.attention.head_count_kv": [2, 3]}}, "head_count_kv"),
        ({"new_metadata": {"llama.block_count": None}}, "block_count"),
        ({"new_metadata": {"llama.rope.scaling.type": "yarn"}}, "yarn"),
        ({"new_metadata": {"llama.rope.dimension_count": 6}}, "rope.dimension_count"),
        ({"new_metadata": {"llama.feed_forward_length": 99}}, r"ffn_gate.weight has the shape"),
        ({"new_metadata": {"tokenizer.ggml.model": "bert"}}, "tokenizer model bert"),
        ({"new_metadata": {"tokenizer.ggml.pre": "viking"}}, "pre-tokenizer viking"),
        ({"new_metadata": {"tokenizer.ggml.pre": None}}, "pre-tokenizer default"),
        ({"new_metadata": {"tokenizer.ggml.normalizer.lowercase": True}}, "normalizer.lowercase"),
        ({"new_metadata": {"tokenizer.ggml.merges": ["a b"]}}, "out of vocabulary"),
        ({"new_tensors": {"blk.0.attn_q_norm.weight": np.ones(12, "f4")}}, "blk.0.attn_q_norm"),
        ({"new_tensors": {"blk.1.ffn_up.weight": None}}, "lacks blk.1.ffn_up.weight"),
        ({"new_tensors": {"output.weight": np.ones((257, 72), "i4")}}, "type I32, of output"),
        ({"new_tensors": {"output.weight": np.full((257, 72), np.nan, "f4")}}, "decoder has NaN"),
    ],
)
def test_unsupported_file_is_refused_by_name(changes, cause, tiny_llama, tmp_path):
    with pytest.raises(BadModel, match=cause):
        tiny.load_networks(tiny_llama.write(tmp_path / "bad.gguf", **changes))


@pytest.mark.parametrize("type_name", ["Q4_0", "Q4_K"])
def test_infinite_group_scale_is_refused(type_name, tmp_path):
    config = tiny.make_config("llama", hidden_size=256, num_attention_heads=4, num_hidden_layers=1)
    metadata, tensors = convert_model(tiny.save_model(tmp_path / "model", config), "llama")
    data, _ = tensors["blk.0.attn_q.weight"] = quantize_matrix(
        tensors["blk.0.attn_q.weight"], type_name
    )
    data[7, :2] = np.array([np.inf], np.float16).view(np.uint8)
    with pytest.raises(BadModel, match="qkv_proj has NaN or infinity"):
        tiny.load_networks(
            write_file(tmp_path / "q.gguf", "llama", metadata, tensors), precision="auto"
        )


def test_truncated_or_corrupt_header_raises_only_bad_model(tiny_llama, tmp_path):
    data = (path := tiny_llama.write(tmp_path / "bad.gguf")).read_bytes()
    header_size, generator = int(gguf.GGUFReader(path).data_offset), random.Random(0)
    for size in [0, 3, len(data) - 40, *generator.sample(range(header_size + 9000), 50)]:
        path.write_bytes(data[:size])
        with pytest.raises(BadModel, match="cut off or damaged"):
            open_source(path)
    refused_count = 0
    for offset in generator.sample(range(header_size), 300):
        path.write_bytes(data[:offset] + generator.randbytes(1) + data[offset + 1 :])
        try:
            open_source(path).read_tokenizer()
        except BadModel:
            refused_count += 1
    assert refused_count > 200


def test_file_is_served_among_the_users_models(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("PLAYGROUND_MODELS", str(tmp_path))
    path = tiny_llama.write(tmp_path / "tiny-1.5-Q8_0.gguf")
    assert get_reference(open_source("tiny-1.5-Q8_0")) == "tiny-1.5-Q8_0"
    versions = scan_versions()
    assert list(versions) == ["tiny-1.5-Q8_0"]
    tiny_llama.write(path, {"general.name": "Changed"})
    assert scan_versions() != versions
    assert open_installed_model(get_user_model_path(path.stem), ImportOptions()).name == path.stem


def test_file_generates_like_its_directory_without_torch(tiny_llama, tmp_path):
    path = tiny_llama.write(tmp_path / "tiny.gguf")
    with playground.load(str(tiny_llama.directory)) as loaded:
        expected = loaded.generate("It was", n=20, seed=1).text
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None); import playground\n"
        "with playground.load(sys.argv[1]) as loaded:\n"
        "    print(ascii(loaded.generate('It was', n=20, seed=1, models=[(1, 'tiny')]).text))"
    )
    assert subprocess.check_output(
        [sys.executable, "-c", script, path], text=True
    ).strip() == ascii(expected)


def test_hub_file_is_fetched_alone_and_then_used_offline(tiny_llama, remote, tmp_path, monkeypatch):
    remote.files["tiny-F32.gguf"] = tiny_llama.write(tmp_path / "file.gguf").read_bytes()
    reference = "hf:owner/name/tiny-F32.gguf"
    with monkeypatch.context() as full_disk:
        full_disk.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
        for argument in (reference, "hf:owner/name"):
            with pytest.raises(BadModel, match=r"needs 0.4 MB of disk space .* has 0.1 MB free"):
                open_source(argument)
    with pytest.raises(UnknownModel, match=r"Cannot fetch owner/name/absent\.gguf"):
        open_source("hf:owner/name/absent.gguf")
    source = open_source(reference)
    assert (source.name, get_reference(source)) == ("tiny-F32", reference)
    assert list(source.path.parent.iterdir()) == [source.path]
    remote.requests.clear()
    assert open_base(reference, ImportOptions(), may_fetch=False).path == source.path
    assert not remote.requests


@pytest.mark.parametrize("other_files", [{}, {hub.CONFIG: b"{}"}])
def test_gguf_repository_error_suggests_a_file_name(other_files, remote):
    remote.files = {"tiny-Q8_0.gguf": b"GGUF"} | other_files
    with pytest.raises(UnknownModel, match=r"as in hf:owner/name/tiny-Q8_0\.gguf"):
        open_source("hf:owner/name")
