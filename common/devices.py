"""Chooses, claims and checks GPUs. This is the public API for devices.

    python -m common.devices                          the doctor: list the GPUs, and test one
    python -m common.devices --gpus=2 -- COMMAND...   claim GPUs and run any command on them

`connect` applies the device flags and returns a `Hardware`. Importing this module does not import
TensorFlow, so the second command starts at once and works with any framework.
"""

import json
import os
import signal
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

import lazy_loader

from common.base import errors, flags
from common.base.flags import flag
from common.base.settings.devices import DeviceSettings, GpuSettings
from common.hardware.gpus import acquire, checks, claims, doctor
from common.hardware.gpus.choice import Choice
from common.hardware.gpus.grants import CVD, INHERITED
from common.jobs import entry

if TYPE_CHECKING:
    from common.hardware.estimator import EstimatorHardware
    from common.hardware.hardware import Hardware
    from common.hardware.saver import Saver

__all__ = [
    "DeviceSettings",
    "EstimatorHardware",
    "GpuSettings",
    "Hardware",
    "Saver",
    "claim_gpus",
    "connect",
    "connect_estimator",
    "setup",
]
__getattr__, _, _ = lazy_loader.attach(
    "common.hardware",
    submod_attrs={"estimator": ["EstimatorHardware"], "hardware": ["Hardware"], "saver": ["Saver"]},
)


def setup(**keywords: object) -> "Hardware":
    """Gives a script or notebook of your own its devices, as in `devices.setup(gpus=2)`.

    The keywords are the device flags. Call it before any other use of TensorFlow.
    """
    given = flags.from_keywords(DeviceSettings, keywords)
    entry.for_script(given)
    from common.launch import defaults

    return defaults.setup(given)


def connect(settings: DeviceSettings) -> "Hardware":
    """Chooses, claims and configures the devices. Call it before any TensorFlow op."""
    from common.hardware import connect

    return connect.connect(settings)


def connect_estimator(settings: DeviceSettings) -> "EstimatorHardware":
    """Like `connect`, for `tf.estimator`, which takes its devices as a RunConfig."""
    from common.hardware import estimator

    return estimator.connect(settings)


def claim_gpus(settings: GpuSettings) -> Choice:
    """Claims GPUs for any framework, in this process and those that it starts."""
    choice = acquire.acquire(settings.request, settings.gpu_wait)
    acquire.announce(choice, settings.request, settings.require_gpus)
    os.environ[INHERITED] = os.environ[CVD]
    return choice


def _exec(command: list[str]) -> NoReturn:
    """Replaces this process, so that the command gets its signals and keeps its claims."""
    claims.keep_across_exec()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"Error: cannot run {command[0]}: {error.strerror}.", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


@dataclass(frozen=True)
class _DoctorSettings(GpuSettings):
    """The doctor."""

    json: bool = flag(False, "Print the findings as JSON.")
    time_limit: float = flag(
        checks.TIME_LIMIT, "Seconds after which the doctor stops its checks of the GPU.", low=1
    )


def main(argv: list[str]) -> None:
    with errors.reported():
        split = argv.index("--") if "--" in argv else len(argv)
        settings = _DoctorSettings(**flags.parse(_DoctorSettings, argv[:split], __doc__))
        if command := argv[split + 1 :]:
            claim_gpus(settings)
            _exec(command)
        findings = doctor.examine(settings.request, settings.time_limit)
        print(json.dumps(findings, indent=2) if settings.json else doctor.render(findings))
        if settings.require_gpus and findings["obstacle"]:
            sys.exit(1)


if __name__ == "__main__":
    main(sys.argv)
