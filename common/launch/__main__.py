"""Runs a Keras script, unedited, on the devices that the flags choose.

    python -m common.launch [device flags] SCRIPT [ARGS]

What follows SCRIPT is the script's own. docs/your-script.md has the rest.
"""

import sys

from common.base import errors
from common.jobs import entry
from common.launch import command_line, program


def main() -> None:
    with errors.reported():
        settings, argv = command_line.parse(sys.argv, __doc__)
        script = program.Program(argv)
        entry.for_launch(argv)
        from common.launch import defaults  # Only now, as it imports TensorFlow.

        defaults.apply(settings, script.source)
    script.run()


if __name__ == "__main__":
    main()
