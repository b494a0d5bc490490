"""Prompts and replies, split so that no conversation is in two splits."""

import collections
import os
from collections.abc import Iterable, Iterator
from typing import Any

from common.base import console
from common.base.errors import UserError
from common.base.settings.data import DataSettings
from common.data.catalogue import chatterbot, standard
from common.data.dialogues.reading import Conversation, from_turns, read_conversations
from common.data.splits import Splits, fingerprint

BUILTIN = "built-in data (the English dialogues of chatterbot-corpus)"
MAX_CHARACTERS = 2000  # Of a prompt or a reply.

Pair = tuple[str, str]


def load_pairs(settings: DataSettings) -> Splits[list[Pair]]:
    data = settings.data
    if not data and (tfds := standard.prepared_or_none(standard.CORNELL, settings, BUILTIN)):
        name, conversations = standard.CORNELL.title, list(_from_tfds(tfds))
    elif data in ("", "builtin"):
        name, data = BUILTIN, "builtin"
        conversations = [from_turns(turns) for turns in chatterbot.conversations("english")]
    elif data.startswith("tfds:"):
        tfds = standard.by_name(data.removeprefix("tfds:"), settings)
        name, conversations = data, list(_from_tfds(tfds))
    else:
        name = data = os.path.abspath(os.path.expanduser(data))
        conversations = read_conversations(data)
    train, validation, test = _split(conversations, name)
    test = read_pairs(settings.eval_data) if settings.eval_data else test
    sides = (side for pair in train + validation for side in pair)
    return Splits(train, validation, test, name, data, fingerprint(sides))


def read_pairs(source: str) -> list[Pair]:
    return [pair for pairs in _cleaned(read_conversations(source), source) for pair in pairs]


def _cleaned(conversations: Iterable[Conversation], name: str) -> list[list[Pair]]:
    """Each conversation's usable pairs, with white space collapsed. Reports what it drops."""
    dropped: collections.Counter[str] = collections.Counter()
    kept: list[list[Pair]] = []
    for conversation in conversations:
        kept.append([])
        for prompt, reply in conversation.exchanges:
            pair = " ".join((prompt or "").split()), " ".join((reply or "").split())
            if prompt is None or reply is None:
                dropped["that name a missing line"] += 1
            elif not all(pair):
                dropped["with an empty side"] += 1
            elif max(map(len, pair)) > MAX_CHARACTERS:
                dropped[f"with a side over {MAX_CHARACTERS:,} characters"] += 1
            else:
                kept[-1].append(pair)
    reasons = ", ".join(f"{number:,} {why}" for why, number in dropped.items()) or "none"
    report = f"{name}: kept {console.count(sum(map(len, kept)), 'pair')}; dropped {reasons}."
    if not any(kept):
        raise UserError(f"{report} docs/data.md shows the formats.")
    console.say(report)
    return kept


def _split(conversations: list[Conversation], name: str) -> list[list[Pair]]:
    """By the corpus's own rule if that fills all three, else 90/5/5 in an order set by content."""
    cleaned = list(zip(conversations, _cleaned(conversations, name), strict=True))
    splits = [
        [pair for conversation, pairs in cleaned if conversation.split == split for pair in pairs]
        for split in ("train", "validation", "test")
    ]
    if all(splits):
        return splits
    copies: dict[str, list[Pair]] = collections.defaultdict(list)  # These stay together.
    for _, pairs in cleaned:
        if pairs:
            copies[fingerprint(side for pair in pairs for side in pair)] += pairs
    groups = [copies[key] for key in sorted(copies)]
    if len(groups) < 3:
        raise UserError(
            f"{name} has {console.count(len(groups), 'distinct conversation')}. Training, "
            "validation and testing need at least one each: add more, or divide the long ones."
        )
    held_out = max(1, len(groups) // 20)
    parts = groups[2 * held_out :], groups[:held_out], groups[held_out : 2 * held_out]
    return [[pair for pairs in part for pair in pairs] for part in parts]


def _from_tfds(builder: Any) -> Iterator[Conversation]:
    if "turns" not in builder.info.features:
        raise UserError(f'tfds:{builder.name} has no "turns". Save its pairs as a TSV file.')
    for split in builder.info.splits:
        for batch in standard.batches(builder, split):
            for padded in batch["turns"].tolist():
                while padded and not padded[-1]:
                    padded.pop()
                yield from_turns([turn.decode() for turn in padded], str(split))
