"""Sequence packing: puts several chats in each row, for batches of one shape with little padding.

The chats in a row cannot attend to one another. A prefix that they share, such as a system
prompt, is stored in the row once.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from common.base import console
from common.base.errors import UserError
from common.base.settings.data import DataSettings
from common.data.dialogues.chats import Chat, pair_by_pair
from common.data.dialogues.conversation import ContextOnly
from common.data.dialogues.lengths import listed
from common.data.dialogues.splitting import SMALL_SET, Pair
from common.data.files import progress
from common.data.messages import Message
from common.data.pretrained.chat_format import ChatFormat, shared_length

UNSCORED = -1
# The limits of the automatic row length, in tokens.
SHORTEST_ROW, LONGEST_USUAL_ROW = 256, 1024
LONGEST_FITTED_ROW = 4096  # In a small set, a row may grow to this length to fit a long pair.
_SAMPLE = 1000  # The number of chats from which a large set's lengths are estimated.
_MANY_EXCHANGES = 256  # A chat with this many exchanges always fills LONGEST_USUAL_ROW.
_SHOWN = 800  # A longer part of the printed example is shortened to this many characters.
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
    pairs: list[Pair]  # The pairs whose replies are the targets.
    is_cut: bool  # It lacks the chat's earlier turns, which did not fit.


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
    width = max_length or _fitted_length(sample, format, is_small, settings)
    _report(chats, format, width)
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


def _round_up(length: float) -> int:
    return 64 * math.ceil(length / 64)


def _fitted_length(
    sample: Sequence[Chat], format: ChatFormat, is_small: bool, settings: DataSettings | None
) -> int:
    """Fits all of a small set, or 99% of a large set's pairs and 90% of its chats."""
    pairs = pair_by_pair(sample, 2 * _SAMPLE)
    lengths = np.array([len(next(_examples(pair, format, math.inf)).ids) for pair in pairs])
    usual = np.quantile(lengths, 1 if is_small else 0.99, method="higher")
    if settings is None or settings.split_version > 1:  # Earlier runs fitted only the pairs.
        starts = (_messages(chat.system, chat.exchanges[:_MANY_EXCHANGES]) for chat in sample)
        whole = [len(format.prompt(start)) if len(start) > 3 else 0 for start in starts]
        usual = max(usual, np.quantile(whole, 1 if is_small else 0.9, method="higher"))
    width = min(max(_round_up(usual), SHORTEST_ROW), LONGEST_USUAL_ROW)
    if not is_small or len(pairs) >= SMALL_SET:
        return width
    if too_long := list(itertools.compress(pairs, lengths > LONGEST_FITTED_ROW)):
        raise UserError(
            f"These pairs are over {LONGEST_FITTED_ROW} tokens, and longer rows need much more "
            f"memory:{listed([pair.exchanges[0] for pair in too_long], settings)}\n"
            f"To fit them, pass --max_length={_round_up(lengths.max())}, and give chat the same "
            f"--max_tokens. To leave them out, pass --max_length={LONGEST_FITTED_ROW}."
        )
    return max(width, _round_up(lengths.max()))


def _report(chats: Sequence[Chat], format: ChatFormat, width: int) -> None:
    """Counts exactly what will be learned, dropped and cut, and prints one example."""
    dropped: list[Pair] = []
    cut = longest = 0
    for chat in progress.counted(chats, "Measuring the chats"):
        for example in () if _surely_fits(chat, format, width) else _examples(chat, format, width):
            if len(example.ids) > width:
                dropped += example.pairs
                longest = max(longest, len(example.ids))
            elif example.is_cut:
                cut += len(example.pairs)
    learned = sum(len(chat.learned) for chat in chats) - len(dropped)
    advice = f"To fit them, pass --max_length={_round_up(longest)}"
    if not learned:
        raise UserError(f"Every pair is over {width} tokens, with the chat template. {advice}.")
    console.say(f"Training on {console.count(learned, 'pair')}, in rows of {width} tokens.")
    if dropped:
        console.warn(
            f"dropped {console.count(len(dropped), 'pair')} over --max_length={width}:"
            f"{listed(dropped)}\n{advice} and another --model_dir."
        )
    if cut:
        console.warn(
            f"cut the earliest turns from the context of {console.count(cut, 'pair')}, because "
            f"their chats are over --max_length={width}. Their replies are still learned in full."
        )
    fitting = (e for chat in chats for e in _examples(chat, format, width) if len(e.ids) <= width)
    console.say("One example as the model sees it. It learns the tokens inside \u27e6 \u27e7:")
    console.say(_marked(next(fitting), format))


def _surely_fits(chat: Chat, format: ChatFormat, width: int) -> bool:
    """A quick test, so that most chats need not be tokenized turn by turn.

    No token is shorter than a byte, so a text has at most as many tokens as bytes.
    """
    texts = [text for pair in chat.exchanges for text in pair]
    size = sum(len(text.encode()) for text in (chat.system, *texts))
    if len(texts) > width:
        return False
    if size + _template_length(format, bool(chat.system), len(chat.exchanges)) <= width:
        return True
    return size < 8 * width and len(format.prompt(_messages(*chat))) <= width


@functools.lru_cache(maxsize=256)
def _template_length(format: ChatFormat, has_system: bool, exchanges: int) -> int:
    return len(format.prompt(_messages("a" if has_system else "", [("a", "a")] * exchanges)))


def _marked(example: _Example, format: ChatFormat) -> str:
    """Returns the text of an example, with brackets around the tokens that are learned."""
    ids, shown, done, end = [*example.ids, example.targets[-1]], "", 0, 0
    for is_learned, run in itertools.groupby([False, *(t != UNSCORED for t in example.targets)]):
        end += len(list(run))
        whole = format.decode(ids[:end])  # A part, decoded alone, may lose its first space.
        part, done = whole[done:], len(whole)
        if len(part) > _SHOWN:
            hidden = console.count(len(part) - _SHOWN, "character")
            part = f"{part[: _SHOWN // 2]} [... {hidden} ...] {part[-_SHOWN // 2 :]}"
        shown += f"\u27e6{part}\u27e7" if is_learned else part
    return shown


def _joined(chats: Iterable[Chat], random: np.random.Generator) -> Iterator[Chat]:
    """Joins chats into longer ones, of three on average."""
    for system, alike in itertools.groupby(chats, lambda chat: chat.system):
        for first in alike:
            others = itertools.islice(alike, random.geometric(1 / 3) - 1)  # noqa: B031
            yield Chat(system, [pair for chat in (first, *others) for pair in chat.exchanges])


def _messages(system: str, exchanges: Sequence[Pair]) -> list[Message]:
    turns = (map(Message, ("user", "assistant"), pair) for pair in exchanges)
    return [*([Message("system", system)] if system else []), *itertools.chain(*turns)]


def _examples(chat: Chat, format: ChatFormat, width: float) -> Iterator[_Example]:
    """Tokenizes a chat. Where it outgrows a row, a new example begins without the earlier turns.

    Where the template rewrites earlier turns, a new example has them as context.
    """
    example: _Example | None = None
    first = 0
    for i, pair in enumerate(chat.exchanges):
        if isinstance(pair[1], ContextOnly):
            continue
        ids, start = format.answered(_messages(chat.system, chat.exchanges[first : i + 1]))
        is_full = len(ids) > width + 1
        if example and (is_full or ids[: len(example.ids)] != example.ids):
            yield example
            example = None
        if is_full and first < i:
            first = i
            ids, start = format.answered(_messages(chat.system, [pair]))
        before = example or _Example([], [], ids[: start - 1], [], first > 0)
        targets = before.targets + [UNSCORED] * (start - 1 - len(before.targets)) + ids[start:]
        example = before._replace(ids=ids[:-1], targets=targets, pairs=[*before.pairs, pair])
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
        for owner, (ids, targets, *_) in enumerate(chosen, 1):
            tokens += [(ids[i], i, owner, targets[i]) for i in range(shared, len(ids))]
        tokens += [(0, 0, 0, UNSCORED)] * (width - len(tokens))
        yield np.array(tokens, np.int32).T


def _stacked(rows: Sequence[np.ndarray]) -> Rows:
    return Rows(*np.stack(rows, axis=1))
