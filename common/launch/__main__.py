"""Runs a TensorFlow or Keras script, unedited, on the devices that the flags choose.

    python -m common.launch [flags] SCRIPT [ARGS]

The arguments after SCRIPT go to the script. See docs/your-script.md.
"""

import sys

from common.base import command, errors
from common.jobs import entry
from common.launch import advice, command_line, defaults, program


def main() -> None:
    with errors.reported():
        settings, argv = command_line.parse(sys.argv, __doc__)
        script = program.Program(argv)
        entry.for_launch(argv)
        command_line.switch_environment(settings.tf_version)
        advice.follow_tracebacks([*command.program(), *sys.argv[1 : -len(argv)]], argv)
        defaults.prepare(settings, script.source)
    script.run()


if __name__ == "__main__":
    main()
