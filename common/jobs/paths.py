"""Compares and names absolute paths, and formats them for messages."""

import itertools
import os
from collections.abc import Iterator, Sequence


def is_inside(path: str, folder: str) -> bool:
    """A folder counts as inside itself."""
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def folders_above(path: str) -> Iterator[str]:
    """Yields the folders that hold a path, from the nearest one up to the root."""
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)


def unused_path(path: str, word: str, keep_suffix: bool = True) -> str:
    """The first of model.WORD.keras, model.WORD-2.keras and so on that does not exist."""
    stem, suffix = os.path.splitext(path) if keep_suffix else (path, "")
    names = (f"{stem}.{word}{f'-{n}' if n > 1 else ''}{suffix}" for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def shown(path: str) -> str:
    """A path as messages give it: relative, if it is in the working folder."""
    return path.removeprefix(os.getcwd() + "/")


def shown_list(paths: Sequence[str], most: int = 6) -> str:
    more = f" and {len(paths) - most:,} more" if len(paths) > most else ""
    return ", ".join(map(shown, paths[:most])) + more
