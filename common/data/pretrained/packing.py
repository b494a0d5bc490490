"""Sequence packing: puts several chats in each row, for batches of one shape with little padding.

The chats in a row cannot attend to one another. A prefix that they share, such as a system
prompt, is stored in the row once.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from common.base import console
from common.base.errors import UserError
from common.base.settings.data import DataSettings
from common.data.dialogues.chats import Chat, pair_by_pair
from common.data.dialogues.lengths import listed
from common.data.dialogues.splitting import SMALL_SET
from common.data.messages import Message
from common.data.pretrained.chat_format import ChatFormat, shared_length

UNSCORED = -1
SHORTEST_ROW, LONGEST_FITTED_ROW = 256, 1024
_SAMPLE = 1000  # The number of chats from which a large set's lengths are estimated.
_LOOKAHEAD = 16  # The number of examples that are tried to fill a row.


class Rows(NamedTuple):
    """A batch of packed chats. Each field is [rows, time]."""

    ids: np.ndarray
    positions: np.ndarray  # Each token's position within its own chat.
    owners: np.ndarray  # Which chat of the row a token belongs to, from 1. 0 is the shared prefix.
    targets: np.ndarray  # The next token if it belongs to a reply, and otherwise UNSCORED.


class _Example(NamedTuple):
    ids: list[int]
    targets: list[int]
    prefix: list[int]  # The ids before the first one that has a target.


def training_rows(
    chats: Sequence[Chat],
    format: ChatFormat,
    max_length: int,
    batch_size: int,
    seed: int,
    reword: Callable[[Chat, np.random.Generator], Chat] | None = None,
    settings: DataSettings | None = None,
    mix: Callable[[list[Chat], np.random.Generator], list[Chat]] | None = None,
) -> tuple[Callable[[int], Rows], int]:
    """Returns the function from a step to its batch, and about how many steps an epoch takes.

    A `max_length` of 0 is fitted to the data. Chats are tokenized only when a batch needs them.
    `reword` varies the prompts of a small FAQ, from the second epoch on. With `settings`, an error
    about pairs that are too long gives their lines in --data. `mix` adds other chats to each epoch.
    """
    sample = chats[:: math.ceil(len(chats) / _SAMPLE)]
    is_small = len(sample) == len(chats)
    width = _row_length(sample, format, max_length, is_small, settings)
    # An FAQ has no earlier turns, but a real chat does. So its pairs are joined into chats.
    is_faq = sum(len(chat.exchanges) == 1 for chat in sample) > 0.9 * len(sample)

    def examples(some: Sequence[Chat], epoch: int) -> Iterator[_Example]:
        random = np.random.default_rng([seed, epoch])
        shuffled = (some[i] for i in random.permutation(len(some)))
        if reword and is_faq and is_small and epoch:
            shuffled = (reword(chat, random) for chat in shuffled)
        if mix:
            shuffled = (chat for chat in mix(list(shuffled), random))
        for chat in _joined(shuffled, random) if is_faq else shuffled:
            yield from (each for each in _examples(chat, format, width) if len(each.ids) <= width)

    rows_in_sample = sum(1 for _ in _rows(examples(sample, 0), width))
    per_epoch = math.ceil(rows_in_sample * len(chats) / len(sample) / batch_size)

    def batches() -> Iterator[Rows]:
        rows = _rows((e for epoch in itertools.count() for e in examples(chats, epoch)), width)
        while True:
            yield _stacked(list(itertools.islice(rows, batch_size)))

    stream, position = batches(), 0

    def batch_at(step: int) -> Rows:
        nonlocal stream, position
        if step < position:
            stream, position = batches(), 0
        skipped, position = step - position, step + 1
        return next(itertools.islice(stream, skipped, None))

    return batch_at, per_epoch


def scoring_rows(chats: Sequence[Chat], format: ChatFormat, tokens: int = 1024) -> list[Rows]:
    """Returns batches of about `tokens` tokens, which hold every reply once and in full."""
    examples = [each for chat in chats for each in _examples(chat, format, math.inf)]
    batches = []
    examples.sort(key=_rounded_length)
    for width, alike in itertools.groupby(examples, _rounded_length):
        rows, size = list(_rows(alike, width)), math.ceil(tokens / width)
        batches += [_stacked(rows[i : i + size]) for i in range(0, len(rows), size)]
    return batches


def _rounded_length(example: _Example) -> int:
    return SHORTEST_ROW * math.ceil(len(example.ids) / SHORTEST_ROW)


def _row_length(
    sample: Sequence[Chat],
    format: ChatFormat,
    max_length: int,
    is_small: bool,
    settings: DataSettings | None,
) -> int:
    """Fits the rows to every pair of a small set, or to 99% of the pairs of a large one."""
    pairs = pair_by_pair(sample, 2 * _SAMPLE)
    lengths = np.array([len(next(_examples(pair, format, math.inf)).ids) for pair in pairs])
    needed = 64 * math.ceil(np.quantile(lengths, 1 if is_small else 0.99, method="higher") / 64)
    width = max_length or min(max(needed, SHORTEST_ROW), LONGEST_FITTED_ROW)
    too_long = [pairs[i].exchanges[0] for i in np.flatnonzero(lengths > width).tolist()]
    advice = f"To fit them, pass --max_length={64 * math.ceil(lengths.max() / 64)}"
    if len(too_long) == len(pairs):
        raise UserError(f"Every pair is over {width} tokens, with the chat template. {advice}.")
    if too_long and len(pairs) < SMALL_SET and not max_length:
        raise UserError(
            f"These pairs are over {width} tokens, and longer rows need much more memory:"
            f"{listed(too_long, settings)}\n{advice}, and give chat the same --max_tokens. "
            f"To leave them out, pass --max_length={width}."
        )
    console.say(f"Packing the chats into rows of {width} tokens.")
    if too_long:
        console.warn(
            f"{len(too_long) / len(pairs):.1%} of the pairs do not fit in a row, and will not be "
            f"learned:{listed(too_long)}\n{advice} and another --model_dir."
        )
    return width


def _joined(chats: Iterable[Chat], random: np.random.Generator) -> Iterator[Chat]:
    """Joins chats into longer ones, of three on average."""
    for system, alike in itertools.groupby(chats, lambda chat: chat.system):
        for first in alike:
            others = itertools.islice(alike, random.geometric(1 / 3) - 1)  # noqa: B031
            yield Chat(system, [pair for chat in (first, *others) for pair in chat.exchanges])


def _examples(chat: Chat, format: ChatFormat, width: float) -> Iterator[_Example]:
    """Tokenizes a chat, cut where it outgrows a row or the template rewrites earlier turns."""
    system = [Message("system", chat.system)] if chat.system else []
    messages: list[Message] = []
    example: _Example | None = None
    for prompt, reply in chat.exchanges:
        turns = [Message("user", prompt), Message("assistant", reply)]
        messages += turns
        ids, start = format.answered(system + messages)
        if example and (len(ids) > width + 1 or ids[: len(example.ids)] != example.ids):
            yield example
            example, messages = None, turns
            ids, start = format.answered(system + messages)
        earlier = example.targets if example else []
        targets = earlier + [UNSCORED] * (start - 1 - len(earlier)) + ids[start:]
        example = _Example(ids[:-1], targets, example.prefix if example else ids[: start - 1])
    if example:
        yield example


def _rows(examples: Iterable[_Example], width: int) -> Iterator[np.ndarray]:
    """Packs the examples. Each row has the shape [fields of Rows, width]."""
    source = iter(examples)
    waiting: list[_Example] = []
    while waiting := waiting + list(itertools.islice(source, _LOOKAHEAD - len(waiting))):
        first, *others = waiting
        chosen, waiting, shared, total = [first], [], len(first.prefix), len(first.ids)
        for example in others:
            common = min(shared, shared_length(first.prefix, example.prefix))
            if total + len(example.ids) - common * len(chosen) <= width:
                chosen, shared, total = [*chosen, example], common, total + len(example.ids)
            else:
                waiting.append(example)
        tokens = [(id_, i, 0, UNSCORED) for i, id_ in enumerate(first.ids[:shared])]
        for owner, (ids, targets, _) in enumerate(chosen, 1):
            tokens += [(ids[i], i, owner, targets[i]) for i in range(shared, len(ids))]
        tokens += [(0, 0, 0, UNSCORED)] * (width - len(tokens))
        yield np.array(tokens, np.int32).T


def _stacked(rows: Sequence[np.ndarray]) -> Rows:
    return Rows(*np.stack(rows, axis=1))
