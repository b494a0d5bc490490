"""The outcome of a sweep, as a table and as TensorBoard's HParams. Neither shows a test score."""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from common.base import console
from common.sweep.grid import Trial


class Row(NamedTuple):
    trial: Trial
    state: str  # finished, unfinished or failed.
    scores: dict[str, float]  # On the validation split.


def validation_scores(results: Mapping) -> dict[str, float]:
    scores = results.get("validation") or {}
    numbers = {name: v for name, v in scores.items() if type(v) in (int, float)}
    return {name: v for name, v in numbers.items() if math.isfinite(v)}


def ranked(rows: Sequence[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row.scores.get("loss", math.inf))


def table(rows: Sequence[Row]) -> str:
    """Plain columns, and never wrapped, so that `sort`, `head` and `awk` can read it."""
    metrics = dict.fromkeys(["loss", *(name for row in rows for name in row.scores)])
    lines = [["rank", *rows[0].trial.point, *(f"val_{name}" for name in metrics), "state", "run"]]
    for rank, row in enumerate(ranked(rows), 1):
        scores = [_number(row.scores[name]) if name in row.scores else "-" for name in metrics]
        point = [
            console.printable(" ".join(str(v).split())) or "''" for v in row.trial.point.values()
        ]
        place = str(rank) if "loss" in row.scores else "-"
        lines.append([place, *point, *scores, row.state, row.trial.name])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _number(value: float) -> str:
    return f"{value:.4f}" if isinstance(value, float) and abs(value) >= 0.01 else f"{value:.4g}"


def write_hparams(run: Path, trial: Trial, results: Mapping) -> None:
    """A session of its own, since the last point of a run's curve is not its best."""
    from tensorboard.compat.proto import event_pb2, summary_pb2
    from tensorboard.plugins.hparams import summary_v2
    from tensorboard.plugins.scalar import metadata
    from tensorboard.summary.writer.record_writer import RecordWriter

    scalar = metadata.create_summary_metadata("", "")
    values = [
        summary_pb2.Summary.Value(tag=f"val_{name}", simple_value=value, metadata=scalar)
        for name, value in validation_scores(results).items()
    ]
    point = summary_v2.hparams_pb(trial.point, trial_id=trial.name)
    folder, now = run / "events/hparams", time.time()
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in folder.glob("events.out.tfevents.*"):
        earlier.unlink()
    with open(folder / f"events.out.tfevents.{now:.0f}.sweep", "wb") as file:
        writer = RecordWriter(file)  # TensorBoard's EventFileWriter would import TensorFlow.
        writer.write(event_pb2.Event(file_version="brain.Event:2").SerializeToString())
        for summary in (point, summary_pb2.Summary(value=values)):
            event = event_pb2.Event(wall_time=now, step=results.get("best_step", 0))
            event.summary.ParseFromString(summary.SerializeToString())
            writer.write(event.SerializeToString())
