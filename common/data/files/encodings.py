"""A file's encoding: the one that --encoding names, or else a guess."""

import codecs
import re
import weakref

import charset_normalizer
from charset_normalizer.utils import identify_sig_or_bom

from common.base import console
from common.base.errors import UserError
from common.data.files.archives import File

_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_CONTROLS = re.compile(rb"[\x01-\x06\x0e-\x19\x1c-\x1f]")
_found: weakref.WeakKeyDictionary[File, str] = weakref.WeakKeyDictionary()


class NotText(UserError):
    pass


def _as_windows_does(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error("cp1252", _as_windows_does)


def of(file: File) -> tuple[str, str]:
    """A codec and an error handler."""
    if file not in _found:
        _found[file] = _named(file) if file.encoding else _guess(file)
    return _found[file], "strict" if file.encoding or _found[file] in _WIDE else "cp1252"


def _beyond_ascii(file: File) -> bytes:
    """The first chunk that is not ASCII. Reads on, to meet a damaged or oversized archive now."""
    found = b""
    for chunk in file.chunks():
        found = found or (b"" if chunk.isascii() else chunk)
    return found


def _named(file: File) -> str:
    """A run remembers --encoding, and may next be given a file that was saved otherwise."""
    valid, stray = _as_utf8(_beyond_ascii(file))
    if valid and not stray and not codecs.lookup(file.encoding).name.startswith("utf-8"):
        console.warn(f"{file.path} looks like UTF-8, but is read as --encoding={file.encoding}.")
    return file.encoding


def _guess(file: File) -> str:
    head, sample = file.head(1 << 16), _beyond_ascii(file)
    if (marked := identify_sig_or_bom(head)[0]) in _WIDE:
        return str(marked)
    if b"\0" in head or len(_CONTROLS.findall(head)) > len(head) / 50:
        if (guess := _library_guess(head, [*_WIDE, "utf_8"])) in _WIDE:
            return guess
        raise NotText(f"{file.path} is a binary file. Save it as plain text, best as UTF-8.")
    # These two are not left to the library, which misreads ordinary files among them: UTF-8 with
    # one stray byte, prices in euros, and a table of numbers under a Cyrillic header.
    valid, stray = _as_utf8(sample)
    if valid >= stray:
        if stray:
            console.warn(f"{file.path} is UTF-8 with stray bytes, which are read as Windows-1252.")
        return "utf_8"
    if sum(map(len, re.findall(rb"[\x80-\xff]{3,}", sample))) <= max(stray / 2, 10):
        return "cp1252"  # Western languages have few accents in a row.
    raise UserError(
        f"{file.path} is not UTF-8, UTF-16 or Windows-1252.\n"
        f"Name its encoding, which may be --encoding={_library_guess(sample, None)}."
    )


def _library_guess(sample: bytes, among: list[str] | None) -> str:
    match = charset_normalizer.from_bytes(sample, cp_isolation=among, threshold=1).best()
    return match.encoding if match else "NAME"


def _as_utf8(sample: bytes) -> tuple[int, int]:
    """How many characters beyond ASCII it spells, and how many of its bytes spell none."""
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample)
    spelled = text.encode(errors="ignore").decode()
    return len(spelled) - len(spelled.encode("ascii", "ignore")), len(text) - len(spelled)
