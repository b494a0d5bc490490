"""`UserError`, and how a command reports an error without a traceback."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import NoReturn

from common.base import console


class UserError(Exception):
    """A mistake that the user can correct. The message gives the cause and the fix."""


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Ends a command with a short message and a non-zero status in place of a traceback."""
    try:
        yield
        sys.stdout.flush()
    except UserError as error:
        console.say(f"Error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # `| head` has read enough. Python would flush, and fail, again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        console.say(f"Error: {describe(error)}")
        sys.exit(1)


def describe(error: OSError) -> str:
    return f"{error.strerror or error}: {error.filename or 'input or output'}"


def abort(message: str) -> NoReturn:
    """Ends the process from any thread, even while the main one is stuck inside TensorFlow."""
    console.say(f"\nError: {message}")
    os._exit(1)
