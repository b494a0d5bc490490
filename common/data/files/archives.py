"""The files inside whatever the user names: a file, a folder or an archive.

No member is written out under its name, so an archive can put nothing anywhere. This uses zipfile
and tarfile, since fsspec goes by a file's suffix, takes `[` and `*` in a name for a pattern, and
searches a tar for each member.
"""

import contextlib
import functools
import gzip
import io
import lzma
import tarfile
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO, cast

from common.base.errors import UserError

MAX_UNPACKED_BYTES = 4 << 30

_DAMAGE = (
    *(gzip.BadGzipFile, zipfile.BadZipFile, tarfile.TarError),
    *(zlib.error, lzma.LZMAError, EOFError),
)


@dataclass(frozen=True)
class File:
    path: str  # For messages. Inside an archive, `archive.zip/member.txt`.
    _open: Callable[[], IO[bytes]]
    encoding: str = ""  # Of its text, if the user has named it.

    @property
    def name(self) -> str:
        """In lower case, and without `.gz`."""
        return PurePosixPath(self.path).name.lower().removesuffix(".gz")

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The contents, with any gzip compression undone."""
        with _intact(self.path), self._open() as raw:
            zipped = raw.read(2) == b"\x1f\x8b"
            raw.seek(0)
            yield cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if zipped else raw

    def chunks(self, size: int = 1 << 20) -> Iterator[bytes]:
        with self.open() as stream:
            while chunk := stream.read(size):
                if isinstance(stream, gzip.GzipFile):  # Only reading shows its size.
                    _check_size(self.path, stream.tell())
                yield chunk

    def head(self, size: int) -> bytes:
        with self.open() as stream:
            return stream.read(size)


def files_in(source: str | Path, encoding: str = "") -> list[File]:
    """In order of name, leaving out hidden files and what macOS adds to archives."""
    path = Path(source).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        inside = (p for p in sorted(path.rglob("*")) if _is_visible(str(p.relative_to(path))))
        found = [file for p in inside if p.is_file() for file in _file_or_members(p, False)]
    elif path.is_file():
        found = _file_or_members(path, True)
    else:  # A pipe can be read only once.
        found = [File(str(path), functools.partial(io.BytesIO, path.read_bytes()))]
    if not found:
        raise UserError(f"{path} holds no files. Check the path.")
    return [replace(file, encoding=encoding) for file in found]


def _file_or_members(path: Path, named: bool) -> list[File]:
    file = File(str(path), lambda: path.open("rb"))
    if path.suffix.lower() in (".xlsx", ".docx", ".ods", ".odt", ".epub") and not named:
        return [file]  # Zip files too, but no use as archives.
    head = file.head(262)
    with _intact(file.path):
        if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return _zip_members(path)
        if head[257:] == b"ustar" or path.name.lower().endswith((".tar.bz2", ".tar.xz")):
            return _tar_members(path)
    return [file]


def _zip_members(path: Path) -> list[File]:
    archive = zipfile.ZipFile(path)
    if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
        raise UserError(f"{path} is an office document. Save it as CSV or plain text.")
    members = [m for m in archive.infolist() if not m.is_dir() and _is_visible(m.filename)]
    if any(member.flag_bits & 1 for member in members):
        raise UserError(f"{path} has a password. Unpack it first.")
    _check_size(str(path), sum(member.file_size for member in members))
    members.sort(key=lambda member: member.filename)
    return [File(f"{path}/{m.filename}", functools.partial(archive.open, m)) for m in members]


def _tar_members(path: Path) -> list[File]:
    """To go back in a compressed tar is to start again, so one pass makes a plain copy."""
    copy = tempfile.SpooledTemporaryFile(64 << 20)  # noqa: SIM115 (The files outlive this call.)
    with tarfile.open(path) as packed, tarfile.open(fileobj=copy, mode="w") as plain:
        for member in packed:
            _check_size(str(path), max(member.offset_data, copy.tell()) + member.size)
            if member.isfile() and _is_visible(member.name):
                entry = tarfile.TarInfo(member.name)
                entry.size = member.size
                plain.addfile(entry, packed.extractfile(member))
    copy.seek(0)
    archive = tarfile.open(fileobj=copy)  # noqa: SIM115
    weakref.finalize(archive, copy.close)
    extract = cast(Callable[[tarfile.TarInfo], IO[bytes]], archive.extractfile)
    members = sorted(archive, key=lambda member: member.name)
    return [File(f"{path}/{m.name}", functools.partial(extract, m)) for m in members]


def _is_visible(name: str) -> bool:
    parts = PurePosixPath(name).parts
    return not any(part.startswith((".", "__MACOSX")) and part != ".." for part in parts)


def _check_size(path: str, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        limit = MAX_UNPACKED_BYTES >> 30
        raise UserError(f"{path} unpacks to more than {limit} GiB. Unpack the part that you need.")


@contextlib.contextmanager
def _intact(path: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise UserError(f"{path} is a damaged archive ({error}). Get another copy.") from None
