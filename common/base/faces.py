"""A face names what its package offers, and imports each name only when it is first used.

So a command that needs no TensorFlow starts at once, and the Estimator's environment can lack the
libraries of the other recipes.
"""

import ast
import importlib
import inspect
import sys
from collections.abc import Callable


def lazily(face: str) -> Callable[[str], object]:
    """A module's `__getattr__`, which serves the imports under its `if TYPE_CHECKING:`."""
    module = sys.modules[face]
    homes = {
        alias.name: node.module
        for node in ast.walk(ast.parse(inspect.getsource(module)))
        if isinstance(node, ast.ImportFrom) and node.module
        for alias in node.names
    }

    def resolve(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {face!r} has no attribute {name!r}")
        home = importlib.import_module(homes[name])
        if not hasattr(home, name):
            importlib.import_module(f"{homes[name]}.{name}")
        return getattr(home, name)

    return resolve
