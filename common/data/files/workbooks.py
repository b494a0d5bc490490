"""Opens an Excel workbook, within the limit on what a file may expand to."""

import contextlib
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, NamedTuple

from common.base.errors import UserError
from common.data.files.archives import File

if TYPE_CHECKING:
    from openpyxl.worksheet.worksheet import Worksheet

_DAMAGE = (zipfile.BadZipFile, zlib.error, LookupError, SyntaxError, TypeError, ValueError, OSError)


class Sheet(NamedTuple):
    file: File
    title: str
    is_visible: bool
    worksheet: "Worksheet"

    def rows(self) -> Iterator[tuple[int, tuple[object, ...]]]:
        """Yields each row's number and values. A formula gives its last value."""
        expansion = self.file.expansion()
        self.worksheet.reset_dimensions()  # Many programs state them wrongly.
        with reporting_damage(self.file):
            for number, values in enumerate(self.worksheet.iter_rows(values_only=True), 1):
                texts = sum(len(value) for value in values if isinstance(value, str))
                expansion.add(64 + 8 * len(values) + texts, "when its cells are read")
                yield number, values


@contextlib.contextmanager
def opened(file: File) -> Iterator[list[Sheet]]:
    """Yields the sheets, which can be read until the block ends."""
    import openpyxl

    with file.open() as stream:
        with reporting_damage(file), warnings.catch_warnings(action="ignore"):  # Unknown styles.
            checked_archive(file, stream)
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
        yield [Sheet(file, s.title, s.sheet_state == "visible", s) for s in book.worksheets]


def checked_archive(file: File, stream: IO[bytes]) -> zipfile.ZipFile:
    """Opens the workbook's zip archive, unless that would unpack to more than the limit."""
    archive = zipfile.ZipFile(stream)
    file.expansion().add(sum(part.file_size for part in archive.infolist()), "when it is unpacked")
    return archive


@contextlib.contextmanager
def reporting_damage(file: File) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise UserError(
            f"{file.path} is not a valid Excel file ({error}). Save it again, or as CSV."
        ) from None
