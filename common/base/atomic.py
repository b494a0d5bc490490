"""Safe writing: a crash leaves the old file or the new one, and a folder has one writer."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import filelock

from common.base import command, console
from common.base.errors import UserError

PARTIAL = ".partial"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(path.name + PARTIAL)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}.\n"
            "The earlier files are intact. "
            f"Fix the cause, then resume with: {command.to_resume()}"
        ) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write(path: Path, content: str | bytes) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Creates a run folder, and keeps other processes from training in it."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.UnixFileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(
            f"Another process is training in {folder}. "
            "Wait for it to end, or choose another --model_dir."
        ) from None
    except NotImplementedError:
        console.warn(f"{folder} is on a disk without locks. Train one job at a time in it.")
    try:
        yield
    finally:
        lock.release()
