"""Reads labelled texts from a table, or from an FAQ, in which each answer is a class."""

import collections
import dataclasses
import os
import statistics
from collections.abc import Sequence
from typing import TypeVar

from common.base import console
from common.base.errors import UserError
from common.data.classification.settings import TextSettings
from common.data.dialogues.chats import read_as_written
from common.data.dialogues.formats import fields
from common.data.files.archives import files_in
from common.data.tables.labelled import Example
from common.data.tables.loading import read_file, read_file_in_chunks
from common.data.tables.reading import Table, column_name, require_columns

S = TypeVar("S", bound=TextSettings)

# The usual names of the two columns.
_TEXTS = "text sentence utterance question query message review body content description ticket"
_LABELS = "label labels class category intent topic target sentiment"
_ANSWERS = {"answer", "reply", "response"}
_MISSING = {"", "NULL", r"\N", "NaN", "nan", "<NA>", "#N/A"}  # As databases and pandas write it.


def with_columns(settings: S, source: str) -> S:
    """Fills in --text_column and --label from the table's header. An FAQ leaves them empty."""
    is_table = bool(settings.text_column or settings.label)
    if (settings.text_column and settings.label) or not (is_table or _is_table(source, settings)):
        return settings
    table = next(read_file_in_chunks(source, settings))
    if not is_table and _is_faq(table.names):
        return settings
    text, label = column_name(settings.text_column), column_name(settings.label)
    require_columns(table, list(filter(None, [text, label])))
    texts = [text] if text else _named(table, _TEXTS, but=[label])
    labels = [label] if label else _named(table, _LABELS, but=[text])
    # If one of two columns is known, the other needs no usual name.
    texts = texts or [name for name in table.names if name not in labels]
    labels = labels or [name for name in table.names if name not in texts]
    if len(texts) != 1 or len(labels) != 1:
        raise UserError(
            f"It is not clear which columns of {table.path} hold the text and the label. "
            f"Its columns are: {', '.join(table.names[:40])}\n"
            "Name them with --text_column and --label. If the file is an FAQ with no header, "
            "pass --dialogue_format=pairs."
        )
    console.say(f"Predicting the column {labels[0]} from the column {texts[0]}.")
    return dataclasses.replace(settings, text_column=texts[0], label=labels[0])


def read_examples(source: str, settings: TextSettings) -> list[Example]:
    """Returns each text with its label, in the order of the file."""
    settings = with_columns(settings, source)
    if not settings.label:
        return read_as_written(source, settings.dialogue_format, settings.encoding)
    table, names = read_file(source, settings), [settings.text_column, settings.label]
    require_columns(
        table, names := list(map(column_name, names)), "Check --text_column and --label."
    )
    if names[0] == names[1]:
        raise UserError(f"--text_column and --label both name {names[0]}. Name two columns.")
    rows = zip(*(table.cells[name].to_pylist() for name in names), strict=True)
    examples = [(text, label) for text, label in rows if text and label not in _MISSING]
    if not examples:
        raise UserError(f"No row of {table.path} has both a {names[0]} and a {names[1]}.")
    if missing := len(table) - len(examples):
        console.say(
            f"{table.path}: leaving out {console.count(missing, 'row')} with no text or no label."
        )
    spellings = collections.defaultdict(list)  # `Billing` and `billing` are one class.
    for _, label in examples:
        spellings[label.casefold()].append(label)
    usual = {folded: statistics.mode(found) for folded, found in spellings.items()}
    return [(text, usual[label.casefold()]) for text, label in examples]


def texts_in(table: Table, settings: TextSettings) -> list[str]:
    """Returns the texts of a table that is to be predicted."""
    names = [column_name(settings.text_column)] if settings.text_column else _named(table, _TEXTS)
    name = names[0] if len(names) == 1 else "text"
    require_columns(table, [name], "Name the column of texts with --text_column.")
    return table.cells[name].to_pylist()


def _named(table: Table, usual: str, but: Sequence[str] = ()) -> list[str]:
    """The columns with one of the usual names. `text` and `label` go before all others."""
    found = [name for name in usual.split() if name in table.names and name not in but]
    return found[:1] if found[:1] == usual.split()[:1] else found


def _is_table(source: str, settings: TextSettings) -> bool:
    if settings.dialogue_format != "auto" or not os.path.isfile(os.path.expanduser(source)):
        return False
    files = files_in(source, settings.encoding)
    return len(files) == 1 and files[0].name.endswith((".csv", ".tsv", ".xlsx", ".parquet"))


def _is_faq(header: list[str]) -> bool:
    """Whether the columns are named as a question and an answer, or the first row is a sentence."""
    if set(header) & set(_LABELS.split()) and not set(header) & _ANSWERS:
        return False
    is_sentence = len(header) == 2 and max(name.count("_") for name in header) >= 3
    return is_sentence or isinstance(fields.named(tuple(header)), fields.PairFields)
