"""Finds the paths among a command's arguments. Every other argument stays as it was typed."""

import glob
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

_NEVER_PATHS = {"m", "run_on", "remote_python", "prompt", "system", "mode", "preset", "label"}
_SYSTEM = re.compile(r"/(dev|proc|sys|etc|usr|s?bin|lib\w*)(/|$)")
# A file of prompts names its file of replies as well.
_PARALLEL = re.compile(r"(.*)\.(enc|dec|from|to|src|tgt)(\.gz)?", re.IGNORECASE)


@dataclass(frozen=True)
class Named:
    """An argument that may be a path."""

    index: int
    flag: str  # As in `data` for `--data=x` and for `--data x`.
    value: str

    @property
    def path(self) -> str:
        return "/" + os.path.abspath(os.path.expanduser(self.value)).lstrip("/")

    @property
    def is_data(self) -> bool:
        return "data" in self.flag

    @property
    def is_absolute(self) -> bool:
        return os.path.isabs(os.path.expanduser(self.value))

    def inputs(self) -> list[str]:
        """What it names on this machine."""
        if os.path.exists(self.path):
            if is_broad(self.path) and not (self.is_data and self.path != os.getcwd()):
                return []  # As in --out=/tmp: a place to write, and not all to be read.
            return [self.path, *_partners(self.path)]
        is_pattern = re.search(r"[*?]", self.value) and re.search(r"\w", self.value)
        return glob.glob(self.path, recursive=True) if is_pattern else []

    def existing_folder(self) -> str:
        """The nearest one that it is, or would be, in."""
        return str(next(p for p in (Path(self.path), *Path(self.path).parents) if os.path.isdir(p)))

    def can_be_written(self) -> bool:
        folder = self.existing_folder()
        return folder != "/" and os.access(folder, os.W_OK)


def candidates(words: Sequence[str]) -> Iterator[Named]:
    for index, word in enumerate(words):
        if assignment := re.fullmatch(r"-*([\w.-]+)=(.*)", word, re.DOTALL):
            flag, value = assignment.groups()
            if os.path.exists(word):  # Such as a run of a sweep, seed=1.
                flag, value = "", word
        elif word.startswith("-"):
            continue
        else:
            before = words[index - 1] if index else ""
            flag, value = before.lstrip("-") if re.fullmatch(r"-[\w-]+", before) else "", word
        named = Named(index, flag, value)
        if flag in _NEVER_PATHS or value in ("", "~") or "\n" in value or named.path == "/":
            continue
        is_system = _SYSTEM.match(named.path) and not named.path.startswith(os.getcwd() + "/")
        if not is_system or (named.is_data and not named.path.startswith("/dev/")):
            yield named


def is_broad(folder: str) -> bool:
    """Whether it holds much that has nothing to do with the job."""
    inside = (os.getcwd(), Path.home(), tempfile.gettempdir())
    return any(Path(path).is_relative_to(folder) for path in inside)


def _partners(path: str) -> list[str]:
    if not (ours := _PARALLEL.fullmatch(path)):
        return []
    beside = map(_PARALLEL.fullmatch, glob.glob(glob.escape(os.path.dirname(path)) + "/*"))
    return [other[0] for other in beside if other and other[1].lower() == ours[1].lower()]
