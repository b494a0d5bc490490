"""Plain text: a script with speakers' names, one turn per line, or one conversation per line."""

import collections
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from common.data.dialogues.conversation import Conversation, Turn, from_turns
from common.data.dialogues.formats import fields
from common.data.files import progress

T = TypeVar("T")

END_OF_TURN = "__eou__"

_PAIRING = "Pairing the turns"
_NAME = r"[^\W\d][\w.'\u2019&/-]{0,24}(?: [\w.'\u2019&/#-]{1,24}){0,3}"
_CLOCK = r"[\[(]?\d\d?:\d\d(?::\d\d)?(?:\.\d+)?(?: ?[AaPp][Mm])?[\])]?\s+(?:- )?"
_PREFIX = re.compile(
    rf"(?:{_CLOCK}|\d+[.)]\s+|[-*>#]+\s+)?(?:"
    rf"[*_\[]{{0,2}}({_NAME})[*_\]]{{0,2}}(?: ?[(\[][^()\[\]]{{0,60}}[)\]])? ?"
    r"(?::(?!//|(?<=\d:)\d)|\uff1a)(?:\*\*|__)?"  # Ann: or **Ann:** or Ann (aside):
    rf"|<[@+]?({_NAME})>|([QA]\d*)[.)](?=\s))\s*"
)
_CAPITALS = re.compile(r"([A-Z][A-Z.' -]{0,30}[A-Z\d])(?: ?\([^()]*\))?$")  # As in a screenplay.
_SEPARATOR = re.compile(r"([-=*_#~])\1{2,}")
_HEADING = re.compile(
    r"[\[(#=*\s-]*(?:(?:SCENE|Scene|ACT|Act|Episode|Conversation|Dialogue)"
    r"(?: ?:| #?[\dIVX]+\b)|(?:INT|EXT)[./])"
)
_DIRECTION = re.compile(r"\[[^\[\]]*\]|\([^()]*\)")
_FENCE = re.compile(r"```[\w+#-]*")
_ROLE = re.compile(r"(?:q|a|question|answer|user|human|bot|assistant|ai|system) ?\d*", re.I)


def is_script(sample: Sequence[str]) -> bool:
    """Whether the same few names begin many of the lines."""
    found = [match for match in map(_PREFIX.match, sample) if match]
    # In a table of pairs, a delimiter or a second name comes after the first name.
    both = rf"\t|[,;|](?![ \d]|$)|[,;|] {_NAME}:"
    divided = sum(bool(re.search(both, match.string[match.end() :])) for match in found)
    if divided > 0.85 * len(found):
        return False
    names = [_speaker(match).lower() for match in found]
    if sum(bool(_ROLE.fullmatch(name)) for name in names) >= max(len(sample) / 10, 2):
        return len(set(names)) > 1
    if len(names) == len(sample) < 20:
        return len(set(names)) > 1
    return _recur(names, len(sample) / 5) or _is_screenplay(sample)


def has_prefixes(lines: Iterable[str]) -> bool:
    """Whether a script is plain text with names before its lines, as opposed to a table."""
    sample = list(itertools.islice(filter(None, map(str.strip, lines)), 1000))
    return sum(bool(_PREFIX.match(line)) for line in sample) > 1 or _is_screenplay(sample)


def _recur(names: Sequence[str], least: float) -> bool:
    return len(names) >= least and 1 < len(set(names)) <= len(names) / 2


def _is_screenplay(lines: Sequence[str]) -> bool:
    above_speech = (
        match[1]
        for line, below in itertools.pairwise(lines)
        if (match := _CAPITALS.match(line)) and not below.isupper()
    )
    return _recur(list(above_speech), len(lines) / 6)


def _speaker(match: re.Match[str]) -> str:
    return next(filter(None, match.groups()))


def script(lines: Iterable[str]) -> Iterator[Conversation]:
    written = list(lines)
    stripped = [line.strip() for line in written]
    sample = list(itertools.islice(filter(None, stripped), 1000))
    prefix = _CAPITALS if _is_screenplay(sample) else _PREFIX
    matches = [prefix.match(line) for line in progress.counted(stripped, "Finding the speakers")]
    counts = collections.Counter(_speaker(match) for match in matches if match)
    # Between a user and a bot, a line that begins "Note:" is part of an answer.
    roles = {name for name in counts if _ROLE.fullmatch(name)}
    has_bot = len(roles) > 1 and any(name.lower() not in ("a", "system") for name in roles)
    is_two_sided = has_bot and sum(counts[name] for name in roles) > 0.75 * counts.total()
    speakers = roles if is_two_sided else counts.keys()

    scenes: list[list[list[tuple[str, list[str]]]]] = [[[]]]  # Scenes of blocks of turns.
    current: list[str] = []  # A line with no name continues the turn above it.
    in_code = False  # In a fenced block of code, nothing is a name or a separator.
    counted = progress.counted(written, "Dividing the turns")
    for whole, line, match in zip(counted, stripped, matches, strict=True):
        if in_code:
            current.append(whole)
        elif _SEPARATOR.fullmatch(line) or _HEADING.match(line):
            scenes.append([[]])
            current = []
        elif match and _speaker(match) in speakers:
            line = line[match.end() :]  # The rest of the line may open a block of code.
            current = [line]
            scenes[-1][-1].append((_speaker(match), current))
        elif not line:
            scenes[-1].append([])
            current = current if is_two_sided or not any(current) else []
            current.append("")
        elif is_two_sided:  # An answer keeps its paragraphs and its indentation.
            current.append(whole)
            while len(scenes[-1]) > 1 and not scenes[-1][-1]:
                scenes[-1].pop()
        elif not _DIRECTION.fullmatch(line):
            current.append(line)
        in_code ^= is_two_sided and bool(_FENCE.fullmatch(line))
    for scene in progress.counted(_divided(scenes), _PAIRING):
        turns: list[Turn] = [(speaker, "\n".join(said).strip("\n")) for speaker, said in scene]
        yield from fields.by_speakers(turns)


def turn_a_line(lines: Iterable[str]) -> Iterator[Conversation]:
    """Conversations end at a separator such as `===`, or at blank lines if the file has none."""
    stripped = [line.strip() for line in lines]
    separators = {"==="} if "===" in stripped else set(filter(_SEPARATOR.fullmatch, stripped))
    scenes: list[list[list[str]]] = [[[]]]
    for line in progress.counted(stripped, "Dividing the turns"):
        if line in separators:
            scenes.append([[]])
        elif line:
            scenes[-1][-1].append(line)
        elif not separators:
            scenes[-1].append([])
    return map(from_turns, progress.counted(_divided(scenes), _PAIRING))


def _divided(scenes: list[list[list[T]]]) -> list[list[T]]:
    """Ends a conversation at each blank line, unless a blank line follows most turns."""
    blocks = [block for scene in scenes for block in scene if block]
    if blocks and statistics.median(map(len, blocks)) > 1:
        return blocks
    return [turns for scene in scenes if (turns := [turn for block in scene for turn in block])]


def conversation_a_line(lines: Iterable[str]) -> Iterator[Conversation]:
    """Reads DailyDialog. Some copies have columns of IDs or labels beside the turns."""
    for line in lines:
        turns = line.strip().split(END_OF_TURN)
        turns[0] = re.sub(r"^(?:[\w-]*\d\t)+(?=.*\S)", "", turns[0])
        if len(turns) > 1 and re.match(r"\s*$| *[\t,;|]|(?: +\d+){2,}$", turns[-1]):
            turns.pop()
        else:
            turns[-1] = re.sub(r"(?:\t[\d ]+)+$", "", turns[-1])
        yield from_turns(turns)
