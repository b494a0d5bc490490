"""Messages for people. They go to stderr, because stdout carries only results."""

import codecs
import contextlib
import io
import os
import re
import sys
from collections.abc import Iterator, Sequence

from tqdm import tqdm

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def tolerate_any_text() -> None:
    """A job often runs in the C locale, where printing a non-ASCII character would fail."""
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            bare = codecs.lookup(stream.encoding).name == "ascii"
            stream.reconfigure(encoding="utf-8" if bare else None, errors="replace")


def printable(text: str) -> str:
    """Escapes control characters, so that text from a file cannot control the terminal."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


@contextlib.contextmanager
def unless_gone() -> Iterator[None]:
    """A closed terminal, or a log on a full disk, must not keep a run from saving."""
    try:
        yield
    except OSError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stderr.fileno())


def say(message: str) -> None:
    """Prints a message above the progress bar, if there is one."""
    with unless_gone():
        tqdm.write(printable(message), file=sys.stderr, nolock=True)
        sys.stderr.flush()


def warn(message: str) -> None:
    say(f"Warning: {message}")


def notice(*lines: str) -> None:
    """Prints something that must not be missed."""
    rule = "=" * 78
    say("\n".join([rule, *lines, rule]))


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A table whose columns are never wrapped, so that `sort` and `awk` can read it."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def count(number: int, noun: str) -> str:
    """`1 GPU`, `1,200 pairs`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
