"""llama.cpp's own benchmarks, which time its library with no server and no sampling."""

import json
import subprocess
from pathlib import Path


class LlamaCpp:
    """Each rate is in tokens a second, and is the better of flash attention on and off."""

    def __init__(self, programs: Path, gguf: Path, threads: int):
        self._programs, self._common = programs, ["-m", gguf, "-t", threads]
        self._is_large = gguf.stat().st_size > 1e9

    def measure_decode(self, token_count, depth=0):
        return self._run_llama_bench("-p", 0, "-n", token_count, "-d", depth)

    def measure_prefill(self, token_count):
        # The warm-up reads the whole prompt, which is too slow to repeat for a large model.
        warm_up = ["--no-warmup"] if self._is_large else []
        return self._run_llama_bench("-p", token_count, "-n", 0, *warm_up)

    def measure_batch(self, stream_count, token_count):
        sizes = ["-c", 4096, "-npp", 8, "-ntg", token_count, "-npl", stream_count]
        sizes += ["--output-format", "jsonl"]
        return max(
            row["speed_tg"]
            for flash in ("on", "off")
            for row in self._run_program("llama-batched-bench", *sizes, "-fa", flash)
        )

    def _run_llama_bench(self, *sizes):
        rows = self._run_program("llama-bench", *sizes, "-fa", "on,off", "-r", 1, "-o", "jsonl")
        return max(row["avg_ts"] for row in rows)

    def _run_program(self, program, *arguments):
        command = map(str, [self._programs / program, *self._common, *arguments])
        run = subprocess.run(list(command), capture_output=True, text=True, check=True)
        return [json.loads(line) for line in run.stdout.splitlines() if line.startswith("{")]
