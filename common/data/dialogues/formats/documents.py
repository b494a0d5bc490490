"""Decodes JSON, JSON Lines, YAML and Parquet, for `records` to recognise."""

import json
import re
import types
from collections.abc import Iterator

from common.base import host_memory
from common.base.errors import UserError
from common.data.dialogues.conversation import Reading, Unrecognised
from common.data.dialogues.formats.messages import Json, Unknown
from common.data.dialogues.formats.records import Records
from common.data.files import parquet, progress, text
from common.data.files.archives import File
from common.data.files.limits import MAX_DEPTH

_VALUE_BYTES = 100  # The memory that a value takes in Python, besides its text.
_BETWEEN = re.compile(r"(?:[\s,\x1a]|```\w*|(?://|#).*)*+")  # Comments, and Markdown's fences.
_PYTHON = re.compile(r"""[\[\s]*(?:\{\s*'[^'\n]*'\s*:|\[\s*'[^'\n]*'\s*,\s*['"])""")
_TOO_DEEP = f"lists and objects are nested more than {MAX_DEPTH} levels deep, which is the limit"


def is_json(first_line: str) -> bool:
    """Python's spelling of a record counts, so that `read_json` can explain what is wrong."""
    start = r'[\[\s]*\{\s*("|\}\W*$|$)|[\[\s]*\[\s*($|\]$|"[^\t]*"\s*[,\]])'
    return bool(re.match(start, first_line) or _PYTHON.match(first_line))


def read_json(file: File) -> Reading:
    """Reads any number of consecutive JSON values, however they are divided into lines."""
    stream, records = _JsonStream(file), Records(file)
    try:
        while first := stream.peek():
            if first == "[":
                records.add_list(stream.items())
            else:
                records.add(stream.value())
    except RecursionError:
        raise UserError(f"{file.path}, line {stream.line()}: {_TOO_DEEP}.") from None
    except Unknown as error:
        raise _refusal(file, f"line {stream.line()}", error, records) from None
    return records.result("JSON")


def read_yaml(file: File) -> Reading:
    records = Records(file)
    for line, document in _yaml_documents(file):
        try:
            records.add(document)
        except Unknown as error:
            raise _refusal(file, f"the document at line {line}", error, records) from None
    return records.result("YAML")


def read_parquet(file: File) -> Reading:
    records = Records(file)
    rows = (row for batch in parquet.batches(file, 4096, _VALUE_BYTES) for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        try:
            records.add(row)
        except Unknown as error:
            raise _refusal(file, f"row {number}", error, records) from None
    return records.result("Parquet")


def _refusal(file: File, place: str, error: Unknown, records: Records) -> UserError:
    if not records.kinds:
        return Unrecognised(file, f"is not in a known dialogue format ({place}: {error})")
    return UserError(
        f"{file.path}, {place}: {error}.\n"
        "Correct or remove it. docs/dialogues.md shows the records that are known."
    )


class _JsonStream:
    """Decodes one value at a time, so that a large file is never in memory as text."""

    def __init__(self, file: File):
        self._file, self._pieces = file, text.pieces(file)
        # A float is kept as text, so that the reply 1.50 does not become 1.5.
        self._decode = json.JSONDecoder(strict=False, parse_float=str).raw_decode
        self._buffer, self._lines_before = "", 0
        self._start = self._end = 0  # Where the last value lies in the buffer.

    def line(self) -> int:
        """Returns the line on which the last value starts."""
        return self._lines_before + self._buffer.count("\n", 0, self._start) + 1

    def peek(self) -> str:
        """Moves to the next value, and returns its first character, or "" at the end."""
        while True:
            space = _BETWEEN.match(self._buffer, self._end)
            end = space.end() if space else self._end
            if end + 100 < len(self._buffer) or not self._read_more():
                self._end = end
                return self._buffer[end : end + 1]

    def value(self) -> Json:
        while True:
            self._start = self._end
            try:
                value, self._end = self._decode(self._buffer, self._start)
                return value
            except json.JSONDecodeError as error:
                is_cut = error.pos + 20 > len(self._buffer) or error.msg.startswith("Unterminated")
                if not (is_cut and self._read_more()):
                    raise self._invalid(error) from None
            except ValueError as error:  # An integer of thousands of digits.
                raise Unknown(str(error).partition(";")[0]) from None

    def items(self) -> Iterator[Json]:
        """Yields the items of the list that starts here."""
        self._end += 1
        while (first := self.peek()) != "]":
            if not first:
                raise UserError(f"{self._file.path} ends inside a list. Get a complete copy.")
            yield self.value()
        self._end += 1

    def _read_more(self) -> bool:
        """At least doubles the text from the last value on. Returns False at the end."""
        parts = [self._buffer[self._start :]]
        if (wanted := len(parts[0])) > progress.CHECK_BYTES:
            what = f"The JSON value at line {self.line()} of {self._file.path}"
            host_memory.require(16 * wanted, what, "Save it as JSON Lines, or use a part of it.")
        while wanted >= 0 and (piece := next(self._pieces, None)) is not None:
            parts.append(piece)
            wanted -= len(piece)
        if len(parts) > 1:
            self._lines_before = self.line() - 1
            self._buffer, self._start, self._end = "".join(parts), 0, self._end - self._start
        return len(parts) > 1

    def _invalid(self, error: json.JSONDecodeError) -> UserError:
        where = f"{self._file.path}, line {self.line()}"
        if _PYTHON.match(self._buffer, self._start):
            return UserError(
                f"{where}: this is how Python prints a record, with single quotes, and it is not "
                "JSON.\nWrite each record with json.dumps(record), not with str() or print()."
            )
        return UserError(
            f"{where}: not a JSON object. The parser stopped at line "
            f"{self._lines_before + error.lineno} ({error.msg.removesuffix(' at')}). "
            "Correct or remove that record."
        )


def _yaml_documents(file: File) -> Iterator[tuple[int, Json]]:
    """Yields each document and its first line. Every value is text, even `yes` and `no`.

    The values are built from the parser's events, because `yaml.load` cannot count what an alias
    expands to, and keeps only the last of two equal keys.
    """
    import yaml

    pieces, expansion = filter(None, text.pieces(file)), file.expansion()
    source = types.SimpleNamespace(read=lambda size: next(pieces, ""))
    anchors: dict[str, tuple[Json, int, int]] = {}  # A value, its size and its depth.

    def line_of(event: yaml.Event) -> int:
        return event.start_mark.line + 1 if event.start_mark else 1

    def value_of(event: yaml.Event, level: int) -> tuple[Json, int, int]:
        where = f"{file.path}, line {line_of(event)}"
        if level > MAX_DEPTH:
            raise UserError(f"{where}: {_TOO_DEEP}.")
        found: tuple[Json, int, int]
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise UserError(f"{where}: the alias *{event.anchor} is not defined above it.")
            found = anchors[event.anchor]
            expansion.add(found[1], "through its aliases")
            if level + found[2] > MAX_DEPTH:
                raise UserError(f"{where}: {_TOO_DEEP}.")
            return found
        if isinstance(event, yaml.ScalarEvent):
            is_null = not event.style and event.value in ("null", "~")
            found = None if is_null else event.value, 2 * _VALUE_BYTES + len(event.value), 0
        else:
            items, size, depth = [], _VALUE_BYTES, 0
            while not isinstance(inner := next(events), yaml.CollectionEndEvent):
                item, item_size, item_depth = value_of(inner, level + 1)
                items.append(item)
                size, depth = size + item_size, max(depth, item_depth + 1)
            is_list = isinstance(event, yaml.SequenceStartEvent)
            found = items if is_list else _mapping(items, where), size, depth
        if anchor := getattr(event, "anchor", None):
            anchors[anchor] = found
        return found

    try:
        events = yaml.parse(source, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        for event in events:
            if isinstance(event, yaml.NodeEvent) and (document := value_of(event, 0)[0]):
                yield line_of(event), document
    except yaml.YAMLError as error:
        raise Unrecognised(file, f"is not YAML ({' '.join(str(error).split())})") from None


def _mapping(items: list[Json], where: str) -> Json:
    mapping: dict[str, Json] = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key, str) or key in mapping:
            problem = f"has the key {key!r} twice" if isinstance(key, str) else "has an invalid key"
            raise UserError(f"{where}: this mapping {problem}. Begin each record with a dash.")
        mapping[key] = value
    merged = mapping.pop("<<") if isinstance(mapping.get("<<"), dict) else None
    return merged | mapping if isinstance(merged, dict) else mapping
