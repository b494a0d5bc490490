"""Short texts that each have a label, split 80/10/10 in an order set by their contents."""

import os

from common.datasets import chatterbot
from common.datasets.splits import Splits, fingerprint
from common.datasets.tables import FEWEST_ROWS, one_file
from common.errors import UserError
from common.readers.tables import read_table, require_columns
from common.settings import RunSettings

BUILTIN = "built-in data (sentences of chatterbot-corpus, labelled by their language's folder)"
LANGUAGES = ("dutch", "english", "french", "german", "italian", "portuguese", "spanish", "swedish")

Example = tuple[str, str]  # A text and its label.


def load_labelled(settings: RunSettings) -> Splits[list[Example]]:
    """--data is a table with the columns `text` and `label`."""
    if settings.data in ("", "builtin"):
        name, data = BUILTIN, "builtin"
        said = [(turns, each) for each in LANGUAGES for turns in chatterbot.conversations(each)]
        examples = [(text, language) for turns, language in said for text in turns]
    else:
        name = data = os.path.abspath(os.path.expanduser(settings.data))
        examples = read_labelled(settings.data)
    examples = sorted(set(examples), key=lambda example: (fingerprint(example[:1]), example))
    if len(examples) < FEWEST_ROWS:
        raise UserError(f"{name} has {len(examples)} texts. Training needs {FEWEST_ROWS}.")
    tenth = len(examples) // 10
    test = read_labelled(settings.eval_data) if settings.eval_data else examples[:tenth]
    contents = fingerprint(part for example in examples for part in example)
    return Splits(examples[2 * tenth :], examples[tenth : 2 * tenth], test, name, data, contents)


def read_labelled(source: str) -> list[Example]:
    table = read_table(one_file(source))
    require_columns(table, ["text", "label"])
    return list(zip(table.cells["text"].to_pylist(), table.categories("label"), strict=True))
