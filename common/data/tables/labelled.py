"""Short texts that each have a label, split 80/10/10 in an order set by their contents."""

import os

from common.base.errors import UserError
from common.base.settings.data import DataSettings
from common.data import splits
from common.data.catalogue import chatterbot
from common.data.splits import Examples, Splits, fingerprint
from common.data.tables.loading import FEWEST_ROWS, one_file
from common.data.tables.reading import read_table, require_columns

BUILTIN = "built-in data (sentences of chatterbot-corpus, labelled by their language's folder)"
LANGUAGES = ("dutch", "english", "french", "german", "italian", "portuguese", "spanish", "swedish")

Example = tuple[str, str]  # A text and its label.
TEXTS: Examples[list[Example]] = Examples(
    "text",
    lambda path, settings: read_labelled(path, settings.encoding),
    lambda examples, _: splits.keys_of(" ".join(text.casefold().split()) for text, _ in examples),
    splits.selected,
)


@splits.loads(TEXTS)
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
    test, validation, train = examples[:tenth], examples[tenth : 2 * tenth], examples[2 * tenth :]
    if settings.eval_data:
        train = train + test if settings.split_version > 1 else train
        test = read_labelled(settings.eval_data, settings.encoding)
    contents = fingerprint(part for example in examples for part in example)
    return splits.separated(Splits(train, validation, test, name, data, contents), TEXTS, settings)


def read_labelled(source: str, encoding: str = "") -> list[Example]:
    table = read_table(one_file(source, encoding), plain=True)
    require_columns(table, ["text", "label"])
    return list(zip(table.cells["text"].to_pylist(), table.categories("label"), strict=True))
