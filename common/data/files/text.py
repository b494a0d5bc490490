"""Text in whichever encoding it was saved, with every kind of line end turned into `\\n`."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path

from common.base import console
from common.base.errors import UserError
from common.data.files.archives import File, files_in

MAX_LINE = 1_000_000  # Characters, where a line is a record. Plain text has no limit.

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL_BYTES = bytes([*range(7), *range(14, 26), *range(28, 32)])
_STRAY = re.compile("[\udc80-\udcff]")  # A byte that was not UTF-8.


class NotText(UserError):
    pass


def _as_windows_does(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error("cp1252", _as_windows_does)


def _encoding(file: File) -> tuple[str, str]:
    """A codec and an error handler."""
    head = file.head(1 << 16)
    for mark, codec in _MARKS.items():
        if head.startswith(mark):
            return codec, "strict"
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) / 8, 20 * min(even, odd)):  # UTF-16 without its mark.
        return "utf-16-be" if even > odd else "utf-16-le", "strict"
    controls = len(head) - len(head.translate(None, _CONTROL_BYTES))
    if b"\0" in head or controls > len(head) / 50:
        raise NotText(f"{file.path} is a binary file. Save it as plain text, best as UTF-8.")
    return _eight_bit_encoding(file)


def _eight_bit_encoding(file: File) -> tuple[str, str]:
    """UTF-8, Windows-1252, or the first with stray bytes of the second. Others are refused."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    stray = valid = in_runs = lines = first_line = 0
    for chunk in file.chunks():
        text = decoder.decode(chunk)
        if not text.isascii():
            strays = len(_STRAY.findall(text))
            stray += strays
            valid += len(text) - len(text.encode("ascii", "ignore")) - strays
            if strays:
                in_runs += sum(map(len, re.findall(rb"[\x80-\xff]{3,}", chunk)))
                before = _STRAY.split(text, maxsplit=1)[0]
                first_line = first_line or lines + before.count("\n") + 1
        lines += text.count("\n")
    if valid >= stray:
        if stray:
            console.warn(f"{file.path}, line {first_line}: reading stray bytes as Windows-1252.")
        return "utf-8-sig", "cp1252"
    if in_runs > max(stray / 2, 10):  # Western languages have few accents in a row.
        import charset_normalizer

        guess = charset_normalizer.from_bytes(file.head(1 << 18)).best()
        raise UserError(
            f"{file.path}, line {first_line}: this is not UTF-8, UTF-16 or Windows-1252.\nSave it "
            f"as UTF-8, as with: iconv -f {guess.encoding if guess else 'ITS_ENCODING'} -t UTF-8"
        )
    return "cp1252", "cp1252"


def _decoded(file: File, limit: int) -> Iterator[str]:
    """Lines with their ends, in pieces of at most `limit` characters."""
    encoding, handler = _encoding(file)
    with file.open() as stream:
        text = io.TextIOWrapper(stream, encoding, handler)
        try:
            while line := text.readline(limit):
                yield line.replace("\ufeff", "")  # Joined files have marks in the middle too.
        except UnicodeError as error:
            raise NotText(f"{file.path} is damaged or binary ({error}). Save it again.") from None


def lines(file: File) -> Iterator[str]:
    """Streams the lines, without their ends."""
    for number, line in enumerate(_decoded(file, MAX_LINE + 2), 1):
        line = line.removesuffix("\n")
        if len(line) > MAX_LINE:
            raise UserError(
                f"{file.path}, line {number}: longer than {MAX_LINE:,} characters. "
                "Put one record on each line."
            )
        yield line.rstrip("\x1a")  # The end-of-file mark of DOS.


def read_text(source: str | Path) -> str:
    """All the text of a file, a folder or an archive. Among several files, binaries are skipped."""
    files = files_in(source)
    whole = io.StringIO()
    for file in files:
        last = "\n"
        try:
            for last in _decoded(file, MAX_LINE):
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
        return next((line.strip() for line in _decoded(file, 10_000) if line.strip()), "")
    except NotText:
        return ""
