"""From the --data flag to batches. docs/reference.md describes each name."""

from typing import TYPE_CHECKING

from common.base import faces

if TYPE_CHECKING:
    from common.data.dialogues.buckets import bucketed, each_once
    from common.data.dialogues.chats import Chat, load_chats, pair_by_pair, read_chats
    from common.data.dialogues.lengths import within_length
    from common.data.dialogues.loading import Pair, load_pairs, read_pairs
    from common.data.dialogues.subwords import END, PAD, SMALLEST, START, Subwords
    from common.data.files.text import read_text
    from common.data.messages import Message
    from common.data.pretrained.base_model import Pretrained
    from common.data.pretrained.chat_format import ChatFormat, shared_length
    from common.data.pretrained.packing import UNSCORED, Rows, scoring_rows, training_rows
    from common.data.pretrained.rewording import Rewording
    from common.data.rows import shuffled_rows
    from common.data.splits import Splits, fingerprint
    from common.data.tables.folds import TableRows, in_folds, labelled, to_learn_from
    from common.data.tables.inference import ColumnSettings, TaskSettings, infer_schema, names_in
    from common.data.tables.labelled import Example, load_labelled, read_labelled
    from common.data.tables.loading import TableSettings, load_tables, read_file
    from common.data.tables.marks import numbers_as_trained
    from common.data.tables.predictions import print_predictions
    from common.data.tables.reading import Table, require_columns
    from common.data.tables.schema import Features, Numeric, Schema
    from common.data.tables.serving import RawColumns
    from common.data.tables.targets import Classes, Label, Quantity, Target
    from common.data.text.characters import UNKNOWN, Characters
    from common.data.text.loading import load_text
    from common.data.text.windows import scoring_windows

__all__ = [
    "END",
    "PAD",
    "SMALLEST",
    "START",
    "UNKNOWN",
    "UNSCORED",
    "Characters",
    "Chat",
    "ChatFormat",
    "Classes",
    "ColumnSettings",
    "Example",
    "Features",
    "Label",
    "Message",
    "Numeric",
    "Pair",
    "Pretrained",
    "Quantity",
    "RawColumns",
    "Rewording",
    "Rows",
    "Schema",
    "Splits",
    "Subwords",
    "Table",
    "TableRows",
    "TableSettings",
    "Target",
    "TaskSettings",
    "bucketed",
    "each_once",
    "fingerprint",
    "in_folds",
    "infer_schema",
    "labelled",
    "load_chats",
    "load_labelled",
    "load_pairs",
    "load_tables",
    "load_text",
    "names_in",
    "numbers_as_trained",
    "pair_by_pair",
    "print_predictions",
    "read_chats",
    "read_file",
    "read_labelled",
    "read_pairs",
    "read_text",
    "require_columns",
    "scoring_rows",
    "scoring_windows",
    "shared_length",
    "shuffled_rows",
    "to_learn_from",
    "training_rows",
    "within_length",
]
__getattr__ = faces.lazily(__name__)
