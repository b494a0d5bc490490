"""JSON, JSON Lines, YAML and Parquet. Each can hold the same kinds of records, at any depth."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeAlias

from common.base.errors import UserError
from common.data.dialogues.conversation import (
    Conversation,
    Turn,
    Unrecognised,
    continues,
    from_roles,
    from_speakers,
    from_turns,
)
from common.data.dialogues.formats import fields, threads
from common.data.dialogues.formats.fields import PairFields, ScriptFields
from common.data.files import text
from common.data.files.archives import File

Json: TypeAlias = "dict[str, Json] | list[Json] | str | float | None"
Record: TypeAlias = "dict[str, Json]"

_TURN_LISTS = ("messages", "conversations", "conversation", "dialog", "dialogue", "turns", "chat")
_TURN_LISTS_OR_TEXT = (*_TURN_LISTS, "utterances", "chosen", "text")
_MARKER = re.compile(
    r"(?:###\s*|^[ \t]*)(system|human|user|assistant|bot|instruction|input|response)\s*:",
    re.IGNORECASE | re.MULTILINE,
)
_BETWEEN = re.compile(r"(?:[\s,\x1a]|```\w*|(?://|#).*)*")  # Comments, and Markdown's fences.


def is_json(first_line: str) -> bool:
    return bool(
        re.match(r'[\[\s]*\{\s*("|\}\W*$|$)|[\[\s]*\[\s*($|\]$|"[^\t]*"\s*[,\]])', first_line)
    )


def read_json(file: File) -> tuple[str, list[Conversation]]:
    """Reads any number of consecutive JSON values, however they are divided into lines."""
    content = "".join(text.pieces(file))
    decoder, reader = json.JSONDecoder(strict=False), _Reader()
    unknown = []  # The offsets of the values that were not recognised.
    start = _after_space(content, 0)
    while start < len(content):
        try:
            value, end = decoder.raw_decode(content, start)
            if not reader.add(value):
                unknown.append(start)
        except (ValueError, RecursionError) as error:
            is_line = start > 0 and content[start - 1] == "\n"
            raise _bad_line(file, content, start if is_line else getattr(error, "pos", 0)) from None
        start = _after_space(content, end)
    if unknown and reader.kinds:
        raise _bad_line(file, content, unknown[0])
    return reader.result(file, "JSON")


def read_yaml(file: File) -> tuple[str, list[Conversation]]:
    import yaml

    try:  # The base loader reads every value as text, even `yes` and `no`.
        value = yaml.load("".join(text.pieces(file)), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    except yaml.YAMLError as error:
        raise Unrecognised(file, f"is not YAML ({' '.join(str(error).split())})") from None
    reader = _Reader()
    reader.add(value.get("conversations", value) if isinstance(value, dict) else value)
    return reader.result(file, "YAML")


def read_parquet(file: File) -> tuple[str, list[Conversation]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    reader = _Reader()
    with file.open() as stream:
        try:
            for batch in pq.ParquetFile(stream).iter_batches():
                reader.unrecognised += sum(not reader.add(row) for row in batch.to_pylist())
        except pa.ArrowException as error:
            raise UserError(f"{file.path} is damaged ({error}). Get another copy.") from None
    return reader.result(file, "Parquet")


def _after_space(content: str, start: int) -> int:
    match = _BETWEEN.match(content, start)
    return match.end() if match else start


def _bad_line(file: File, content: str, place: int) -> UserError:
    number = content.count("\n", 0, place) + 1
    return UserError(
        f'{file.path}, line {number}: not a JSON object with "messages", with "prompt" and '
        '"reply", or of another kind in docs/dialogues.md. Fix or remove that line.'
    )


class _Reader:
    """Gathers the conversations from records of any known kind."""

    def __init__(self) -> None:
        self.kinds: dict[str, None] = {}  # Descriptions, in the order they were found.
        self._whole: list[Conversation] = []
        self._pairs: list[Conversation] = []
        self._lines: list[tuple[str, str, str]] = []  # A speaker, a line and its scene.
        self._posts: dict[str, threads.Post] = {}
        self.unrecognised = 0  # The number of records that were not recognised.

    def result(self, file: File, container: str) -> tuple[str, list[Conversation]]:
        if not self.kinds:
            raise Unrecognised(file, f"is {container}, but with no keys for a prompt and a reply")
        script = fields.scenes(self._lines, ScriptFields(0, 1, (2,)))
        unread = [Conversation([("", "")])] * self.unrecognised  # Reported as dropped.
        found = [*self._whole, *self._pairs, *threads.of(self._posts), *script, *unread]
        return f"{container}, {' and '.join(list(self.kinds)[:3])}", found

    def add(self, value: Json) -> bool:
        """Adds the dialogues in a value. Returns whether it held any known kind of record."""
        if isinstance(value, list):
            return self._add_list(value)
        if not isinstance(value, dict):
            return False
        record = {fields.snake_case(key): item for key, item in value.items()}
        if kind := self._add_record(record):
            self.kinds[kind] = None
            return True
        # A wrapper, such as {"data": [...]}. A bare list of words in one is metadata.
        inside = [item for item in value.values() if _is_nested(item)]
        if any([self.add(item) for item in inside]):  # noqa: C419 (All must be added.)
            return True
        if sum(" " in key for key in value) > len(value) / 3 and not inside:
            return self.add([{"prompt": key, "reply": item} for key, item in value.items()])
        return False

    def _add_list(self, items: list[Json]) -> bool:
        if items and all(isinstance(item, str) for item in items):
            self._whole.append(from_turns([_text(item) for item in items]))
            self.kinds["lists of turns"] = None
            return True
        if _are_messages(items) and not _has_scenes(items[0]):
            self.kinds[self._add_turns(items, "")] = None
            return True
        known = sum(map(self.add, items))
        self.unrecognised += len(items) - known if known else 0
        return known > 0

    def _add_record(self, record: Record) -> str:
        """Adds a record. Returns its kind, or "" if it is not recognised."""
        named = fields.named(tuple(record))
        system = _text(record.get("system") or record.get("system_prompt"))
        if "messages" in record and _are_messages(messages := record["messages"]):
            return self._add_turns(messages, system)
        if ("reply_to" in record or "reply-to" in record) and {"id", "text"} <= record.keys():
            parent = record.get("reply-to", record.get("reply_to"))
            thread = record.get("conversation_id", record.get("root"))
            parent, thread = (None if id_ is None else str(id_) for id_ in (parent, thread))
            self._posts[str(record["id"])] = threads.Post(_text(record["text"]), parent, thread)
            return "ConvoKit's utterances"
        if isinstance(named, PairFields):
            return self._add_pair(record, named, system)
        if "instruction" in record and isinstance(cases := record.get("instances"), list):
            task = {"instruction": record["instruction"]}
            self.add([task | case for case in cases if isinstance(case, dict)])
            return "instructions"
        for key in _TURN_LISTS_OR_TEXT:
            turns = record.get(key)
            if isinstance(turns, list) and (not turns or _are_turns(turns, key)):
                return self._add_turns(turns, system)
            if isinstance(turns, str) and not named and len(marked := _marked(turns)) > 1:
                self._whole.append(from_roles(marked, system))
                return "text with roles marked in it"
        values = list(record.values())
        if named and named.speaker is not None and not any(map(_are_messages, values)):
            scene = " ".join(str(values[i]) for i in named.scene)
            self._lines.append((_speaker(values, named), _text(values[named.line]), scene))
            return "a script"
        return ""

    def _add_pair(self, record: Record, named: PairFields, system: str) -> str:
        names, values = list(record), list(record.values())
        prompt, reply = values[named.prompt[0]], values[named.reply]
        if isinstance(prompt, list | dict) and (kind := self._add_many(record, prompt, reply)):
            return kind
        asked = "\n".join(filter(None, (_text(values[i]) for i in named.prompt)))
        exchange = asked, _answer(reply)
        if isinstance(history := record.get("history"), list) and history:
            turns = [*_turns(history), ("user", asked), ("assistant", exchange[1])]
            self._whole.append(from_roles(turns, system))
        elif self._pairs and continues(self._pairs[-1].exchanges[-1][1], asked):
            self._pairs[-1].exchanges.append(exchange)
        else:
            self._pairs.append(Conversation([exchange], "", system))
        return f"pairs ({' + '.join(names[i] for i in named.prompt)}, then {names[named.reply]})"

    def _add_many(self, record: Record, prompt: Json, reply: Json) -> str:
        """Adds a record whose prompt is a list or a dict. Returns its kind."""
        if isinstance(prompt, list) and prompt and _are_messages(prompt):
            answer: Json = {"role": "assistant", "content": reply}
            last = _as_list(reply) if _are_messages(reply) else [answer]
            return self._add_turns([*prompt, *last], "")
        prompts, replies = _as_list(prompt), _as_list(reply)
        if not prompts or not all(isinstance(item, str | None) for item in prompts):
            return ""
        if "patterns" in record:
            pairs = itertools.product(prompts, replies)
            self._pairs += [from_turns([_text(asked), _text(said)]) for asked, said in pairs]
            return "intents"
        if isinstance(reply, list | dict) and len(prompts) == len(replies):  # Whole columns.
            columns = {key: _as_list(item) for key, item in record.items()}
            columns = {key: cells for key, cells in columns.items() if len(cells) == len(prompts)}
            for row in zip(*columns.values(), strict=True):
                self.add(dict(zip(columns, row, strict=True)))
            return "by columns"
        return self._add_turns([*prompts, _text(reply)], "")

    def _add_turns(self, items: Json, system: str) -> str:
        messages = _as_list(items)
        keys = {key for item in messages[:20] if isinstance(item, dict) for key in item}
        if {"date", "type", "text"} <= keys and keys & {"from", "actor", "from_id"}:
            self._whole.append(from_speakers(list(_telegram(messages))))
            return "a Telegram export"
        if {"sender_name", "timestamp_ms"} <= keys:  # Newest first, and UTF-8 read as Latin-1.
            turns = [(speaker, _unmangled(said)) for speaker, said in _turns(messages[::-1])]
            self._whole.append(from_speakers(turns))
            return "a Messenger export"
        turns = list(_turns(messages))
        if keys & {"speaker", "author", "sender", "character"} and "role" not in keys:
            self._whole += [
                replace(c, system=c.system or system) for c in fields.by_speakers(turns)
            ]
        else:
            self._whole.append(from_roles(turns, system))
        return "ShareGPT conversations" if {"from", "value"} <= keys else "lists of messages"


def _as_list(value: Json) -> list[Json]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else [value]


def _is_nested(value: Json) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, list | dict) for item in value)
    return isinstance(value, dict)


def _fields(item: Json) -> PairFields | ScriptFields | None:
    return fields.named(tuple(item)) if isinstance(item, dict) else None


def _has_scenes(item: Json) -> bool:
    return isinstance(named := _fields(item), ScriptFields) and bool(named.scene)


def _are_messages(items: Json) -> bool:
    """Whether the items are messages with a speaker. Some, such as photos, may have no text."""
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return False
    lines = [
        _as_list(item)[named.line]
        for item in items[:50]
        if isinstance(named := _fields(item), ScriptFields) and named.speaker is not None
    ]
    return bool(lines) and not any(map(_are_messages, lines))  # Or each is a chat, with a name.


def _are_turns(items: list[Json], key: str) -> bool:
    """Tells a list of turns from a list of whole conversations, which may have the same key."""
    if all(isinstance(item, dict) for item in items):
        first = items[0]
        is_exchange = isinstance(_fields(first), PairFields) and key != "conversations"
        has_text = isinstance(first, dict) and isinstance(
            first.get("text", first.get("content")), str
        )
        return _are_messages(items) or is_exchange or has_text
    return key != "text" and all(isinstance(item, str) for item in items)


def _turns(items: Iterable[Json]) -> Iterator[Turn]:
    for item in items:
        if not isinstance(item, dict):
            yield from (("", _text(said)) for said in _as_list(item))
            continue
        named, values = _fields(item), list(item.values())
        if isinstance(named, PairFields):
            if named.system is not None:
                yield "system", _text(values[named.system])
            yield "user", "\n".join(filter(None, (_text(values[i]) for i in named.prompt)))
            yield "assistant", _text(values[named.reply])
        elif not (item.get("tool_calls") or item.get("function_call")) or _text(item):
            said = _text(values[named.line] if named else item)
            yield _speaker(values, named) if named else str(item.get("role", "")), said


def _speaker(values: list[Json], named: ScriptFields) -> str:
    speaker = "" if named.speaker is None else values[named.speaker]
    if isinstance(speaker, dict):
        speaker = speaker.get("role") or speaker.get("name") or speaker.get("id")
    return "" if speaker is None else str(speaker)


def _telegram(messages: Iterable[Json]) -> Iterator[Turn]:
    for message in messages:
        if isinstance(message, dict) and message.get("type") == "message":
            pieces = _as_list(message.get("text"))  # Plain, or with a style or a link.
            yield str(message.get("from") or message.get("from_id")), "".join(map(_text, pieces))


def _unmangled(said: str) -> str:
    try:
        return said.encode("latin-1").decode()
    except UnicodeError:
        return said


def _marked(content: str) -> list[Turn]:
    """Splits the turns of `### Human: ... ### Assistant: ...`, and of Alpaca's template."""
    _, *parts = _MARKER.split(content)
    turns: list[Turn] = []
    for role, said in zip(parts[::2], parts[1::2], strict=True):
        if role.lower() == "input" and turns:
            turns[-1] = turns[-1][0], f"{turns[-1][1]}\n{said.strip()}"
        else:
            turns.append((role, said.strip()))
    return turns


def _text(value: Json) -> str:
    if isinstance(value, str):
        # JSON can spell half of a surrogate pair, which no encoding can hold.
        return value if value.isascii() else value.encode(errors="replace").decode()
    if isinstance(value, dict):
        keys = ("text", "value", "content", "parts")
        is_speech = value.get("type") not in ("tool_result", "thinking", "image", "image_url")
        return next((_text(value[key]) for key in keys if key in value and is_speech), "")
    if isinstance(value, list):
        return " ".join(filter(None, map(_text, value)))
    return "" if value is None else str(value)


def _answer(value: Json) -> str:
    """Returns the answer, or the first one if a record offers several."""
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        value = value["text"]
    if isinstance(value, list) and value:
        are_parts = isinstance(value[0], dict) and "answer_start" not in value[0]
        return _text(value if are_parts else value[0])
    return _text(value)
