"""What import-linter cannot say: which modules start without TensorFlow, and what a recipe uses."""

import ast
import importlib
import re
import textwrap

import pytest

from tests.support import ROOT, python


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


def loaded_with(name):
    """All that importing a module loads."""
    found, waiting = set(), {name}
    while waiting:
        found |= waiting
        trees = [ast.parse(path.read_text()) for path in map(module_path, waiting) if path]
        waiting = {module for tree in trees for module in imported(tree.body)} - found
    return found


def modules(pattern):
    paths = sorted(path.relative_to(ROOT).with_suffix("") for path in ROOT.glob(pattern))
    assert paths
    return [".".join(path.parts) for path in paths]


def test_nothing_shipped_imports_the_checkouts_tools():
    for name in modules("common/**/*.py") + modules("recipes/*.py"):
        anywhere = imported(ast.walk(ast.parse(module_path(name).read_text())))
        packages = {module.split(".")[0] for module in anywhere}
        assert not packages & {"examples", "benchmarks", "tools", "tests"}, name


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


def test_what_keras_seldom_uses_loads_only_when_it_is_used(tmp_path):
    script = f"""
        import sys
        import numpy as np
        from common import keras
        loaded = {{"scipy.signal", "matplotlib.pyplot", "sklearn"}} & set(sys.modules)
        assert not loaded, loaded

        assert "SKLearnClassifier" in dir(keras.wrappers)
        import sklearn.base
        assert issubclass(keras.wrappers.SKLearnClassifier, sklearn.base.ClassifierMixin)
        keras.visualization.plot_image_gallery(np.zeros((1, 4, 4, 3)), path="{tmp_path}/plot.png")
        from keras.src.utils.audio_dataset_utils import signal
        assert len(signal.resample(np.ones(8), 4)) == 4
        import matplotlib.pyplot
        assert matplotlib.pyplot.__file__.endswith("pyplot.py")
    """
    done = python("-c", textwrap.dedent(script), cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", modules("recipes/[!_]*.py") + modules("examples/[!_]*.py"))
def test_a_recipe_imports_only_the_public_api_and_has_real_types(name):
    source = module_path(name).read_text()
    lines = re.findall(r"^ *from (common\S*) import (.*)", source, re.MULTILINE)
    assert 1 <= len(lines) <= 6
    assert {module for module, _ in lines} <= {"common", "common.data", "common.nn"}
    assert any("devices" in names for _, names in lines)
    assert len(re.findall(r"\bAny\b", source)) <= 3


@pytest.mark.parametrize("package", ["common", "common.devices", "common.data", "common.nn"])
def test_the_reference_has_every_name_of_the_public_api(package):
    module, page = importlib.import_module(package), (ROOT / "docs/reference.md").read_text()
    described = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", page))))
    assert set(module.__all__) - described == set()
    assert all(getattr(module, name) is not None for name in module.__all__)
