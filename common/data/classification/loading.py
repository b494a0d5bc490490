"""From the data flags to labelled texts in three splits, and the copy that a run folder keeps."""

import collections
import importlib.resources
import json
import os
import statistics
from dataclasses import dataclass

import numpy as np
import yaml

from common.base import console
from common.base.errors import UserError
from common.base.flags import InMemory
from common.data import splits
from common.data.classification import reading
from common.data.classification.reading import normalized
from common.data.classification.settings import TextSettings
from common.data.dialogues.conversation import quoted
from common.data.splits import Examples, Splits, fingerprint
from common.data.tables.labelled import Example

BUILTIN = "built-in data (English questions of chatterbot-corpus, labelled by their topic)"
MAX_CLASSES = 10_000
KEPT_PER_CLASS = 10  # --hold_out=auto trains on at least this many examples of each class.
NOTHING_HELD_OUT = (
    "Every example is trained on, so none is held out for scoring. For held-out scores, give "
    "--eval_data, or train a new run with --hold_out=always."
)


_TEXTS: Examples[list[Example]] = Examples(
    "text",
    reading.read_examples,
    lambda examples, _: splits.keys_of(normalized(text) for text, _ in examples),
    splits.selected,
)


def find_columns(settings: reading.S) -> reading.S:
    """Fills in --text_column and --label, if --data is a table and not an FAQ."""
    return settings if _is_builtin(settings) else reading.with_columns(settings, settings.data)


@splits.loads(_TEXTS)
def load_texts(settings: TextSettings) -> Splits[list[Example]]:
    settings = find_columns(settings)
    if _is_builtin(settings):
        name, flag, examples = BUILTIN, "builtin", _builtin()
    else:
        path = os.path.abspath(os.path.expanduser(settings.data))
        name = flag = str(settings.data) if isinstance(settings.data, InMemory) else path
        examples = reading.read_examples(settings.data, settings)
    examples = sorted(_distinct(examples, name), key=lambda example: fingerprint(example[:1]))
    classes = len({label for _, label in examples})
    if not 2 <= classes <= MAX_CLASSES:
        raise UserError(
            f"A classifier needs from 2 to {MAX_CLASSES:,} classes, and {name} has {classes:,}. "
            "Check that --label names the right column."
        )
    console.say(f"{name}: {len(examples):,} texts in {classes:,} classes.")

    is_faq = not (settings.label or _is_builtin(settings))
    hold_out = "never" if is_faq and settings.hold_out == "auto" else settings.hold_out
    validation, test = _held_out(examples, hold_out)
    held_out = ("validation", "test") if validation else ("test",) if settings.eval_data else ()
    unused = {*validation, *([] if settings.eval_data else test)}
    train = [example for example in examples if example not in unused]
    if settings.eval_data:
        test = reading.read_examples(settings.eval_data, settings)
    contents = fingerprint(part for example in examples for part in example)
    note = "" if held_out else NOTHING_HELD_OUT
    return Splits(train, validation, test, name, flag, contents, note, held_out)


def _is_builtin(settings: TextSettings) -> bool:
    if settings.data.startswith("tfds:"):
        raise UserError("The text classifier does not read tfds: data. Save it as a CSV file.")
    return settings.data in ("", "builtin")


def _builtin() -> list[Example]:
    topics = {}
    folder = importlib.resources.files("chatterbot_corpus") / "data/english"
    for file in sorted(folder.iterdir(), key=str):
        for turns in yaml.load(file.read_bytes(), yaml.BaseLoader)["conversations"]:
            if isinstance(turns, list):
                topics[normalized(turns[0])] = turns[0], file.name.removesuffix(".yml")
    return list(topics.values())


def _distinct(examples: list[Example], name: str) -> list[Example]:
    """Keeps each text once, with its most common label, so that no copy of it is held out."""
    copies = collections.defaultdict(list)
    for example in examples:
        copies[normalized(example[0])].append(example)
    labels = [[label for _, label in each] for each in copies.values()]
    if 2 * len(labels) < sum(len(set(each)) for each in labels):
        raise UserError(
            f"In {name}, most texts have several labels or answers, such as {quoted(examples[0])}."
            "\nAre the columns swapped? Name them in a header, and pass --text_column and --label."
        )
    texts = [min(each)[0] for each in copies.values()]
    kept = list(zip(texts, map(statistics.mode, labels), strict=True))
    if unclear := [pair for pair, each in zip(kept, labels, strict=True) if len(set(each)) > 1]:
        console.warn(
            f"{name} gives several labels or answers for {console.count(len(unclear), 'text')}. "
            f"The most common one is used, or else the first: {quoted(unclear[0])}"
        )
    return kept


def _held_out(examples: list[Example], hold_out: str) -> tuple[list[Example], list[Example]]:
    """Returns the validation and test examples: a twentieth each, or up to a tenth of a small set.

    They come only from the classes that can spare them.
    """
    kept, least = (1, 1) if hold_out == "always" else (KEPT_PER_CLASS, 10)
    counts, spare = collections.Counter(label for _, label in examples), []
    for example in examples:
        if counts[example[1]] > kept:
            counts[example[1]] -= 1
            spare.append(example)
    size = min(max(len(examples) // 20, min(len(examples) // 10, 100), 1), len(spare) // 2)
    if hold_out == "always" and size < least:
        raise UserError(
            "Too few classes have a second example, so none can be held out. "
            "Leave out --hold_out=always, and give test examples with --eval_data."
        )
    if hold_out == "never" or size < least:
        return [], []
    return spare[:size], spare[size : 2 * size]


@dataclass(frozen=True)
class KnownTexts:
    """The training examples, followed by the validation examples."""

    classes: list[str]
    texts: list[str]
    labels: np.ndarray  # Indices into `classes`.
    train_size: int

    @property
    def validation_rows(self) -> np.ndarray:
        return np.arange(self.train_size, len(self.texts))

    @staticmethod
    def dump(data: Splits[list[Example]], stored: bytes = b"") -> bytes:
        """With --init_from, the classes in `stored` keep their positions and their examples."""
        old = json.loads(stored) if stored else {"classes": [], "examples": []}
        new = {normalized(text) for text, _ in data.train + data.validation}
        examples = [(t, old["classes"][i]) for t, i in old["examples"] if normalized(t) not in new]
        examples += data.train + data.validation
        classes = list(dict.fromkeys(old["classes"] + sorted({label for _, label in examples})))
        index = {label: i for i, label in enumerate(classes)}
        numbered = [(text, index[label]) for text, label in examples]
        size = len(examples) - len(data.validation)
        return json.dumps({"classes": classes, "train_size": size, "examples": numbered}).encode()

    @classmethod
    def load(cls, stored: bytes) -> "KnownTexts":
        found = json.loads(stored)
        texts, labels = zip(*found["examples"], strict=True)
        return cls(found["classes"], list(texts), np.array(labels, np.int32), found["train_size"])
