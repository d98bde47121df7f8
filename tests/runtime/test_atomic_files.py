import errno
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from playground.models.formats.voice_directory import VoiceManifest, write_voice
from playground.protocol.errors import Exists, PlaygroundError
from playground.runtime import atomic_files

PAUSED_WRITER = """
import pathlib, sys
from playground.runtime import atomic_files
with atomic_files.write_directory(pathlib.Path(sys.argv[1]), "text.txt") as staging:
    (staging / "text.txt").write_text("diary")
    print(flush=True)
    input()
"""


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture
def models_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAYGROUND_MODELS", str(tmp_path))
    return tmp_path


def test_write_file_replaces_public_file_with_private_one(tmp_path):
    (path := tmp_path / "file").write_text("old")
    path.chmod(0o644)
    atomic_files.write_file(path, b"new")
    assert (path.read_bytes(), get_mode(path), list_names(tmp_path)) == (b"new", 0o600, ["file"])


def test_exclusive_write_keeps_existing_file(tmp_path):
    atomic_files.write_file(path := tmp_path / "new" / "file", b"first", exist_ok=False)
    with pytest.raises(FileExistsError):
        atomic_files.write_file(path, b"second", exist_ok=False)
    assert (path.read_bytes(), get_mode(path.parent)) == (b"first", 0o700)


def test_concurrent_writers_do_not_remove_each_others_staging(tmp_path):
    names = [f"{index:02}" for index in range(40)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: atomic_files.write_file(tmp_path / name, b"x"), names))
    assert list_names(tmp_path) == names


def test_write_directory_keeps_unrelated_files_and_deletes_obsolete_files(tmp_path):
    for name in ("notes", "old", "marker"):
        (tmp_path / name).write_text("before")
    with atomic_files.write_directory(tmp_path, "marker", obsolete=["old"]) as staging:
        (staging / "marker").write_text("after")
    contents = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert contents == {"notes": "before", "marker": "after"}


def test_staging_is_kept_while_locked_and_removed_after_sigkill(tmp_path):
    command = [sys.executable, "-c", PAUSED_WRITER, tmp_path / "voice"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        atomic_files.remove_stale_staging(tmp_path)
        [staged] = tmp_path.rglob("text.txt")
        assert get_mode(staged.parent) == 0o700
        writer.send_signal(signal.SIGKILL)
    atomic_files.write_file(tmp_path / "other", b"")
    assert list_names(tmp_path) == ["other"]


@pytest.mark.parametrize("directory_exists", [False, True])
def test_voice_files_are_private(directory_exists, models_directory):
    if directory_exists:
        (models_directory / "mine").mkdir(mode=0o755)
    path = write_voice("mine", VoiceManifest(base="general"), "diary")
    assert [get_mode(file) for file in path.iterdir()] == [0o600, 0o600]
    with pytest.raises(Exists):
        write_voice("mine", VoiceManifest(base="general"), "another")
    assert (path / "text.txt").read_text() == "diary\n"


def test_enospc_in_existing_directory_is_reported(models_directory, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (models_directory / "mine").mkdir()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(PlaygroundError, match="No space left"):
        write_voice("mine", VoiceManifest(base="general"), "diary")
    assert list(models_directory.rglob("*")) == [models_directory / "mine"]
