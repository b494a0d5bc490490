"""Turns conversations into chats between a user and a bot, for a model that reads earlier turns."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from common.base.settings.data import DataSettings
from common.data.dialogues import loading
from common.data.dialogues.conversation import Conversation
from common.data.dialogues.splitting import Pair, pairs_in
from common.data.splits import Examples, Splits, fingerprint, loads

MAX_EXCHANGES = 16  # A longer conversation is cut, so that its parts can be shuffled.
_BOTS = {"assistant", "gpt", "chatgpt", "bot", "chatbot", "model", "ai", "response"}
_USERS = {"user", "human"}


class Chat(NamedTuple):
    system: str
    exchanges: list[Pair]  # What the user says, and what the bot is to reply, in order.


def read_chats(source: str | Path, format: str = "auto", encoding: str = "") -> list[Chat]:
    return _chats(loading.read_to_score(source, format, encoding))


def _keys(chats: list[Chat], basis: str) -> np.ndarray:
    return loading.PAIRS.keys([pair for chat in chats for pair in chat.exchanges], basis)


def _selected(chats: list[Chat], mask: np.ndarray) -> list[Chat]:
    """Keeps the pairs that the mask marks, and the chats that still have a pair."""
    marks = iter(mask.tolist())
    kept = (Chat(system, [pair for pair in pairs if next(marks)]) for system, pairs in chats)
    return [chat for chat in kept if chat.exchanges]


_CHATS: Examples[list[Chat]] = Examples(
    "pair",
    lambda path, settings: read_chats(path, settings.dialogue_format, settings.encoding),
    _keys,
    _selected,
)


@loads(_CHATS)
def load_chats(settings: DataSettings) -> Splits[list[Chat]]:
    """Loads the same splits as `load_pairs`. If the data has a bot, only its turns are replies."""
    whole = loading.load_conversations(settings)
    train, validation, test = map(_chats, (whole.train, whole.validation, whole.test))
    stamp = fingerprint([whole.fingerprint, *(chat.system for chat in train + validation)])
    data = cast(Splits[list[Chat]], whole)
    return replace(data, train=train, validation=validation, test=test, fingerprint=stamp)


def with_system(chats: Iterable[Chat], system: str) -> list[Chat]:
    """Gives this system prompt to the chats that have none."""
    return [Chat(chat.system or system, chat.exchanges) for chat in chats]


def usual_system(chats: Iterable[Chat]) -> str:
    """Returns the most common system prompt, which may be empty."""
    return statistics.mode(chat.system for chat in chats)


def pair_by_pair(chats: Iterable[Chat], most: int = 0) -> list[Chat]:
    """Makes each pair a chat of its own. `most` limits the result to an evenly spaced sample."""
    found = [Chat(system, [pair]) for system, exchanges in chats for pair in exchanges]
    return found[:: math.ceil(len(found) / most)] if most else found


def _chats(conversations: Sequence[Conversation]) -> list[Chat]:
    repliers = [{name.lower() for name in each.repliers} for each in conversations]
    # Leaving out pairs can reduce a conversation with a bot to the user's replies alone.
    if any(names & _BOTS for names in repliers):
        pairs = zip(conversations, repliers, strict=True)
        conversations = [each for each, names in pairs if not (names and names <= _USERS)]
    return [chat for conversation in conversations for chat in _sides(conversation)]


def _sides(conversation: Conversation) -> Iterator[Chat]:
    """Yields the bot's side of a conversation. Between two people, the bot learns both sides."""
    pairs = pairs_in([conversation])
    is_bot = [replier.lower() in _BOTS for replier in conversation.repliers]
    chat_at: dict[int, Chat] = {}
    for i, pair in enumerate(pairs):
        if any(is_bot) and not is_bot[i]:
            continue
        chat = chat_at.pop(i - 2, None)
        follows = chat and pairs[i - 1] == (chat.exchanges[-1][1], pair[0])
        if not (chat and follows and len(chat.exchanges) < MAX_EXCHANGES):
            chat = Chat(conversation.system, [])
            yield chat
        chat.exchanges.append(pair)
        chat_at[i] = chat
