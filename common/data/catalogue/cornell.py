"""The Cornell Movie-Dialogs Corpus, in its raw format."""

import html
import re
from collections.abc import Iterator
from dataclasses import replace

from common.base.errors import UserError
from common.data.files import text
from common.data.files.archives import File

SEPARATOR = "+++$+++"
ENCODING = "cp1252"
LINES, CONVERSATIONS = "movie_lines.txt", "movie_conversations.txt"

_TAG = re.compile(r"</?(?:[ubi]|pre|html)>", re.IGNORECASE)
_LINE = re.compile(r"L\d+ \+\+\+\$\+\+\+ ")
_CONVERSATION = re.compile(r"u\d+ \+\+\+\$\+\+\+ u\d+ \+\+\+\$\+\+\+ m\d+ \+\+\+\$\+\+\+ \[")


def find(files: list[File]) -> tuple[File, File] | None:
    """The file of lines and the file of conversations, recognised by their first lines."""
    starts = {file: text.first_line(file) for file in files}
    lines = [file for file, start in starts.items() if _LINE.match(start)]
    conversations = [file for file, start in starts.items() if _CONVERSATION.match(start)]
    if lines and conversations:
        return lines[0], conversations[0]
    if found := lines or conversations:
        raise UserError(
            f"{found[0].path} is half of the Cornell corpus. "
            f"Name the folder that holds both {LINES} and {CONVERSATIONS}."
        )
    return None


def _records(file: File, width: int) -> Iterator[tuple[int, list[str]]]:
    lines = text.lines(replace(file, encoding=file.encoding or ENCODING))
    for number, line in enumerate(lines, 1):
        fields = [field.strip() for field in line.split(SEPARATOR, width - 1)]
        if len(fields) == width:
            yield number, fields
        elif line.strip():
            raise UserError(
                f"{file.path}, line {number}: expected {width} fields between {SEPARATOR}. "
                "Remove that line, or get another copy."
            )


def conversations(lines: File, index: File) -> Iterator[tuple[int, list[str | None]]]:
    """Each conversation's film and turns. A turn is None if the line that it names is missing."""
    said = {f[0]: html.unescape(_TAG.sub("", f[4])) for _, f in _records(lines, 5)}
    for number, (_, _, film, ids) in _records(index, 4):
        if not re.fullmatch(r"m\d+", film):
            raise UserError(
                f"{index.path}, line {number}: {film!r} is not a film ID. Remove that line."
            )
        yield int(film[1:]), [said.get(id_) for id_ in re.findall(r"L\d+", ids)]


def split_of(film: int) -> str:
    return {0: "test", 1: "validation"}.get(film % 20, "train")
