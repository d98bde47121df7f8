import logging
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from playground.backends.cpu import transformer_packing
from playground.backends.cpu.weights import PackedWeights, WeightsWriter
from playground.models import capacity, packed_cache
from playground.models.formats.source import ImportOptions
from playground.models.formats.transformers_weights import TransformersWeights
from playground.models.sources import find_models
from playground.protocol.errors import BadModel
from playground.protocol.options import Compute
from playground.runtime import cpu_info, disk_cache
from playground.sdk import warm_up
from tests.hub import tiny

PRECISIONS = ["int8", "int4", "float32"]
# Kills its own process after the first array of a matrix is written.
KILLED_PACKER = """
import os, pickle, signal, sys
from playground.backends.cpu.weights import WeightsWriter
source, precision, entry = pickle.load(sys.stdin.buffer)
write_array = WeightsWriter._write_array
def write_until_killed(self, array):
    location = write_array(self, array)
    if self.map_linear("layers.1.o_proj"):
        os.kill(os.getpid(), signal.SIGTERM if os.name == "nt" else signal.SIGKILL)
    return location
WeightsWriter._write_array = write_until_killed
source.pack_weights(precision, entry)
"""


@pytest.fixture
def source(llama):
    return find_models([str(llama)], ImportOptions())[0]


def read_entry(entry):
    assert disk_cache.is_intact(entry)
    return [(entry / name).read_bytes() for name in ("weights.bin", "index.json")]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_killed_packing_resumes_with_identical_bytes(source, precision, tmp_path, caplog):
    caplog.set_level(logging.INFO, "playground")
    source.pack_weights(precision, tmp_path / "whole")
    arguments = pickle.dumps((source, precision, entry := tmp_path / "resumed"))
    process = subprocess.run([sys.executable, "-c", KILLED_PACKER], input=arguments, check=False)
    assert process.returncode == (signal.SIGTERM if os.name == "nt" else -signal.SIGKILL)
    assert not disk_cache.is_complete(entry)
    source.pack_weights(precision, entry)
    assert "Resuming with 55% of the weights packed." in caplog.text
    assert read_entry(entry) == read_entry(tmp_path / "whole")
    assert not (entry / "partial").exists()


def test_writer_discards_truncated_or_corrupt_records(tmp_path):
    generator = random.Random(0)
    weights = PackedWeights({}, {f"t{size}": np.arange(size) for size in range(1, 30, 4)})
    weights.save(tmp_path)
    expected = [(tmp_path / name).read_bytes() for name in ("weights.bin", "index.json")]
    for trial in range(200):
        (directory := tmp_path / str(trial)).mkdir()
        with closing(WeightsWriter(directory)) as writer:
            for name, tensor in weights.tensors.items():
                writer.write_tensor(name, [tensor[:2], tensor[2:]])
        path = directory / generator.choice(["weights.bin", "journal.jsonl"])
        data = path.read_bytes()
        offset = generator.randrange(len(data))
        suffix = generator.choice([b"", generator.randbytes(1) + data[offset + 1 :]])
        path.write_bytes(data[:offset] + suffix)
        weights.save(directory)
        assert [(directory / n).read_bytes() for n in ("weights.bin", "index.json")] == expected


def test_concurrent_loads_pack_once(source, tmp_path, caplog):
    caplog.set_level(logging.INFO, "playground")
    with ThreadPoolExecutor(3) as executor:
        results = list(executor.map(source.pack_weights, ["int8"] * 3, [tmp_path / "entry"] * 3))
    assert caplog.text.count("Packing llama") == 1
    assert len({weights.linears["decoder"].segments[0].tobytes() for weights in results}) == 1


@pytest.mark.parametrize("precision", PRECISIONS)
def test_packing_memory_is_a_fraction_of_model_size(precision, tmp_path, monkeypatch):
    sizes = {"hidden_size": 192, "intermediate_size": 384, "num_hidden_layers": 12}
    config = tiny.make_config("llama", **sizes, max_position_embeddings=8)
    tiny.save_model(tmp_path / "deep", config)
    (source,) = find_models([str(tmp_path / "deep")], ImportOptions())
    source.pack_weights(precision, tmp_path / "warm")  # Loading the kernels allocates too.
    allocated, read = [], TransformersWeights.read

    def read_and_record_memory(self, module, *arguments):
        if module.is_linear:
            allocated.append(tracemalloc.get_traced_memory()[0])
        return read(self, module, *arguments)

    monkeypatch.setattr(TransformersWeights, "read", read_and_record_memory)
    tracemalloc.start()
    try:
        source.pack_weights(precision, tmp_path / "entry")
    finally:
        tracemalloc.stop()
    assert allocated[-1] - allocated[-70] < (tmp_path / "entry/weights.bin").stat().st_size / 5


def test_oversized_model_error_reports_sizes(source, tmp_path, monkeypatch):
    monkeypatch.setattr(TransformersWeights, "read", None)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=200_000))
    with pytest.raises(BadModel, match=r"llama needs 0.7 MB of disk space in .* has 0.2 MB free"):
        source.pack_weights("float32", tmp_path / "entry")
    monkeypatch.setattr(cpu_info, "get_memory_limit", lambda: capacity.PROCESS_BYTES)
    with pytest.raises(BadModel, match=r"llama needs 20\d.\d MB of memory, .* allows 200.0 MB"):
        source.pack_weights("int8", tmp_path / "entry")


def test_progress_increases_and_reports_remaining_seconds(source, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "playground")
    monkeypatch.setattr(transformer_packing, "_REPORT_SECONDS", 0)
    source.pack_weights("int8", tmp_path / "entry")
    reports = [record.args for record in caplog.records if record.name == "playground.progress"]
    percentages = [percentage for percentage, _ in reports]
    assert len(reports) == 8
    assert percentages == sorted(set(percentages))
    assert all(0 < percentage < 100 and seconds >= 0 for percentage, seconds in reports)


def test_subprocess_reports_progress(source, monkeypatch, capfd):
    entry = packed_cache.get_packed_entry_path(source, "int4")
    shutil.rmtree(entry, ignore_errors=True)
    arguments = pickle.dumps((source, "int4", entry))
    subprocess.run([sys.executable, "-c", KILLED_PACKER], input=arguments, check=False)
    monkeypatch.setattr(warm_up, "_MIN_PARAMETER_COUNT", 0)
    fractions = {}
    warm_up.warm_up([source], Compute("int4"), fractions.__setitem__)
    message = "Resuming with 55% of the weights packed."
    assert fractions[message] == pytest.approx(0.55, abs=0.005)
    assert message in capfd.readouterr().err
    assert disk_cache.is_intact(entry)
