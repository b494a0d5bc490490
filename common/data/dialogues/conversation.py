"""What every reader returns, and the ways to make one."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from common.base.errors import UserError
from common.data.files.archives import File

Exchange = tuple[str | None, str | None]  # A prompt and its reply. None is a missing line.
Turn = tuple[str, str]  # A speaker, and what they say.

SYSTEM_ROLES = {"system", "developer"}
TOOL_ROLES = {"tool", "function", "function_call", "function_response", "observation", "ipython"}


@dataclass(frozen=True, slots=True)
class Conversation:
    exchanges: list[Exchange]
    split: str = ""  # If the corpus itself decides.
    system: str = ""  # The system prompt, which is no turn.
    repliers: tuple[str, ...] = ()  # Who gives each reply, if the file says.


class Unrecognised(UserError):
    """In a folder, such a file is skipped with a warning."""

    def __init__(self, file: File, why: str = "is in no dialogue format that is known here"):
        super().__init__(
            f"{file.path} {why}.\nThe simplest format is a prompt, a tab and a reply on each "
            "line. docs/data.md shows the others, and --dialogue_format names one."
        )


def quoted(exchange: Exchange) -> str:
    """Formats the start of a pair for a message, so that the user can search for it."""
    sides = (side or "" for side in exchange)
    return " -> ".join(f'"{side if len(side) <= 80 else side[:77] + "..."}"' for side in sides)


def from_turns(turns: Sequence[str | None], split: str = "") -> Conversation:
    return Conversation(list(itertools.pairwise(turns)), split)


def from_roles(turns: Sequence[Turn], system: str = "") -> Conversation:
    """Each message is a turn, but for those of the system and of tools."""
    instructions = [said for role, said in turns if role.lower() in SYSTEM_ROLES]
    unspoken = SYSTEM_ROLES | TOOL_ROLES
    spoken = [turn for turn in turns if turn[0].lower() not in unspoken]
    return _conversation(spoken, "\n".join(filter(None, [system, *instructions])))


def from_speakers(turns: Sequence[Turn]) -> Conversation:
    """People's lines. What one of them says in a row is one turn."""
    speakers = [speaker.lower() for speaker, _ in turns]
    others, system = set(speakers) - SYSTEM_ROLES, ""
    # In task-oriented corpora, "system" is the name of the one who answers the user.
    if len(others) != 1 or not SYSTEM_ROLES.intersection(speakers[1:]):
        instructions = [said for name, said in turns if name.lower() in SYSTEM_ROLES]
        system = "\n".join(filter(None, instructions))
        turns = [turn for turn in turns if turn[0].lower() in others]
    merged: list[Turn] = []
    spoken = (turn for turn in turns if turn[1].strip())
    for speaker, run in itertools.groupby(spoken, lambda turn: turn[0].lower()):
        lines = list(run)
        merged += [(lines[0][0], "\n".join(said for _, said in lines))] if speaker else lines
    return _conversation(merged, system)


def _conversation(turns: Sequence[Turn], system: str) -> Conversation:
    exchanges: list[Exchange] = list(itertools.pairwise(said for _, said in turns))
    return Conversation(exchanges, "", system, tuple(speaker for speaker, _ in turns[1:]))


def carries_on(reply: str | None, prompt: str | None) -> bool:
    """Whether `prompt` is that `reply` again, and so of the same conversation."""
    return bool(prompt and reply and prompt.split() == reply.split())


def chained(exchanges: Iterable[Exchange]) -> list[Conversation]:
    """Files of pairs do not mark conversations, but there a reply is often the next prompt."""
    found: list[Conversation] = []
    previous = None
    for exchange in exchanges:
        prompt, reply = exchange
        if carries_on(previous, prompt):
            found[-1].exchanges.append(exchange)
        else:
            found.append(Conversation([exchange]))
        previous = reply
    return found
