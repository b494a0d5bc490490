"""The public API that every recipe uses. docs/reference.md describes each name.

`__init__.pyi` lists the names. Each is imported on first use, so that a command that needs no
TensorFlow starts at once.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
