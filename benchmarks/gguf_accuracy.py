"""Compares a GGUF file's token ids and perplexity with those of llama.cpp's own programs.

python -m benchmarks.gguf_accuracy LLAMA_CPP_BIN TEXT FILE.gguf...
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from playground.backends.cpu.kernels.thread_pool import ThreadPool
from playground.models.formats.source import ImportOptions
from playground.models.network_loader import NetworkLoader
from playground.models.sources import find_models
from playground.tokenization.normalization import normalize

MAX_CHANGE_PERCENT = 1


def _run_program(arguments, name, path, text, *flags):
    with tempfile.TemporaryDirectory() as directory:
        (text_path := Path(directory, "text.txt")).write_bytes(text.encode())
        command = [arguments.programs / name, "-m", path, "-f", text_path, "--no-escape", *flags]
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)


def _compute_perplexity(arguments, source, ids):
    """As llama-perplexity does: each chunk starts with BOS, and its second half is scored."""
    network, length = NetworkLoader(arguments.precision, "cpu").load(source), arguments.length
    chunks = np.array(ids[: arguments.chunks * length], np.int32).reshape(-1, length)
    chunks[:, : len(source.tokenizer.start_ids)] = source.tokenizer.start_ids
    scores = []
    with closing(ThreadPool()) as pool:
        for chunk in chunks:
            logprobs = network.compute_logprobs(pool, chunk[None])
            scores.append(logprobs[np.arange(length - 1), chunk[1:]][length // 2 :])
    return float(np.exp(-np.mean(scores)))


def compare_file(arguments, path, text):
    """Print the comparison, and return whether it meets the targets."""
    (source,) = find_models([str(path)], ImportOptions())
    ids = source.tokenizer.encode(text)
    if len(ids) < (token_count := max(arguments.chunks, 2) * arguments.length):
        sys.exit(f"The text has {len(ids):,} tokens, and the chunks need {token_count:,}.")
    run = _run_program(arguments, "llama-tokenize", path, text, "--ids", "--no-parse-special")
    has_same_ids = ids == json.loads(run.stdout)
    sizes = "-c", arguments.length, "-b", arguments.length, "--chunks", arguments.chunks
    run = _run_program(arguments, "llama-perplexity", path, text, *sizes)
    expected = float(re.search(r"PPL = ([\d.]+)", run.stdout + run.stderr)[1])
    actual = _compute_perplexity(arguments, source, ids)
    change = 100 * (actual / expected - 1)
    print(
        f"{source.name}: {len(ids):,} token ids {'are equal' if has_same_ids else 'DIFFER'}. "
        f"Perplexity {actual:.4f}, llama.cpp {expected:.4f} ({change:+.2f}%).",
        flush=True,
    )
    return has_same_ids and abs(change) <= MAX_CHANGE_PERCENT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the directory of llama.cpp's programs")
    parser.add_argument("text", type=Path, help="a UTF-8 file of at least two chunks")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--length", type=int, default=512, help="tokens in a chunk")
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--precision", default="auto")
    arguments = parser.parse_args()
    text = normalize(arguments.text.read_text("utf-8")).strip()
    results = [compare_file(arguments, path, text) for path in arguments.files]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
