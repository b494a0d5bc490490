"""The state of a `fit`'s callbacks: their attributes, and the files that they keep up to date."""

import os
from pathlib import Path

import numpy as np

from common.base import atomic
from common.base.backend import Nest, tf
from common.launch.fits.fit import Fit

_PLAIN = (type(None), bool, int, float, str, np.number, np.bool_, np.ndarray)
# Keras sets these again. It negates `min_delta` in a new callback's first epoch.
_NOT_SAVED = ("params", "min_delta")


class Callbacks:
    """Saves each attribute of a callback that changes in training, if it is numbers or arrays."""

    def __init__(self, fit: Fit):
        """Create it after `on_train_begin`."""
        self._logs = fit.callbacks_of("CSVLogger")
        self._boards = fit.callbacks_of("TensorBoard")
        stateless = fit.callbacks_of("ProgbarLogger") + self._logs
        self._callbacks = [each for each in fit.callbacks.callbacks if each not in stateless]
        self._initial = list(map(self._leaves, self._callbacks))
        self._fit = fit
        names = [os.fspath(each.filepath) for each in fit.callbacks_of("ModelCheckpoint")]
        self._models = [Path(name) for name in names if "{" not in name]

    def custom(self) -> list[str]:
        """The names of the script's own callbacks, which may have state that is not saved."""
        kinds = {type(callback) for callback in self._fit.callbacks.callbacks}
        return sorted(
            kind.__name__
            for kind in kinds
            if kind.__name__ == "LambdaCallback"
            or kind is not getattr(self._fit.keras.callbacks, kind.__name__, None)
        )

    def _leaves(self, callback: Nest) -> dict[str, list[object]]:
        leaves = {n: _plain_leaves(v) for n, v in vars(callback).items() if n not in _NOT_SAVED}
        if callback in self._boards:  # Its other attributes describe this process's profiler.
            leaves = {n: each for n, each in leaves.items() if type(vars(callback)[n]) is int}
        return {name: each for name, each in leaves.items() if each is not None}

    def save(self) -> dict[str, Nest]:
        attributes = [
            {
                name: getattr(callback, name)
                for name, leaves in self._leaves(callback).items()
                if name not in initial or list(map(id, leaves)) != list(map(id, initial[name]))
            }
            for callback, initial in zip(self._callbacks, self._initial, strict=True)
        ]
        return {
            "attributes": attributes,
            "logs": [_read(log.filename) for log in self._logs],
            "models": [path.read_bytes() if path.is_file() else None for path in self._models],
        }

    def restore(self, state: dict[str, Nest]) -> None:
        for callback, attributes in zip(self._callbacks, state["attributes"], strict=True):
            vars(callback).update(attributes)

    def restore_files(self, state: dict[str, Nest], next_epoch: int | None) -> None:
        """Puts each file back as it was. `next_epoch` is None if the fit had finished.

        The folds of a cross-validation often share one ModelCheckpoint file, and load it after
        `fit`. Each fold must then get its own model, and not that of a later fold.
        """
        for path, saved in zip(self._models, state["models"], strict=False):
            if saved is not None and saved != _read(str(path)):
                atomic.write(path.resolve(), saved)
        for log, saved in zip(self._logs, state["logs"], strict=True):
            log.csv_file.close()  # Keras 2 may empty the file only now.
            now, next_row = _read(log.filename), f"{next_epoch}{log.sep}".encode()
            later = now[len(saved) :] if saved else now.partition(b"\n")[2]
            # Another run may have appended its own rows since.
            if not (log.append and now.startswith(saved)) or later.startswith(next_row):
                with tf.io.gfile.GFile(log.filename, "wb") as file:
                    file.write(now := saved)
            log.csv_file = tf.io.gfile.GFile(log.filename, "a")
            self._fit.cleanup.callback(setattr, log, "append_header", log.append_header)
            log.append_header = not now


def _read(path: str) -> bytes:
    if not tf.io.gfile.exists(path):
        return b""
    with tf.io.gfile.GFile(path, "rb") as file:
        return file.read()


def _plain_leaves(value: object) -> list[object] | None:
    """The numbers, strings and arrays in a structure, or None if it holds anything else."""
    if type(value) in (list, tuple, dict):
        assert isinstance(value, list | tuple | dict)
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        leaves = list(map(_plain_leaves, parts))
        return None if None in leaves else [leaf for each in leaves for leaf in each or ()]
    if isinstance(value, tf.Tensor | np.ndarray):
        return None if np.asarray(value).dtype == object else [value]
    return [value] if isinstance(value, _PLAIN) else None
