"""Text in whichever encoding it was saved, with every kind of line end turned into `\\n`."""

import io
from collections.abc import Iterator
from pathlib import Path

from common.base import console
from common.base.errors import UserError
from common.data.files import encodings
from common.data.files.archives import File, files_in
from common.data.files.encodings import NotText

MAX_LINE = 1_000_000  # Characters, where a line is a record. Plain text has no limit.


def pieces(file: File) -> Iterator[str]:
    """Streams the text, cut anywhere."""
    encoding, handler = encodings.of(file)
    with file.open() as stream:
        text = io.TextIOWrapper(stream, encoding, handler)
        try:
            while piece := text.read(1 << 16):
                yield piece.replace("\ufeff", "")  # Joined files have marks in the middle too.
        except UnicodeError as error:
            if file.encoding:
                raise UserError(
                    f"{file.path} is not {encoding} ({error}). Give another --encoding."
                ) from None
            raise NotText(f"{file.path} is damaged or binary ({error}). Save it again.") from None


def lines(file: File) -> Iterator[str]:
    """Streams the lines, without their ends."""
    number, unfinished = 1, ""
    for piece in pieces(file):
        found = (unfinished + piece).split("\n")
        if len(found[0]) > MAX_LINE:  # The others lie within one piece.
            raise UserError(
                f"{file.path}, line {number}: longer than {MAX_LINE:,} characters. "
                "Put one record on each line."
            )
        unfinished = found.pop()
        number += len(found)
        yield from [line.rstrip("\x1a") for line in found]  # The end-of-file mark of DOS.
    if unfinished:
        yield unfinished.rstrip("\x1a")


def read_text(source: str | Path, encoding: str = "") -> str:
    """All the text of a file, a folder or an archive. Among several files, binaries are skipped."""
    files = files_in(source, encoding)
    whole = io.StringIO()
    for file in files:
        last = "\n"
        try:
            for last in pieces(file):
                whole.write(last)
        except NotText:
            if len(files) == 1:
                raise
            console.warn(f"skipping {file.path}, which is not text.")
        if not last.endswith("\n"):
            whole.write("\n")
    if not (text := whole.getvalue()) or text.isspace():
        raise UserError(f"{source} holds no text. Check that it is the right file.")
    return text


def first_line(file: File) -> str:
    """The start of the first line that is not blank. Empty for a file that is not text."""
    try:
        start = next(filter(None, map(str.lstrip, pieces(file))), "")
    except NotText:
        return ""
    return start[:10_000].partition("\n")[0].strip()
