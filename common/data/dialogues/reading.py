"""Reads the conversations in a file, folder or archive. Every skipped file is reported by name."""

import re
from collections.abc import Iterable
from pathlib import Path

from common.base import console, host_memory
from common.base.errors import UserError
from common.data.catalogue import cornell
from common.data.dialogues.conversation import Conversation, Reading, Unrecognised, from_turns
from common.data.dialogues.formats import (
    documents,
    fields,
    parallel,
    spreadsheets,
    subtitles,
    transcripts,
    whatsapp,
)
from common.data.dialogues.recognising import (
    AMBIGUOUS,
    PLAIN,
    binary_format,
    format_of,
    require_text,
)
from common.data.files import progress, text
from common.data.files.archives import File, files_in, report_skipped

# README.txt and LICENSE-MIT, but not license.csv or licensing.txt.
_DOCUMENTATION = re.compile(r"(readme|licen[cs]e)(\.txt|([-_][a-z\d]+)?(\.md|\.rst)?)")
_CONVOKIT_METADATA = ("conversations", "corpus", "index", "speakers", "users")
_LINE_HEADERS = ("text", "line", "message", "utterance", "dialogue")  # In a CSV of one column.
_GROWTH = 2.5  # The peak memory of preparing the pairs, relative to that of reading them.
_TURN_BYTES = 550  # The peak memory for a line that is a turn, besides its text.


def read(source: str | Path, format: str = "auto", encoding: str = "") -> Reading:
    """Returns the conversations as they were written, before any cleaning.

    `format` and `encoding` are the values of --dialogue_format and --encoding.
    """
    files = progress.watched(files_in(source, encoding), str(source), _GROWTH)
    if pair := cornell.find(files):
        for file in files:
            if file not in pair:
                report_skipped(file.path, "is not one of the Cornell corpus's two dialogue files")
        films = cornell.conversations(*pair)
        return Reading("the Cornell corpus", [from_turns(t, cornell.split_of(f)) for f, t in films])

    partners = {parallel.key(file.path): file for file in files}
    path = Path(source).expanduser()
    if path.is_file() and (beside := parallel.partner_on_disk(path)):
        partners[parallel.key(beside)] = files_in(beside, encoding)[0]
    readings = _read_files(_without_metadata(files), partners, format)

    conversations = [each for reading in readings for each in reading.conversations]
    formats = "; ".join(list(dict.fromkeys(reading.format for reading in readings))[:5])
    if not _has_pairs(conversations):
        raise UserError(
            f"{source} holds no prompt with a reply{f', read as {formats}' if formats else ''}.\n"
            "docs/dialogues.md shows the formats, and --dialogue_format selects one."
        )
    ignored = dict.fromkeys(name for reading in readings for name in reading.ignored)
    return Reading(formats, conversations, list(ignored))


def _without_metadata(files: list[File]) -> list[File]:
    is_convokit = any(file.name == "utterances.jsonl" for file in files)
    kept = []
    for file in files:
        if len(files) > 1 and _is_documentation(file):
            report_skipped(file.path, "is named like documentation. Rename it to have it read")
        elif is_convokit and file.name.removesuffix(".json") in _CONVOKIT_METADATA:
            report_skipped(file.path, "holds the metadata of a ConvoKit corpus")
        else:
            kept.append(file)
    return kept


def _is_documentation(file: File) -> bool:
    """A README or a licence, unless its first line is a pair, a header or JSON."""
    if not _DOCUMENTATION.fullmatch(file.name):
        return False
    first = text.first_line(file)
    is_header = fields.named(tuple(re.split("[,;|]", first.replace('"', ""))))
    return not ("\t" in first or is_header or documents.is_json(first))


def _read_files(files: list[File], partners: dict[str, File], format: str) -> list[Reading]:
    """`partners` holds the files among which the other half of two parallel files may be."""
    readings: list[tuple[File, Reading]] = []
    plain: list[File] = []
    for file in files:
        other = partners.get(parallel.partner(file.path))
        try:
            found = _format(file, other, format)
            if found == AMBIGUOUS:
                raise _ambiguous(file)
            if found == PLAIN:
                plain.append(file)
            elif found != "parallel" or parallel.holds_prompts(file) or other not in files:
                readings += [(file, each) for each in _read(file, other, found, format)]
        except (Unrecognised, text.NotText) as error:
            if len(files) == 1:
                raise
            console.warn(f"skipping a file: {str(error).splitlines()[0]}")

    # Any text can be read as one turn per line, so beside real dialogues it is taken for notes.
    if readings:
        for file in plain:
            report_skipped(file.path, "is plain text among files of dialogues")
    else:
        readings = [(file, _read_text(file, "lines")) for file in plain]
    for file, reading in readings:
        if len(files) > 1 and not _has_pairs(reading.conversations):
            report_skipped(file.path, f"holds no prompt with a reply, read as {reading.format}")
    return [reading for _, reading in readings]


def _has_pairs(conversations: list[Conversation]) -> bool:
    return any(conversation.exchanges for conversation in conversations)


def _format(file: File, other: File | None, given: str) -> str:
    """`other` is the file that may be parallel to this one, and `given` is --dialogue_format."""
    if binary := binary_format(file):
        return binary
    if file.name.endswith(parallel.SUFFIXES) and given in ("auto", "pairs"):
        return "parallel"
    if given != "auto":
        require_text(file)
        return given
    found = format_of(file)
    # A file with a format of its own is read alone, whatever the other file holds.
    if found not in (PLAIN, AMBIGUOUS) or other is None or binary_format(other):
        return found
    return "parallel" if format_of(other) in (PLAIN, AMBIGUOUS) else found


def _read(file: File, other: File | None, format: str, given: str) -> list[Reading]:
    if format == "excel":
        return spreadsheets.read_workbook(file, given if given in ("pairs", "script") else "")
    if format == "parallel":
        _require_room_for_turns(file)
        return [Reading("two parallel files", parallel.read(file, other))]
    return [documents.read_parquet(file) if format == "parquet" else _read_text(file, format)]


def _read_text(file: File, format: str) -> Reading:
    lines = text.lines(file)
    match format:
        case "json":
            return documents.read_json(file)
        case "yaml":
            return documents.read_yaml(file)
        case "whatsapp":
            _require_room_for_turns(file)
            return Reading("a WhatsApp export", whatsapp.read(lines))
        case "subtitles":
            return Reading("subtitles", subtitles.read(lines))
        case "dailydialog":
            return Reading(
                "one conversation per line", list(transcripts.conversation_a_line(lines))
            )
        case "lines":
            _require_room_for_turns(file)
            return Reading("one turn per line", list(transcripts.turn_a_line(_lines(file))))
        case "table":
            return spreadsheets.read(spreadsheets.opened(file))
        case "pairs":
            return spreadsheets.read(spreadsheets.opened(file), format)
        case "script":
            sheet = spreadsheets.opened(file)
            if sheet.named or not transcripts.has_prefixes(text.lines(file)):
                return spreadsheets.read(sheet, format)
            _require_room_for_turns(file)
            return Reading("a script with speakers' names", list(transcripts.script(lines)))
    raise UserError(f"--dialogue_format={format} is unknown. --help lists the formats.")


def _require_room_for_turns(file: File) -> None:
    """Checks the memory for a reader that builds its pairs only after the last line.

    `progress.watched` cannot do that, because it checks only while a file is being read.
    """
    if file.size > progress.CHECK_BYTES:
        needed = _TURN_BYTES * sum(map(bool, text.lines(file))) + 2 * file.size
        host_memory.require(needed, f"Training on {file.path}", progress.FIX)


def _lines(file: File) -> Iterable[str]:
    """Returns the lines. A CSV of one column quotes some of its lines, and may have a header."""
    if file.name.endswith(".csv"):
        sheet = spreadsheets.opened(file)
        if sheet.sample and not any(any(cells[1:]) for cells in sheet.sample):
            rows = [",".join(filter(None, cells)) for _, cells in sheet.rows()]
            return rows[1:] if rows[0].lower() in _LINE_HEADERS else rows
    return text.lines(file)


def _ambiguous(file: File) -> UserError:
    return UserError(
        f"{file.path} could hold one turn on each line, or a prompt and its reply on each. "
        f"It begins: {text.first_line(file)[:80]}\n"
        "Pass --dialogue_format=lines or --dialogue_format=pairs."
    )
