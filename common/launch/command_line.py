"""Tells our flags from the script's."""

from collections.abc import Sequence

from absl import flags as absl_flags

from common.base import flags
from common.base.errors import UserError
from common.base.settings.devices import DeviceSettings


def parse(argv: Sequence[str], about: str) -> tuple[DeviceSettings, list[str]]:
    """Returns the device flags, and the script's `sys.argv`."""
    start = _index_of_script(argv)
    settings = DeviceSettings(**flags.parse(DeviceSettings, argv[:start], about))
    if start == len(argv):
        raise UserError("Name a script: python -m common.launch [device flags] SCRIPT [ARGS]")
    # The script may use absl too, and define flags with the same names.
    for name in set(absl_flags.FLAGS) & _names().keys():
        delattr(absl_flags.FLAGS, name)
    absl_flags.FLAGS.unparse_flags()
    return settings, list(argv[start:])


def _names() -> dict[str, bool]:
    """Each name of each flag, and whether a value follows it."""
    return {"flagfile": True} | {
        alias: not isinstance(getattr(DeviceSettings, name), bool)
        for name, spec in flags.specs(DeviceSettings).items()
        for alias in (name, spec.short or name)
    }


def _index_of_script(argv: Sequence[str]) -> int:
    takes_value = _names()
    index = 1
    while index < len(argv) and argv[index].startswith("-"):
        index += 2 if takes_value.get(argv[index].lstrip("-")) else 1
    return min(index, len(argv))
