import shutil
from pathlib import Path

import pytest

from playground.runtime import paths


@pytest.fixture
def reference(tmp_path, monkeypatch):
    """A mutable copy of the reference files, with an empty cache and no models installed."""
    monkeypatch.setenv("PLAYGROUND_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PLAYGROUND_MODELS", str(tmp_path / "own"))
    monkeypatch.setattr(paths, "BUNDLED_MODELS", tmp_path / "bundled")
    return shutil.copytree(Path(__file__).parents[1] / "reference", tmp_path / "reference")
