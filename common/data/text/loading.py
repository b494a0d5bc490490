"""Plain text, split 90/5/5 in order."""

import itertools
import os
import re
from collections.abc import Iterator

import numpy as np
from tensorflow_datasets.core import DatasetBuilder

from common.base.errors import UserError
from common.base.settings.data import DataSettings
from common.data import splits
from common.data.catalogue import standard
from common.data.files import progress
from common.data.files.text import read_text
from common.data.splits import Examples, Splits, fingerprint

BUILTIN = "built-in data (the English prose of Python's own reference)"
COPIED = 100  # A passage counts as a copy if this many characters from its start are the same.
# A passage is a line, a sentence, or a part of a long one.
_PASSAGE_END = re.compile(r"\n+|[.!?] +|\u3002")


def _starts(text: str) -> Iterator[int]:
    ends = (match.end() for match in _PASSAGE_END.finditer(text))
    for start, end in itertools.pairwise(itertools.chain([0], ends, [len(text)])):
        yield from range(start, end, 10 * COPIED)


def _passage_keys(text: str, basis: str) -> np.ndarray:
    """The passages near the end share the key of the last one that is long enough."""
    starts = np.fromiter(_starts(text), int)
    last = starts[starts <= len(text) - COPIED].max(initial=0)
    counted: Iterator[int] = progress.counted(starts.clip(max=last), "Looking for duplicates")
    return splits.keys_of(text[start : start + COPIED] for start in map(int, counted))


def _selected(text: str, mask: np.ndarray) -> str:
    bounds = itertools.pairwise(itertools.chain(_starts(text), [len(text)]))
    return "".join(text[start:end] for start, end in itertools.compress(bounds, mask))


PASSAGES: Examples[str] = Examples(
    "passage", lambda path, settings: read_text(path, settings.encoding), _passage_keys, _selected
)


@splits.loads(PASSAGES)
def load_text(settings: DataSettings) -> Splits[str]:
    data = settings.data
    if not data and (tfds := standard.prepared_or_none(standard.SHAKESPEARE, settings, BUILTIN)):
        name, parts = standard.SHAKESPEARE.title, _from_tfds(tfds)
    elif data in ("", "builtin"):
        from pydoc_data.topics import topics

        name, data, parts = BUILTIN, "builtin", _split("\n".join(topics.values()))
    elif data.startswith("tfds:"):
        name, parts = data, _from_tfds(standard.by_name(data.removeprefix("tfds:"), settings))
    else:
        name = data = os.path.abspath(os.path.expanduser(data))
        parts = _split(read_text(data, settings.encoding))
    train, validation, test = parts
    contents = fingerprint([train, validation])
    if settings.eval_data:
        if settings.split_version > 1:  # The text's own test split becomes the validation split.
            train, validation = train + validation, test
        test = read_text(settings.eval_data, settings.encoding)
    return splits.separated(
        Splits(train, validation, test, name, data, contents), PASSAGES, settings
    )


def _split(text: str) -> tuple[str, str, str]:
    """Splits 90/5/5, as TFDS splits Tiny Shakespeare."""
    first = int(len(text) * 0.9)
    second = first + (len(text) - first) // 2
    return text[:first], text[first:second], text[second:]


def _from_tfds(builder: DatasetBuilder) -> tuple[str, str, str]:
    """Uses the set's own splits if it has all three, and otherwise divides its training split."""
    features = builder.info.features
    names = features.keys() if hasattr(features, "keys") else ()
    texts = [n for n in names if getattr(features[n], "np_dtype", None) in standard.STRING_TYPES]
    texts = [name for name in texts if features[name].shape == ()]
    if not texts:
        raise UserError(f"tfds:{builder.name} has no text feature. Choose a set of texts.")
    key = "text" if "text" in texts else texts[0]

    def read(split: str) -> str:
        examples = (text for batch in standard.batches(builder, split) for text in batch[key])
        return "\n".join(text.decode(errors="replace") for text in examples)

    available = list(builder.info.splits)
    if {"train", "validation", "test"} <= set(available):
        return read("train"), read("validation"), read("test")
    return _split(read("train" if "train" in available else available[0]))
