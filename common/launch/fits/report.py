"""The performance report: a few lines on each `fit`, and the usual cure for its bottleneck."""

import dataclasses
import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from common.base import console

MOST_FITS = 4  # With more, the fits of one model are added up, and only the last models are shown.
BOTTLENECK = 0.3  # A cost is a bottleneck above this share of the time.
OVERLAPPED = 0.6  # The same for input, if grouped steps let it overlap with computing.
NOTICEABLE_SECONDS = 0.5  # A smaller total cost is not worth a change.
READ_SECONDS = 0.001  # Reading a batch that is ready can take this long.
SLOW_COMPILE_SECONDS = 30
USUAL_RETRACES = 3  # A smaller last batch causes one in training and one in validation.
IDLE, BUSY = 40, 80  # A GPU's utilization, in percent.
FULL = 0.9  # Of a GPU's memory.


class GpuUse(NamedTuple):
    peak_bytes: int
    total_bytes: int | None
    utilizations: list[int]  # In percent.


@dataclasses.dataclass
class Timings:
    name: str
    model_id: int
    is_eager: bool = False
    knows_input: bool = True  # The wait cannot be seen if a graph reads a distributed dataset.
    reads_arrays: bool = False  # Then there is no pipeline to improve.
    has_grouped_steps: bool = False  # Whether steps_per_execution is above 1.
    steps: int = 0
    timed_steps: int = 0  # All but the first.
    seconds: float = 0.0  # Of those steps, with their input and their callbacks.
    input_seconds: float = 0.0
    compile_seconds: float = 0.0
    first_compile_seconds: float = 0.0  # The part of `compile_seconds` that is not for retraces.
    retraces: int = 0
    gpus: dict[str, GpuUse] = dataclasses.field(default_factory=dict)


def describe(fits: Sequence[Timings]) -> str:
    numbered = [(number, fit) for number, fit in enumerate(fits, 1) if fit.steps]
    groups = [[each] for each in numbered]
    if len(groups) > MOST_FITS:
        by_model = itertools.groupby(numbered, lambda each: (each[1].model_id, each[1].name))
        groups = [list(group) for _, group in by_model][-MOST_FITS:]
    lines = []
    for group in groups:
        numbers, timings = [number for number, _ in group], _total([fit for _, fit in group])
        which = f"fits {numbers[0]} to {numbers[-1]}" if numbers[1:] else f"fit {numbers[0]}"
        lines.append(f"Performance of {which if fits[1:] else 'fit'} ({timings.name}):")
        lines += [f"  {line}" for line in _figures(timings)]
        lines += [f"  Advice: {line}" for line in advice(timings)]
    return "\n".join(lines)


def _total(fits: Sequence[Timings]) -> Timings:
    """Several fits of one model. Compiling it again for a later fit is a retrace."""
    added = ("steps", "timed_steps", "seconds", "input_seconds", "compile_seconds", "retraces")
    total = dataclasses.replace(fits[-1], first_compile_seconds=fits[0].first_compile_seconds)
    for name in added:
        setattr(total, name, sum(getattr(fit, name) for fit in fits))
    total.retraces += sum(fit.first_compile_seconds > 0 for fit in fits[1:])
    return total


def _figures(fit: Timings) -> Iterator[str]:
    speed = console.count(fit.steps, "step")
    if fit.timed_steps:
        speed += f", at {fit.timed_steps / fit.seconds:,.1f} steps per second"
        if fit.knows_input:
            share = min(fit.input_seconds / fit.seconds, 1)
            speed += f", with {share:.0%} of the time waiting for input"
        else:
            speed += ". The wait for input could not be measured"
    yield f"{speed}."
    yield f"{fit.compile_seconds:.1f} s compiling, with {console.count(fit.retraces, 'retrace')}."
    for name, gpu in fit.gpus.items():
        total = f" of {gpu.total_bytes / 2**30:.1f}" if gpu.total_bytes else ""
        busy = f"{statistics.mean(gpu.utilizations):.0f}%" if gpu.utilizations else "not measured"
        yield f"{name}: peak memory {gpu.peak_bytes / 2**30:.2f}{total} GiB, utilization {busy}."


def advice(fit: Timings) -> Iterator[str]:
    readings = [percent for gpu in fit.gpus.values() for percent in gpu.utilizations]
    utilization = statistics.mean(readings) if readings else None
    enough = max(BOTTLENECK * fit.seconds, NOTICEABLE_SECONDS)
    # A GPU can work on one step while the host waits for the next batch.
    is_starved = fit.input_seconds > max(enough, READ_SECONDS * fit.timed_steps)
    is_starved &= not fit.has_grouped_steps or fit.input_seconds > OVERLAPPED * fit.seconds
    is_starved &= (utilization or 0) < BUSY and not fit.reads_arrays
    recompiling = fit.compile_seconds - fit.first_compile_seconds
    is_retracing = fit.retraces > USUAL_RETRACES and recompiling > enough
    if is_starved:
        yield (
            "Input is the bottleneck. In a tf.data pipeline, pass num_parallel_calls="
            "tf.data.AUTOTUNE to map, cache what does not change, and end with prefetch. Give a "
            "PyDataset more workers. Or preprocess the data once, before training."
        )
    if is_retracing:
        yield (
            "Retracing is the bottleneck. Pad the batches to one shape or a few, call compile only "
            "once, and pass tensors rather than Python numbers to a tf.function."
        )
    if fit.first_compile_seconds > max(fit.seconds, SLOW_COMPILE_SECONDS):
        yield (
            "Compiling took longer than training. For so short a run, pass jit_compile=False to "
            "compile, and avoid unrolled loops in the model."
        )
    if fit.is_eager and fit.seconds > NOTICEABLE_SECONDS:
        yield "The model runs eagerly. Remove run_eagerly=True, unless you are debugging."
    elif len(readings) > 1 and (utilization or 0) < IDLE and not (is_starved or is_retracing):
        may_group = fit.knows_input and not fit.has_grouped_steps
        cure = "steps_per_execution=32 in compile" if may_group else "a faster input pipeline"
        yield f"The GPU is mostly idle. Try a larger batch size, or {cure}."
    if any(
        gpu.total_bytes and gpu.peak_bytes > FULL * gpu.total_bytes for gpu in fit.gpus.values()
    ):
        yield "The GPU's memory is nearly full. Try --precision=bfloat16, or a smaller batch size."
