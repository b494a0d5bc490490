"""Lists the files in a folder or an archive. The suffix says whether a file is an archive.

No member is ever written out under its own name, so an archive cannot place files on the disk.
Every entry that is left out is reported by name.
"""

import contextlib
import gzip
import io
import lzma
import tarfile
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, cast

from common.base import console
from common.base.errors import UserError
from common.data.files import limits

_UNPACKED = "when it is unpacked"
_TAR_SUFFIXES = (".tar", ".tgz", ".tbz2", ".txz", ".tar.gz", ".tar.bz2", ".tar.xz")
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_MACOS_METADATA = ("__MACOSX", ".DS_Store", "._")
_ARCHIVE_ERRORS = (
    *(gzip.BadGzipFile, zipfile.BadZipFile, tarfile.TarError),
    *(zlib.error, lzma.LZMAError, EOFError),
)


@dataclass(frozen=True)
class File:
    """A file on disk, or a member of an archive."""

    path: str  # For messages. A member's path looks like `archive.zip/member.txt`.
    _open: Callable[[], IO[bytes]]
    encoding: str = ""  # The value of --encoding.
    size: int = 0  # Of the contents, in bytes.
    packed_size: int = 0  # What the file takes on disk, if it is compressed.
    on_read: Callable[[int], None] = lambda position: None  # Readers report their progress here.

    @property
    def name(self) -> str:
        """The file name in lower case, without `.gz`."""
        return PurePosixPath(self.path).name.lower().removesuffix(".gz")

    @property
    def is_gzipped(self) -> bool:
        return self.path.lower().endswith(".gz")

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens the contents, decompressed if the name ends in `.gz`."""
        with _reporting_damage(self.path), self._open() as raw:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if self.is_gzipped else raw

    def expansion(self) -> limits.Expansion:
        return limits.Expansion(self.path, self.packed_size or self.size)

    def head(self, size: int) -> bytes:
        with self.open() as stream:
            return stream.read(size)


def files_in(source: str | Path, encoding: str = "") -> list[File]:
    """Returns the files of a file, folder, archive or pipe, sorted by name."""
    path = Path(source).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        found = list(_folder_files(path))
    elif path.is_file():
        found = _file_or_members(path)
    else:  # A pipe can be read only once.
        content = path.read_bytes()
        found = [File(str(path), partial(io.BytesIO, content), size=len(content))]
    if not found:
        raise UserError(f"{path} holds no files. Check the path.")
    return [replace(_measured(file), encoding=encoding) for file in found]


def _measured(file: File) -> File:
    """Finds a gzip file's real size by seeking, which decompresses it without storing it."""
    if not file.is_gzipped:
        return file
    expansion = file.expansion()
    with file.open() as stream:
        expansion.add(stream.seek(expansion.limit + 1), _UNPACKED)
    return replace(file, size=expansion.total, packed_size=file.packed_size or file.size)


def report_skipped(path: str | Path, reason: str) -> None:
    console.warn(f"skipping {path}, which {reason}.")


def _folder_files(folder: Path) -> Iterator[File]:
    for name in sorted(_visible(folder, (entry.name for entry in folder.iterdir()))):
        path = folder / name
        if path.is_file():
            yield from _file_or_members(path)
        elif not path.is_dir():
            report_skipped(path, "is a broken link or a special file")
        elif path.is_symlink():
            report_skipped(path, "is a link to a folder. Link or copy its files instead")
        else:
            yield from _folder_files(path)


def _file_or_members(path: Path) -> list[File]:
    with _reporting_damage(str(path)):
        if path.name.lower().endswith(".zip"):
            return _zip_members(path)
        if path.name.lower().endswith(_TAR_SUFFIXES):
            return _tar_members(path)
    return [File(str(path), lambda: path.open("rb"), size=path.stat().st_size)]


def _zip_members(path: Path) -> list[File]:
    archive = zipfile.ZipFile(path)
    visible = _visible(path, archive.namelist())
    members = [m for m in archive.infolist() if m.filename in visible and not m.is_dir()]
    if any(member.flag_bits & 1 for member in members):
        raise UserError(f"{path} has a password. Unpack it first.")
    if any(member.compress_type not in _ZIP_METHODS for member in members):
        raise UserError(
            f"{path} uses a compression method that Python cannot read, such as Deflate64. "
            "Unpack it first."
        )
    expansion = limits.Expansion(str(path), path.stat().st_size)
    expansion.add(sum(member.file_size for member in members), _UNPACKED)
    members.sort(key=lambda member: member.filename)
    return [
        File(f"{path}/{m.filename}", partial(archive.open, m), "", m.file_size, m.compress_size)
        for m in members
    ]


def _tar_members(path: Path) -> list[File]:
    """Copies the archive uncompressed, because each backward seek would decompress it again."""
    copy = tempfile.SpooledTemporaryFile(64 << 20)  # noqa: SIM115 (The files outlive this call.)
    expansion = limits.Expansion(str(path), path.stat().st_size)
    with tarfile.open(path) as packed, tarfile.open(fileobj=copy, mode="w") as plain:
        for member in packed:
            expansion.add(member.offset_data - member.offset + member.size, _UNPACKED)
            if member.isfile():
                entry = tarfile.TarInfo(member.name)
                entry.size = member.size
                plain.addfile(entry, packed.extractfile(member))
            elif not member.isdir():
                report_skipped(f"{path}/{member.name}", "is a link or a special file")
    copy.seek(0)
    archive = tarfile.open(fileobj=copy)  # noqa: SIM115
    weakref.finalize(archive, copy.close)
    extract = cast(Callable[[tarfile.TarInfo], IO[bytes]], archive.extractfile)
    visible = _visible(path, archive.getnames())
    members = sorted((m for m in archive if m.name in visible), key=lambda member: member.name)
    return [File(f"{path}/{m.name}", partial(extract, m), size=m.size) for m in members]


def _visible(parent: Path, names: Iterable[str]) -> set[str]:
    """Returns the names that are not hidden. A hidden folder is reported once, as a whole."""
    visible, hidden = set(), set()
    for name in names:
        parts = PurePosixPath(name).parts
        dotted = [i for i, part in enumerate(parts) if part.startswith(".") and part != ".."]
        if any(part.startswith(_MACOS_METADATA) for part in parts):
            continue
        if dotted:
            hidden.add("/".join(parts[: dotted[0] + 1]))
        else:
            visible.add(name)
    for name in sorted(hidden):
        report_skipped(f"{parent}/{name}", "is hidden")
    return visible


@contextlib.contextmanager
def _reporting_damage(path: str) -> Iterator[None]:
    try:
        yield
    except _ARCHIVE_ERRORS as error:
        raise UserError(
            f"{path} is damaged, or is not the kind of archive that its suffix says ({error}).\n"
            "Get another copy, or correct the suffix."
        ) from None
