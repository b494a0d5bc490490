"""Conversations, in any of the formats that chatbot data comes in, recognised by content."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from common.base import console
from common.base.errors import UserError
from common.data.dialogues import cornell
from common.data.files import delimited, text
from common.data.files.archives import File, files_in

Exchange = tuple[str | None, str | None]  # A prompt and its reply. None is a missing line.

_PARALLEL = {".enc": ".dec", ".from": ".to"}
_PROMPT_NAMES = {"prompt", "question", "input", "context", "source", "query", "user", "message"}
_PROMPT_NAMES |= {"instruction", "human", "from", "q"}
_REPLY_NAMES = {"reply", "answer", "output", "response", "target", "completion", "assistant"}
_REPLY_NAMES |= {"bot", "to", "a"}


@dataclass(frozen=True)
class Conversation:
    exchanges: list[Exchange]
    split: str = ""  # If the corpus itself decides.


def from_turns(turns: Sequence[str | None], split: str = "") -> Conversation:
    return Conversation(list(itertools.pairwise(turns)), split)


def read_conversations(source: str | Path) -> list[Conversation]:
    files = files_in(source)
    if pair := cornell.find(files):
        return [from_turns(t, cornell.split_of(film)) for film, t in cornell.conversations(*pair)]
    if Path(source).is_file() and len(files) == 1 and (partner := _partner_on_disk(Path(source))):
        files += files_in(partner)
    # ConvoKit's other files are metadata, and so are a corpus's README and licence.
    files = [file for file in files if file.name == "utterances.jsonl"] or files
    if len(files) > 1:
        files = [file for file in files if not file.name.startswith(("readme", "licen"))]
    found: list[Conversation] = []
    for file in files:
        try:
            found += _read(file, files)
        except _Unrecognised as error:
            if len(files) == 1:
                raise
            console.warn(f"skipping {str(error).splitlines()[0]}")
    if not any(conversation.exchanges for conversation in found):
        raise UserError(f"{source} holds no prompt with a reply. docs/data.md shows the formats.")
    return found


class _Unrecognised(UserError):
    def __init__(self, file: File, why: str = "is in no dialogue format that is known here"):
        super().__init__(
            f"{file.path} {why}.\nThe simplest format is a prompt, a tab and a reply on each "
            "line. docs/data.md shows the others."
        )


def _read(file: File, files: list[File]) -> Iterable[Conversation]:
    suffix = PurePosixPath(file.name).suffix
    if suffix in (*_PARALLEL, *_PARALLEL.values()):
        return _parallel(file, files)
    if not (first := text.first_line(file)):
        raise _Unrecognised(file, "is empty, or is not text")
    if re.match(r'\{\s*"', first):
        return _json_lines(file)
    if first == "[" or re.match(r'\[?\s*\{\s*("|$)', first):
        raise _Unrecognised(file, "is JSON, but not JSON Lines, with one object on each line")
    if "__eou__" in first:
        turns = (line.strip().removesuffix("__eou__").split("__eou__") for line in text.lines(file))
        return map(from_turns, turns)
    if any(line.strip() == "===" for line in text.lines(file)):
        stripped = filter(None, map(str.strip, text.lines(file)))
        groups = itertools.groupby(stripped, lambda line: line == "===")
        return [from_turns(list(turns)) for is_divider, turns in groups if not is_divider]
    return _chained(_table(file))


def _chained(exchanges: Iterable[Exchange]) -> list[Conversation]:
    """Files of pairs do not mark conversations, but there a reply is often the next prompt."""
    found: list[Conversation] = []
    for prompt, reply in exchanges:
        previous = found[-1].exchanges[-1][1] if found else None
        if not (prompt and previous and prompt.split() == previous.split()):
            found.append(Conversation([]))
        found[-1].exchanges.append((prompt, reply))
    return found


def _partner(path: str) -> str | None:
    """`train.dec` for `train.enc`, and the reverse."""
    swaps = _PARALLEL | {reply: prompt for prompt, reply in _PARALLEL.items()}
    pure = PurePosixPath(path.lower().removesuffix(".gz"))
    return str(pure.with_suffix(swaps[pure.suffix])) if pure.suffix in swaps else None


def _partner_on_disk(path: Path) -> Path | None:
    name = _partner(path.name)
    beside = path.parent.iterdir() if name else ()
    return next((p for p in beside if p.name.lower().removesuffix(".gz") == name), None)


def _parallel(file: File, files: list[File]) -> list[Conversation]:
    wanted = _partner(file.path)
    other = next((f for f in files if f.path.lower().removesuffix(".gz") == wanted), None)
    if other is None:
        name = _partner(file.name)
        raise UserError(f"{file.path} is one of two parallel files. Put {name} beside it.")
    if PurePosixPath(file.name).suffix not in _PARALLEL:
        return []  # Read along with its prompts.
    prompts, replies = list(text.lines(file)), list(text.lines(other))
    common = min(len(prompts), len(replies))
    if any(line.strip() for line in prompts[common:] + replies[common:]):
        raise UserError(
            f"{file.path} has {len(prompts):,} lines and {other.path} has {len(replies):,}, so "
            f"line {common + 1:,} has no partner.\nAny pair may be out of step: make them match."
        )
    return _chained(zip(prompts, replies, strict=False))


def _named_columns(names: Iterable[str]) -> tuple[int, int] | None:
    words = [re.split(r"[\s_]", name.strip().lower().removesuffix("s")) for name in names]
    words = [[w[0].replace("replie", "reply")] if w[1:] in ([], ["text"]) else [] for w in words]
    prompts = [i for i, word in enumerate(words) if _PROMPT_NAMES.intersection(word)]
    replies = [i for i, word in enumerate(words) if _REPLY_NAMES.intersection(word)]
    return (prompts[0], replies[0]) if prompts and replies else None


def _table(file: File) -> Iterator[Exchange]:
    layout = delimited.find_layout(file)
    rows = list(delimited.rows(file, layout))
    headers = ((i, _named_columns(cells)) for i, (_, cells) in enumerate(rows[:10]))
    header, columns = next(((i, found) for i, found in headers if found), (-1, None))
    width = len(rows[header][1]) if columns else 2
    if not columns:
        if sum(len(cells) > 1 for _, cells in rows) <= len(rows) / 2:
            raise _Unrecognised(file)
        if sum(any(cells[2:]) for _, cells in rows) > len(rows) / 2:
            raise _Unrecognised(file, "has over two columns, and none headed prompt and reply")
    prompt, reply = columns or (0, 1)
    for number, cells in rows[header + 1 :]:
        if any(cells[width:]):
            raise UserError(
                f"{file.path}, line {number}: {len(cells)} cells where {width} are expected.\n"
                f"Put quotes around any cell that contains {layout.delimiter!r}."
            )
        cells += [""] * (width - len(cells))
        yield cells[prompt], cells[reply]


def _json_lines(file: File) -> list[Conversation]:
    conversations: list[Conversation] = []
    pairs: list[Exchange] = []
    utterances: dict[Any, tuple[str, Any, Any]] = {}  # ConvoKit: text, parent, conversation.
    for number, line in enumerate(text.lines(file), 1):
        if not line.strip():
            continue
        try:
            record = {key.lower(): value for key, value in json.loads(line).items()}
            if "messages" in record:
                spoken = [m for m in record["messages"] if m.get("role") not in _UNSPOKEN]
                conversations.append(from_turns([_content(m.get("content")) for m in spoken]))
            elif "reply-to" in record or "reply_to" in record:
                parent = record.get("reply-to", record.get("reply_to"))
                thread = record.get("conversation_id", record.get("root"))
                utterances[record["id"]] = (_content(record["text"]), parent, thread)
            else:
                columns = _named_columns(record) or ()
                prompt, reply = (_content([*record.values()][i]) for i in columns)
                pairs.append((prompt, reply))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise UserError(
                f'{file.path}, line {number}: not a JSON object with "messages", with "prompt" '
                'and "reply", or with "id", "text" and "reply_to". Mend or remove that line.'
            ) from None
    return conversations + _chained(pairs) + _threads(utterances)


_UNSPOKEN = ("system", "developer", "tool")


def _content(content: Any) -> str:
    if isinstance(content, list):  # Parts, of which some are text.
        content = " ".join(part.get("text", "") for part in content)
    # JSON can spell half of a surrogate pair, which no encoding can hold.
    return ("" if content is None else str(content)).encode(errors="replace").decode()


def _threads(utterances: dict[Any, tuple[str, Any, Any]]) -> list[Conversation]:
    threads: dict[Any, Conversation] = {}
    for id_, (said, parent, thread) in utterances.items():
        if parent is None:
            continue
        seen = set()
        while thread is None and id_ not in seen:  # Unnamed threads go by their first utterance.
            seen.add(id_)
            above = utterances[id_][1] if id_ in utterances else None
            id_, thread = (id_, id_) if above is None else (above, None)
        prompt = utterances[parent][0] if parent in utterances else None
        threads.setdefault(thread, Conversation([])).exchanges.append((prompt, said))
    return list(threads.values())
