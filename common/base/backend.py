"""Imports TensorFlow and Keras quietly, with the switches that must be set beforehand.

Write `from common.base.backend import keras, tf`. This starts no TensorFlow context, so the devices
can still be chosen afterwards. Set TF_CPP_MIN_LOG_LEVEL=0 to see all that TensorFlow logs.
"""

import contextlib
import gc
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, TypeAlias

from common.base import deferred, garbage

__all__ = ["Nest", "keras", "local_cpu", "quiet", "tf"]

# An array or a tensor, or tuples, lists and dicts of them, in a structure that the recipe chooses.
Nest: TypeAlias = Any

if any(word.startswith("--log_device_placement") for word in sys.argv):
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "0")  # Placements are logged as INFO.
_VERBOSE = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "0"
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # Off by default on some AMD processors.
os.environ.setdefault("NO_GCE_CHECK", "true")  # Never probe for a cloud metadata service.
os.environ["KERAS_BACKEND"] = "tensorflow"  # Whatever ~/.keras/keras.json says.


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Holds back what native code writes to stderr, and shows it only if the block fails."""
    if _VERBOSE:
        yield
        return
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            stderr.write(held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(stderr.fileno(), 2)


# Keras imports these for audio, plots and scikit-learn, which costs over a second.
_SELDOM_USED = ("scipy.signal", "matplotlib.pyplot", "keras.wrappers")

with quiet(), garbage.uncollected(), deferred.imports(*_SELDOM_USED):
    import keras
    import tensorflow as tf

    gc.freeze()  # What they made lasts, so no later collection need look at it.

if not _VERBOSE:
    tf.get_logger().setLevel(logging.ERROR)
    logging.getLogger("absl").setLevel(logging.ERROR)


def local_cpu() -> str:
    """The full name of this process's CPU, whose job and task change when it joins a cluster."""
    from tensorflow.python.eager import context

    return context.context().host_address_space() + "/device:CPU:0"
