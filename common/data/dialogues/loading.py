"""From the data flags to conversations, or their prompts and replies, in three splits."""

import os
from pathlib import Path

from tensorflow_datasets.core import DatasetBuilder

from common.base import console, garbage
from common.base.errors import UserError
from common.base.settings.data import FIRST_RELEASE, DataSettings
from common.data.catalogue import chatterbot, standard
from common.data.dialogues import cleaning, reading, splitting
from common.data.dialogues.cleaning import MAX_CHARACTERS
from common.data.dialogues.conversation import Conversation, from_turns
from common.data.dialogues.reading import Reading
from common.data.dialogues.splitting import Pair, pairs_in
from common.data.splits import Splits, fingerprint

__all__ = ["BUILTIN", "MAX_CHARACTERS", "Pair", "load_conversations", "load_pairs", "read_pairs"]

BUILTIN = "built-in data (the English dialogues of chatterbot-corpus)"


@garbage.uncollected()  # Millions of pairs hold no cycles.
def load_pairs(settings: DataSettings) -> Splits[list[Pair]]:
    whole = load_conversations(settings)
    train, validation, test = map(pairs_in, (whole.train, whole.validation, whole.test))
    return Splits(train, validation, test, whole.name, whole.flag, whole.fingerprint, whole.note)


@garbage.uncollected()
def load_conversations(settings: DataSettings) -> Splits[list[Conversation]]:
    """The same splits as `load_pairs`, with each pair still in its conversation."""
    name, flag, found = _source(settings)
    as_released = settings.dialogue_format == FIRST_RELEASE
    conversations = _cleaned(found, name, as_released)
    parts = splitting.split(conversations, settings.hold_out, as_released)
    some = conversations[:: len(conversations) // splitting.SMALL_SET + 1]
    train, validation, test = parts or (conversations, some, some)
    if settings.eval_data:
        test = read_to_score(settings.eval_data, settings.dialogue_format, settings.encoding)
    pairs = pairs_in(train + validation)
    starts = range(0, len(pairs), 10_000)  # Joined, they give the same digest far sooner.
    sides = ("\0".join(map("\0".join, pairs[start : start + 10_000])) for start in starts)
    note = "" if parts else _nothing_held_out(len(pairs_in(some)), bool(settings.eval_data))
    if note:
        console.say(note)
    return Splits(train, validation, test, name, flag, fingerprint(sides), note)


@garbage.uncollected()
def read_pairs(source: str | Path, format: str = "auto", encoding: str = "") -> list[Pair]:
    """Every usable pair. `format` and `encoding` are as --dialogue_format and --encoding."""
    return pairs_in(read_to_score(source, format, encoding))


def read_to_score(source: str | Path, format: str, encoding: str) -> list[Conversation]:
    format = "auto" if format == FIRST_RELEASE else format  # No fingerprint depends on these.
    return _cleaned(reading.read(source, format, encoding), str(source), as_released=False)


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


def _cleaned(found: Reading, name: str, as_released: bool) -> list[Conversation]:
    blanks = frozenset() if as_released else cleaning.no_values(found.conversations)
    return cleaning.clean(found.conversations, name, found.format, blanks)


def _nothing_held_out(pairs: int, has_test: bool) -> str:
    scores = "The validation scores" if has_test else "The validation and test scores"
    return (
        f"{scores} are taken from {console.count(pairs, 'training pair')}: none is held out.\n"
        "They show how well those are learned. A new run with --hold_out=always scores on others."
    )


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
