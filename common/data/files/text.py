"""Reads text files, with every kind of line ending turned into `\\n`.

UTF-8, and any file with a byte-order mark, need no flag. Other bytes do not show their encoding,
so --encoding must name it.
"""

import codecs
import io
import json
import re
import weakref
from collections.abc import Iterator
from pathlib import Path

from common.base.errors import UserError
from common.data.files import progress
from common.data.files.archives import File, files_in, report_skipped

MAX_LINE = 1_000_000  # Characters, in files where a line is a record. Plain text has no limit.

_PIECE = 1 << 16
_TEXT_GROWTH = 4  # Peak memory in training on a text, relative to that of reading it.
_INVALID = "\udc80"  # Stands for bytes that cannot be decoded. No valid text contains it.
_CONTROLS = re.compile(r"[\x01-\x06\x0e-\x19\x1c-\x1f]")
_TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".md", ".srt", ".vtt", ".yaml", ".yml")
_OFFICE_SUFFIXES = (".xlsx", ".xls", ".docx", ".doc", ".ods", ".odt", ".epub")
_codecs: weakref.WeakKeyDictionary[File, str] = weakref.WeakKeyDictionary()


class NotText(UserError):
    """The file is binary. In a folder, it is reported and skipped."""


def _mark_invalid(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return _INVALID, error.end


def _keep_byte(error: UnicodeError) -> tuple[str, int]:
    """Windows reads the five bytes that Python's cp1252 leaves undefined as control characters."""
    assert isinstance(error, UnicodeDecodeError)
    return chr(error.object[error.start]), error.start + 1


codecs.register_error("mark_invalid", _mark_invalid)
codecs.register_error("keep_byte", _keep_byte)


def _codec(file: File) -> str:
    """A run remembers --encoding, so the flag must not garble a later file that is in UTF-8."""
    if file not in _codecs:
        # Unlike `webencodings`, this call also knows the byte-order marks of UTF-32.
        marked = json.detect_encoding(file.head(4))
        if marked in ("utf-8-sig", "utf-16", "utf-32"):
            _codecs[file] = marked
        else:
            _codecs[file] = file.encoding if file.encoding and not _is_utf8(file) else "utf-8"
    return _codecs[file]


def _is_utf8(file: File) -> bool:
    """Whether the file is valid UTF-8 and not just ASCII, which fits other encodings too."""
    is_ascii = True
    for piece in _decoded(file, "utf-8"):
        if _INVALID in piece or "\0" in piece:
            return False
        is_ascii &= piece.isascii()
    return not is_ascii


def _decoded(file: File, codec: str) -> Iterator[str]:
    errors = "keep_byte" if codecs.lookup(codec).name == "cp1252" else "mark_invalid"
    with file.open() as stream:
        text = io.TextIOWrapper(stream, codec, errors)
        try:
            while piece := text.read(_PIECE):
                file.on_read(stream.tell())
                yield piece.replace("\ufeff", "")  # Concatenated files have marks in the middle.
        except UnicodeError as error:  # UTF-16 and UTF-32 need a mark, or a name with the order.
            raise UserError(
                f"{file.path} is not {codec} ({error}). Pass another --encoding, such as utf-16-le."
            ) from None


def _is_binary(start: str) -> bool:
    return "\0" in start or len(_CONTROLS.findall(start)) > len(start) / 50


def pieces(file: File) -> Iterator[str]:
    """Yields the text in pieces of any length."""
    codec, line = _codec(file), 1
    for index, piece in enumerate(_decoded(file, codec)):
        if index == 0 and _is_binary(piece):
            raise _not_text(file)
        if _INVALID in piece:
            line += piece.count("\n", 0, piece.index(_INVALID))
            raise _wrong_encoding(file, codec, line)
        line += piece.count("\n")
        yield piece


def _wrong_encoding(file: File, codec: str, line: int) -> UserError:
    problem = (
        f"{file.path}, line {line}: the text is not valid {codec.removesuffix('-sig').upper()}"
    )
    if codec not in ("utf-8", file.encoding):  # Any other codec came from a byte-order mark.
        return UserError(f"{problem}, although its byte-order mark says so. Save the file again.")
    return UserError(
        f"{problem}.\nName the file's encoding with --encoding, or save the file as UTF-8. For "
        "example, Excel in Western Europe and the Americas saves CSV as --encoding=cp1252."
    )


def _not_text(file: File) -> UserError:
    if file.name.endswith(_OFFICE_SUFFIXES):
        return NotText(f"{file.path} is an office document. Save it as CSV or plain text.")
    # A file that is named like text is meant as data, so it is never skipped.
    error = UserError if file.name.endswith(_TEXT_SUFFIXES) else NotText
    return error(
        f"{file.path} is a binary file, not text.\nIf it is an archive, give it its suffix, such "
        "as .zip or .gz. If it is UTF-16 without a byte-order mark, pass --encoding=utf-16-le."
    )


def lines(file: File) -> Iterator[str]:
    """Yields the lines, without their line endings."""
    number, unfinished = 1, ""
    for piece in pieces(file):
        found = (unfinished + piece).split("\n")
        if len(found[0]) > MAX_LINE:  # The other lines lie within one piece, so they are shorter.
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
    """Returns all the text of a file, folder or archive. Binary files among others are skipped."""
    files = progress.watched(files_in(source, encoding), str(source), _TEXT_GROWTH)
    whole = io.StringIO()
    for file in files:
        last = "\n"
        try:
            for last in pieces(file):
                whole.write(last)
        except NotText:
            if len(files) == 1:
                raise
            report_skipped(file.path, "is not text")
        if not last.endswith("\n"):
            whole.write("\n")
    if not (text := whole.getvalue()) or text.isspace():
        raise UserError(f"{source} holds no text. Check that it is the right file.")
    return text


def first_line(file: File) -> str:
    """Returns the start of the first line that is not blank, or "" for a binary file.

    This serves to recognise a format, so bytes that cannot be decoded are not an error here.
    """
    start = next(filter(None, map(str.lstrip, _decoded(file, _codec(file)))), "")
    if _is_binary(start):
        return ""
    return start[:10_000].partition("\n")[0].strip().replace(_INVALID, "\ufffd")
