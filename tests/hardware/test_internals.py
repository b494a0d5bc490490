"""Private TensorFlow and Keras names: they are checked at start, and kept in two modules."""

import ast
import re

import pytest

from common.base import internals
from common.base.backend import keras, tf
from common.base.errors import UserError
from tests.support import ROOT

HOMES = {"common/base/internals.py", "common/launch/internals.py"}
PRIVATE_MODULE = re.compile(
    r"^(tensorflow|keras|tf_keras|tensorflow_estimator)\.(python|src|compiler|core|tsl)\b"
)
STANDARD_LIBRARY = {"_exit", "_getframe", "_replace", "_asdict", "_fields", "_make"}
OPENPYXL = {"_get_source"}  # pyproject.toml caps its version.
OUR_TAGS = {"_embedding_lookup"}  # Attributes of our own that we put on tensors.


def test_the_installed_versions_have_every_name():
    internals.check()
    assert tf.__version__.rpartition(".")[0] in internals.TESTED_VERSIONS
    assert keras.__version__.rpartition(".")[0] in internals.TESTED_VERSIONS


def test_a_keras_that_would_sum_gradients_twice_is_refused(monkeypatch):
    def update_step(self, gradients, *_):
        return self._renamed_all_reduce(gradients)

    monkeypatch.setattr(keras.Optimizer, "_backend_update_step", update_step)
    with pytest.raises(UserError, match=r"(?s)_all_reduce_sum_gradients.*tested versions"):
        internals.check()


def test_a_missing_name_is_refused(monkeypatch):
    monkeypatch.delattr(tf.distribute.MirroredStrategy, "_collective_key_base")
    with pytest.raises(UserError, match="_collective_key_base"):
        internals.check()


def is_private(name):
    return name == "__internal__" or (
        re.fullmatch(r"_[a-zA-Z]\w*", name) and not name.endswith("__")
    )


def private_names(tree, ours):
    """Private modules that `tree` imports, and private attributes that are not among `ours`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from filter(PRIVATE_MODULE.match, (prefix + each.name for each in node.names))
        elif isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in ours:
            yield node.attr
        elif isinstance(node, ast.Call) and re.search(r"attr$|\)\.get$", ast.unparse(node.func)):
            texts = [each.value for each in node.args if isinstance(each, ast.Constant)]
            yield from (each for each in texts if is_private(str(each)) and each not in ours)


def is_stored(node, kind):
    return isinstance(node, kind) and isinstance(node.ctx, ast.Store)


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif is_stored(node, ast.Name):
            yield node.id
        elif is_stored(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls"):
            yield node.attr


def test_private_names_are_used_in_two_modules_only():
    paths = [path for part in ("common", "recipes") for path in (ROOT / part).rglob("*.py")]
    trees = {str(path.relative_to(ROOT)): ast.parse(path.read_text()) for path in paths}
    trees = {path: tree for path, tree in trees.items() if path not in HOMES}
    ours = STANDARD_LIBRARY.union(OUR_TAGS, OPENPYXL, *map(defined_names, trees.values()))
    found = {path: sorted(set(private_names(tree, ours))) for path, tree in trees.items()}
    assert {path: names for path, names in found.items() if names} == {}
