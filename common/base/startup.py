"""Makes importing TensorFlow and Keras quiet and fast, and sets their environment variables.

This module imports neither, so that the launcher can apply it to a script's own import statement.
Set TF_CPP_MIN_LOG_LEVEL=0 to see everything that TensorFlow logs.
"""

import contextlib
import gc
import importlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from types import ModuleType

from common.base import garbage

_DEFAULTS = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "GRPC_VERBOSITY": "NONE",
    "TF_ENABLE_ONEDNN_OPTS": "1",  # It is off by default on some AMD processors.
    "NO_GCE_CHECK": "true",  # Never probe for a cloud metadata service.
}
# Keras imports these for audio, plots and scikit-learn, which costs over a second.
_DEFERRED_IMPORTS = ("scipy.signal", "matplotlib.pyplot", "keras.wrappers")

# The launcher sets this, so that KERAS_BACKEND and TF_USE_LEGACY_KERAS apply to a user's script.
script_chooses_keras = False


def _is_verbose() -> bool:
    return os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0"


@contextlib.contextmanager
def importing_tensorflow() -> Iterator[None]:
    """Wrap the first import of TensorFlow or Keras in this."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if not script_chooses_keras:  # The recipes need Keras 3 on TensorFlow.
        os.environ["KERAS_BACKEND"] = "tensorflow"  # It overrides ~/.keras/keras.json too.
        os.environ.pop("TF_USE_LEGACY_KERAS", None)
    with quiet(), garbage.uncollected(), _deferred(*_DEFERRED_IMPORTS):
        yield
        gc.freeze()  # The new objects are permanent, so later collections can skip them.
    if not _is_verbose() and "tensorflow" in sys.modules:
        sys.modules["tensorflow"].get_logger().setLevel(logging.ERROR)
        logging.getLogger("absl").setLevel(logging.ERROR)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Captures what native code writes to stderr, and shows it only if the block fails."""
    if _is_verbose():
        yield
        return
    sys.stderr.flush()
    with tempfile.TemporaryFile() as captured, open(os.dup(2), "wb") as stderr:
        os.dup2(captured.fileno(), 2)
        try:
            yield
        except Exception:
            captured.seek(0)
            stderr.write(captured.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(stderr.fileno(), 2)


class _Proxy(ModuleType):
    """Imports the module of the same name when one of its attributes is first used."""

    def unregister(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]

    def _real(self) -> ModuleType:
        self.unregister()
        return importlib.import_module(self.__name__)

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # `import` and `inspect` try these on every module.
            raise AttributeError(name)
        return getattr(self._real(), name)

    def __dir__(self) -> list[str]:
        return dir(self._real())


@contextlib.contextmanager
def _deferred(*names: str) -> Iterator[None]:
    """Code in the block gets a proxy for each of these modules. Later imports are not affected.

    `lazy_loader.load` cannot do this. It uses importlib's LazyLoader, which Keras's own `import`
    statement triggers on Python 3.11, and it imports the parent package of a submodule at once.
    """
    proxies = {name: _Proxy(name) for name in names if name not in sys.modules}
    sys.modules.update(proxies)
    try:
        yield
    finally:
        for proxy in proxies.values():
            proxy.unregister()
