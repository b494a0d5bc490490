"""From the data flags to conversations, or their prompts and replies, in three splits."""

import itertools
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from tensorflow_datasets.core import DatasetBuilder

from common.base import garbage
from common.base.errors import UserError
from common.base.settings.data import DataSettings
from common.data import splits
from common.data.catalogue import chatterbot, standard
from common.data.dialogues import cleaning, reading, splitting
from common.data.dialogues.conversation import Conversation, from_turns
from common.data.dialogues.reading import Reading
from common.data.dialogues.splitting import Pair, pairs_in
from common.data.splits import Examples, Splits, fingerprint

BUILTIN = "built-in data (the English dialogues of chatterbot-corpus)"
NOTHING_HELD_OUT = (
    "Every pair is trained on, so none is held out for scoring. For held-out scores, give "
    "--eval_data, or train a new run with --hold_out=always."
)


def _selected(conversations: list[Conversation], mask: np.ndarray) -> list[Conversation]:
    """Keeps the marked pairs. A conversation is cut in two where a pair is left out."""
    marks, kept = iter(mask.tolist()), []
    for each in conversations:
        start = 0
        for is_kept, run in itertools.groupby(itertools.islice(marks, len(each.exchanges))):
            part = slice(start, start := start + len(list(run)))
            if is_kept and part == slice(0, len(each.exchanges)):
                kept.append(each)
            elif is_kept:
                kept.append(
                    replace(each, exchanges=each.exchanges[part], repliers=each.repliers[part])
                )
    return kept


PAIRS: Examples[list[Pair]] = Examples(
    "pair",
    lambda path, settings: pairs_in(_CONVERSATIONS.read(path, settings)),
    lambda pairs, _: splits.keys_of("\0".join(pair).casefold() for pair in pairs),
    splits.selected,
)
_CONVERSATIONS: Examples[list[Conversation]] = Examples(
    "pair",
    lambda path, settings: read_to_score(path, settings.dialogue_format, settings.encoding),
    lambda conversations, basis: PAIRS.keys(pairs_in(conversations), basis),
    _selected,
)


@splits.loads(PAIRS)
@garbage.uncollected()  # Millions of pairs hold no cycles.
def load_pairs(settings: DataSettings) -> Splits[list[Pair]]:
    whole = _load(settings)
    parts = {name: pairs_in(getattr(whole, name)) for name in splits.NAMES}
    return replace(whole, **parts)  # type: ignore[arg-type, return-value]


@garbage.uncollected()
def load_conversations(settings: DataSettings) -> Splits[list[Conversation]]:
    """The same splits as `load_pairs`, with each pair still in its conversation."""
    return replace(_load(settings), keys={})


def _load(settings: DataSettings) -> Splits[list[Conversation]]:
    name, flag, found = _source(settings)
    conversations = _cleaned(found, name)
    parts = splitting.split(conversations, settings.hold_out)
    sample = conversations[:: len(conversations) // splitting.SMALL_SET + 1]
    train, validation, test = parts or (conversations, sample, sample)
    pairs = pairs_in(train + validation)
    starts = range(0, len(pairs), 10_000)  # Joined, they give the same digest much sooner.
    sides = ("\0".join(map("\0".join, pairs[start : start + 10_000])) for start in starts)
    data = Splits(train, validation, test, name, flag, fingerprint(sides))
    if not parts:
        note = "" if settings.eval_data else NOTHING_HELD_OUT
        data = replace(data, note=note, held_out=("test",) if settings.eval_data else ())
    if settings.eval_data:
        # A corpus's own test split stays out of training, so that its scores can be compared.
        spare = [each for each in test if not each.split] if parts else []
        train = train + spare if settings.split_version > 1 else train
        data = replace(data, train=train, test=_CONVERSATIONS.read(settings.eval_data, settings))
    return splits.separated(data, _CONVERSATIONS, settings)


@garbage.uncollected()
def read_pairs(source: str | Path, format: str = "auto", encoding: str = "") -> list[Pair]:
    """Every usable pair. `format` and `encoding` are as --dialogue_format and --encoding."""
    return pairs_in(read_to_score(source, format, encoding))


def read_to_score(source: str | Path, format: str, encoding: str) -> list[Conversation]:
    return _cleaned(reading.read(source, format, encoding), str(source))


def _source(settings: DataSettings) -> tuple[str, str, Reading]:
    """The data's name for people, the value of --data that finds it again, and what it holds."""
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


def _cleaned(found: Reading, name: str) -> list[Conversation]:
    blanks = cleaning.no_values(found.conversations)
    return cleaning.clean(found.conversations, name, found.format, blanks)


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
