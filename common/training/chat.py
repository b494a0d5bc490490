"""A conversation at the terminal, in a notebook, or through a pipe."""

import contextlib
import csv
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator

from common.base import console
from common.base.errors import UserError


def converse(
    reply_to: Callable[[str], str | Iterable[str]], transcript: str = ""
) -> list[tuple[str, str]]:
    """Prints one reply for each line, and returns the exchanges. The transcript has them as TSV.

    A reply that comes in pieces is shown as it comes. In a pipe, it is always one line.
    """
    typed = console.in_notebook() or (sys.stdin.isatty() and sys.stdout.isatty())
    path = os.path.expanduser(transcript)  # A shell does not expand the ~ in --transcript=~/log.
    exchanges = []
    with open(path, "a", encoding="utf-8") if path else contextlib.nullcontext() as record:
        for line in _typed_lines() if typed else sys.stdin:
            prompt = " ".join(line.removeprefix("\ufeff").split())
            reply = _shown(reply_to(prompt), typed)
            exchanges.append((prompt, reply))
            if record:
                writer = csv.writer(record, "excel-tab", lineterminator="\n")
                writer.writerow([_cell(prompt), _cell(reply)])
                record.flush()
    return exchanges


def _cell(text: str) -> str:
    """Puts a text on one line. An apostrophe keeps a spreadsheet from running it as a formula."""
    line = re.sub("[\t\n\u2028\u2029]", " ", console.printable(text))
    return f"'{line}" if line.lstrip().startswith(("=", "+", "-", "@")) else line


def _shown(reply: str | Iterable[str], typed: bool) -> str:
    """Prints a reply, and returns it. A `UserError` from its pieces is shown as a warning."""
    print("bot> " if typed else "", end="", flush=True)
    whole = ""
    try:
        for piece in map(console.printable, [reply] if isinstance(reply, str) else reply):
            whole += piece
            print(piece if typed else re.sub("[\n\u2028\u2029]", " ", piece), end="", flush=True)
    except UserError as error:
        console.warn(str(error))
    print(flush=True)
    return whole


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (Gives `input` line editing and history.)
    in_notebook = console.in_notebook()
    console.say(f"Say something. {'An empty line' if in_notebook else 'Ctrl-D'} ends the chat.")
    while True:
        try:
            line = input("you> ")
        except (EOFError, KeyboardInterrupt):
            print()
            return
        except NotImplementedError:
            raise UserError("This notebook cannot read input. Use an interactive one.") from None
        if line.strip():
            yield line
        elif in_notebook:
            return
