"""The entry points of --run_on and --submit.

Without those flags, each returns at once. With one, each runs the job and exits with its status.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from common.base import arguments, command, console, flags, mirrored
from common.base.errors import UserError
from common.base.flags import Values
from common.base.settings.devices import DeviceSettings, JobSettings
from common.jobs import copy_on_write

_SWITCHES = [name for name, kind in flags.types(JobSettings).items() if kind is bool]
_VALUED = [name for name in (*flags.specs(JobSettings), "remote_python") if name not in _SWITCHES]
_HARDWARE = ("gpus", "gpu_ids", "cpu_replicas", "remote")


@dataclasses.dataclass(frozen=True)
class _Command:
    script: Path | None
    ours: Sequence[str]  # This project's flags, with each --flagfile expanded.
    theirs: Sequence[str] = ()  # The rest of the command line, which belongs to the user's code.
    implied: Sequence[str] = ()  # Flags for paths that the command uses without naming them.
    model_dir: str = ""  # The folder that it trains in.


def for_recipe(
    name: str, script: Path | None = None, settings: type[JobSettings] = JobSettings
) -> None:
    """For a recipe whose default run folder is runs/NAME. A sweep passes its file as `script`."""
    # A recipe may have replaced one of our flags, such as --env, by its own.
    declared = flags.specs(settings)
    replaced = [flag for flag, spec in flags.specs(JobSettings).items() if declared[flag] != spec]
    theirs, words = arguments.split(arguments.expanded(sys.argv[1:]), replaced)
    if given := _job_flags(words):
        folder = arguments.value(words, "model_dir", "md") or f"runs/{name}"
        flagfiles, _ = arguments.split(sys.argv[1:], ["flagfile"])
        implied = [f"--model_dir={folder}", *flagfiles, *_remembered_inputs(folder, words)]
        trains_in = folder if arguments.value(words, "mode") in ("", "train") else ""
        _run(given, _Command(script or _main_file(), words, theirs, implied, trains_in))


def for_launch(script_argv: Sequence[str], script: Path | None = None, model_dir: str = "") -> None:
    """For a command line that ends in `script_argv`, which are a script and its arguments."""
    typed = sys.argv[1 : -len(script_argv)]
    words = arguments.expanded(typed)
    if given := _job_flags(words):
        implied = [*arguments.split(typed, ["flagfile"])[0], f"--model_dir={model_dir}"]
        script = script or Path(script_argv[0])
        _run(given, _Command(script, words, script_argv, implied, model_dir))


def for_script(given: Values) -> None:
    """For `devices.setup`. The script starts again as the job, and there this call returns."""
    if not _is_the_job() and (given.get("run_on") or given.get("submit")):
        is_interactive = sys.flags.interactive or "IPython" in sys.modules
        _run(given, _Command(None if is_interactive else _main_file(), (), sys.argv[1:]))


def _is_the_job() -> bool:
    if mirrored.is_active():
        copy_on_write.install()
    return mirrored.is_active()


def _job_flags(words: Sequence[str]) -> Values:
    """The job's flags. The result is empty if the command is to run in this process."""
    switches = [word for word in words if _is_switch(word)]
    is_submitted = any(arguments.flag_name(word) == "submit" for word in switches)
    if _is_the_job() or not (is_submitted or arguments.value(words, "run_on")):
        return {}
    valued, _ = arguments.split(words, (*_VALUED, *_HARDWARE))
    given = flags.parse(DeviceSettings, ["", *valued, *switches], "")
    if counts := [word.partition("=")[2] for word in arguments.split(words, ["gpus"])[0]]:
        # In a sweep, --gpus may be an axis. The job then needs the largest number.
        given["gpus"] = max(counts, key=lambda count: (len(count), count))
    return given if given.get("run_on") or given.get("submit") else {}


def _is_switch(word: str, names: Iterable[str] = _SWITCHES) -> bool:
    return arguments.flag_name(word).removeprefix("no") in names


def _run(given: Values, typed: _Command) -> None:
    # These are imported only now, so that a local run starts no slower.
    from common.jobs import plan, records, session

    settings = DeviceSettings(**given)  # type: ignore[arg-type]
    if typed.script is None:
        raise UserError(
            "run_on and submit run a whole script as a job, so they do not work in a notebook or "
            f'at a Python prompt.\nPass remote="ssh://{settings.run_on or "HOST"}" to compute '
            "there from here, or save the code as a script and run that."
        )
    console.tolerate_any_text()
    variables, options = _variables(settings.env), _submit_options(settings)
    # Other users of a host can read a command line, so it gets the variables' names only.
    ours = _without_values(typed.ours)
    again = [word for word in ours if not _is_switch(word, ["clean"])]
    work = [word for word in arguments.split(again, _VALUED)[1] if not _is_switch(word)]
    place = [settings.run_on.removeprefix("ssh://"), settings.submit, os.getcwd()]
    program = [*map(os.path.normpath, command.program()), sorted(variables.items())]
    job = plan.Job(
        host=settings.run_on,
        script=typed.script,
        words=[*command.program(), *ours, *typed.theirs],
        key=records.digest(place, program, in_order(work), in_order(typed.theirs)),
        name=settings.job_name,
        resume_command=shlex.join([command.python(), *command.program(), *again, *typed.theirs]),
        model_dir=typed.model_dir and os.path.abspath(os.path.expanduser(typed.model_dir)),
        starts_over="--clean" in ours,
        implied=typed.implied,
        send=settings.send,
        max_send_gb=settings.max_send_gb,
        python=settings.remote_python if "remote_python" in given else "",
        tf_version=arguments.value(ours, "tf_version"),
        variables=variables,
        detach=settings.detach,
        submit_options=options,
        gpus=_gpus_to_ask_for(settings) if settings.submit else 0,
    )
    sys.exit(session.run(job))


def in_order(words: Sequence[str]) -> list[list[str]]:
    """A form of a command line that does not depend on the order of its flags.

    Positional arguments keep their order, and so do the values of a repeated flag.
    """
    positional: list[str] = []
    named, current, rest = [], positional, iter(words)
    for word in rest:
        if word == "--":
            positional += [word, *rest]
        elif re.match(r"--?[A-Za-z_]", word):
            name, equals, value = word.lstrip("-").partition("=")
            named.append([name, value] if equals else [name])
            current = positional if equals else named[-1]
        else:
            current.append(word)
    return [positional, *sorted(named, key=lambda flag: flag[0].removeprefix("no"))]


def _without_values(words: Sequence[str]) -> list[str]:
    """Shortens each --env=NAME=VALUE to --env=NAME."""
    return [
        word.partition("=")[0]
        if before in ("--env", "-env")
        else re.sub(r"(?s)^(--?env=[^=]*)=.*", r"\1", word)
        for before, word in itertools.pairwise(["", *words])
    ]


def _variables(given: Sequence[str]) -> dict[str, str]:
    variables = {}
    for name, equals, value in (each.partition("=") for each in given):
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise UserError(
                f"--env takes NAME=VALUE or NAME, and {name!r} is not a variable's name."
            )
        if not (equals or name in os.environ):
            raise UserError(
                f"{name} is not set in this shell. Export it, or write --env={name}=VALUE."
            )
        variables[name] = value if equals else os.environ[name]
    return variables


def _submit_options(settings: DeviceSettings) -> list[str] | None:
    try:
        options = shlex.split(settings.submit_options)
    except ValueError as error:
        raise UserError(f"--submit_options cannot be split into words: {error}.") from None
    return options if settings.submit else None


def _gpus_to_ask_for(settings: DeviceSettings) -> int | None:
    if settings.gpu_ids or (settings.gpus == "all" and "gpu" not in settings.submit_options):
        raise UserError(
            "With --submit, the scheduler chooses the GPUs. Give their number, as in --gpus=2, in "
            "place of --gpu_ids or --gpus=all."
        )
    if settings.gpus.isdecimal():
        return int(settings.gpus)
    return 0 if settings.cpu_replicas else None


def _main_file() -> Path | None:
    path = getattr(sys.modules["__main__"], "__file__", "")
    return Path(path) if os.path.isfile(path) else None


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
