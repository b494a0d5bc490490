"""The conversations in a file, a folder or an archive, in whichever formats it holds."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from common.base import console
from common.base.errors import UserError
from common.base.settings.data import FIRST_RELEASE
from common.data.catalogue import cornell
from common.data.dialogues.conversation import Conversation, Exchange, Unrecognised, from_turns
from common.data.dialogues.formats import (
    first_release,
    parallel,
    records,
    spreadsheets,
    subtitles,
    transcripts,
    whatsapp,
)
from common.data.dialogues.recognising import AMBIGUOUS, PLAIN, format_of
from common.data.files import delimited, text
from common.data.files.archives import File, files_in

__all__ = ["Conversation", "Exchange", "Reading", "from_turns", "read", "read_conversations"]


class Reading(NamedTuple):
    format: str  # In words.
    conversations: list[Conversation]


def read_conversations(
    source: str | Path, format: str = "auto", encoding: str = ""
) -> list[Conversation]:
    """Whole and as they were written, each with its system prompt."""
    return read(source, format, encoding).conversations


def read(source: str | Path, format: str = "auto", encoding: str = "") -> Reading:
    """`format` is a value of --dialogue_format."""
    files = files_in(source, encoding)
    if pair := cornell.find(files):
        films = cornell.conversations(*pair)
        return Reading("the Cornell corpus", [from_turns(t, cornell.split_of(f)) for f, t in films])
    by_path = {parallel.key(file.path): file for file in files}
    path = Path(source).expanduser()
    if path.is_file() and (beside := parallel.partner_on_disk(path)):
        by_path[parallel.key(beside)] = files_in(beside, encoding)[0]
    # ConvoKit's other files are metadata, and so are a corpus's README and licence.
    files = [file for file in files if file.name == "utterances.jsonl"] or files
    if len(files) > 1:
        files = [file for file in files if not file.name.startswith(("readme", "licen"))]

    readings: list[Reading] = []
    plain: list[tuple[File, str]] = []
    for file in files:
        other = by_path.get(parallel.partner(file.path))
        try:
            found = _format(file, other, format)
            if found in (PLAIN, AMBIGUOUS):
                plain.append((file, found))
            elif (
                found != "parallel" or len(files) == 1 or parallel.holds_prompts(file) or not other
            ):
                readings.append(_read(file, other, found))
        except Unrecognised as error:
            if len(files) == 1:
                raise
            console.warn(f"skipping {str(error).splitlines()[0]}")
    # Any text passes for a turn on each line, so beside real dialogues it is taken for notes.
    has_dialogues = bool(readings)
    for file, found in plain:
        if found == AMBIGUOUS:
            raise _ambiguous(file)
        if has_dialogues:
            console.warn(f"skipping {file.path}, which is plain text among files of dialogues.")
        else:
            readings.append(_read(file, None, "lines"))

    conversations = [each for reading in readings for each in reading.conversations]
    formats = "; ".join(list(dict.fromkeys(reading.format for reading in readings))[:5])
    if not any(conversation.exchanges for conversation in conversations):
        raise UserError(
            f"{source} holds no prompt with a reply{f', read as {formats}' if formats else ''}.\n"
            "docs/data.md shows the formats, and --dialogue_format names one."
        )
    return Reading(formats, conversations)


def _format(file: File, other: File | None, given: str) -> str:
    if file.name.endswith(parallel.SUFFIXES) and given in ("auto", "pairs", FIRST_RELEASE):
        return "parallel"
    if given != "auto":
        if not text.first_line(file):
            raise Unrecognised(file, "is empty, or is not text")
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
            return "a conversation on each line", transcripts.conversation_a_line(text.lines(file))
        case "lines":
            return "a turn on each line", transcripts.turn_a_line(_lines(file))
        case "table":
            return spreadsheets.read(spreadsheets.opened(file))
        case "pairs":
            return spreadsheets.read(spreadsheets.opened(file), format)
        case "script":
            sheet = spreadsheets.opened(file)
            if sheet.named or not transcripts.has_prefixes(text.lines(file)):
                return spreadsheets.read(sheet, format)
            return "a script with speakers' names", transcripts.script(text.lines(file))
        case _ if format == FIRST_RELEASE:
            return "when this run began", first_release.read(file)
    raise UserError(f"--dialogue_format={format} is unknown. --help lists the formats.")


def _lines(file: File) -> Iterable[str]:
    """A spreadsheet of one column has quotes around some lines, and may have a header."""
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
        "Say which, with --dialogue_format=lines or --dialogue_format=pairs."
    )
