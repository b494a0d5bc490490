"""Reads labelled texts from a table, or from an FAQ, in which each answer is a class."""

import collections
import dataclasses
import statistics
import unicodedata
from collections.abc import Callable, Sequence
from typing import TypeVar

from common.base import console
from common.base.errors import UserError
from common.base.flags import InMemory
from common.data.classification.settings import TextSettings
from common.data.dialogues.chats import read_as_written
from common.data.dialogues.formats import fields
from common.data.files.archives import files_in
from common.data.tables.labelled import Example
from common.data.tables.loading import read_file, read_file_in_chunks
from common.data.tables.names import column_name, names_in
from common.data.tables.reading import Table, read_chunks, require_columns

S = TypeVar("S", bound=TextSettings)

# The usual names of the columns.
_TEXTS = "text sentence utterance question query message review body content description"
_TITLES = "subject title"
_LABELS = "label class category intent topic target sentiment"
_ANSWERS = "answer reply response"

_MISSING = {"", "NULL", r"\N", "NaN", "nan", "<NA>", "#N/A"}  # As databases and pandas write it.
_SPREADSHEETS = (".csv", ".tsv", ".xlsx", ".parquet")
_FORMATS = (
    "The classifier reads an FAQ, or a table of texts and labels in CSV, TSV, Excel or Parquet."
)


def with_columns(settings: S, source: str) -> S:
    """Fills in --text_column and --label from the table's header. An FAQ leaves them empty."""
    if settings.text_column and settings.label:
        return settings
    is_named = settings.text_column or settings.label or isinstance(source, InMemory)
    if not (is_named or _is_table(source, settings)):
        return settings
    table = next(read_file_in_chunks(source, settings))
    texts, labels = names_in(settings.text_column), names_in(settings.label)
    require_columns(table, texts + labels, "Check --text_column and --label.")
    texts = texts or _text_columns(table, but=labels)
    if set(texts) & set(_named(table, "question")):
        labels = labels or _named(table, _ANSWERS)
    labels = labels or _named(table, _LABELS, but=texts)
    if len(table.names) == 2:  # If one of two columns is known, the other needs no usual name.
        texts = texts or [name for name in table.names if labels and name not in labels]
        labels = labels or [name for name in table.names if name not in texts]
    if not texts or len(labels) != 1:
        raise UserError(
            f"It is not clear which columns of {table.path} hold the text and the label. "
            f"Its columns are: {', '.join(table.names[:40])}\n"
            "Name them with --text_column and --label. If the file is an FAQ with no header, "
            "pass --dialogue_format=pairs."
        )
    console.say(f"Predicting the column {labels[0]} from {' and '.join(texts)}.")
    return dataclasses.replace(settings, text_column=",".join(texts), label=labels[0])


def read_examples(source: str, settings: TextSettings) -> list[Example]:
    """Returns each text with its label, in the order of the file."""
    settings = with_columns(settings, source)
    if not settings.label:
        return _read_faq(source, settings)
    table = read_file(source, settings)
    names, label = names_in(settings.text_column), column_name(settings.label)
    require_columns(table, [*names, label], "Check --text_column and --label.")
    if label in names:
        raise UserError(f"--text_column and --label both name {label}. Name different columns.")
    rows = zip(_joined(table, names), table.cells[label].to_pylist(), strict=True)
    examples = [row for row in rows if row[0] and row[1] not in _MISSING]
    if not examples:
        raise UserError(f"No row of {table.path} has both a text and a label.")
    if missing := len(table) - len(examples):
        console.say(
            f"{table.path}: leaving out {console.count(missing, 'row')} with no text or no label."
        )
    return _in_one_spelling(examples, normalized)


def _read_faq(source: str, settings: TextSettings) -> list[Example]:
    try:
        pairs = read_as_written(source, settings.dialogue_format, settings.encoding)
    except UserError as error:
        raise UserError(f"{error}\n{_FORMATS}") from None
    questions = {question for question, _ in pairs}
    if sum(answer in questions for _, answer in pairs) > 0.75 * len(pairs):
        raise UserError(f"{source} holds consecutive lines, not questions and answers.\n{_FORMATS}")
    return _in_one_spelling(pairs, lambda answer: " ".join(answer.split()))


def texts_in(table: Table, settings: TextSettings) -> list[str]:
    """Returns the texts of a table that is to be predicted."""
    names = names_in(settings.text_column) or _text_columns(table) or ["text"]
    require_columns(table, names, "Add a header row, or name the column with --text_column.")
    return _joined(table, names)


def normalized(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _in_one_spelling(examples: list[Example], key: Callable[[str], str]) -> list[Example]:
    """Labels with the same key are one class, which takes its most common spelling."""
    spellings = collections.defaultdict(list)
    for _, label in examples:
        spellings[key(label)].append(label)
    usual = {each: statistics.mode(found) for each, found in spellings.items()}
    return [(text, usual[key(label)]) for text, label in examples]


def _joined(table: Table, names: list[str]) -> list[str]:
    rows = zip(*(table.cells[name].to_pylist() for name in names), strict=True)
    return ["\n".join(cell for cell in cells if cell not in _MISSING) for cells in rows]


def _named(table: Table, usual: str, but: Sequence[str] = ()) -> list[str]:
    """Returns the columns whose last word is in `usual`.

    A column that is named exactly as the first word, such as `text`, is returned alone.
    """
    words, names = usual.split(), [name for name in table.names if name not in but]
    if words[0] in names:
        return words[:1]
    return [name for name in names if fields.words(name)[-1] in words]


def _text_columns(table: Table, but: Sequence[str] = ()) -> list[str]:
    """The column of texts, after its subject line if it has one. Empty if that is not clear."""
    texts = _named(table, _TEXTS, but)
    if len(texts) != 1:
        return []
    # A ticket's subject differs from row to row. A `subject` such as "Physics" may be the label.
    titles = _named(table, _TITLES, but)
    return [name for name in titles if _is_varied(table, name)] + texts


def _is_varied(table: Table, name: str) -> bool:
    cells = list(filter(None, table.cells[name].to_pylist()))
    return len(set(cells)) > len(cells) / 2


def _is_table(source: str, settings: TextSettings) -> bool:
    """Whether the source holds labelled texts. If not, it is read as an FAQ."""
    if settings.dialogue_format != "auto":
        return False
    first, *others = files_in(source, settings.encoding)
    is_spreadsheet = not others and first.name.endswith(_SPREADSHEETS)
    try:
        table = next(read_chunks(first, settings.plain, settings.sheet))
    except UserError:
        if is_spreadsheet:
            raise
        return False
    if _named(table, _LABELS) and not _named(table, _ANSWERS):
        return True
    is_faq = isinstance(fields.named(tuple(table.names)), fields.PairFields)
    return is_spreadsheet and not is_faq and not _lacks_header(table)


def _lacks_header(table: Table) -> bool:
    """Whether the first row of two columns is a sentence with a value like those below it."""
    if len(table.names) != 2 or max(name.count("_") for name in table.names) < 3:
        return False
    name = table.names[1]
    return _is_varied(table, name) or name in map(column_name, table.cells[name].to_pylist())
