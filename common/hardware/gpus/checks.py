"""Runs tensorflow_probe.py with a time limit, and collects what each of its steps did."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from common.hardware.gpus import tensorflow_probe
from common.hardware.gpus.tensorflow_probe import END, START

CHECKS = {"matmul": "matrix multiplication", "cudnn": "cuDNN call", "xla": "XLA compilation"}
TIME_LIMIT = 120.0  # In seconds, for all the steps together.


@dataclass(frozen=True)
class Outcome:
    step: str
    value: object = None  # What the step's function returned.
    error: str = ""  # Empty if the step succeeded.
    log: str = ""  # What TensorFlow logged during the step.
    cudnn_path: str = ""  # The cuDNN library that was loaded when the step failed.
    timed_out: bool = False


def run(
    steps: Sequence[str], environ: Mapping[str, str] = os.environ, time_limit: float = TIME_LIMIT
) -> dict[str, Outcome]:
    """After a crash, a new process runs the remaining steps. After a timeout, they are left out."""
    deadline = time.monotonic() + time_limit
    outcomes: dict[str, Outcome] = {}
    while remaining := [step for step in steps if step not in outcomes]:
        output, status = _run_probe(remaining, environ, deadline - time.monotonic())
        before, *sections = output.split(f"\n{START}")
        for section in sections or [f"{remaining[0]}\n{before}"]:  # Python itself may have failed.
            step, _, log = section.partition("\n")
            if end := re.search(rf"^{END}(.*\}})", log, re.M):
                outcomes[step] = Outcome(step, log=log[: end.start()], **json.loads(end[1]))
            elif status is None:
                error = f"it did not finish within {time_limit:g} s"
                outcomes[step] = Outcome(step, error=error, log=log, timed_out=True)
            else:
                error = f"the process crashed with status {status}"
                outcomes[step] = Outcome(step, error=error, log=log)
        if any(outcome.timed_out for outcome in outcomes.values()):
            break
    return outcomes


def _run_probe(
    steps: Sequence[str], environ: Mapping[str, str], seconds: float
) -> tuple[str, int | None]:
    """Returns the output and the exit status, which is None if the time ran out."""
    command = [sys.executable, "-P", tensorflow_probe.__file__, *steps]
    environ = {**environ, "TF_CPP_MIN_LOG_LEVEL": "0"}
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        process = subprocess.Popen(
            command, env=environ, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)  # A process that is stuck inside the driver ignores the kill.
        output.seek(0)
        return output.read(), status
