"""Recognises the format of a dialogue file from its content."""

import itertools
import re
from collections.abc import Callable, Sequence

from common.data.dialogues.conversation import Unrecognised
from common.data.dialogues.formats import documents, spreadsheets, subtitles, transcripts, whatsapp
from common.data.files import text
from common.data.files.archives import File

# PLAIN is a file that shows no sign of any format. AMBIGUOUS is one that fits two formats.
PLAIN, AMBIGUOUS = "plain", "ambiguous"

_DOCUMENT = re.compile(r"<\?xml|<!doctype|<html|<aiml|%PDF|\{\\rtf|\[Script Info\]", re.IGNORECASE)
_RECORD = re.compile(r"\{\s*\w+\s*:.*\},?$")  # As JavaScript prints one, with bare keys.
_MESSAGE = re.compile(r"""\{\s*["']+(?:role|content|from)["']+\s*:""")
_MARKDOWN = re.compile(r"#{1,6} |```")


def binary_format(file: File) -> str:
    """Returns "parquet", "excel", or "" for any other file."""
    start = file.head(4)
    if start == b"PK\x03\x04" and file.name.endswith((".xlsx", ".xlsm")):
        return "excel"
    return "parquet" if start == b"PAR1" else ""


def require_text(file: File) -> None:
    """Raises an error that says why, if the file is empty or binary."""
    if not text.first_line(file) and not any(map(str.strip, text.pieces(file))):
        raise Unrecognised(file, "is empty")


def format_of(file: File) -> str:
    """Returns a value of --dialogue_format, or "table", PLAIN or AMBIGUOUS."""
    require_text(file)
    first = text.first_line(file)
    if file.name.endswith((".yml", ".yaml")) or first in ("categories:", "conversations:"):
        return "yaml"
    if documents.is_json(first) or file.name.endswith((".json", ".jsonl", ".ndjson")):
        return "json"
    if _DOCUMENT.match(first):
        raise Unrecognised(
            file, "is a page or a document, such as HTML or PDF. Export it as plain text or JSON"
        )
    if transcripts.END_OF_TURN in first:
        return "dailydialog"
    sample = list(itertools.islice(filter(None, map(str.strip, text.lines(file))), 1000))
    if not sample:
        raise Unrecognised(file, "is empty")
    if first.startswith(("```", "//", "#")) and any(map(documents.is_json, sample[:5])):
        return "json"
    if _share(sample, lambda line: documents.is_json(line) or bool(_RECORD.match(line))) > 0.5:
        return "json"  # The JSON reader then reports the line that is not JSON.
    if _share(sample[1:], lambda line: bool(_MESSAGE.search(line))) > 0.5:
        raise Unrecognised(
            file, "has lists of messages inside its cells. Save it as JSON Lines or Parquet"
        )
    if subtitles.matches(sample):
        return "subtitles"
    sheet = spreadsheets.opened(file)
    if sheet.named:
        return "table"
    if whatsapp.matches(sample):
        return "whatsapp"
    if _share(sample, lambda line: transcripts.END_OF_TURN in line) > 0.5:
        return "dailydialog"
    if transcripts.is_script(sample):
        return "script"
    may_have_rule = any("==" in piece for piece in text.pieces(file))  # This is much faster.
    if may_have_rule and any(line.strip() == "===" for line in text.lines(file)):
        return "lines"
    found = _table_or_lines(sheet, sample)
    is_markdown = sum(bool(_MARKDOWN.match(line)) for line in sample) > max(len(sample) / 100, 1)
    if is_markdown and (found != "table" or file.name.endswith(".md")):
        raise Unrecognised(file, "is Markdown. Put Q: before each question, and A: before answers")
    return found


def _table_or_lines(sheet: spreadsheets.Sheet, sample: Sequence[str]) -> str:
    delimiter = sheet.delimiter
    divided = [line for line in sample if delimiter in line]
    rows = [cells for cells in sheet.sample if len(cells) > 1]
    # A cell may span lines, and a quote that is never closed may have cut the rows short.
    if len(rows) <= len(sheet.sample) / 2 or not rows:
        if not sheet.sample and sheet.file.name.endswith((".csv", ".tsv")):
            return "table"
        return AMBIGUOUS if _share(sample, lambda line: "\t" in line) > 0.2 else PLAIN
    # A program puts no space after a comma, and a writer always does.
    punctuation = re.compile(rf'(?<![.?!"\s]){re.escape(delimiter)} (?!")')
    bare = re.compile(rf'{re.escape(delimiter)}(?![ \d])|"{re.escape(delimiter)} "')
    is_prose = _share(
        divided, lambda line: bool(punctuation.search(line) and not bare.search(line))
    )
    if delimiter not in ",;" or is_prose <= 0.5:
        return "table"
    if sum(len(cells) == 2 for cells in sheet.sample) < 0.8 * len(sheet.sample):
        return PLAIN
    seconds = [cells[1] for cells in rows]
    if _share(seconds, lambda cell: bool(re.match(r"[A-Z](?!\b)", cell))) > 0.6:  # New sentences.
        return "table"
    are_sentences = _share(divided, lambda line: line[0].isupper() and line[-1] in ".?!") > 0.5
    return "table" if sheet.file.name.endswith(".csv") and not are_sentences else AMBIGUOUS


def _share(lines: Sequence[str], holds: Callable[[str], bool]) -> float:
    return sum(map(holds, lines)) / max(len(lines), 1)
