"""A GPU's speed through the Python API, beside transformers' and torch's modules on that GPU.

The weights are seeded random numbers in the real shapes. Run it with `make gpu`.
"""

import itertools
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import peft
import tokenizers
import torch
import transformers

import playground
from benchmarks import subjects
from benchmarks.table import Table, measure_rates
from playground.training.modules import build_module

STREAM_COUNT, PROMPT_LENGTH, NEW_TOKEN_COUNT, ROUND_COUNT = 16, 128, 256, 3
SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
_seeds = itertools.count()


def save_transformer(path, config, device):
    """Save a model whose tokenizer reads one token for each byte, and return its module."""
    torch.manual_seed(0)
    with torch.device(device):
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    module.save_pretrained(path)
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = ("Ġ" + "".join(word) for word in itertools.product("bdfgklmnprstvzaeiou", repeat=4))
    pieces = itertools.chain(sorted(byte_level.alphabet()), words)
    vocabulary = dict(zip(pieces, range(config.vocab_size), strict=False))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, tokenizers.decoders.ByteLevel()
    tokenizer.save(str(path / "tokenizer.json"))
    return module.eval()


def make_workload(served, stream_count, prompt_length=0, **options):
    """Return a function that runs concurrent requests, each with a new prompt."""

    def generate(seed):
        prompt = "".join(random.Random(seed).choices("abcdefgh", k=prompt_length)) or "It was"
        return served.generate(prompt, **{"n": NEW_TOKEN_COUNT, "seed": seed} | options).generated

    def run_requests():
        with ThreadPoolExecutor(stream_count) as pool:
            return sum(pool.map(generate, list(itertools.islice(_seeds, stream_count))))

    return run_requests


def make_generate_workload(module, stream_count, **options):
    lengths = {"min_new_tokens": NEW_TOKEN_COUNT, "max_new_tokens": NEW_TOKEN_COUNT}

    def generate():
        ids = torch.randint(256, (stream_count, PROMPT_LENGTH), device=module.device)
        options["attention_mask"] = torch.ones_like(ids)
        outputs = module.generate(ids, do_sample=True, top_k=0, **lengths, **options)
        return outputs[:, PROMPT_LENGTH:].cpu().numel()

    return generate


def make_module_workload(module, stream_count):
    @torch.inference_mode()
    def generate():
        module.reset()
        steps = [torch.zeros(stream_count, 1, dtype=torch.int64, device="cuda")]
        for _ in range(NEW_TOKEN_COUNT):
            steps.append(torch.multinomial(module(steps[-1])[:, 0].softmax(1), 1))
        return torch.cat(steps[1:]).cpu().numel()

    return generate


def compare_rates(workloads):
    """Return tokens a second by name, and the same as text."""
    measured = measure_rates(workloads, ROUND_COUNT)
    return measured, ", ".join(f"{name} {rate:,.0f}" for name, rate in measured.items())


def measure_bandwidth():
    """Return the bytes a second that a copy reads and writes."""
    source = torch.rand(1 << 28, device="cuda")
    target = torch.empty_like(source)

    def copy():
        for _ in range(50):
            target.copy_(source)
        torch.cuda.synchronize()
        return 100 * source.nbytes

    return measure_rates({"copy": copy}, ROUND_COUNT)["copy"]


def benchmark_smollm3(table, directory):
    module = save_transformer(directory / "smollm3", transformers.SmolLM3Config(), "cuda")
    table.record("memory bandwidth, GB/s", (bandwidth := measure_bandwidth()) / 1e9)
    with playground.load(directory / "smollm3", device="cuda") as served:
        network = served.registry.default_model.network
        cache_bytes = network.estimate_cache_bytes(PROMPT_LENGTH + NEW_TOKEN_COUNT // 2)
        weight_bytes = sum(parameter.nbytes for parameter in module.parameters())
        for count, min_share in ((1, 50), (STREAM_COUNT, 40)):
            label = f"SmolLM3-3B, {count} at once"
            workloads = {"ours": make_workload(served, count, PROMPT_LENGTH)}
            workloads["generate"] = make_generate_workload(module, count)
            if count == 1:
                workloads["compiled"] = make_generate_workload(
                    module, 1, cache_implementation="static"
                )
            measured, detail = compare_rates(workloads)
            ours = measured.pop("ours")
            for name, rate in measured.items():
                table.check_minimum(
                    f"{label}, × {name}", ours / rate, 4 if name == "generate" else 1, detail
                )
            max_rate = count * bandwidth / (weight_bytes + count * cache_bytes)
            table.check_minimum(f"{label}, % of bandwidth", 100 * ours / max_rate, min_share)

        workloads = {"ours": make_workload(served, 1, PROMPT_LENGTH)}
        network.model.uses_triton = False
        network.graphs.clear()
        table.record("SmolLM3-3B, tokens/s without Triton", measure_rates(workloads, 1)["ours"])
        network.graphs = None
        table.record(
            "SmolLM3-3B, tokens/s without graphs either", measure_rates(workloads, 1)["ours"]
        )


def benchmark_fastai_models(table, directory):
    tokenizer = subjects.create_tokenizer()
    for name in ("lstm", "xl"):
        source = subjects.create_untrained_model(name, tokenizer, directory)
        module = build_module(source.manifest.network, source.read_tensors()).cuda()
        with playground.load(source.path, device="cuda") as served:
            for count in (1, STREAM_COUNT):
                ours, theirs = make_workload(served, count), make_module_workload(module, count)
                measured, detail = compare_rates({"ours": ours, "torch": theirs})
                ratio = measured["ours"] / measured["torch"]
                table.check_minimum(f"{name}, {count} at once, × torch's modules", ratio, 2, detail)


def benchmark_devices(table, directory):
    """Compare the GPU with the CPU kernels, which is the basis of `--device auto`."""
    save_transformer(directory / "135m", transformers.LlamaConfig(**SMOLLM2_135M), "cpu")
    tokenizer = subjects.create_tokenizer()
    paths = [
        subjects.create_untrained_model(name, tokenizer, directory).path for name in ("lstm", "xl")
    ]
    for source in ("general", *paths, directory / "135m"):
        with playground.load(source, device="cuda") as gpu, playground.load(source) as cpu:
            label = f"{Path(source).name} ({gpu.models()[0].parameters / 1e6:.0f} M)"
            for count in (1, STREAM_COUNT):
                workloads = {"GPU": make_workload(gpu, count), "CPU": make_workload(cpu, count)}
                measured, detail = compare_rates(workloads)
                table.record(
                    f"{label}, {count} at once, GPU × CPU",
                    measured["GPU"] / measured["CPU"],
                    detail,
                )


def benchmark_cpu_batching(table, directory):
    module = save_transformer(directory / "135m", transformers.LlamaConfig(**SMOLLM2_135M), "cpu")
    module.name_or_path = str(directory / "135m")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(module, config).save_pretrained(directory / "voice")
    with playground.load(directory / "voice", device="cpu:0") as served:
        workloads = {n: make_workload(served, 1, n=32, samples=n) for n in (1, STREAM_COUNT)}
        measured, detail = compare_rates(workloads)
        ratio = measured[STREAM_COUNT] / measured[1]
        table.check_minimum("an adapter on 135 M, cpu:0, 16 samples × one", ratio, 4, detail)


SECTIONS = {
    "smollm3": benchmark_smollm3,
    "fastai": benchmark_fastai_models,
    "devices": benchmark_devices,
    "cpu": benchmark_cpu_batching,
}


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice(SECTIONS))
def run_benchmarks(sections):
    """Run SECTIONS, or else all. Only `cpu` needs no GPU."""
    table = Table()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if sections != ("cpu",):
        if not torch.cuda.is_available():
            raise click.ClickException("torch finds no CUDA device.")
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in sections or SECTIONS:
        with tempfile.TemporaryDirectory() as directory:
            SECTIONS[name](table, Path(directory))
    table.exit_with_status()


if __name__ == "__main__":
    run_benchmarks()
