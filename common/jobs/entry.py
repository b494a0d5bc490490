"""The ways in. Each returns at once without --run_on, and otherwise ends as the job there does."""

import ast
import contextlib
import json
import os
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from common.base import command, console, errors, flags, mirrored
from common.base.errors import UserError
from common.base.flags import Values
from common.base.settings.devices import DeviceSettings

_OURS = ("run_on", "remote_python", "max_send_gb")


def ahead_of_tensorflow() -> None:
    """A recipe imports TensorFlow before it reads its flags, so its first import of ours looks."""
    if {"-h", "-help", "--help", "--helpfull", "--helpshort"} & set(sys.argv):
        return
    if any(re.search("/dev/(stdin|fd/)|/proc/self/", word) for word in sys.argv):
        return  # A flagfile that is a pipe can be read only once.
    if (script := _main_file()) and (name := _recipe_name(script)):
        with errors.reported():
            for_recipe(name)


def for_recipe(name: str, script: Path | None = None) -> None:
    """Also for a sweep, where `script` is the recipe. The default run folder is runs/NAME."""
    words = flags.expanded(sys.argv[1:])  # A flagfile may name data too.
    if not (given := _given(words)):
        return
    folder = _value(words, "model_dir", "md") or f"runs/{name}"
    implied = [f"--model_dir={folder}", *_saved_data(folder, words)]
    identity = [word for word in _split(words, _OURS)[1] if word not in ("--clean", "--noclean")]
    _run(given, words, identity, script or _main_file(), command.to_resume(), implied)


def for_launch(script_argv: Sequence[str]) -> None:
    words = flags.expanded(sys.argv[1 : -len(script_argv)])
    if given := _given(words):
        identity = [*_split(words, _OURS)[1], *script_argv]
        again = command.with_flags(*sys.argv[1:])
        _run(given, [*words, *script_argv], identity, Path(script_argv[0]), again)


def for_script(given: Values) -> None:
    """For `devices.setup`: the script starts again there, where the same call lets it go on."""
    if not given.get("run_on") or mirrored.is_active():
        return
    is_interactive = sys.flags.interactive or "IPython" in sys.modules
    script = None if is_interactive else _main_file()
    _run(given, sys.argv[1:], sys.argv[1:], script, command.with_flags(*sys.argv[1:]))


def _run(
    given: Values,
    words: Sequence[str],
    identity: Sequence[str],
    script: Path | None,
    again: str,
    implied: Sequence[str] = (),
) -> None:
    from common.jobs import job, session

    settings = DeviceSettings(**given)  # type: ignore[arg-type]
    if script is None:
        raise UserError(
            "run_on moves a whole command to the other machine, which a notebook or a prompt is "
            f'not.\nPass remote="ssh://{settings.run_on}" to compute there from here, or save the '
            "code as a script and run that."
        )
    program = command.program()
    python = settings.remote_python if "remote_python" in given else ""
    console.tolerate_any_text()
    words, identity = [*program, *words], [*program, *identity]
    limit = settings.max_send_gb
    sys.exit(
        session.run(
            job.Job(settings.run_on, python, limit, words, identity, script, again, implied)
        )
    )


def _main_file() -> Path | None:
    path = getattr(sys.modules["__main__"], "__file__", "")
    return Path(path) if os.path.isfile(path) else None


def _recipe_name(script: Path) -> str:
    """Empty unless this is a recipe: a flag of that name in any other program is its own."""
    try:
        nodes = ast.walk(ast.parse(script.read_bytes()))
    except (OSError, SyntaxError, ValueError):
        return ""
    calls = {ast.unparse(node.func): node for node in nodes if isinstance(node, ast.Call)}
    if not {"recipe.main", "cli.main"} & calls.keys():
        return ""
    for keyword in calls["Recipe"].keywords if "Recipe" in calls else ():
        if keyword.arg == "name" and isinstance(keyword.value, ast.Constant):
            return str(keyword.value.value)
    return script.stem


def _given(words: Sequence[str]) -> Values:
    if mirrored.is_active() or not _value(words, "run_on"):
        return {}
    return flags.parse(DeviceSettings, ["", *_split(words, (*_OURS, "remote"))[0]], "")


def _split(words: Sequence[str], names: Collection[str]) -> tuple[list[str], list[str]]:
    """The flags with these names, each as --name=value, and all the other words."""
    ours, others, rest = [], [], iter(words)
    for word in rest:
        if word.startswith("-") and word.lstrip("-").partition("=")[0] in names:
            ours.append(word if "=" in word else f"{word}={next(rest, '')}")
        else:
            others.append(word)
    return ours, others


def _value(words: Sequence[str], *names: str) -> str:
    return ["", *_split(words, names)[0]][-1].partition("=")[2]


def _saved_data(folder: str, words: Sequence[str]) -> list[str]:
    """The data and the base model that a run remembers, where this command reads them unnamed."""
    modes = {"train": ["eval_data"], "eval": ["data", "eval_data"]}
    names = [*modes.get(_value(words, "mode") or "train", []), "pretrained"]
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        saved = json.loads(Path(folder, "run.json").expanduser().read_bytes())["settings"]
        unnamed = [name for name in names if name in saved and not _value(words, name)]
        return [f"--{name}={saved[name]}" for name in unnamed]
    return []
