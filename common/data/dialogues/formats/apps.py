"""The JSON exports of chat applications. Each is recognised by keys that the others lack."""

import html
import re
from collections.abc import Iterator

from common.data.dialogues.conversation import Conversation, Turn, from_roles, from_speakers
from common.data.dialogues.formats.messages import Json, Messages, Record, Unknown

_SLACK_LINK = re.compile(r"<(?:[^<>|]*\|)?!?([^<>|]*)>")  # <https://a.org|a label>, or <@U01>.
_SLACK_SPEECH = (None, "thread_broadcast", "file_share", "me_message", "bot_message")


def name_of(items: list[Record]) -> str:
    """Returns the application that wrote these messages, or ""."""
    keys = {key for item in items[:20] for key in item}
    if {"date", "type", "text"} <= keys and keys & {"from", "actor", "from_id"}:
        return "Telegram"
    if {"sender_name", "timestamp_ms"} <= keys:
        return "Messenger"
    if {"ts", "type", "text"} <= keys:
        return "Slack"
    return "Discord" if {"timestamp", "type", "author", "content"} <= keys else ""


def read(name: str, items: list[Record], messages: Messages) -> list[Conversation]:
    """Leaves out the application's own notices, such as that someone has joined."""
    if name == "Slack":
        return _slack(items)
    if name == "Telegram":
        return [from_speakers(list(_telegram(items, messages)))]
    if name == "Discord":
        typed = (item for item in items if item.get("type") in ("Default", "Reply", 0, 19))
        return [from_speakers(list(map(messages.turn, typed)))]
    turns = map(messages.turn, reversed(items))  # Messenger puts the newest first.
    return [from_speakers([(speaker, _unmangled(said)) for speaker, said in turns])]


def _telegram(items: list[Record], messages: Messages) -> Iterator[Turn]:
    for item in items:
        if item.get("type") == "message":
            parts = text if isinstance(text := item.get("text"), list) else [text]
            plain = (part.get("text") if isinstance(part, dict) else part for part in parts)
            yield str(item.get("from") or item.get("from_id")), "".join(map(messages.text, plain))


def _slack(items: list[Record]) -> list[Conversation]:
    """Each thread is a conversation, and so are the messages that are outside all threads."""
    threads: dict[str, list[Turn]] = {}
    for item in sorted(items, key=lambda item: str(item.get("ts")).partition(".")[0].zfill(12)):
        if item.get("subtype") in _SLACK_SPEECH:
            said = html.unescape(_SLACK_LINK.sub(r"\1", Messages().text(item.get("text"))))
            speaker = str(item.get("user") or item.get("bot_id"))
            threads.setdefault(str(item.get("thread_ts")), []).append((speaker, said))
    return list(map(from_speakers, threads.values()))


def _unmangled(said: str) -> str:
    """Messenger writes UTF-8 as if it were Latin-1."""
    try:
        return said.encode("latin-1").decode()
    except UnicodeError:
        return said


def chatgpt(nodes: Record, last: Json, messages: Messages) -> Conversation:
    """Follows `parent` back from the last message, which leaves out the replaced replies."""
    path: dict[str, Json] = {}
    while last is not None:
        if str(last) in path or not isinstance(node := nodes.get(str(last)), dict):
            raise Unknown(f"the parents of the message {last!r} do not lead to the chat's start")
        path[str(last)], last = node.get("message"), node.get("parent")
    if len(path) < len(nodes):
        messages.ignored["messages that were edited or regenerated"] = None
    shown: list[Json] = []
    for message in reversed(path.values()):
        if isinstance(message, dict) and isinstance(author := message.get("author"), dict):
            role = author.get("role") if message.get("recipient") in (None, "all") else "tool"
            if said := messages.text(message.get("content")):
                shown.append({"role": role, "content": said})
    return from_roles(messages.turns(shown))
