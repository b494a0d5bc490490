"""Splits conversations into training, validation and test sets."""

import dataclasses
import hashlib
from collections.abc import Iterable
from typing import cast

import numpy as np

from common.base.errors import UserError
from common.data.dialogues.conversation import Conversation
from common.data.files import progress

SMALL_SET = 1000  # With fewer pairs than this, a score on 5% of them is mostly noise.

Pair = tuple[str, str]
Parts = list[list[Conversation]]


def pairs_in(conversations: Iterable[Conversation]) -> list[Pair]:
    """Returns the pairs of conversations that have been cleaned, and so have no missing line."""
    return cast(list[Pair], [pair for each in conversations for pair in each.exchanges])


def count_pairs(conversations: Iterable[Conversation]) -> int:
    return sum(len(conversation.exchanges) for conversation in conversations)


def collapsed(sides: str) -> str:
    """Collapses the white space of texts that are joined by NUL characters."""
    return " ".join(sides.split()).replace(" \0", "\0").replace("\0 ", "\0")


def split(conversations: list[Conversation], hold_out: str, collapse: bool) -> Parts | None:
    """Returns the training, validation and test parts, or None if every pair is trained on.

    `hold_out` is the value of --hold_out. With `collapse`, white space does not affect which split
    a conversation is in.
    """
    if hold_out == "never":
        return None
    own = [[c for c in conversations if c.split == s] for s in ("train", "validation", "test")]
    if all(own):
        return own
    total, parts = count_pairs(conversations), _by_content(conversations, collapse)
    # One running conversation, such as a chat or a film, is not a list of answers to learn.
    is_running = not parts and max(len(each.exchanges) for each in conversations) >= 20
    if hold_out == "auto" and total < SMALL_SET and not is_running:
        return None
    if parts and (total < SMALL_SET or _is_balanced(parts, total)):
        return parts
    if total < 3:
        raise UserError(f"{total} pairs are too few to hold any out. Pass --hold_out=never.")
    return _in_order(conversations, total)


def _is_balanced(parts: Parts, total: int) -> bool:
    """A few long conversations can leave one part with far more, or less, than its share."""
    return all(total / 200 <= count_pairs(part) <= total / 6 for part in parts[1:])


def _by_content(conversations: list[Conversation], collapse: bool) -> Parts | None:
    """Splits 90/5/5 in the order of a hash, so that a conversation and its copies stay together."""
    digests = (_hash(each, collapse) for each in progress.counted(conversations, "Splitting"))
    hashes = np.fromiter(digests, "S8").view(">u8").astype(np.uint64)
    order = np.argsort(hashes, kind="stable")
    _, starts = np.unique(hashes[order], return_index=True)
    if len(starts) < 3:
        return None
    held_out = max(1, len(starts) // 20)
    validation, test, train = np.split(order, starts[[held_out, 2 * held_out]])
    return [[conversations[i] for i in part.tolist()] for part in (train, validation, test)]


def _hash(conversation: Conversation, collapse: bool) -> bytes:
    sides = "".join([f"{prompt}\0{reply}\0" for prompt, reply in conversation.exchanges])
    return hashlib.sha256((collapsed(sides) if collapse else sides).encode()).digest()[:8]


def _in_order(conversations: list[Conversation], total: int) -> Parts:
    """Splits 90/5/5 by pairs, cutting the conversations that lie across a boundary."""
    held_out = max(1, total // 20)
    bounds = [0, total - 2 * held_out, total - held_out, total]
    parts: Parts = [[], [], []]
    start = 0
    for each in conversations:
        for part, low, high in zip(parts, bounds, bounds[1:], strict=False):
            within = slice(max(low - start, 0), max(high - start, 0))
            if exchanges := each.exchanges[within]:
                repliers = each.repliers[within]
                part.append(dataclasses.replace(each, exchanges=exchanges, repliers=repliers))
        start += len(each.exchanges)
    return parts
