"""The entry points of --run_on.

Without that flag, each returns at once. With it, each runs the job and exits with its status.
"""

import contextlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from common.base import arguments, command, console, flags, mirrored
from common.base.errors import UserError
from common.base.flags import Values
from common.base.settings.devices import DeviceSettings

_RUN_ON_FLAGS = ("run_on", "remote_python", "max_send_gb", "send")


def for_recipe(name: str, script: Path | None = None) -> None:
    """The default run folder is runs/NAME. A sweep passes its recipe's file as `script`."""
    words = arguments.expanded(sys.argv[1:])  # A flagfile may name data too.
    if not (given := _run_on_flags(words)):
        return
    folder = arguments.value(words, "model_dir", "md") or f"runs/{name}"
    flagfiles, _ = arguments.split(sys.argv[1:], ["flagfile"])
    implied = [f"--model_dir={folder}", *flagfiles, *_remembered_inputs(folder, words)]
    _, others = arguments.split(words, _RUN_ON_FLAGS)
    identity = [word for word in others if word not in ("--clean", "--noclean")]
    _run(given, script or _main_file(), words, identity, command.to_resume(), implied)


def for_launch(script_argv: Sequence[str], script: Path | None = None, model_dir: str = "") -> None:
    """For `python -m common.launch`. `script_argv` is the end of its command line."""
    typed = sys.argv[1 : -len(script_argv)]
    words = arguments.expanded(typed)
    if given := _run_on_flags(words):
        _run(
            given,
            script or Path(script_argv[0]),
            words=[*words, *script_argv],
            identity=[*arguments.split(words, _RUN_ON_FLAGS)[1], *script_argv],
            resume_command=command.with_flags(*sys.argv[1:]),
            implied=[*arguments.split(typed, ["flagfile"])[0], f"--model_dir={model_dir}"],
            tf_version=arguments.value(words, "tf_version"),
        )


def for_script(given: Values) -> None:
    """For `devices.setup`. The script starts again on the remote host, where this call returns."""
    if not given.get("run_on") or mirrored.is_active():
        return
    is_interactive = sys.flags.interactive or "IPython" in sys.modules
    script = None if is_interactive else _main_file()
    _run(given, script, sys.argv[1:], sys.argv[1:], command.with_flags(*sys.argv[1:]))


def _run(
    given: Values,
    script: Path | None,
    words: Sequence[str],
    identity: Sequence[str],
    resume_command: str,
    implied: Sequence[str] = (),
    tf_version: str = "",
) -> None:
    from common.jobs import plan, session  # Only now, so that a local run starts no slower.

    settings = DeviceSettings(**given)  # type: ignore[arg-type]
    if script is None:
        raise UserError(
            "run_on runs a whole script on the remote host, so it does not work in a notebook or "
            f'at a Python prompt.\nPass remote="ssh://{settings.run_on}" to compute there from '
            "here, or save the code as a script and run that."
        )
    console.tolerate_any_text()
    job = plan.Job(
        host=settings.run_on,
        script=script,
        words=[*command.program(), *words],
        identity=[*command.program(), *identity],
        resume_command=resume_command,
        implied=implied,
        send=settings.send,
        max_send_gb=settings.max_send_gb,
        python=settings.remote_python if "remote_python" in given else "",
        tf_version=tf_version,
    )
    sys.exit(session.run(job))


def _main_file() -> Path | None:
    path = getattr(sys.modules["__main__"], "__file__", "")
    return Path(path) if os.path.isfile(path) else None


def _run_on_flags(words: Sequence[str]) -> Values:
    """Returns nothing if the command is to run on this machine."""
    if mirrored.is_active() or not arguments.value(words, "run_on"):
        return {}
    ours, _ = arguments.split(words, (*_RUN_ON_FLAGS, "remote"))
    return flags.parse(DeviceSettings, ["", *ours], "")


def _remembered_inputs(folder: str, words: Sequence[str]) -> list[str]:
    """Flags for the inputs that the run folder remembers, and this command reads without naming.

    A run saves the paths of its inputs as absolute paths.
    """
    mode = arguments.value(words, "mode") or "train"
    not_read = {"init_from", "data_dir"}
    not_read |= {"train": {"data"}, "eval": set()}.get(mode, {"data", "eval_data"})
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        record = json.loads(Path(folder, "run.json").expanduser().read_bytes())
        saved = record["settings"]
        return [
            f"--{name}={saved[name]}"
            for name in record.get("paths", saved)
            if os.path.isabs(str(saved.get(name)))
            and not (name in not_read or arguments.value(words, name))
        ]
    return []
