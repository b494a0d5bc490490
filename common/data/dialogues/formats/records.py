"""Recognises the records of JSON, YAML and Parquet by their keys, and refuses all others."""

import itertools
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple, cast

from common.data.dialogues.conversation import (
    BOT_ROLES,
    SYSTEM_ROLES,
    USER_ROLES,
    ContextOnly,
    Conversation,
    Reading,
    Turn,
    Unrecognised,
    continues,
    from_roles,
    from_turns,
)
from common.data.dialogues.formats import apps, fields
from common.data.dialogues.formats.fields import PairFields, ScriptFields
from common.data.dialogues.formats.messages import (
    Json,
    Messages,
    Record,
    Unknown,
    are_messages,
    are_newest_first,
    marked,
    time_of,
)
from common.data.files.archives import File

_PAIR_BYTES = 400  # The memory that a pair takes in Python, besides its text.
_BRANCHES = "the earlier turns, where messages branch or are out of order"
_TURN_LISTS = (
    *("messages", "conversations", "conversation", "dialog", "dialogue", "turns", "chat"),
    *("utterances", "chat_messages", "contents", "content", "chosen", "text"),
)
_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction")
_LAST_REPLIES = ("chosen", "response", "completion", "output", "reply", "answer")
_PARENTS = ("reply_to", "reply-to", "parent_id", "parent")
# The keys under which a file may list its records. The last word counts, as in `faq_items`.
_CONTAINERS = {
    *("data", "dataset", "row", "record", "item", "entry", "example", "sample", "list", "pair"),
    *("conversation", "dialogue", "dialog", "chat", "intent", "faq", "qa", "qna", "question"),
    *("category", "section", "topic", "train", "validation", "test"),
}


class _Post(NamedTuple):
    """A message that names the one that it answers."""

    turn: Turn
    parent: str | None
    thread: str | None


class Records:
    """Gathers the conversations of one file. Whatever is not recognised raises `Unknown`."""

    def __init__(self, file: File):
        self.kinds: dict[str, None] = {}  # Descriptions, in the order they were found.
        self._file, self._expansion, self._messages = file, file.expansion(), Messages()
        self._whole: list[Conversation] = []  # From records that hold a whole conversation.
        self._pairs: list[Conversation] = []  # From pairs. A later pair may continue the last one.
        self._lines: list[tuple[str, str, str]] = []  # A speaker, a line and its scene.
        self._times: list[float] = []  # When the first 1,000 lines were sent.
        self._posts: dict[str, _Post] = {}

    def result(self, container: str) -> Reading:
        if not self.kinds:
            raise Unrecognised(self._file, f"is {container}, but holds no records")
        speakers = {(speaker, scene) for speaker, _, scene in self._lines}
        if len(speakers) > max(0.75 * len(self._lines), 2) and len({s for _, s in speakers}) == 1:
            why = "has names with texts, but the names hardly repeat, so it is not a conversation"
            raise Unrecognised(self._file, why)
        if are_newest_first(self._times):
            self._lines.reverse()
        script = fields.scenes(self._lines, ScriptFields(0, 1, (2,)))
        found = [*self._whole, *self._pairs, *self._threads(), *script]
        format = f"{container}, {' and '.join(list(self.kinds)[:3])}"
        found = [replace(each, has_null=True) for each in found]
        return Reading(format, found, list(self._messages.ignored))

    def add(self, value: Json) -> None:
        if isinstance(value, list):
            self.add_list(value)
        elif not isinstance(value, dict):
            raise Unknown.of(value)
        elif kind := self._add_record(_in_snake_case(value)):
            self.kinds[kind] = None
        else:
            self._add_container(value)

    def add_list(self, items: Iterable[Json]) -> None:
        """Adds the turns of one conversation, or else a list of records."""
        items = iter(items)
        start = list(itertools.islice(items, 1))
        first, items = start[0] if start else None, itertools.chain(start, items)
        if isinstance(first, str):
            self._add_texts(list(items))
        elif isinstance(first, dict) and (apps.name_of([first]) or self._is_chat_message(first)):
            self.kinds[self._add_turns(list(items), "")] = None
        else:
            for item in items:
                self.add(item)

    def _is_chat_message(self, first: Record) -> bool:
        """Whether a message has a role, such as `user`, and no key for its conversation."""
        named = fields.named(tuple(first))
        if (isinstance(named, ScriptFields) and named.scene) or not are_messages([first]):
            return False
        return Messages().turn(first)[0].lower() in USER_ROLES | BOT_ROLES | SYSTEM_ROLES

    def _add_texts(self, items: list[Json]) -> None:
        if others := [item for item in items if isinstance(item, dict | list)]:
            raise Unknown(f"a list of turns holds {str(others[0])[:60]}, which is not text")
        self._whole.append(from_turns(list(map(self._messages.text, items))))
        self.kinds["lists of turns"] = None

    def _add_container(self, value: Record) -> None:
        """Adds records that are listed under a key such as `data`, or grouped by topic or ID."""
        nested = [key for key, item in value.items() if _holds_records(item)]
        named = [key for key in nested if fields.words(key)[-1] in _CONTAINERS]
        are_questions = sum(" " in key or key.endswith("?") for key in value) > len(value) / 3
        if len(nested) == len(value) > 0 and not any(map(are_messages, value.values())):
            named = named or nested
        if named:
            self._messages.note_unused(value, named)
            for key in named:
                self.add(value[key])
        elif are_questions and not nested:
            self.add_list({"prompt": key, "reply": item} for key, item in value.items())
        else:
            raise Unknown.of(value)

    def _add_record(self, record: Record) -> str:
        """Adds a record. Returns its kind, or "" if it is not recognised."""
        messages, named = self._messages, fields.named(tuple(record))
        if are_messages(record.get("messages")):
            return self._add_conversation(record, "messages")
        if "current_node" in record and isinstance(nodes := record.get("mapping"), dict):
            self._whole.append(apps.chatgpt(nodes, record["current_node"], messages))
            return "a ChatGPT export"
        if self._add_post(record):
            return "messages that name their parents"
        if isinstance(named, PairFields):
            return self._add_pair(record, named)
        if "instruction" in record and isinstance(cases := record.get("instances"), list):
            task = {key: item for key, item in record.items() if key != "instances"}
            self._expansion.add(len(cases) * len(str(task)), "when each instance gets its task")
            self.add_list(task | case if isinstance(case, dict) else None for case in cases)
            return "instructions"
        for key in _TURN_LISTS:
            value = record.get(key)
            if _are_turns(value, key) or (isinstance(value, str) and not named and marked(value)):
                return self._add_conversation(record, key)
        if are_messages([record]) and isinstance(named, ScriptFields):
            keys = list(record)
            if len(self._times) < 1000:
                self._times.append(time_of(record))
            scene = [record.pop(keys[i]) for i in named.scene]
            self._lines.append((*messages.turn(record), str(scene)))
            return "a script"
        return ""

    def _add_conversation(self, record: Record, key: str) -> str:
        """Adds the turns under `key`. The last reply may have its own key, such as `chosen`."""
        messages, items = self._messages, record[key]
        system = next((name for name in _SYSTEMS if record.get(name)), "")
        instructions = messages.text(record.get(system))
        if isinstance(items, str):
            whole = from_roles(marked(items), instructions)
            self._whole += self._weighted([whole], record, (key, system))
            return "text with roles marked in it"
        items = cast(list[Json], items)
        last = next((name for name in _LAST_REPLIES if record.get(name) and name != key), "")
        if last and items and (role := messages.turns(items[-1:])) and _is_user(role[-1]):
            items = _continued(items, record[last])
        else:
            last = ""
        start, kind = len(self._whole), self._add_turns(items, instructions)
        self._whole[start:] = self._weighted(self._whole[start:], record, (key, system, last))
        return kind

    def _weighted(
        self, conversations: Iterable[Conversation], record: Record, used: Collection[str]
    ) -> Iterable[Conversation]:
        """A record with a weight of 0 has no reply to learn."""
        is_off = isinstance(self._messages.weighted("", record, used), ContextOnly)
        return map(_unlearned, conversations) if is_off else conversations

    def _add_turns(self, items: list[Json], system: str) -> str:
        """Adds the turns of one conversation, and returns their kind."""
        records = [item for item in items if isinstance(item, dict)]
        keys = {key for item in records[:20] for key in item}
        if len(keys) > 2 and len(records) == len(items) and are_newest_first(map(time_of, records)):
            items, records = items[::-1], records[::-1]
        if app := apps.name_of(records):
            self._whole += apps.read(app, records, self._messages)
            return f"a {app} export"
        if keys & {"parent_id", "parentId", "parent"}:
            posts = map(_in_snake_case, records)
            if all(self._add_post({"parent": None} | post) for post in posts):
                self._whole += _with_system(self._threads(), system)
                self._posts = {}  # Each chat may number its messages from the start.
                return "messages that name their parents"
            raise Unknown("messages name their parents, but some have no id or no text")
        turns = self._messages.turns(items)
        if keys & {"speaker", "author", "sender", "character"} and "role" not in keys:
            self._whole += _with_system(fields.by_speakers(turns), system)
        else:
            self._whole.append(from_roles(turns, system))
        return "ShareGPT conversations" if {"from", "value"} <= keys else "lists of messages"

    def _add_pair(self, record: Record, named: PairFields) -> str:
        keys = list(record)
        asks, answers = keys[named.prompt[0]], keys[named.reply]
        prompt, reply, history = record[asks], record[answers], record.get("history")
        if isinstance(prompt, list | dict) and (kind := self._add_many(record, asks, answers)):
            return kind
        if are_messages(reply):  # As in preference data, where `chosen` is the whole conversation.
            items = _continued([{"role": "user", "content": prompt}], reply)
            rest = {key: item for key, item in record.items() if key not in (asks, answers)}
            return self._add_conversation(rest | {"messages": items}, "messages")
        if isinstance(prompt, int | float):
            raise Unknown(f"{asks} holds a number where text is expected")
        used = ["history"] if isinstance(history, list) else []
        *instructions, (_, asked), (_, said) = turns = self._messages.exchange(record, named, used)
        system = instructions[0][1] if instructions else ""
        if isinstance(history, list) and history:
            earlier = self._messages.turns(history)
            roles = itertools.cycle(("assistant", "user"))  # For bare texts, counted from the end.
            earlier = [(r or role, s) for (r, s), role in zip(earlier[::-1], roles, strict=False)]
            self._whole.append(from_roles([*earlier[::-1], *turns]))
        elif (
            self._pairs
            and self._pairs[-1].system == system
            and continues(self._pairs[-1].exchanges[-1][1], asked)
        ):
            self._pairs[-1].exchanges.append((asked, said))
        else:
            self._pairs.append(Conversation([(asked, said)], "", system))
        return f"pairs ({' + '.join(keys[i] for i in named.prompt)}, then {answers})"

    def _add_many(self, record: Record, asks: str, answers: str) -> str:
        """Adds a record whose prompt is a list or an object, unless that is only one text."""
        prompt, reply = record[asks], record[answers]
        rest = {key: item for key, item in record.items() if key not in (asks, answers)}
        if isinstance(prompt, dict) and are_messages(prompt.get("messages")):
            rest, prompt = rest | prompt, prompt["messages"]
        if isinstance(prompt, list) and are_messages(prompt):
            return self._add_conversation(
                rest | {"messages": _continued(prompt, reply)}, "messages"
            )
        prompts, replies = _as_list(prompt), _as_list(reply)
        is_text = isinstance(prompt, dict) and prompt.keys() & {"text", "value", "content"}
        if is_text or not all(isinstance(item, str | None) for item in prompts):
            return ""
        is_table = type(prompt) is type(reply) and len(prompts) == len(replies)
        if is_table and asks != "patterns" and "tag" not in record:
            columns = {key: _as_list(item) for key, item in record.items()}
            columns = {key: cells for key, cells in columns.items() if len(cells) == len(prompts)}
            self._messages.note_unused(record, columns)
            rows = zip(*columns.values(), strict=True)
            self.add_list(dict(zip(columns, row, strict=True)) for row in rows)
            return "by columns"
        if asks in ("context", "source", "src") and isinstance(reply, str):  # The earlier turns.
            return self._add_conversation(rest | {"turns": [*prompts, reply]}, "turns")
        if isinstance(prompt, dict) or asks not in ("patterns", "questions"):
            raise Unknown(f"{asks} holds several texts where one is expected")
        asked, said = (list(map(self._messages.text, side)) for side in (prompts, replies))
        size = len(said) * sum(map(len, asked)) + len(asked) * sum(map(len, said))
        size += len(asked) * len(said) * _PAIR_BYTES
        self._expansion.add(size, "when each pattern is paired with each response")
        pairs = map(from_turns, itertools.product(asked, said))
        self._pairs += self._weighted(pairs, rest, ["tag"])
        return "intents"

    def _add_post(self, record: Record) -> bool:
        """Adds a message that names its parent, as in ConvoKit. Returns whether it is one."""
        parents = [key for key in _PARENTS if key in record]
        id_ = record.get("id", record.get("message_id"))
        line = "text" if "text" in record else "content"
        if not parents or id_ is None or line not in record:
            return False
        parent = record[parents[0]]
        thread = record.get("conversation_id", record.get("root"))
        if str(id_) in self._posts:
            raise Unknown(f"two messages have the id {id_!r}")
        used = ("role", "speaker", "user", "root", line, *parents)
        said = self._messages.weighted(self._messages.text(record[line]), record, used)
        parent, thread = (None if name in (None, "") else str(name) for name in (parent, thread))
        self._posts[str(id_)] = _Post((str(record.get("role") or ""), said), parent, thread)
        return True

    def _threads(self) -> Iterable[Conversation]:
        """Pairs each post with its parent. Posts with the same first ancestor are one thread."""
        posts, roots = self._posts, dict[str, str]()
        threads: dict[str, list[tuple[str, str | None, str]]] = {}
        systems: dict[str, str] = {}
        for id_, ((role, said), parent, thread) in posts.items():
            if parent is None:
                continue
            path = set()
            while thread is None and id_ not in roots and id_ not in path:
                path.add(id_)
                id_ = (posts[id_].parent if id_ in posts else None) or id_
            roots.update(dict.fromkeys(path, roots.get(id_, id_)))
            asker, prompt = posts[parent].turn if parent in posts else ("", None)
            if asker.lower() in SYSTEM_ROLES:
                systems[thread or roots[id_]] = prompt or ""
            else:
                threads.setdefault(thread or roots[id_], []).append((role, prompt, said))
        for name, found in threads.items():
            roles, prompts, replies = zip(*found, strict=True)
            if prompts[1:] != replies[:-1] and BOT_ROLES.intersection(map(str.lower, roles)):
                self._messages.ignored[_BRANCHES] = None
            pairs = list(zip(prompts, replies, strict=True))
            yield Conversation(pairs, system=systems.get(name, ""), repliers=roles)


def _in_snake_case(record: Record) -> Record:
    return {fields.snake_case(key): value for key, value in record.items()}


def _with_system(conversations: Iterable[Conversation], system: str) -> list[Conversation]:
    return [replace(each, system=each.system or system) for each in conversations]


def _as_list(value: Json) -> list[Json]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else [value]


def _holds_records(value: Json) -> bool:
    """A bare list of words, such as ChatterBot's categories, is only metadata."""
    if isinstance(value, list):
        return not value or any(isinstance(item, list | dict) for item in value)
    return isinstance(value, dict)


def _are_turns(items: Json, key: str) -> bool:
    """Tells a list of turns from a list of whole conversations, which may have the same key."""
    if not isinstance(items, list) or key == "text":
        return are_messages(items)
    if items and isinstance(first := items[0], dict):
        is_exchange = isinstance(fields.named(tuple(first)), PairFields) and key != "conversations"
        has_text = isinstance(first.get("text", first.get("content")), str)
        return are_messages(items) or (not key.startswith("content") and (is_exchange or has_text))
    return not key.startswith("content") and all(isinstance(item, str) for item in items)


def _is_user(turn: Turn) -> bool:
    return turn[0].lower() in USER_ROLES or not turn[0]


def _continued(items: list[Json], reply: Json) -> list[Json]:
    """Appends a reply, which may be text, a message, or a list that repeats the prompt."""
    if isinstance(reply, dict) and are_messages([reply]):
        return [*items, reply]
    if isinstance(reply, list) and are_messages(reply):
        has_prompt = any(map(_is_user, Messages().turns(reply)))
        return reply if has_prompt and len(reply) > len(items) else [*items, *reply]
    return [*items, {"role": "assistant", "content": reply}]


def _unlearned(conversation: Conversation) -> Conversation:
    exchanges = conversation.exchanges
    return replace(conversation, exchanges=[(p, ContextOnly(r or "")) for p, r in exchanges])
