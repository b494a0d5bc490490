"""Finds the arguments of a command that may be paths."""

import glob
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from common.base import arguments

# The command may be any program's, so a flag's name is all that tells what its value is.
_HOLDS_NO_PATH = re.compile(
    r"m|run_on|remote_python|send|job_name|submit_options|mode|preset|system|(\w+_)?prompt"
)
_SYSTEM_FOLDER = re.compile(r"/(dev|proc|sys|etc|usr|s?bin|lib\w*)(/|$)")
# Parallel text is a pair of files, and naming one of them names both.
_PARALLEL_TEXT = re.compile(r"(.*)\.(enc|dec|from|to|src|tgt)(\.gz)?", re.IGNORECASE)


@dataclass(frozen=True)
class PathArgument:
    index: int  # Its position in the command.
    flag: str  # This is `data` for `--data=x` and for `--data x`.
    value: str

    @property
    def path(self) -> str:
        return absolute(self.value)

    @property
    def is_data(self) -> bool:
        return bool(re.search(r"data(?!base)", self.flag))

    @property
    def is_absolute(self) -> bool:
        return os.path.isabs(os.path.expanduser(self.value))

    @property
    def is_pattern(self) -> bool:
        has_wildcard = re.search(r"[*?]", self.value) and re.search(r"\w", self.value)
        return bool(has_wildcard) and not os.path.exists(self.path)

    def inputs(self) -> list[str]:
        """The existing files or folders that it names on this machine."""
        if not os.path.exists(self.path):
            return []
        if is_broad(self.path) and not (self.is_data and self.path != os.getcwd()):
            return []  # --out=/tmp is a place to write to, and the job does not read all of it.
        return [self.path, *_parallel_files(self.path)]

    def existing_folder(self) -> str:
        """The path itself if it is a folder, or else the nearest folder above it that exists."""
        return str(next(p for p in (Path(self.path), *Path(self.path).parents) if os.path.isdir(p)))

    def can_be_written(self) -> bool:
        folder = self.existing_folder()
        return folder != "/" and os.access(folder, os.W_OK)


def find(words: Sequence[str]) -> Iterator[PathArgument]:
    for index, word in enumerate(words):
        if assignment := re.fullmatch(r"-*([\w.-]+)=(.*)", word, re.DOTALL):
            flag, value = assignment.groups()
            if os.path.exists(word):  # The run folders of a sweep have names such as seed=1.
                flag, value = "", word
        elif word.startswith("-"):
            continue
        else:
            before = words[index - 1] if index else ""
            flag, value = "" if "=" in before else arguments.flag_name(before), word
        argument = PathArgument(index, flag, value)
        path = argument.path
        if _HOLDS_NO_PATH.fullmatch(flag) or value in ("", "~") or "\n" in value or path == "/":
            continue
        is_system = _SYSTEM_FOLDER.match(path) and not path.startswith(os.getcwd() + "/")
        if not is_system or (argument.is_data and not path.startswith("/dev/")):
            yield argument


def absolute(path: str) -> str:
    return "/" + os.path.abspath(os.path.expanduser(path)).lstrip("/")


def is_broad(folder: str) -> bool:
    """Whether the folder holds much that has nothing to do with the job."""
    inside = (os.getcwd(), Path.home(), tempfile.gettempdir())
    return any(Path(path).is_relative_to(folder) for path in inside)


def _parallel_files(path: str) -> list[str]:
    if not (ours := _PARALLEL_TEXT.fullmatch(path)):
        return []
    beside = map(_PARALLEL_TEXT.fullmatch, glob.glob(glob.escape(os.path.dirname(path)) + "/*"))
    return [other[0] for other in beside if other and other[1].lower() == ours[1].lower()]
