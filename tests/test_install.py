"""The lock file, and the installation of the wheel in a virtual environment without torch."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import requests
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.references import CHECKPOINTS
from tests.serving import Server

ROOT = Path(__file__).parents[1]
LOCK = ROOT / "requirements.lock"


def test_lock_file_pins_every_declared_dependency_without_a_url():
    pins = [Requirement(line) for line in LOCK.read_text("utf-8").splitlines()]
    assert [pin for pin in pins if pin.url or not str(pin.specifier).startswith("==")] == []
    versions = {pin.name: str(pin.specifier).removeprefix("==") for pin in pins}
    config = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    groups = [config["build-system"]["requires"], config["project"]["dependencies"]]
    for group in [*groups, *config["project"]["optional-dependencies"].values()]:
        for requirement in map(Requirement, group):
            assert versions[canonicalize_name(requirement.name)] in requirement.specifier
    assert '"resolved"' not in (ROOT / "package-lock.json").read_text("utf-8")


def test_installed_wheel_serves_page_and_models_despite_unwritable_cache(tmp_path):
    def run_command(*command):
        subprocess.run(command, check=True, cwd=tmp_path)

    bin_directory = tmp_path / "env" / ("Scripts" if sys.platform == "win32" else "bin")
    run_command(
        sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT
    )
    run_command(sys.executable, "-m", "venv", "--without-pip", "env")
    pip = [sys.executable, "-m", "pip", "--python", bin_directory / "python"]
    run_command(
        *pip, "install", "--quiet", "--no-compile", "-c", LOCK, next(tmp_path.glob("*.whl"))
    )
    assert not list((tmp_path / "env").rglob("site-packages/torch"))

    arguments = ["austen", CHECKPOINTS["txl_holmes"]]
    program = [bin_directory / "playground"]
    # A new installation path and an unwritable cache each recompile every kernel, so one server
    # tests both. NUMBA_OPT=0 skips LLVM's optimization passes.
    (tmp_path / "file").touch()
    environment = os.environ | {"NUMBA_OPT": "0", "PLAYGROUND_CACHE": str(tmp_path / "file/cache")}
    with Server(*arguments, cwd=tmp_path, env=environment, program=program) as server:
        assert "<title>" in requests.get(server.url).text
        assert "Connection" in requests.get(f"{server.url}/static/dist/main.js").text
        for name in ("austen", "txl_holmes"):
            assert requests.get(f"{server.url}/predict/{name}?seed=1").json()["prediction"]
        assert "Cannot write to the cache" in server.log
        server.process.terminate()
        assert server.process.wait(20) == 0
    train = [bin_directory / "playground", "train", __file__, "--name", "mine"]
    assert "[train]" in subprocess.run(train, capture_output=True, text=True).stderr
