"""The running command, or the call from Python, as text that the user can paste."""

import contextlib
import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from common.base import arguments

_calls: list[Mapping[str, object]] = []  # The keywords of `recipe.run`, while it runs.
_resume_commands: list[str] = []


def resume_with(text: str) -> None:
    """Sets the command that resumes. The launcher needs this, because it replaces `sys.argv`."""
    _resume_commands[:] = [text]


@contextlib.contextmanager
def called_with(keywords: Mapping[str, object]) -> Iterator[None]:
    """In this block, suggested commands are calls of `recipe.run`, and `sys.argv` is ignored."""
    _calls.append(keywords)
    try:
        yield
    finally:
        _calls.pop()


def is_call() -> bool:
    return bool(_calls)


def python() -> str:
    """`python` if that is this interpreter, else a path to it."""
    found = shutil.which("python")
    if found and Path(found).parent == Path(sys.executable).parent:
        return "python"
    return min(sys.executable, os.path.relpath(sys.executable), key=len)


def program() -> list[str]:
    """The words that tell Python to run what it is running."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return ["-m", spec.name.removesuffix(".__main__")] if spec else [sys.argv[0]]


def with_flags(*flags: str) -> str:
    """The running program with other flags."""
    if _calls:
        return _call(dict(flag.lstrip("-").partition("=")[::2] for flag in flags))
    return shlex.join([python(), *program(), *flags])


def run_by(other: Sequence[str]) -> str:
    """The running command's flags, except --clean, given to another program."""
    words = [word for word in sys.argv[1:] if arguments.flag_name(word) != "clean"]
    return shlex.join([python(), *other, *([] if _calls else words)])


def to_resume(**changes: object) -> str:
    """The running command with `changes` applied, and without --clean."""
    if _resume_commands:
        return _resume_commands[0]
    if _calls:
        return _call({key: value for key, value in _calls[-1].items() if key != "clean"} | changes)
    names = [arguments.flag_name(word) for word in sys.argv[1:]]
    kept = [
        word
        for word, name in zip(sys.argv[1:], names, strict=True)
        if name not in ("clean", "noclean") and not (name in changes and "=" in word)
    ]
    kept += ["--noclean"] if "flagfile" in names else []
    # If a flag is given twice, the last one counts.
    return with_flags(*kept, *(f"--{n}" if v is True else f"--{n}={v}" for n, v in changes.items()))


def _call(keywords: Mapping[str, object]) -> str:
    shown = {
        key: "..." if hasattr(type(value), "__arrow_c_stream__") else repr(value)
        for key, value in keywords.items()
    }
    return f"recipe.run({', '.join(f'{key}={value}' for key, value in shown.items())})"
