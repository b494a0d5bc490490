"""Turns conversations into chats between a user and a bot, with every text as it was written."""

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.base import garbage
from common.base.settings.data import DataSettings
from common.data import splits
from common.data.dialogues import cleaning, loading, reading
from common.data.dialogues.conversation import BOT_ROLES, ContextOnly, Conversation
from common.data.dialogues.splitting import Pair, pairs_in
from common.data.splits import Examples, Splits, fingerprint

MAX_EXCHANGES = 16  # A running conversation between people is cut, so that it can be shuffled.


class Chat(NamedTuple):
    system: str
    exchanges: list[Pair]  # What the user says, and what the bot is to reply, in order.

    @property
    def learned(self) -> list[Pair]:
        """The exchanges, except those whose reply is only context."""
        return [pair for pair in self.exchanges if not isinstance(pair[1], ContextOnly)]


@garbage.uncollected()
def read_chats(source: str | Path, format: str = "auto", encoding: str = "") -> list[Chat]:
    """`format` and `encoding` are the values of --dialogue_format and --encoding."""
    found = reading.read(source, format, encoding)
    return _chats(cleaning.clean(found, str(source), as_written=True))


def read_as_written(source: str | Path, format: str = "auto", encoding: str = "") -> list[Pair]:
    """Returns each of the bot's replies with its prompt, such as the entries of an FAQ."""
    return [pair for chat in read_chats(source, format, encoding) for pair in chat.learned]


def _keys(chats: list[Chat], basis: str) -> np.ndarray:
    pairs = [pair for chat in chats for pair in chat.learned]
    return loading.pair_keys(pairs, collapse=True)


def _selected(chats: list[Chat], mask: np.ndarray) -> list[Chat]:
    """Keeps the marked pairs. A chat is cut in two where a pair is left out."""
    marks = iter(mask.tolist())

    def is_kept(pair: Pair) -> bool:
        return isinstance(pair[1], ContextOnly) or next(marks)

    runs = ((c.system, *run) for c in chats for run in itertools.groupby(c.exchanges, is_kept))
    parts = (Chat(system, list(pairs)) for system, keep, pairs in runs if keep)
    return [chat for chat in parts if chat.learned]


_CHATS: Examples[list[Chat]] = Examples(
    "pair",
    lambda path, settings: read_chats(path, settings.dialogue_format, settings.encoding),
    _keys,
    _selected,
)


@splits.loads(_CHATS)
@garbage.uncollected()
def load_chats(settings: DataSettings) -> Splits[list[Chat]]:
    """Loads the same splits as `load_pairs`. If the data has a bot, only its turns are replies."""
    return loading.load(settings, _CHATS, _chats, _with_details, as_written=True)


def _with_details(stamp: str, chats: list[Chat]) -> str:
    """Adds the system prompts and the weights to a fingerprint of the text."""
    replies = (reply for chat in chats for _, reply in chat.exchanges)
    unlearned = (str(i) for i, reply in enumerate(replies) if isinstance(reply, ContextOnly))
    return fingerprint([stamp, *(chat.system for chat in chats), *unlearned])


def with_system(chats: Iterable[Chat], system: str) -> list[Chat]:
    """Gives this system prompt to the chats that have none."""
    return [Chat(chat.system or system, chat.exchanges) for chat in chats]


def usual_system(chats: Iterable[Chat]) -> str:
    """Returns the most common system prompt, which may be empty."""
    return statistics.mode(chat.system for chat in chats)


def pair_by_pair(chats: Iterable[Chat], most: int = 0) -> list[Chat]:
    """Makes each pair a chat of its own. `most` limits the result to an evenly spaced sample."""
    found = [Chat(chat.system, [pair]) for chat in chats for pair in chat.learned]
    return found[:: math.ceil(len(found) / most)] if most else found


def _chats(conversations: list[Conversation]) -> list[Chat]:
    chats = [chat for conversation in conversations for chat in _sides(conversation)]
    return [chat for chat in chats if chat.learned]


def _sides(conversation: Conversation) -> Iterator[Chat]:
    """Yields the bot's side of a conversation, or both sides if it is between two people."""
    pairs = pairs_in([conversation])
    has_bot = any(name.lower() in BOT_ROLES for name in conversation.repliers)
    chat_at: dict[int, Chat] = {}  # By the index of the chat's last pair so far.
    for i, pair in itertools.compress(enumerate(pairs), cleaning.bots_turns(conversation)):
        chat = chat_at.pop(i - 2, None)
        follows = chat and pairs[i - 1] == (chat.exchanges[-1][1], pair[0])
        if not (chat and follows and (has_bot or len(chat.exchanges) < MAX_EXCHANGES)):
            chat = Chat(conversation.system, [])
            yield chat  # It is still empty, and this loop goes on to fill it.
        chat.exchanges.append(pair)
        chat_at[i] = chat
