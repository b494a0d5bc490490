"""Writing a SavedModel that loads on any machine, with none of this project's code."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from common.base import console, exports
from common.base.backend import Nest, keras, tf
from common.base.internals import local_cpu
from common.base.settings.run import RunSettings
from common.nn import recurrent


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """Build the model to export in this block. It is then on the local CPU, in float32."""
    with tf.device(local_cpu()), recurrent.portable():
        yield


def folder(settings: RunSettings) -> Path:
    return Path(settings.export_dir or Path(settings.model_dir, "export")).expanduser()


def save(
    settings: RunSettings,
    functions: Mapping[str, Callable[..., Nest]],
    uses: Sequence[object],
    files: Mapping[str, bytes] | None = None,
) -> Path:
    """Exports `tf.function`s that have an input signature. The first is `serving_default` too.

    `uses` lists the variables and lookup tables that they read. `files` go beside the model.
    """
    target = folder(settings)
    module = tf.Module()
    module.uses = [item.value if isinstance(item, keras.Variable) else item for item in uses]
    for name, function in functions.items():
        setattr(module, name, function)
    signatures = {"serving_default": next(iter(functions.values())), **functions}
    with scope(), exports.replacing(target) as scratch:
        options = tf.saved_model.SaveOptions(experimental_io_device=local_cpu())
        tf.saved_model.save(module, str(scratch), signatures, options)
        for name, content in (files or {}).items():
            (scratch / name).write_bytes(content)
    console.say(f"Exported a SavedModel to {target}.")
    return target
