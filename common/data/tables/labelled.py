"""Short texts that each have a label, split 80/10/10 in an order set by their contents."""

import os

from common.base.errors import UserError
from common.base.settings.data import DataSettings
from common.data.catalogue import chatterbot
from common.data.splits import Splits, fingerprint
from common.data.tables.loading import FEWEST_ROWS, one_file
from common.data.tables.reading import read_table, require_columns

BUILTIN = "built-in data (sentences of chatterbot-corpus, labelled by their language's folder)"
LANGUAGES = ("dutch", "english", "french", "german", "italian", "portuguese", "spanish", "swedish")

Example = tuple[str, str]  # A text and its label.


def load_labelled(settings: DataSettings) -> Splits[list[Example]]:
    """--data is a table with the columns `text` and `label`."""
    if settings.data in ("", "builtin"):
        name, data = BUILTIN, "builtin"
        said = [(turns, each) for each in LANGUAGES for turns in chatterbot.conversations(each)]
        examples = [(text, language) for turns, language in said for text in turns]
    else:
        name = data = os.path.abspath(os.path.expanduser(settings.data))
        examples = read_labelled(settings.data, settings.encoding)
    examples = sorted(set(examples), key=lambda example: (fingerprint(example[:1]), example))
    if len(examples) < FEWEST_ROWS:
        raise UserError(f"{name} has {len(examples)} texts. Training needs {FEWEST_ROWS}.")
    tenth = len(examples) // 10
    source = settings.eval_data
    test = read_labelled(source, settings.encoding) if source else examples[:tenth]
    contents = fingerprint(part for example in examples for part in example)
    return Splits(examples[2 * tenth :], examples[tenth : 2 * tenth], test, name, data, contents)


def read_labelled(source: str, encoding: str = "") -> list[Example]:
    table = read_table(one_file(source, encoding), plain=True)
    require_columns(table, ["text", "label"])
    return list(zip(table.cells["text"].to_pylist(), table.categories("label"), strict=True))
