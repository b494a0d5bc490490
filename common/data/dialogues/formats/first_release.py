"""How release 1.0 read a file, mistakes and all, so that the runs it began can resume.

Nothing here may change: a run is tied to the fingerprint of what it read.
"""

import itertools
import json
import re
from collections.abc import Iterable, Iterator

from common.data.dialogues.conversation import (
    Conversation,
    Exchange,
    Unrecognised,
    chained,
    from_turns,
)
from common.data.dialogues.formats import threads
from common.data.files import delimited, text
from common.data.files.archives import File

_PROMPT_NAMES = {"prompt", "question", "input", "context", "source", "query", "user", "message"}
_PROMPT_NAMES |= {"instruction", "human", "from", "q"}
_REPLY_NAMES = {"reply", "answer", "output", "response", "target", "completion", "assistant"}
_REPLY_NAMES |= {"bot", "to", "a"}
_UNSPOKEN = ("system", "developer", "tool")


def read(file: File) -> Iterable[Conversation]:
    first = text.first_line(file)
    if re.match(r'\{\s*"', first):
        try:
            return _json_lines(file)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise Unrecognised(file, "has changed since this run began") from None
    if first in ("", "[") or re.match(r'\[?\s*\{\s*("|$)', first):
        raise Unrecognised(file, "was not read when this run began")
    if "__eou__" in first:
        turns = (line.strip().removesuffix("__eou__").split("__eou__") for line in text.lines(file))
        return map(from_turns, turns)
    if any(line.strip() == "===" for line in text.lines(file)):
        stripped = filter(None, map(str.strip, text.lines(file)))
        groups = itertools.groupby(stripped, lambda line: line == "===")
        return [from_turns(list(turns)) for is_divider, turns in groups if not is_divider]
    return chained(_table(file))


def _named_columns(names: Iterable[str]) -> tuple[int, int] | None:
    words = [re.split(r"[\s_]", name.strip().lower().removesuffix("s")) for name in names]
    words = [[w[0].replace("replie", "reply")] if w[1:] in ([], ["text"]) else [] for w in words]
    prompts = [i for i, word in enumerate(words) if _PROMPT_NAMES.intersection(word)]
    replies = [i for i, word in enumerate(words) if _REPLY_NAMES.intersection(word)]
    return (prompts[0], replies[0]) if prompts and replies else None


def _table(file: File) -> Iterator[Exchange]:
    rows = [cells for _, cells in delimited.rows(file, delimited.find_layout(file))]
    headers = enumerate(map(_named_columns, rows[:10]))
    header, columns = next(((i, found) for i, found in headers if found), (-1, None))
    too_few = sum(len(cells) > 1 for cells in rows) <= len(rows) / 2
    too_many = sum(any(cells[2:]) for cells in rows) > len(rows) / 2
    if not columns and (too_few or too_many):
        raise Unrecognised(file, "was not read when this run began")
    prompt, reply = columns or (0, 1)
    for cells in rows[header + 1 :]:
        cells += [""] * (max(prompt, reply) + 1 - len(cells))
        yield cells[prompt], cells[reply]


def _json_lines(file: File) -> list[Conversation]:
    conversations: list[Conversation] = []
    pairs: list[Exchange] = []
    posts = {}
    for line in filter(str.strip, text.lines(file)):
        record = {key.lower(): value for key, value in json.loads(line).items()}
        if "messages" in record:
            spoken = [m for m in record["messages"] if m.get("role") not in _UNSPOKEN]
            conversations.append(from_turns([_content(m.get("content")) for m in spoken]))
        elif "reply-to" in record or "reply_to" in record:
            parent = record.get("reply-to", record.get("reply_to"))
            thread = record.get("conversation_id", record.get("root"))
            posts[record["id"]] = threads.Post(_content(record["text"]), parent, thread)
        else:
            prompt, reply = (_content([*record.values()][i]) for i in _named_columns(record) or ())
            pairs.append((prompt, reply))
    return conversations + chained(pairs) + threads.of(posts)


def _content(content: object) -> str:
    if isinstance(content, list):
        content = " ".join(part.get("text", "") for part in content)
    return ("" if content is None else str(content)).encode(errors="replace").decode()
