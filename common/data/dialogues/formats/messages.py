"""The turns in a list of messages: OpenAI's, ShareGPT's, Anthropic's, Gemini's and the like."""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from typing import TypeAlias

from common.data.dialogues.conversation import (
    BOT_ROLES,
    SYSTEM_ROLES,
    USER_ROLES,
    ContextOnly,
    Turn,
)
from common.data.dialogues.formats import fields
from common.data.dialogues.formats.fields import PairFields, ScriptFields

Json: TypeAlias = "dict[str, Json] | list[Json] | str | float | None"
Record: TypeAlias = "dict[str, Json]"

_TOOL_ROLES = {"tool", "function", "function_call", "function_response", "observation", "ipython"}
_ROLES = SYSTEM_ROLES | USER_ROLES | BOT_ROLES | _TOOL_ROLES
_TEXT_KEYS = ("text", "value", "content", "parts")
_TEXT_TYPES = (None, "text", "input_text", "output_text", "multimodal_text")
_TOOL_USE = "tool calls and their results"
_TIME = re.compile(r"^(?:ts|date|created_?at)$|time(?:stamp)?$", re.I)
_HEADING = re.compile(
    r"###[ \t]*(system|human|user|assistant|bot|instruction|input|response) ?:", re.I
)
_PREFIX = re.compile(r"^(system|human|user|assistant|bot) ?:", re.I | re.MULTILINE)


class Unknown(Exception):
    """A value is not a known kind of record. The message describes it."""

    @classmethod
    def of(cls, value: object) -> "Unknown":
        if isinstance(value, dict):
            keys = ", ".join(key[:40] for key in list(value)[:8])
            return cls(f"no keys for a prompt and a reply, or for messages, are among {{{keys}}}")
        return cls(f"{str(value)[:60]!r} is not a record")


def are_messages(items: Json) -> bool:
    """Whether the items are messages with a speaker. Some, such as photos, may have no text."""
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return False
    for item in items[:50]:
        if isinstance(item, dict) and (keys := _speaker_and_line(item)):
            return not are_messages(item[keys[1]])  # Otherwise each item is a chat, with a name.
    return False


def _speaker_and_line(message: Record) -> tuple[str, str] | None:
    keys = tuple(message)
    if "role" in message or str(message.get("type")) in _ROLES:
        line = next((key for key in ("content", "parts") if key in message), None)
        if line:
            return "role" if "role" in message else "type", line
    if isinstance(named := fields.named(keys), ScriptFields) and named.speaker is not None:
        return keys[named.speaker], keys[named.line]
    return None


def time_of(message: Record) -> float:
    """Returns when a message was sent, from a Unix time or an ISO date, or else NaN."""
    value = str(next((message[key] for key in message if _TIME.search(key)), ""))
    try:
        is_unix_time = re.fullmatch(r"\d{10,}(\.\d+)?", value)
        return float(value) if is_unix_time else datetime.fromisoformat(value).timestamp()
    except (ValueError, OverflowError):
        return math.nan


def are_newest_first(times: Iterable[float]) -> bool:
    """Whether the times never rise, and most of them fall."""
    falls = ties = 0
    for earlier, later in itertools.pairwise(times):
        if not later <= earlier:
            return False
        falls, ties = falls + (later < earlier), ties + (later == earlier)
    return falls > 3 * ties


def marked(content: str) -> list[Turn]:
    """Splits the turns of `### Human: ... ### Assistant: ...`, and of Alpaca's template."""
    _, *parts = (_HEADING if _HEADING.search(content) else _PREFIX).split(content)
    turns: list[Turn] = []
    for role, said in zip(parts[::2], parts[1::2], strict=True):
        said = re.sub(r"\A(?:\s*\n| +)", "", said).rstrip()
        if role.lower() == "input" and turns:
            turns[-1] = turns[-1][0], f"{turns[-1][1]}\n{said}"
        else:
            turns.append((role, said))
    return turns


class Messages:
    """Reads messages and their text, and keeps the names of whatever it leaves out."""

    def __init__(self) -> None:
        self.ignored: dict[str, None] = {}

    def note_unused(self, record: Mapping[str, Json], used: Collection[str]) -> None:
        for key, value in record.items():
            if key not in used and key not in self.ignored and fields.matters(key, value):
                self.ignored[key] = None

    def weighted(self, said: str, record: Record, used: Collection[str]) -> str:
        """Applies a weight of 0 to a reply, and notes the record's other fields as ignored."""
        values = {key: fields.switch(record[key]) for key in filter(fields.is_switch, record)}
        if "completion" in record and isinstance(label := record.get("label"), bool):
            values["label"] = label  # In KTO's data, it says whether the reply is wanted.
        self.note_unused(record, (*used, *(key for key in values if values[key] is not None)))
        return ContextOnly(said) if False in values.values() else said

    def text(self, value: Json) -> str:
        """Returns a text, or the parts of a message that are text."""
        if isinstance(value, str):
            # JSON can spell half of a surrogate pair, which no encoding can hold.
            return value if value.isascii() else value.encode(errors="replace").decode()
        if isinstance(value, list):
            return "\n".join(filter(None, map(self.text, value)))
        if not isinstance(value, dict):
            return "" if value is None else str(value)
        kind = "thought" if value.get("thought") else value.get("type", value.get("content_type"))
        key = next((key for key in _TEXT_KEYS if value.get(key) is not None), None)
        if key and kind in _TEXT_TYPES:
            return self.text(value[key])
        self.ignored[f"parts of type {kind or next(iter(value), 'empty')}"] = None
        return ""

    def turn(self, message: Record) -> Turn:
        if not (keys := _speaker_and_line(message)):  # It lacks a speaker, or text.
            keys = "role", next((key for key in _TEXT_KEYS if key in message), "")
        speaker = message.get(keys[0])
        if isinstance(speaker, dict):
            speaker = speaker.get("role") or speaker.get("name") or speaker.get("id")
        said = self.text(message.get(keys[1]))
        if len(message) > 2 or keys[1] not in message:
            said = self.weighted(said, message, keys)
        return "" if speaker is None else str(speaker), said

    def turns(self, items: Iterable[Json]) -> list[Turn]:
        """Takes messages, exchanges or bare texts, and leaves out the use of tools."""
        turns: list[Turn] = []
        uses_tool = False
        for item in items:
            if not isinstance(item, dict):
                turns += [("", self.text(s)) for s in (item if isinstance(item, list) else [item])]
            elif "role" not in item and isinstance(named := fields.named(tuple(item)), PairFields):
                turns += self.exchange(item, named)
            else:
                role, said = turn = self.turn(item)
                has_tool = _has_tool(item)
                if has_tool or role.lower() in _TOOL_ROLES:
                    self.ignored[_TOOL_USE] = None
                    if not said or role.lower() in _TOOL_ROLES:
                        uses_tool = True
                        continue
                if role.lower() in SYSTEM_ROLES and turns and turns[-1][0].lower() in BOT_ROLES:
                    self.ignored["the position of a later system message"] = None
                if uses_tool and turns and turns[-1][0] == role and role.lower() in BOT_ROLES:
                    self.ignored["what the bot says before it calls a tool"] = None
                    turns.pop()
                turns.append(turn)
                uses_tool = has_tool
        roles = {role.lower() for role, _ in turns}
        if roles & USER_ROLES and roles & BOT_ROLES and (others := roles - _ROLES):
            raise Unknown(f"the role {min(others)!r} is not system, user, assistant or tool")
        return turns

    def exchange(self, record: Record, named: PairFields, used: Collection[str] = ()) -> list[Turn]:
        """Returns the system prompt if there is one, the prompt and the reply."""
        keys = list(record)
        prompt, reply = [keys[i] for i in named.prompt], keys[named.reply]
        system = [] if named.system is None else [keys[named.system]]
        asked = "\n".join(filter(None, (self._side(record, key) for key in prompt)))
        said = self._side(record, reply)
        if len(record) > 2:
            said = self.weighted(said, record, (*prompt, reply, *system, *used))
        instructions = [("system", self.text(record[key])) for key in system]
        return [*instructions, ("user", asked), ("assistant", said)]

    def _side(self, record: Record, key: str) -> str:
        """Returns a prompt or a reply. If a record offers several answers, it is the first."""
        value = record[key]
        if isinstance(value, dict) and isinstance(value.get("text"), list):
            value = value["text"]
        if isinstance(value, list) and value:
            if isinstance(value[0], dict) and "type" in value[0]:
                return self.text(value)
            if len(value) > 1:
                self.ignored[f"all but the first of {key}"] = None
            value = value[0]
        if isinstance(value, dict):
            if not any(name in value for name in _TEXT_KEYS):
                raise Unknown(f"{key} holds an object where text is expected")
            self.note_unused(value, ("from", *_TEXT_KEYS))
        return self.text(value)


def _has_tool(message: Record) -> bool:
    parts = message.get("content", message.get("parts"))
    kinds = (
        str(part.get("type", next(iter(part), "")))
        for part in (parts if isinstance(parts, list) else ())
        if isinstance(part, dict)
    )
    return bool(message.get("tool_calls") or message.get("function_call")) or any(
        kind.startswith(("tool", "function")) for kind in (*kinds, str(message.get("type")))
    )
