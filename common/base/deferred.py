"""Putting off the modules that a library imports for features which a run seldom uses."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType


class _Deferred(ModuleType):
    """Imports the module of its name when something in it is first asked for."""

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]

    def _real(self) -> ModuleType:
        self.withdraw()
        return importlib.import_module(self.__name__)

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # `import` and `inspect` try these on every module.
            raise AttributeError(name)
        return getattr(self._real(), name)

    def __dir__(self) -> list[str]:
        return dir(self._real())


@contextlib.contextmanager
def imports(*names: str) -> Iterator[None]:
    """Code in the block gets a proxy for each of these modules. Later imports are as ever.

    importlib's LazyLoader cannot do this: on Python 3.11 an `import` statement sets it off.
    """
    proxies = {name: _Deferred(name) for name in names if name not in sys.modules}
    sys.modules.update(proxies)
    try:
        yield
    finally:
        for proxy in proxies.values():
            proxy.withdraw()
