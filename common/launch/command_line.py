"""The launcher's command line: its own flags, then the script and the script's arguments."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from absl import flags as absl_flags

from common.base import arguments, command, flags
from common.base.errors import UserError
from common.base.flags import flag
from common.base.settings.devices import DeviceSettings
from common.launch.imports import installed_version

_PROJECT = Path(__file__).parents[2]
_ESTIMATOR_VERSION = "2.15"
_ESTIMATOR_ENVIRONMENT = _PROJECT / ".venv-estimator"


@dataclass(frozen=True)
class LaunchSettings(DeviceSettings):
    """The launcher."""

    resume: bool = flag(
        False,
        "Save checkpoints during each Keras fit, and continue an interrupted run. With --submit, "
        "this is the default.",
    )
    model_dir: str = flag(
        "",
        "Folder for the checkpoints, the trace, and the last fit's metrics in results.json. With "
        "--resume or --profile, the default is runs/NAME for a script NAME.py.",
        short="md",
    )
    clean: bool = flag(False, "Delete the run's checkpoints and start over, instead of resuming.")
    checkpoint_secs: float = flag(
        60.0, "With --resume, the longest time between checkpoints, in seconds.", low=0
    )
    max_minutes: float = flag(
        0.0, "With --resume, save and stop after this many minutes. 0 sets no limit.", low=0
    )
    profile: bool = flag(False, "Trace ten steps of the first fit for TensorBoard's profiler.")
    tf_version: str = flag("", "Pass 2.15 to run the script in the environment with tf.estimator.")


def parse(argv: Sequence[str], about: str) -> tuple[LaunchSettings, list[str]]:
    """Returns the launcher's flags, and the words from SCRIPT or `-m MODULE` on."""
    start = _index_of_script(argv)
    given = flags.parse(LaunchSettings, argv[:start], about)
    settings = LaunchSettings(**{"resume": given.get("submit", False), **given})
    if list(argv[start:]) in ([], ["-m"]):
        raise UserError(
            "Name a script or a module: python -m common.launch [flags] (SCRIPT | -m MODULE) [ARGS]"
        )
    if not settings.resume and given.keys() & {"checkpoint_secs", "max_minutes"}:
        raise UserError("--checkpoint_secs and --max_minutes need --resume.")
    if settings.clean and not (settings.resume or settings.model_dir):
        raise UserError("--clean needs --resume or --model_dir.")
    # The script may use absl too, and define flags with the same names.
    for name in set(absl_flags.FLAGS) & _takes_value().keys():
        delattr(absl_flags.FLAGS, name)
    absl_flags.FLAGS.unparse_flags()
    return settings, list(argv[start:])


def to_resume(launcher: Sequence[str], script: Sequence[str]) -> str:
    """The command without the launcher's --clean. The script may have a --clean of its own."""
    kept = [word for word in launcher if arguments.flag_name(word) != "clean"]
    if "flagfile" in map(arguments.flag_name, kept):
        kept.append("--noclean")
    return command.with_flags(*kept, *script)


def _takes_value() -> dict[str, bool]:
    """For each long or short name of a flag, whether the flag takes a value."""
    return {"flagfile": True} | {
        alias: not isinstance(getattr(LaunchSettings, name), bool)
        for name, spec in flags.specs(LaunchSettings).items()
        for alias in (name, spec.short or name)
    }


def _index_of_script(argv: Sequence[str]) -> int:
    takes_value = _takes_value()
    index = 1
    while index < len(argv) and argv[index].startswith("-") and argv[index] != "-m":
        value_is_next = takes_value.get(arguments.flag_name(argv[index])) and "=" not in argv[index]
        index += 2 if value_is_next else 1
    return min(index, len(argv))


def switch_environment(tf_version: str) -> None:
    """Restarts this command in the Estimator's environment, if `tf_version` asks for that."""
    installed = installed_version("tensorflow") if tf_version else ""
    if not tf_version or f"{installed}.".startswith(f"{tf_version}."):
        return
    if tf_version.split(".")[:2] != _ESTIMATOR_VERSION.split("."):
        raise UserError(
            f"--tf_version={tf_version} is not available. Pass --tf_version={_ESTIMATOR_VERSION} "
            f"for tf.estimator, or leave the flag out to use {installed}, which also runs "
            "TensorFlow 1 scripts."
        )
    python = _ESTIMATOR_ENVIRONMENT / "bin/python"
    is_active = Path(sys.prefix).resolve() == _ESTIMATOR_ENVIRONMENT.resolve()
    if is_active or not python.exists():
        raise UserError(
            f"--tf_version={tf_version} needs TensorFlow {tf_version} in {_ESTIMATOR_ENVIRONMENT}."
            "\nBuild that environment with `make install-estimator`, in a checkout of this project."
        )
    paths = [str(_PROJECT), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    os.execv(python, [str(python), *sys.orig_argv[1:]])
