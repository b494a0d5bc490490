"""A run's flags and final scores, for TensorBoard's HParams tab."""

import io
import math
import time
from collections.abc import Mapping

from common.base import atomic
from common.training.folder import RunFolder


def write(folder: RunFolder, results: Mapping[str, object]) -> None:
    """Writes them as a separate TensorBoard run, because a curve may not end at its best point."""
    from tensorboard.compat.proto import event_pb2, summary_pb2
    from tensorboard.plugins.hparams import summary_v2
    from tensorboard.plugins.scalar import metadata
    from tensorboard.summary.writer.record_writer import RecordWriter

    record = folder.read_record()
    flags = {"recipe": record.recipe} | {
        name: value if isinstance(value, int | float) else ascii(value).strip("'")
        for name, value in record.settings.items()
    }
    scalar = metadata.create_summary_metadata("", "")
    scores = [
        summary_pb2.Summary.Value(tag=f"{prefix}_{name}", simple_value=value, metadata=scalar)
        for split, prefix in (("validation", "val"), ("test", "test"))
        if isinstance(found := results.get(split), Mapping)
        for name, value in found.items()
        if isinstance(value, float) and math.isfinite(value) and abs(value) < 1e38
    ]
    now, name = time.time(), ascii(str(folder.path)).strip("'")
    writer = RecordWriter(content := io.BytesIO())
    writer.write(event_pb2.Event(file_version="brain.Event:2").SerializeToString())
    for summary in (summary_v2.hparams_pb(flags, name), summary_pb2.Summary(value=scores)):
        event = event_pb2.Event(wall_time=now, step=results["best_step"])
        event.summary.ParseFromString(summary.SerializeToString())
        writer.write(event.SerializeToString())
    for earlier in folder.events.glob("hparams/events.out.tfevents.*"):
        earlier.unlink()
    atomic.write(folder.events / f"hparams/events.out.tfevents.{now:.0f}.final", content.getvalue())
