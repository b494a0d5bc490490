"""Imports point one way: recipes, then common's layers from the top down."""

import ast
import functools

import pytest

from tests.support import ROOT


def module_path(name):
    path = ROOT / name.replace(".", "/")
    return next((p for p in (path.with_suffix(".py"), path / "__init__.py") if p.exists()), None)


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@functools.cache
def loaded_with(name, above=()):
    """All that importing a module loads. Fails on a cycle."""
    assert name not in above, f"an import cycle: {above}"
    direct = set(imported(ast.parse(module_path(name).read_text()).body))
    return direct.union(*(loaded_with(n, (*above, name)) for n in direct if module_path(n)))


def modules(pattern):
    paths = sorted(path.relative_to(ROOT).with_suffix("") for path in ROOT.glob(pattern))
    assert paths
    return [".".join(path.parts) for path in paths]


def test_nothing_shipped_imports_a_recipe_or_the_checkouts_tools():
    for name in modules("common/**/*.py") + modules("recipes/*.py"):
        anywhere = imported(ast.walk(ast.parse(module_path(name).read_text())))
        packages = {module.split(".")[0] for module in (*anywhere, *loaded_with(name))}
        assert not packages & {"recipes", "benchmarks", "tools", "tests"}, name


@pytest.mark.parametrize(
    "pattern",
    [
        *("common/hardware/gpus/*.py", "common/data/files/*.py", "common/nn/metrics/*.py"),
        *("common/devices.py", "common/autogpu.py", "common/worker.py"),
    ],
)
def test_these_load_no_tensorflow(pattern):
    for name in modules(pattern):
        assert not loaded_with(name) & {"tensorflow", "keras", "tensorflow_datasets"}, name


@pytest.mark.parametrize("package", ["hardware", "nn", "data"])
def test_the_lower_layers_know_nothing_of_runs(package):
    for name in modules(f"common/{package}/*.py"):
        assert not [n for n in loaded_with(name) if n.startswith("common.training")], name
