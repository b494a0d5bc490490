"""--init_from: reads the weights of the run that a new run starts from, and never changes it."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from common.base import console
from common.base.backend import keras
from common.base.errors import UserError
from common.hardware.hosts import Hosts
from common.hardware.saver import Saver
from common.training import migrations
from common.training.folder import RunFolder
from common.training.migrations import Weights


def check_paths(source: Path, target: Path) -> None:
    if target.resolve().is_relative_to(source.resolve()):
        raise UserError(
            f"--init_from={source} is never changed, so the new run needs a folder outside it. "
            "Name one with --model_dir."
        )


@contextlib.contextmanager
def opened(path: Path, recipe: str, hosts: Hosts) -> Iterator[RunFolder]:
    """The folder needs to exist only on the chief host."""
    with RunFolder(path, recipe).as_the_chief_has_it(hosts) as folder:
        if not folder.is_trained():
            raise UserError(f"--init_from={path} holds no trained run. Name a run's --model_dir.")
        yield folder


def load_weights(
    source: RunFolder, models: Mapping[str, keras.Model], best: bool, may_grow: bool
) -> None:
    """With `may_grow`, a weight may be larger than the saved one. The rest stays as initialized."""
    record = source.any_record()
    if not source.checkpoints.paths():
        raise UserError(
            f"--init_from={source.path} is a run of {record.recipe}, another kind of model."
        )
    checkpoint = source.checkpoints.chosen(best)
    for group, model in models.items():
        saver, values = Saver({group: model.variables}), dict(checkpoint.values)
        if group != "model" and not any(name.startswith(f"{group}/") for name in values):
            console.warn(f"--init_from has no weights for {model.name}, so it starts untrained.")
            continue
        values = _adapted(values, saver, may_grow)
        if misfit := saver.misfit(values):
            raise UserError(
                f"--init_from={source.path}, a run of {record.recipe}, does not fit this model: "
                f"{misfit}.\nName a run of this model, or leave the flag out."
            )
        saver.restore(values)
    console.say(f"Starting from step {checkpoint.progress['step']} of {source.path}.")


def _adapted(values: Weights, saver: Saver, may_grow: bool) -> dict[str, np.ndarray]:
    """The saved weights with the model's names and, with `may_grow`, with its sizes."""
    fresh = saver.snapshot() if may_grow else {}
    renamed = migrations.weights(values, lambda old: saver.misfit(_all_grown(old, fresh)))
    return _all_grown(renamed, fresh)


def _all_grown(old: Weights, fresh: Weights) -> dict[str, np.ndarray]:
    return {**old, **{name: _grown(old[name], fresh[name]) for name in old.keys() & fresh.keys()}}


def _grown(old: np.ndarray, fresh: np.ndarray) -> np.ndarray:
    if old.ndim != fresh.ndim or np.greater(old.shape, fresh.shape).any():
        return old
    grown = fresh.copy()
    grown[tuple(map(slice, old.shape))] = old
    return grown
