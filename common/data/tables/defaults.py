"""Automatic defaults: hyperparameters chosen from the task and the size of the table.

The rules were tuned on rows held out of training data. A run stores the values that they gave, so
changing a rule never changes a stored run.
"""

import dataclasses
import math
from typing import TypeVar

import numpy as np

from common.base import console
from common.base.settings.run import RunSettings
from common.data.tables.reading import Table
from common.data.tables.schema import Schema
from common.data.tables.settings import Automatic

S = TypeVar("S", bound=RunSettings)

MAX_DEEP_INPUTS = 2048
SMALL_TABLE = 5000  # Rows.


def with_automatic_defaults(settings: S, schema: Schema, table: Table) -> S:
    """Replaces each flag that still has its `automatic` default, and keeps all the others.

    `table` holds the training rows.
    """
    curves = "deep" in getattr(settings, "model_type", "") and all(
        getattr(settings, name, False) for name in ("numeric_embeddings", "curves")
    )
    task = schema.label.task
    rows = int(np.isfinite(schema.label.encode(table, warn=lambda _: None)).sum())
    per_epoch = max(math.ceil(rows / settings.batch_size), 1)
    chosen: dict[str, float] = {}

    def choose(name: str, value: float) -> None:
        current = getattr(settings, name, None)
        if isinstance(current, Automatic) or (name == "train_steps" and not current):
            chosen[name] = value

    if not settings.train_epochs:
        choose("train_steps", max(_steps(task, rows), 5 * per_epoch))
    total_steps = int(chosen.get("train_steps") or settings.total_steps(per_epoch))
    steps_between_evals = min(max(total_steps // (20 if rows < SMALL_TABLE else 10), 10), 200)
    choose("epochs_between_evals", max(steps_between_evals // per_epoch, 1))
    if "train_steps" in chosen and rows < SMALL_TABLE:  # Most of these overfit long before the end.
        choose("patience", 6)
    choose("dropout", _dropout(task, rows))
    factor = _rate_factor(task, rows, max(total_steps, 1))
    choose("learning_rate", round(factor * settings.learning_rate, 12))
    # Members differ most over many classes. Two to a fold then also calibrate better than one.
    choose("members", getattr(settings, "members", 1) * (2 if task == "multiclass" else 1))
    # A table with very many columns gets narrower embeddings.
    width = int(getattr(settings, "embedding_dim", 1))
    widest = max(MAX_DEEP_INPUTS // (len(schema.numeric) + len(schema.categorical)), 1)
    choose("embedding_dim", min(width, widest) if curves else width)
    choose("column_rate_scale", _column_rate_scale(task, schema.rows, curves))
    if chosen:
        flags = " ".join(f"--{name}={value:g}" for name, value in chosen.items())
        console.say(f"Automatic defaults: {flags}")
    return dataclasses.replace(settings, **chosen)  # type: ignore[arg-type]


def _steps(task: str, rows: int) -> int:
    """A binary label carries the least information, so its model overfits soonest."""
    if task == "binary":
        return min(max(rows // 30, 300), 1000)
    if task == "multiclass":
        return min(max(rows // 5, 600), 3000)
    return min(max(rows // 12, 600), 1700)


def _rate_factor(task: str, rows: int, steps: int) -> float:
    """A short run at a high learning rate ends with the same error as a long run at a low one.

    A small table overfits before the rate has decayed, so it keeps the low one.
    """
    if task == "binary":
        factor = min(rows / 3000, 3, 3000 / steps)
    else:
        factor = min(rows / 2500, 3) if task == "multiclass" else min(rows / 1200, 8, 9500 / steps)
    return round(max(factor, 1), 1)


def _dropout(task: str, rows: int) -> float:
    if task == "regression":
        return 0.0
    return 0.1 if task == "multiclass" and rows >= 3000 else 0.3


def _column_rate_scale(task: str, rows: int, curves: bool) -> float:
    """The wide weights of single columns must grow large, so they need a high learning rate.

    Learned curves already capture what a bucket does. With curves, the wide weights add mostly
    noise unless there are many rows, so they learn slowly on a small table.
    """
    if not curves:
        return 10.0
    return 0.3 if task == "regression" else min(max((rows / 10_000) ** 2, 0.3), 10.0)
