"""The launcher's command line: its own flags, then the script and the script's arguments."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from absl import flags as absl_flags

from common.base import arguments, flags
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

    tf_version: str = flag("", "Pass 2.15 to run the script in the environment with tf.estimator.")


def parse(argv: Sequence[str], about: str) -> tuple[LaunchSettings, list[str]]:
    """Returns the launcher's flags, and the script's `sys.argv`."""
    start = _index_of_script(argv)
    settings = LaunchSettings(**flags.parse(LaunchSettings, argv[:start], about))
    if start == len(argv):
        raise UserError("Name a script: python -m common.launch [flags] SCRIPT [ARGS]")
    # The script may use absl too, and define flags with the same names.
    for name in set(absl_flags.FLAGS) & _names().keys():
        delattr(absl_flags.FLAGS, name)
    absl_flags.FLAGS.unparse_flags()
    return settings, list(argv[start:])


def _names() -> dict[str, bool]:
    """Maps each name of each flag to whether it takes a value."""
    return {"flagfile": True} | {
        alias: not isinstance(getattr(LaunchSettings, name), bool)
        for name, spec in flags.specs(LaunchSettings).items()
        for alias in (name, spec.short or name)
    }


def _index_of_script(argv: Sequence[str]) -> int:
    takes_value = _names()
    index = 1
    while index < len(argv) and argv[index].startswith("-"):
        is_next = takes_value.get(arguments.flag_name(argv[index])) and "=" not in argv[index]
        index += 2 if is_next else 1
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
