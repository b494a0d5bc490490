"""Lets the script import TensorFlow and Keras itself, and tells the launcher when it has.

Scripts set KERAS_BACKEND and similar variables in their first lines. Those would have no effect if
the launcher had imported TensorFlow before them.
"""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from common.base import command, startup
from common.base.errors import UserError
from common.launch.claim import ignoring_children

_LIBRARIES = ("tensorflow", "keras", "tf_keras", "tensorflow_estimator")
_OUR_PACKAGE = sys.modules["common"]
_hidden: dict[str, ModuleType] = {}  # Our modules, while the script's own `common` has the name.
_after_import: dict[str, Callable[[ModuleType], None]] = {}


def installed_version(distribution: str) -> str:
    """The version of an installed package, or an empty string. It imports nothing."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return ""


def install_keras_2_command() -> str:
    release = ".".join(installed_version("tensorflow").split(".")[:2])
    return f"{command.python()} -m pip install 'tf-keras=={release}.*'"


def wants_keras_2() -> bool:
    return os.environ.get("TF_USE_LEGACY_KERAS") in ("true", "True", "1")  # As TensorFlow reads it.


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Calls `action` with a module once it is imported. It needs an installed `Watcher`."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        _after_import[name] = action


class Watcher:
    """An import hook. It calls `on_import` once no import of a library is half finished."""

    def __init__(self, on_import: Callable[[], None]):
        self._on_import = on_import
        self._depth = 0
        self._in_library = False

    def install(self) -> None:
        startup.script_chooses_keras = True
        sys.meta_path.insert(0, self)
        self.notify()

    def notify(self) -> None:
        self._depth += 1  # The callback imports modules too.
        try:
            with our_package(), ignoring_children():
                self._on_import()
        finally:
            self._depth -= 1

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if package == "keras" and _keras_means_tf_keras():
            return _alias(name)
        is_ours = package == "common" and sys.modules.get("common") is _OUR_PACKAGE
        if name not in (*_LIBRARIES, *_after_import) and not is_ours:
            return None
        finders = [finder for finder in sys.meta_path if finder is not self]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._execute(execute, module)  # type: ignore[method-assign]
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        is_new = module.__name__ == "tensorflow" or "tensorflow" not in sys.modules
        is_first = is_new and module.__name__ in _LIBRARIES and not self._in_library
        with contextlib.ExitStack() as importing:
            self._depth += 1
            importing.callback(lambda: setattr(self, "_depth", self._depth - 1))
            if is_first:
                self._in_library = True
                importing.callback(setattr, self, "_in_library", False)
                _check_keras_2()
                importing.enter_context(ignoring_children())
                importing.enter_context(startup.importing_tensorflow())
            execute(module)
        if action := _after_import.pop(module.__name__, None):
            action(module)
        if not self._depth:
            self.notify()


def _check_keras_2() -> None:
    if not wants_keras_2() or installed_version("tf_keras"):
        return
    if installed_version("keras").startswith("2."):
        del os.environ["TF_USE_LEGACY_KERAS"]  # In TensorFlow 2.15, `keras` is Keras 2 already.
    else:
        raise UserError(
            "TF_USE_LEGACY_KERAS asks for Keras 2, but tf-keras is not installed.\n"
            f"Install it with: {install_keras_2_command()}"
        )


def _keras_means_tf_keras() -> bool:
    """TF_USE_LEGACY_KERAS changes only `tf.keras`, but many Keras 2 scripts `import keras`."""
    if "keras" in sys.modules:
        return sys.modules["keras"].__name__ == "tf_keras"
    return wants_keras_2() and bool(installed_version("tf_keras"))


class _AliasLoader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        del sys.modules[name]
        sys.modules[name] = importlib.import_module(f"tf_{name}")


def _alias(name: str) -> ModuleSpec | None:
    real = importlib.util.find_spec(f"tf_{name}")
    return real and ModuleSpec(name, _AliasLoader(), origin=real.origin)  # type: ignore[arg-type]


def yield_package_name(folder: str) -> None:
    """Many projects have a `common` of their own. If the script's folder has one, it wins."""
    theirs = PathFinder.find_spec("common", [folder])
    if not theirs or theirs.origin == _OUR_PACKAGE.__file__:
        return
    if theirs.origin or any(Path(folder, "common").rglob("*.py")):  # Not just a folder of data.
        _hidden.update(_remove_common())


@contextlib.contextmanager
def our_package() -> Iterator[None]:
    """In this block, `common` is this project's package, even if the script has its own."""
    if not _hidden:
        yield
        return
    theirs = _remove_common()
    sys.modules.update(_hidden)
    _hidden.clear()
    try:
        yield
    finally:
        _hidden.update(_remove_common())
        sys.modules.update(theirs)


def _remove_common() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] == "common"]
    return {name: sys.modules.pop(name) for name in names}
