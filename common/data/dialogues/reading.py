"""Reads the conversations in a file, folder or archive. Every skipped file is reported by name."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from common.base import console
from common.base.errors import UserError
from common.data.catalogue import cornell
from common.data.dialogues.conversation import Conversation, Unrecognised, from_turns
from common.data.dialogues.formats import (
    fields,
    parallel,
    records,
    spreadsheets,
    subtitles,
    transcripts,
    whatsapp,
)
from common.data.dialogues.recognising import AMBIGUOUS, PLAIN, format_of, require_text
from common.data.files import delimited, text
from common.data.files.archives import File, files_in, report_skipped

# README.txt and LICENSE-MIT, but not license.csv or licensing.txt.
_DOCUMENTATION = re.compile(r"(readme|licen[cs]e)(\.txt|([-_][a-z\d]+)?(\.md|\.rst)?)")
_CONVOKIT_METADATA = ("conversations", "corpus", "index", "speakers", "users")


class Reading(NamedTuple):
    format: str  # A description for the user.
    conversations: list[Conversation]


def read_conversations(
    source: str | Path, format: str = "auto", encoding: str = ""
) -> list[Conversation]:
    """Returns the conversations as they were written, before any cleaning."""
    return read(source, format, encoding).conversations


def read(source: str | Path, format: str = "auto", encoding: str = "") -> Reading:
    """`format` and `encoding` are the values of --dialogue_format and --encoding."""
    files = files_in(source, encoding)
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
    return Reading(formats, conversations)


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
    return not ("\t" in first or is_header or records.is_json(first))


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
                readings.append((file, _read(file, other, found)))
        except (Unrecognised, text.NotText) as error:
            if len(files) == 1:
                raise
            console.warn(f"skipping a file: {str(error).splitlines()[0]}")

    # Any text can be read as one turn per line, so beside real dialogues it is taken for notes.
    if readings:
        for file in plain:
            report_skipped(file.path, "is plain text among files of dialogues")
    else:
        readings = [(file, _read(file, None, "lines")) for file in plain]
    for file, reading in readings:
        if len(files) > 1 and not _has_pairs(reading.conversations):
            report_skipped(file.path, f"holds no prompt with a reply, read as {reading.format}")
    return [reading for _, reading in readings]


def _has_pairs(conversations: list[Conversation]) -> bool:
    return any(conversation.exchanges for conversation in conversations)


def _format(file: File, other: File | None, given: str) -> str:
    if file.name.endswith(parallel.SUFFIXES) and given in ("auto", "pairs"):
        return "parallel"
    if given != "auto":
        require_text(file)
        return given
    found = format_of(file)
    if other and {found, format_of(other)} <= {PLAIN, AMBIGUOUS}:
        return "parallel"
    return found


def _read(file: File, other: File | None, format: str) -> Reading:
    title, conversations = _opened(file, other, format)
    return Reading(title, list(conversations))


def _opened(file: File, other: File | None, format: str) -> tuple[str, Iterable[Conversation]]:
    match format:
        case "parallel":
            return "two parallel files", parallel.read(file, other)
        case "json":
            return records.read_json(file)
        case "yaml":
            return records.read_yaml(file)
        case "parquet":
            return records.read_parquet(file)
        case "whatsapp":
            return "a WhatsApp export", whatsapp.read(text.lines(file))
        case "subtitles":
            return "subtitles", subtitles.read(text.lines(file))
        case "dailydialog":
            return "one conversation per line", transcripts.conversation_a_line(text.lines(file))
        case "lines":
            return "one turn per line", transcripts.turn_a_line(_lines(file))
        case "table":
            return spreadsheets.read(spreadsheets.opened(file))
        case "pairs":
            return spreadsheets.read(spreadsheets.opened(file), format)
        case "script":
            sheet = spreadsheets.opened(file)
            if sheet.named or not transcripts.has_prefixes(text.lines(file)):
                return spreadsheets.read(sheet, format)
            return "a script with speakers' names", transcripts.script(text.lines(file))
    raise UserError(f"--dialogue_format={format} is unknown. --help lists the formats.")


def _lines(file: File) -> Iterable[str]:
    """Returns the lines. A CSV of one column quotes some of its lines, and may have a header."""
    if file.name.endswith(".csv"):
        sheet = spreadsheets.opened(file)
        if sheet.sample and not any(any(cells[1:]) for cells in sheet.sample):
            rows = [",".join(filter(None, c)) for _, c in delimited.rows(file, sheet.layout)]
            return rows[rows[0].lower() in ("text", "line", "message", "utterance", "dialogue") :]
    return text.lines(file)


def _ambiguous(file: File) -> UserError:
    return UserError(
        f"{file.path} could hold one turn on each line, or a prompt and its reply on each. "
        f"It begins: {text.first_line(file)[:80]}\n"
        "Say which with --dialogue_format=lines or --dialogue_format=pairs."
    )
