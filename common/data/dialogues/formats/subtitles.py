"""SRT, WebVTT and SBV. A cue is a turn, unless dashes divide it or its sentence continues."""

import html
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from common.data.dialogues.conversation import Conversation, Turn, from_speakers

_TIME = r"(?:\d+:)?\d\d?:\d\d?(?:[.,:]\d{1,3})?"
_TIMING = re.compile(rf"\s*{_TIME}\s*-{{1,2}}>\s*{_TIME}|\d:\d\d:\d\d\.\d+,\d:\d\d:\d\d\.\d+$")
_VOICE = re.compile(r"<v(?:\.[^\s>]*)?\s+([^>]*)>")
_STYLE = re.compile(r"</?[a-zA-Z][^<>]*>|<[\d:.]+>|\{\\[^{}]*\}")
_SOUND = re.compile(r"\[[^\[\]]*\]|\([^a-z()]*[A-Z]\)|^\W*\([^()]*\)\s*$|[♪♫][^♪♫]*[♪♫]?")
_DASH = re.compile(r"^\s*(?:[-\u2010-\u2015]|>>)+\s*|(?<=[.?!])\s+-\s+(?=[A-Z])", re.MULTILINE)
_SPEAKER = re.compile(r"([A-Z][A-Z .'\d]{1,24}):\s+")
_SENTENCE_ENDS = tuple(".?!\"'\u201d\u3002\uff01\uff1f")


def matches(sample: Sequence[str]) -> bool:
    return sample[0].startswith("WEBVTT") or any(map(_TIMING.match, sample[:10]))


def read(lines: Iterable[str]) -> list[Conversation]:
    parts = [part for cue in _cues(lines) for part in _parts(cue)]
    # Without punctuation, nothing shows that a sentence continues.
    punctuated = sum(said.endswith(_SENTENCE_ENDS) for _, said, _ in parts) >= len(parts) / 3
    turns: list[tuple[str, list[str]]] = []
    for speaker, said, is_new in parts:
        if turns and punctuated and not is_new and _continues(turns[-1][1][-1], said):
            turns[-1][1].append(said)
        else:
            turns.append((speaker, [said]))
    spoken: list[Turn] = [(speaker, " ".join(said)) for speaker, said in turns]
    return [from_speakers(spoken)]


def _cues(lines: Iterable[str]) -> Iterator[str]:
    """Yields the text from each timing to the next blank line, without IDs, notes and styles."""
    cue: list[str] = []
    above: list[str] = []
    is_open = False
    for line in itertools.chain(map(str.strip, lines), ["0:00 --> 0:00"]):
        if _TIMING.match(line):
            if is_open and len(cue) > 1 and cue[-1].isdigit():  # No blank line before a number.
                cue.pop()
            # In automatic captions, each cue repeats the previous line.
            rolls = "<c>" in "".join(cue + above)
            shown = {_STYLE.sub("", said) for said in above} if rolls else set()
            yield "\n".join(said for said in cue if said not in shown)
            above, cue, is_open = cue, [], True
        elif line and is_open:
            cue.append(line)
        elif cue:
            is_open = False


def _parts(cue: str) -> Iterator[tuple[str, str, bool]]:
    """Yields the speaker if named, the words, and whether the cue marks a change of speaker."""
    voiced = ["", *_VOICE.split(cue)]
    for voice, styled in zip(voiced[::2], voiced[1::2], strict=True):
        plain = html.unescape(_STYLE.sub("", styled))
        for i, part in enumerate(_DASH.split(plain)):
            said = _SOUND.sub("", " ".join(part.split())).strip()
            if named := _SPEAKER.match(said):
                yield named[1], said[named.end() :], True
            elif said:
                yield voice, said, bool(i or voice)


def _continues(before: str, after: str) -> bool:
    if before.endswith(("...", "…")):
        return after.startswith(("...", "…"))
    return after[0].islower() and not before.endswith(_SENTENCE_ENDS)
