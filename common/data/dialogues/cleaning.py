"""Drops the pairs that cannot be trained on, and tells the user what was read and dropped."""

import collections
import dataclasses
import itertools

from common.base import console
from common.base.errors import UserError
from common.data.dialogues.conversation import Conversation, Exchange, quoted
from common.data.dialogues.splitting import SMALL_SET

# In a large corpus of conversations, a longer turn is an outlier, and its pairs are dropped.
MAX_CHARACTERS = 2000

# What databases, pandas and spreadsheets write for a missing value.
_MISSING = frozenset({"NULL", "null", r"\N", "NaN", "nan", "<NA>", "#N/A", "(null)", "undefined"})
_MAYBE_MISSING = frozenset({"None", "N/A", "n/a", "NA", "Null"})  # People also say these.
_EXAMPLES = 5  # How many of the dropped pairs are shown.


def no_values(conversations: list[Conversation]) -> frozenset[str]:
    """Returns the texts that mean a missing value. A doubtful text must fill 2% of the pairs."""
    sides = (side for each in conversations for pair in each.exchanges for side in pair)
    counts = collections.Counter(filter(_MAYBE_MISSING.__contains__, sides))
    least = max(_count_pairs(conversations) / 50, 2)
    return _MISSING | {str(side) for side, count in counts.items() if count >= least}


def clean(
    conversations: list[Conversation], name: str, format: str, blanks: frozenset[str]
) -> list[Conversation]:
    """Collapses white space, in place to save memory, and drops the unusable pairs.

    `name` and `format` describe the data for the user. `blanks` comes from `no_values`.
    """
    limit_length = _is_large_corpus(conversations)
    dropped: dict[str, list[Exchange]] = collections.defaultdict(list)  # By reason.
    kept = []
    for conversation in conversations:
        exchanges, usable = conversation.exchanges, []
        for i, (prompt, reply) in enumerate(exchanges):
            if prompt is not None and reply is not None:
                exchanges[i] = " ".join(prompt.split()), " ".join(reply.split())
            if reason := _reason_to_drop(exchanges[i], blanks, limit_length):
                dropped[reason].append(exchanges[i])
            usable.append(not reason)
        if not all(usable):
            conversation = dataclasses.replace(
                conversation,
                exchanges=list(itertools.compress(exchanges, usable)),
                repliers=tuple(itertools.compress(conversation.repliers, usable)),
            )
        if conversation.exchanges:
            kept.append(conversation)

    reasons = ", ".join(f"{len(pairs):,} {why}" for why, pairs in dropped.items()) or "none"
    report = f"{name}: kept {console.count(_count_pairs(kept), 'pair')}; dropped {reasons}."
    if not kept:
        raise UserError(f"{report} It was read as {format}. docs/dialogues.md shows the formats.")
    console.say(f"Read as {format}. The first pair: {quoted(kept[0].exchanges[0])}")
    console.say(report)
    for why, pairs in dropped.items():
        for pair in filter(any, pairs[: 1 if limit_length else _EXAMPLES]):
            console.say(f"  Dropped ({why}): {quoted(pair)}")
    return kept


def _count_pairs(conversations: list[Conversation]) -> int:
    return sum(len(conversation.exchanges) for conversation in conversations)


def _is_large_corpus(conversations: list[Conversation]) -> bool:
    """False for a small set, and for a list of answers such as an FAQ, where every pair matters."""
    single = sum(len(conversation.exchanges) == 1 for conversation in conversations)
    return _count_pairs(conversations) >= SMALL_SET and single <= 0.9 * len(conversations)


def _reason_to_drop(exchange: Exchange, blanks: frozenset[str], limit_length: bool) -> str:
    prompt, reply = exchange
    if prompt is None or reply is None:
        return "that name a missing line"
    if not (prompt and reply):
        return "with an empty side"
    if limit_length and (len(prompt) > MAX_CHARACTERS or len(reply) > MAX_CHARACTERS):
        return f"with a side over {MAX_CHARACTERS:,} characters"
    if prompt in blanks or reply in blanks:
        return f"with {prompt if prompt in blanks else reply} for a side"
    return ""
