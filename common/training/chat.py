"""A conversation at the terminal, or through a pipe."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from common.base import console


def converse(reply_to: Callable[[str], str], transcript: str = "") -> None:
    """Prints one reply for each line. The transcript gets each exchange as a line of TSV."""
    at_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    with contextlib.ExitStack() as stack:
        record = (
            stack.enter_context(open(transcript, "a", encoding="utf-8")) if transcript else None
        )
        for line in _typed_lines() if at_terminal else sys.stdin:
            prompt = " ".join(line.removeprefix("\ufeff").split())
            reply = console.printable(reply_to(prompt))
            print(f"bot> {reply}" if at_terminal else reply, flush=True)
            if record:
                print(prompt, reply, sep="\t", file=record, flush=True)


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (Gives `input` line editing and history.)
    console.say("Say something. Ctrl-D ends the chat.")
    while True:
        try:
            if (line := input("you> ")).strip():
                yield line
        except (EOFError, KeyboardInterrupt):
            print()
            return
