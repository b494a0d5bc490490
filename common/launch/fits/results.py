"""What a finished `fit` reported, in the form of a recipe's results.json."""

import hashlib

import numpy as np

from common.base.backend import Nest, tf
from common.launch.fits.fit import Fit


def collect(fit: Fit) -> None:
    """Keeps each epoch's metrics in `fit.epoch_logs`."""

    def note(epoch: int, logs: dict[str, Nest] | None = None) -> None:
        fit.epoch_logs.append({"epoch": epoch, "step": fit.step, "logs": _scalars(logs)})

    fit.after("on_epoch_end", note)


def of(fit: Fit) -> dict[str, object]:
    """The metrics of the last epoch, or of the one whose weights EarlyStopping restored.

    JSON has no NaN or infinity, so such a metric is None.
    """
    epochs = fit.epoch_logs
    for stopping in fit.callbacks_of("EarlyStopping"):
        if stopping.restore_best_weights and stopping.best_weights is not None:
            epochs = [each for each in epochs if each["epoch"] <= stopping.best_epoch]
    latest = {name: value for each in epochs for name, value in each["logs"].items()}
    logs = {name: value if np.isfinite(value) else None for name, value in latest.items()}
    validation = {name[4:]: logs.pop(name) for name in list(logs) if name.startswith("val_")}
    return {
        "step": fit.step,
        "best_step": epochs[-1]["step"] if epochs else 0,
        "train": logs,
        "validation": validation,
        **_validation_examples(fit.arguments),
    }


def _scalars(logs: dict[str, Nest] | None) -> dict[str, float]:
    """The metrics that are single numbers."""
    arrays = {name: np.asarray(value) for name, value in (logs or {}).items() if _is_number(value)}
    return {name: float(a) for name, a in arrays.items() if not a.ndim and a.dtype.kind in "fiu"}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.generic | np.ndarray | tf.Tensor)


def _validation_examples(arguments: dict[str, Nest]) -> dict[str, str]:
    """A hash of the validation targets, which shows whether two runs' metrics are comparable."""
    given, share = arguments["validation_data"], 1.0
    if given is None:
        targets, share = arguments["y"], arguments["validation_split"]
    else:
        targets = given[1] if isinstance(given, tuple | list) and len(given) > 1 else None
    parts = [part for part in tf.nest.flatten(targets) if hasattr(part, "__array__")]
    if not (parts and share) or any(isinstance(part, tf.RaggedTensor) for part in parts):
        return {}
    digest = hashlib.sha256()
    for array in map(np.asarray, parts):
        rows = array[int(len(array) * (1.0 - share)) :]
        digest.update((rows.astype(str) if rows.dtype == object else rows).tobytes())
    return {"validation_examples": digest.hexdigest()}
