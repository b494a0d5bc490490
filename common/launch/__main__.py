"""Runs a TensorFlow or Keras script, unedited, on the devices that the flags choose.

    python -m common.launch [flags] SCRIPT [ARGS]
    python -m common.launch [flags] -m MODULE [ARGS]

The arguments after SCRIPT or MODULE go to the script. See docs/your-script.md.
"""

import contextlib
import sys

from common.base import command, errors
from common.jobs import entry
from common.launch import advice, command_line, defaults, program, script_run


def main() -> None:
    with contextlib.ExitStack() as running:
        with errors.reported():
            settings, argv = command_line.parse(sys.argv, __doc__)
            script, launcher = program.Program(argv), sys.argv[1 : -len(argv)]
            run = script_run.ScriptRun(settings, script, command_line.to_resume(launcher, argv))
            entry.for_launch(argv, script.path, str(run.folder or ""))
            command_line.switch_environment(settings.tf_version)
            advice.follow_tracebacks([*command.program(), *launcher], argv)
            running.enter_context(run.opened())
            defaults.prepare(settings, script.source)
        script.run()


if __name__ == "__main__":
    main()
