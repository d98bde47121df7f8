"""Imports follow the layer order in docs/architecture.md, and form no cycle."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "playground").rglob("*.py")
}


def read_layer_indexes():
    """Return the table row of each module or package in playground/. The top row is 0."""
    text = (ROOT / "docs/architecture.md").read_text("utf-8")
    table = text.partition("| In `playground/` |")[2].partition("\n\n")[0]
    return {
        name: index
        for index, cell in enumerate(re.findall(r"^\|(.*?)\|", table, re.M))
        for name in re.findall(r"`(\w+)(?:/|\.py)`", cell)
    }


def list_imports(path):
    """Yield every imported module, including lazy, local and TYPE_CHECKING imports."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import."
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                yield name if name in MODULES else node.module


# The package's own __init__.py and __main__.py are outside the layers.
IMPORTS = {
    name: set(list_imports(path)) - {"playground"}
    for name, path in MODULES.items()
    if name not in ("playground", "playground.__main__")
}


def get_layer(module):
    return module.split(".")[1]


def test_table_lists_every_package_and_no_other():
    assert set(read_layer_indexes()) == set(map(get_layer, IMPORTS))


def test_no_module_imports_a_higher_layer():
    indexes = read_layer_indexes()
    upward = {
        (module, imported)
        for module, imports in IMPORTS.items()
        for imported in imports & MODULES.keys()
        if indexes[get_layer(imported)] < indexes[get_layer(module)]
    }
    assert upward == set()


def test_import_graph_is_acyclic():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())  # Raises CycleError.
    assert set(order) >= IMPORTS.keys()


@pytest.mark.parametrize(
    ("layers", "forbidden"),
    [
        (
            "engine tasks sampling architectures",
            r"numba|llvmlite|ctypes|torch|.*backends\.(cpu|torch)",
        ),
        (
            "sdk documents tasks engine models backends sampling tokenization protocol",
            "gevent|flask",
        ),
    ],
)
def test_layers_do_not_import_implementation_details(layers, forbidden):
    violations = {
        (module, imported)
        for module, imports in IMPORTS.items()
        for imported in imports
        if get_layer(module) in layers.split() and re.match(forbidden, imported)
    }
    assert violations == set()


def test_engine_and_tasks_load_no_kernel_indirectly():
    modules = [module for module in IMPORTS if get_layer(module) in ("engine", "tasks")]
    code = f"import sys, {', '.join(modules)}; print('numba' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
