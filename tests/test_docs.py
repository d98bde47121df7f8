"""The manual's examples run, and its tables list every option and limit."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from playground.protocol.limits import Limits
from playground.protocol.options import GenerateOptions, Trait, get_option_names
from tests import references

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
EXAMPLES = [
    pytest.param(language, code, id=f"{page}-{language}")
    for page in ("quickstart", "http", "websocket", "python")
    for language, code in re.findall(
        r"```(\w+)\n(.*?)```", (DOCS / f"{page}.md").read_text("utf-8"), re.S
    )
    if "playground serve" not in code  # `playground serve` never exits.
]


@pytest.fixture
def working_directory(tmp_path):
    """A temporary directory with the input files that the examples read."""
    for name in ("chapter.txt", "novel.txt"):
        shutil.copy(ROOT / "benchmarks/story.txt", tmp_path / name)
    (tmp_path / "project").mkdir()
    shutil.copy(references.DIRECTORY / "fastai2/export.pkl", tmp_path / "project")
    return tmp_path


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_documentation_examples_exit_successfully(server, working_directory, language, code):
    code = code.replace(":8000", f":{server.port}").replace("curl ", "curl --fail-with-body ")
    program = [sys.executable] if language == "python" else ["bash", "-eo", "pipefail"]
    env = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        # Isolate the models that an example creates from the shared test server.
        "PLAYGROUND_MODELS": str(working_directory / "models"),
    }
    run = subprocess.run(
        [*program, "-c", code], capture_output=True, cwd=working_directory, env=env
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout


@pytest.mark.parametrize(("page", "schema"), [("options", GenerateOptions), ("deploy", Limits)])
def test_tables_list_every_schema_field(page, schema):
    first_cells = re.findall(r"^\|(.*?)\|", (DOCS / f"{page}.md").read_text("utf-8"), re.M)
    assert set(schema.__struct_fields__) <= set(re.findall(r"`(\w+)`", "".join(first_cells)))


def test_steerable_options_are_listed():
    listed = re.search(
        r"`steer` can change (.*?)\.", (DOCS / "websocket.md").read_text("utf-8"), re.S
    )
    assert set(re.findall(r"`(\w+)`", listed[1])) == set(get_option_names(Trait.STEERABLE))
