"""Writing a SavedModel that loads on any machine, with none of this project's code."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from common.base import console
from common.base.backend import Nest, local_cpu, tf
from common.base.errors import UserError
from common.base.settings.run import RunSettings
from common.nn import recurrent


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """Build the model to export in here: on this CPU, in float32, whatever trained it."""
    with tf.device(local_cpu()), recurrent.portable():
        yield


def folder(settings: RunSettings) -> Path:
    return Path(settings.export_dir or Path(settings.model_dir, "export")).expanduser()


def vocabulary(words: Sequence[str]) -> tf.lookup.StaticHashTable:
    """A lookup table that counts the words from 1, and gives 0 for any other."""
    entries = tf.lookup.KeyValueTensorInitializer(["", *words], tf.range(len(words) + 1))
    return tf.lookup.StaticHashTable(entries, 0)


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
    if target.is_file() or (any(target.glob("*")) and not (target / "saved_model.pb").exists()):
        raise UserError(f"{target} holds something else. Choose another --export_dir.")
    module = tf.Module()
    module.uses = [getattr(item, "_value", item) for item in uses]  # Unwraps Keras's variables.
    for name, function in functions.items():
        setattr(module, name, function)
    signatures = {"serving_default": next(iter(functions.values())), **functions}
    target.mkdir(parents=True, exist_ok=True)
    with scope(), tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        options = tf.saved_model.SaveOptions(experimental_io_device=local_cpu())
        tf.saved_model.save(module, scratch, signatures, options)
        for name, content in (files or {}).items():
            Path(scratch, name).write_bytes(content)
        shutil.copytree(scratch, target, dirs_exist_ok=True, copy_function=os.replace)
        os.chmod(target, Path(target, "variables").stat().st_mode)  # Not the scratch folder's.
    console.say(f"Exported a SavedModel to {target}.")
    return target
