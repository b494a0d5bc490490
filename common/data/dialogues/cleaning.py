"""Which pairs are fit to train on, and the two lines that tell the user what was read."""

import collections
import dataclasses
import itertools

from common.base import console
from common.base.errors import UserError
from common.data.dialogues.conversation import Conversation, Exchange

MAX_CHARACTERS = 2000  # Of a prompt or a reply.

# What databases, pandas and spreadsheets write for no value.
_NO_VALUE = frozenset({"NULL", "null", r"\N", "NaN", "nan", "<NA>", "#N/A", "(null)", "undefined"})
_MAYBE_NO_VALUE = frozenset({"None", "N/A", "n/a", "NA", "Null"})  # People say these too.


def no_values(conversations: list[Conversation]) -> frozenset[str]:
    """The texts that stand for no value here. A doubtful one must fill one pair in fifty."""
    pairs = sum(len(conversation.exchanges) for conversation in conversations)
    sides = (side for each in conversations for pair in each.exchanges for side in pair)
    counts = collections.Counter(filter(_MAYBE_NO_VALUE.__contains__, sides))
    return _NO_VALUE | {str(side) for side, n in counts.items() if n >= max(pairs / 50, 2)}


def clean(
    conversations: list[Conversation], name: str, format: str, blanks: frozenset[str]
) -> list[Conversation]:
    """Collapses white space, in place to spare memory, and drops the pairs that are of no use."""
    dropped: collections.Counter[str] = collections.Counter()
    kept = []
    for conversation in conversations:
        exchanges, faults = conversation.exchanges, []
        for i, (prompt, reply) in enumerate(exchanges):
            if prompt is not None and reply is not None:
                exchanges[i] = " ".join(prompt.split()), " ".join(reply.split())
            faults.append(_fault(exchanges[i], blanks))
        if any(faults):
            dropped.update(filter(None, faults))
            sound = [not fault for fault in faults]
            conversation = dataclasses.replace(
                conversation,
                exchanges=list(itertools.compress(exchanges, sound)),
                repliers=tuple(itertools.compress(conversation.repliers, sound)),
            )
        if conversation.exchanges:
            kept.append(conversation)

    pairs = console.count(sum(len(conversation.exchanges) for conversation in kept), "pair")
    reasons = ", ".join(f"{number:,} {why}" for why, number in dropped.items()) or "none"
    report = f"{name}: kept {pairs}; dropped {reasons}."
    if not kept:
        raise UserError(f"{report} It was read as {format}. docs/data.md shows the formats.")
    prompt, reply = (_shortened(side or "") for side in kept[0].exchanges[0])
    console.say(f'Read as {format}. The first pair: "{prompt}" -> "{reply}"')
    console.say(report)
    return kept


def _fault(exchange: Exchange, blanks: frozenset[str]) -> str:
    prompt, reply = exchange
    if prompt is None or reply is None:
        return "that name a missing line"
    if not (prompt and reply):
        return "with an empty side"
    if len(prompt) > MAX_CHARACTERS or len(reply) > MAX_CHARACTERS:
        return f"with a side over {MAX_CHARACTERS:,} characters"
    if prompt in blanks or reply in blanks:
        return f"with {prompt if prompt in blanks else reply} for a side"
    return ""


def _shortened(text: str) -> str:
    return text if len(text) <= 80 else text[:77] + "..."
