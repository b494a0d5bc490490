"""A face names what its package offers, and imports each name only when it is first used.

So a command that needs no TensorFlow starts at once, and the Estimator's environment can lack the
libraries of the other recipes.
"""

import ast
import functools
import importlib
import inspect
import sys
from collections.abc import Callable


def lazily(face: str) -> Callable[[str], object]:
    """A module's `__getattr__`, which serves the imports under its `if TYPE_CHECKING:`."""

    def resolve(name: str) -> object:
        homes = {} if name.startswith("__") else _homes(face)
        if name not in homes:
            raise AttributeError(f"module {face!r} has no attribute {name!r}")
        home = vars(importlib.import_module(homes[name]))
        return home[name] if name in home else importlib.import_module(f"{homes[name]}.{name}")

    return resolve


@functools.cache
def _homes(face: str) -> dict[str, str]:
    tree = ast.parse(inspect.getsource(sys.modules[face]))
    return {
        alias.name: node.module
        for block in tree.body
        if isinstance(block, ast.If)
        for node in block.body
        if isinstance(node, ast.ImportFrom) and node.module
        for alias in node.names
    }
