"""WhatsApp's "Export chat". Dates are in the phone's language, so they are matched but not parsed.

03/01/24, 09:00 - Ann: Hello          Android
[03.01.24, 9:00:05 AM] Ann: Hello     iPhone
"""

import re
from collections.abc import Iterable, Sequence

from common.data.dialogues.conversation import Conversation, from_speakers

_DAY = r"[^\W\d]{3,4}\.? \d\d?|\d\d? [^\W\d]{3,4}"  # Old phones leave out the current year.
_DATE = rf"(?:\d{{1,4}}[^\d:\t]{{1,14}}\d{{1,4}}(?:[^\d:\t]{{1,4}}\d{{1,4}})?|{_DAY})"
_TIME = r"\d{1,2}(?:[:.]|\s?h\s?)\d\d(?:[:.]\d\d)?"
_WORDS = r"(?:[^\W\d]{2,10}[.,]?\s){0,2}"  # A weekday or a month.
_STAMP = re.compile(
    rf"\s*\[?{_WORDS}(?:{_DATE}[^\d:\t]{{1,16}}{_TIME}|{_TIME}[^\d:\t]{{1,16}}{_DATE})"
    r"[^\d:,;|\t\]]{0,20}?(?:\]:?\s(?:-\s)?|\s[-\u2013\u2014]\s|:\s)"
)
# A notice has no sender, but may quote a colon: Ann changed the subject to "Trip: May".
_SENDER = re.compile(r'((?:[^\s:"\u201c\u201e\xab]+\s){0,6}[^\s:"\u201c\u201e\xab]+)\s?:(?:\s|$)')
_DIRECTION_MARKS = re.compile("[\u200e\u200f\u202a-\u202e\u2066-\u2069]")
_APP_SAYS = re.compile(r":\s\u200e")  # An iPhone puts this mark before text that the app wrote.
# <This message was edited>, in any language.
_EDITED = re.compile(r"\s<[^\W\d](?:[^<>\s]{0,20}\s){2,6}[^<>\s]{1,20}>$")
_ATTACHED = re.compile(r"^.*\.\w{3,4} • .*|\s(?:<\w+: \d{8}-[^<>]*>|(?:image|video|GIF) omitted)$")
_NOT_TYPED = re.compile(
    r"<[^\W\d][^<>]*>|null|POLL:"  # <Media omitted> and <attached: a.jpg>, in any language.
    r"|\S.*\.(?:jpe?g|png|webp|gif|mp[34]|opus|m4a|aac|pdf|vcf|docx?|xlsx?|zip) \([^()]*\)"
    r"|(?:image|video|audio|sticker|GIF|document|Contact card) omitted"
    r"|Missed (?:group )?(?:voice|video) call|(?:live )?location(?: shared|: https://\S+)"
    r"|Messages (?:and calls|to this \w+) are .*end-to-end encrypt.*|Waiting for this message.*"
    r"|(?:This message was deleted|You deleted this message"
    r"|Diese Nachricht wurde gelöscht|Du hast diese Nachricht gelöscht"
    r"|Se eliminó este mensaje|Eliminaste este mensaje|Este mensaje fue eliminado"
    r"|Ce message a été supprimé|Vous avez supprimé ce message"
    r"|Mensagem apagada|Es[st]a mensagem foi apagada|Você apagou es[st]a mensagem"
    r"|Questo messaggio è stato eliminato|Hai eliminato questo messaggio)\.?"
)


def matches(sample: Sequence[str]) -> bool:
    lines = [_DIRECTION_MARKS.sub("", line) for line in sample]
    stamps = [_STAMP.match(line) for line in lines]
    sent = sum(bool(stamp and _SENDER.match(stamp.string, stamp.end())) for stamp in stamps)
    return (any(stamps[:5]) and sent > 1) or sent > len(lines) / 3


def read(lines: Iterable[str]) -> list[Conversation]:
    messages: list[tuple[str, list[str]]] = []
    current: list[str] = []  # A line with no date continues the message above it.
    for marked in lines:
        line = _DIRECTION_MARKS.sub("", marked)
        if not (stamp := _STAMP.match(line)):
            current.append(line)
            continue
        current = []
        if sender := _SENDER.match(line, stamp.end()):
            said = line[sender.end() :].strip()
            is_typed = not (_APP_SAYS.search(marked) or _NOT_TYPED.fullmatch(said))
            if is_typed:
                current.append(_ATTACHED.sub("", said))
            if said != "POLL:":
                messages.append((sender[1], current))
    turns = [(name, _EDITED.sub("", "\n".join(said).strip())) for name, said in messages]
    return [from_speakers(turns)]
