"""TensorFlow and Keras, for the rest of the project: `from common.base.backend import keras, tf`.

Importing this starts no TensorFlow context, so the devices can still be chosen afterwards.
"""

from typing import Any, TypeAlias

from common.base.startup import importing_tensorflow, quiet

__all__ = ["Nest", "keras", "quiet", "tf"]

# An array or a tensor, or tuples, lists and dicts of them, in a structure that the recipe chooses.
Nest: TypeAlias = Any

with importing_tensorflow():
    import keras
    import tensorflow as tf
