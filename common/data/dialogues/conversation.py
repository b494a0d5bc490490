"""The `Conversation` that every format's reader returns, and functions that build one."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from common.base.errors import UserError
from common.data.files.archives import File

Exchange = tuple[str | None, str | None]  # A prompt and its reply. None is a missing line.
Turn = tuple[str, str]  # A speaker, and what they say.

SYSTEM_ROLES = {"system", "developer"}
USER_ROLES = {"user", "human", "prompter", "instruction"}
BOT_ROLES = {"assistant", "gpt", "chatgpt", "bot", "chatbot", "model", "ai", "response"}


class ContextOnly(str):
    """A turn with a weight of 0. Later replies may depend on it, but it is not learned."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Conversation:
    exchanges: list[Exchange]
    split: str = ""  # Set only if the corpus defines its own splits.
    system: str = ""  # The system prompt. It does not count as a turn.
    repliers: tuple[str, ...] = ()  # Who gives each reply, if the file says.
    has_null: bool = False  # Its format has a value for "missing", so the text NULL is only text.


class Reading(NamedTuple):
    format: str  # A description for the user.
    conversations: list[Conversation]
    ignored: Sequence[str] = ()  # The fields with text or a weight that were not used.


class Unrecognised(UserError):
    """A file is not in a dialogue format. In a folder, it is reported and skipped."""

    def __init__(self, file: File, why: str = "is not in a known dialogue format"):
        super().__init__(
            f"{file.path} {why}.\nThe simplest format is a prompt, a tab and a reply on each "
            "line. docs/dialogues.md shows the others, and --dialogue_format selects one."
        )


def quoted(exchange: Exchange) -> str:
    """Formats the start of a pair for a message, so that the user can search for it."""
    sides = ((side or "").replace("\n", r"\n") for side in exchange)
    return " -> ".join(f'"{side if len(side) <= 80 else side[:77] + "..."}"' for side in sides)


def from_turns(turns: Sequence[str | None], split: str = "") -> Conversation:
    return Conversation(list(itertools.pairwise(turns)), split)


def from_roles(turns: Sequence[Turn], system: str = "") -> Conversation:
    """Makes each message a turn. In a chat with a bot, a side's consecutive messages are joined."""
    instructions = [said for role, said in turns if role.lower() in SYSTEM_ROLES]
    spoken = [turn for turn in turns if turn[0].lower() not in SYSTEM_ROLES]
    if any(role.lower() in BOT_ROLES for role, _ in spoken):
        spoken = _merged(spoken)
    return _conversation(spoken, "\n".join(filter(None, [system, *instructions])))


def from_speakers(turns: Sequence[Turn]) -> Conversation:
    """Builds a conversation between people. Consecutive lines of one speaker form one turn."""
    speakers = [speaker.lower() for speaker, _ in turns]
    others, system = set(speakers) - SYSTEM_ROLES, ""
    # In task-oriented corpora, "system" is the speaker who answers the user.
    if len(others) != 1 or not SYSTEM_ROLES.intersection(speakers[1:]):
        instructions = [said for name, said in turns if name.lower() in SYSTEM_ROLES]
        system = "\n".join(filter(None, instructions))
        turns = [turn for turn in turns if turn[0].lower() in others]
    return _conversation(_merged([turn for turn in turns if turn[1].strip()]), system)


def _merged(turns: Sequence[Turn]) -> list[Turn]:
    """Joins the consecutive lines of each named speaker. A bot's lines of weight 0 are left out."""
    merged: list[Turn] = []
    for speaker, run in itertools.groupby(turns, lambda turn: turn[0].lower()):
        lines = list(run)
        if not speaker or len(lines) == 1:
            merged += lines
            continue
        learned = [said for _, said in lines if not isinstance(said, ContextOnly)]
        if learned and (speaker in BOT_ROLES or len(learned) == len(lines)):
            merged.append((lines[0][0], "\n".join(filter(None, learned))))
        else:
            merged.append((lines[0][0], ContextOnly("\n".join(said for _, said in lines))))
    return merged


def _conversation(turns: Sequence[Turn], system: str) -> Conversation:
    exchanges: list[Exchange] = list(itertools.pairwise(said for _, said in turns))
    return Conversation(exchanges, "", system, tuple(speaker for speaker, _ in turns[1:]))


def continues(reply: str | None, prompt: str | None) -> bool:
    """Whether `prompt` repeats `reply`, which means that the same conversation continues."""
    return bool(prompt and reply and prompt.split() == reply.split())


def chained(exchanges: Iterable[Exchange], system: str = "") -> list[Conversation]:
    """Groups pairs into conversations, in which each reply is the next pair's prompt."""
    found: list[Conversation] = []
    previous = None
    for exchange in exchanges:
        prompt, reply = exchange
        if continues(previous, prompt):
            found[-1].exchanges.append(exchange)
        else:
            found.append(Conversation([exchange], "", system))
        previous = reply
    return found
