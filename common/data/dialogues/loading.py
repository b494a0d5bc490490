"""From the data flags to conversations, or their prompts and replies, in three splits."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from tensorflow_datasets.core import DatasetBuilder

from common.base import garbage
from common.base.errors import UserError
from common.base.settings.data import DataSettings
from common.data import splits
from common.data.catalogue import chatterbot, standard
from common.data.dialogues import cleaning, reading, splitting
from common.data.dialogues.conversation import Conversation, Reading, from_turns
from common.data.dialogues.splitting import Pair, pairs_in
from common.data.files import progress
from common.data.splits import Examples, Splits, fingerprint

T = TypeVar("T")

BUILTIN = "built-in data (the English dialogues of chatterbot-corpus)"
NOTHING_HELD_OUT = (
    "Every pair is trained on, so none is held out for scoring. For held-out scores, give "
    "--eval_data, or train a new run with --hold_out=always."
)


def pair_keys(pairs: list[Pair], collapse: bool = False) -> np.ndarray:
    """Gives copies equal keys. It ignores case, and with `collapse` also white space."""
    texts = map("\0".join, progress.counted(pairs, "Looking for duplicates"))
    return splits.keys_of((splitting.collapsed(t) if collapse else t).casefold() for t in texts)


@garbage.uncollected()  # Pairs hold no cycles, and searching millions of them is slow.
def read_pairs(source: str | Path, format: str = "auto", encoding: str = "") -> list[Pair]:
    """Returns every usable pair. `format` and `encoding` are --dialogue_format and --encoding."""
    found = reading.read(source, format, encoding)
    return pairs_in(cleaning.clean(found, str(source), as_written=False))


PAIRS: Examples[list[Pair]] = Examples(
    "pair",
    lambda path, settings: read_pairs(path, settings.dialogue_format, settings.encoding),
    lambda pairs, _: pair_keys(pairs),
    splits.selected,
)


@splits.loads(PAIRS)
@garbage.uncollected()
def load_pairs(settings: DataSettings) -> Splits[list[Pair]]:
    """Each turn is the prompt for the next, and every run of white space is one space."""
    return load(settings, PAIRS, pairs_in, lambda stamp, _: stamp, as_written=False)


def load(
    settings: DataSettings,
    examples: Examples[list[T]],
    convert: Callable[[list[Conversation]], list[T]],
    with_details: Callable[[str, list[T]], str],
    as_written: bool,
) -> Splits[list[T]]:
    """Splits the conversations, and converts each split to examples.

    `with_details` adds whatever else is trained on to the fingerprint of the text.
    """
    name, flag, found = _source(settings)
    conversations = cleaning.clean(found, name, as_written)
    parts = splitting.split(conversations, settings.hold_out, as_written)
    if parts and not all(convert(part[:1000]) for part in parts):
        raise UserError(f"{name} has too few replies to hold any out. Pass --hold_out=never.")
    sample = conversations[:: len(conversations) // splitting.SMALL_SET + 1]
    whole = parts or [conversations, sample, sample]
    pairs = pairs_in(whole[0] + whole[1])
    starts = range(0, len(pairs), 10_000)  # Joining the texts gives the same digest, much faster.
    sides = ("\0".join(map("\0".join, pairs[start : start + 10_000])) for start in starts)
    train, validation, test = map(convert, whole)
    stamp = with_details(fingerprint(sides), train + validation)
    data = Splits(train, validation, test, name, flag, stamp)
    if not parts:
        note = "" if settings.eval_data else NOTHING_HELD_OUT
        data = replace(data, note=note, held_out=("test",) if settings.eval_data else ())
    if settings.eval_data:
        # A corpus's own test split stays out of training, so that its scores can be compared.
        if parts and not parts[2][0].split and settings.split_version > 1:
            train = train + test
        data = replace(data, train=train, test=examples.read(settings.eval_data, settings))
    return splits.separated(data, examples, settings)


def _source(settings: DataSettings) -> tuple[str, str, Reading]:
    """Returns the data's name for messages, the value of --data that finds it, and its contents."""
    data = settings.data
    if not data and (tfds := standard.prepared_or_none(standard.CORNELL, settings, BUILTIN)):
        return standard.CORNELL.title, data, _from_tfds(tfds)
    if data in ("", "builtin"):
        conversations = [from_turns(turns) for turns in chatterbot.conversations("english")]
        return BUILTIN, "builtin", Reading("lists of turns", conversations)
    if data.startswith("tfds:"):
        return data, data, _from_tfds(standard.by_name(data.removeprefix("tfds:"), settings))
    path = os.path.abspath(os.path.expanduser(data))
    return path, path, reading.read(path, settings.dialogue_format, settings.encoding)


def _from_tfds(builder: DatasetBuilder) -> Reading:
    if "turns" not in builder.info.features:
        raise UserError(f'tfds:{builder.name} has no "turns". Save its pairs as a TSV file.')
    conversations = []
    for split in builder.info.splits:
        for batch in standard.batches(builder, split):
            for padded in batch["turns"].tolist():
                while padded and not padded[-1]:
                    padded.pop()
                conversations.append(from_turns([turn.decode() for turn in padded], str(split)))
    return Reading("lists of turns", conversations)
