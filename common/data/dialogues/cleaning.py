"""Drops the pairs that cannot be trained on, and tells the user what was read and dropped."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

from common.base import console
from common.base.errors import UserError
from common.data.dialogues.conversation import (
    BOT_ROLES,
    USER_ROLES,
    ContextOnly,
    Conversation,
    Exchange,
    Reading,
    quoted,
)
from common.data.dialogues.splitting import SMALL_SET, count_pairs
from common.data.files import progress

# To the seq2seq chatbot, a longer turn in a large corpus of conversations is an outlier.
MAX_CHARACTERS = 2000

# What databases, pandas and spreadsheets write for a missing value.
_MISSING = frozenset({"NULL", "null", r"\N", "NaN", "nan", "<NA>", "#N/A", "(null)", "undefined"})
_MAYBE_MISSING = frozenset({"None", "N/A", "n/a", "NA", "Null"})  # People also say these.
_EXAMPLES = 5  # How many of the dropped pairs are shown.
_NOT_LEARNED = "whose reply has a weight of 0"
_UNPROMPTED = "in which the bot speaks first"


def bots_turns(conversation: Conversation) -> Sequence[bool]:
    """Marks the replies that a bot should give. Between two people, it learns both sides."""
    if not conversation.repliers:
        return [True] * len(conversation.exchanges)
    names = [name.lower() for name in conversation.repliers]
    if BOT_ROLES.isdisjoint(names):
        return [name not in USER_ROLES for name in names]
    return [name in BOT_ROLES for name in names]


def _greeting(conversation: Conversation) -> str | None:
    """Returns what the bot says before the user has said anything."""
    names = [name.lower() for name in conversation.repliers[:2]]
    if not (len(names) == 2 and names[0] in USER_ROLES and names[1] in BOT_ROLES):
        return None
    first = conversation.exchanges[0][0]
    replies = (reply for _, reply in conversation.exchanges)  # A thread may be out of order.
    return first if first and first not in replies else None


def clean(reading: Reading, name: str, as_written: bool) -> list[Conversation]:
    """Drops the unusable pairs. `name` names the data for the user.

    With `as_written`, no text is changed, and only the bot's replies are counted. Otherwise white
    space is collapsed, in place to save memory, and every turn is a reply to the one before.
    """
    conversations = reading.conversations
    limit_length = not as_written and _is_large_corpus(conversations)
    missing = _MISSING if as_written else _MISSING | _frequent_blanks(conversations)
    counts: collections.Counter[str] = collections.Counter()  # By reason. "" is for those kept.
    examples: dict[str, list[Exchange]] = collections.defaultdict(list)
    kept = []
    for conversation in progress.counted(conversations, "Checking the pairs"):
        exchanges, usable = conversation.exchanges, []
        blanks = frozenset() if as_written and conversation.has_null else missing
        are_counted = bots_turns(conversation) if as_written else ()
        if as_written and (greeting := _greeting(conversation)):
            counts[_UNPROMPTED] += 1
            examples[_UNPROMPTED][_EXAMPLES - 1 :] = [("", greeting)]
        for i, (prompt, reply) in enumerate(exchanges):
            if not as_written and prompt is not None and reply is not None:
                exchanges[i] = " ".join(prompt.split()), " ".join(reply.split())
            reason = _reason_to_drop(exchanges[i], blanks, limit_length)
            reason = reason or (_NOT_LEARNED if isinstance(reply, ContextOnly) else "")
            usable.append(not reason or (as_written and reason == _NOT_LEARNED))
            if not as_written or are_counted[i]:
                counts[reason] += 1
                if counts[reason] <= _EXAMPLES:
                    examples[reason].append(exchanges[i])
        if not all(usable):
            conversation = dataclasses.replace(
                conversation,
                exchanges=list(itertools.compress(exchanges, usable)),
                repliers=tuple(itertools.compress(conversation.repliers, usable)),
            )
        if conversation.exchanges:
            kept.append(conversation)
    _report(reading, name, counts, examples)
    return kept


def _report(
    reading: Reading, name: str, counts: dict[str, int], examples: dict[str, list[Exchange]]
) -> None:
    kept, first = counts.pop("", 0), examples.pop("", [])
    reasons = ", ".join(f"{count:,} {why}" for why, count in counts.items()) or "none"
    report = f"{name}: kept {console.count(kept, 'pair')}; dropped {reasons}."
    if not kept:
        raise UserError(
            f"{report} It was read as {reading.format}, and has no reply to learn.\n"
            "docs/dialogues.md shows the formats."
        )
    console.say(f"Read as {reading.format}. The first pair: {quoted(first[0])}")
    console.say(report)
    for why, pairs in examples.items():
        for pair in filter(any, pairs[: 1 if kept >= SMALL_SET else _EXAMPLES]):
            console.say(f"  Dropped ({why}): {quoted(pair)}")
    if reading.ignored:
        names = [name[:60] for name in reading.ignored[:20]]
        more = f", and {len(reading.ignored) - 20:,} more" if len(reading.ignored) > 20 else ""
        console.warn(f"these parts of the data are ignored: {', '.join(names)}{more}.")


def _frequent_blanks(conversations: list[Conversation]) -> set[str]:
    """Returns the texts such as None that fill 2% of the pairs, and so mean a missing value."""
    sides = (side for each in conversations for pair in each.exchanges for side in pair)
    counts = collections.Counter(filter(_MAYBE_MISSING.__contains__, sides))
    least = max(count_pairs(conversations) / 50, 2)
    return {str(side) for side, count in counts.items() if count >= least}


def _is_large_corpus(conversations: list[Conversation]) -> bool:
    """False for a small set, and for a list of answers such as an FAQ, where every pair matters."""
    single = sum(len(conversation.exchanges) == 1 for conversation in conversations)
    return count_pairs(conversations) >= SMALL_SET and single <= 0.9 * len(conversations)


def _reason_to_drop(exchange: Exchange, blanks: frozenset[str], limit_length: bool) -> str:
    prompt, reply = exchange
    if prompt is None or reply is None:
        return "that name a missing line"
    if not (prompt.strip() and reply.strip()):
        return "with an empty side"
    if limit_length and (len(prompt) > MAX_CHARACTERS or len(reply) > MAX_CHARACTERS):
        return f"with a side over {MAX_CHARACTERS:,} characters"
    if prompt in blanks or reply in blanks:
        return f"with {prompt if prompt in blanks else reply} for a side"
    return ""
