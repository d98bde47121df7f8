import os
import random
import shutil
import subprocess
import sys
import time

import msgspec
import numpy as np
import psutil
import pytest

from playground.models import packed_cache
from playground.models.formats.source import ImportOptions
from playground.models.sources import find_models
from playground.runtime import disk_cache, paths

DAMAGE = {
    "empty": lambda data: b"",
    "half": lambda data: data[: len(data) // 2],
    "header": lambda data: data[:12] + b"\xff" * 8 + data[20:],
    "zeros": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
}
RETENTION_HOURS = disk_cache.RETENTION_SECONDS / 3600
# A minimal kernel in a separate module, since compiling is slow.
KERNEL = """
import msgspec
import numpy as np
from playground.backends.cpu.kernels import native
from playground.backends.cpu.kernels.pointers import cast_pointer

def write_answer(address: int) -> None:
    cast_pointer(address, np.int64)[0] = 42

def run_kernel():
    native.compile_entry_point.cache_clear()
    result = np.zeros(1, np.int64)
    native.compile_entry_point(write_answer)(native.addressof(result))
    return result[0]
"""


def list_cached_files(category):
    return sorted(
        file for file in (paths.get_cache_directory() / category).rglob("*") if file.is_file()
    )


def get_file_identities(category):
    return {
        file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in list_cached_files(category)
    }


def load_checkpoint(checkpoint):
    (directory,) = find_models([str(checkpoint)], ImportOptions())
    weights = packed_cache.load_packed_weights(directory, "float32")
    return directory.tokenizer.pieces, msgspec.json.encode(weights, enc_hook=np.ndarray.tobytes)


def add_entry(name, size=1000, hours_ago=0):
    entry = disk_cache.get_entry_path("packed", name)
    disk_cache.build_entry(
        entry, lambda draft: (draft / "data").write_bytes(name[:1].encode() * size)
    )
    return set_file_age(entry, hours_ago)


def set_file_age(path, hours):
    os.utime(path, (time.time() - hours * 3600,) * 2)
    return path


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("category", ["converted", "packed"])
def test_corrupt_weights_are_rebuilt_once(reference, category, damage, caplog):
    expected = load_checkpoint(checkpoint := reference / "fastai2/export.pkl")
    for file in list_cached_files(category):
        caplog.clear()
        file.write_bytes(DAMAGE[damage](file.read_bytes()))
        assert load_checkpoint(checkpoint) == expected
        assert "damaged" in caplog.text
        rebuilt = get_file_identities(category)
        assert load_checkpoint(checkpoint) == expected
        assert get_file_identities(category) == rebuilt


def test_corrupt_kernel_is_recompiled_once(reference, tmp_path, monkeypatch):
    (tmp_path / "tiny_kernel.py").write_text(KERNEL)
    monkeypatch.syspath_prepend(tmp_path)
    run_kernel = __import__("tiny_kernel").run_kernel
    assert run_kernel() == 42
    assert {file.suffix for file in list_cached_files("kernels")} == {".json", ".nbi", ".nbc"}
    for file in list_cached_files("kernels"):
        for damage in DAMAGE.values():
            file.write_bytes(damage(file.read_bytes()))
            assert run_kernel() == 42
            rebuilt = get_file_identities("kernels")
            assert run_kernel() == 42
            assert get_file_identities("kernels") == rebuilt


def test_corrupt_or_missing_file_invalidates_entry(reference):
    entry, generator = add_entry("a", 3 << 20), random.Random(0)
    data = (entry / "data").read_bytes()
    for offset in [0, len(data) - 1, *generator.sample(range(len(data)), 5)]:
        (entry / "data").write_bytes(data[:offset] + b"`" + data[offset + 1 :])
        assert not disk_cache.is_intact(entry)
    (entry / "data").write_bytes(data)
    assert disk_cache.is_intact(entry)
    (entry / "data").unlink()
    assert not disk_cache.is_intact(entry)


def test_pruning_evicts_least_recently_used(reference, monkeypatch):
    entries = [
        add_entry(name, hours_ago=RETENTION_HOURS + 9 - index) for index, name in enumerate("abcd")
    ]
    assert disk_cache.is_intact(entries[0])
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 3500)
    entries.append(add_entry("e"))
    assert [entry.exists() for entry in entries] == [True, False, False, True, True]
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 0)
    add_entry("f")
    assert [entry.exists() for entry in entries] == [True, False, False, False, True]


def test_pruning_keeps_recently_used_and_mapped_entries(reference, monkeypatch):
    (directory,) = find_models([str(reference / "fastai2/export.pkl")], ImportOptions())
    weights = packed_cache.load_packed_weights(directory, "float32")
    entry = packed_cache.get_packed_entry_path(directory, "float32")
    set_file_age(entry, RETENTION_HOURS + 1)
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 0)
    weekly = add_entry("weekly", hours_ago=7 * 24)
    add_entry("first")
    assert disk_cache.is_complete(entry)
    del weights
    add_entry("second")
    assert (entry.exists(), weekly.exists()) == (False, True)


def test_large_file_is_read_once_for_each_version(reference, monkeypatch):
    monkeypatch.setattr(disk_cache, "MIN_MEMOIZED_BYTES", 1000)
    entry, paths_read, read_checksum = add_entry("a", 1000), [], disk_cache._read_checksum
    monkeypatch.setattr(
        disk_cache, "_read_checksum", lambda path: paths_read.append(path) or read_checksum(path)
    )
    path = entry / "data"
    assert disk_cache.is_intact(entry)
    assert path not in paths_read
    for file in list_cached_files("checksums"):
        set_file_age(file, RETENTION_HOURS + 1)
    assert disk_cache.is_intact(entry)
    assert disk_cache.is_intact(entry)
    assert paths_read.count(path) == 1
    modified_ns = path.stat().st_mtime_ns
    for letter in b"bac":  # Rewrite immediately, with the same size and mtime.
        path.write_bytes(bytes([letter]) * 1000)
        if sys.platform != "win32":  # On Windows, ctime is the creation time.
            os.utime(path, ns=(modified_ns, modified_ns))
        assert disk_cache.is_intact(entry) == (letter == ord("a"))


def test_startup_removes_only_stale_temporary_files(reference):
    def create_file(name, hours_ago):
        path = paths.get_cache_directory() / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"x")
        return set_file_age(paths.get_cache_directory().joinpath(*name.split("/")[:2]), hours_ago)

    key = "0123456789abcdef01234567"
    left = [
        create_file("packed/tmpab_12345/entry/weights.npy", 2),
        create_file(f"converted/{key}/model.json", 2),
        create_file(f"packed/{'a' * 24}/partial/weights.bin", RETENTION_HOURS + 1),
    ]
    kept = [
        create_file("packed/tmpin_use12/entry/weights.npy", 0),
        create_file(f"packed/{'b' * 24}/partial/weights.bin", 48),
        create_file("kernels/mine.py", 99),
        create_file(f"packed/{key}", 99),
    ]
    assert not disk_cache.is_intact(disk_cache.get_entry_path("packed", "absent"))
    assert [path for path in left + kept if path.exists()] == kept


def test_packing_subprocess_exits_with_killed_server(reference, tmp_path):
    directory = shutil.copytree(paths.STATIC.parent / "models/austen", tmp_path / "austen")
    start = (
        "import playground.sdk.warm_up as m; m._MIN_PARAMETER_COUNT = 0; import playground.__main__"
    )
    command = [sys.executable, "-c", start, "serve", directory, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert "Compiling" in server.stderr.readline()
        (child,) = psutil.Process(server.pid).children()
        assert "playground.sdk.warm_up" in child.cmdline()
        server.kill()
        assert "Traceback" not in server.stderr.read()  # Returns when the child exits.
    # The child process exited before compiling every kernel.
    assert len(list(paths.get_cache_directory().glob("kernels/*/checksums.json"))) < 2
