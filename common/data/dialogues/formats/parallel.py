"""Parallel files: line N of one file is a prompt, and line N of the other is its reply."""

import re
from pathlib import Path, PurePosixPath

from common.base.errors import UserError
from common.data.dialogues.conversation import Conversation, chained
from common.data.files import text
from common.data.files.archives import File

SUFFIXES = (".enc", ".dec", ".from", ".to")  # These suffixes always mean parallel files.

_REPLIES = {
    **{"enc": "dec", "from": "to", "src": "tgt", "source": "target", "human": "robot"},
    **{"question": "answer", "questions": "answers", "prompts": "replies"},
    **{"input": "output", "inputs": "outputs"},
}
_OTHER = _REPLIES | {reply: prompt for prompt, reply in _REPLIES.items()}


def key(path: str | Path) -> str:
    return str(path).lower().removesuffix(".gz")


def _side_word(name: str) -> re.Match[str] | None:
    words = [word for word in re.finditer("[a-z]+", name) if word[0] in _OTHER]
    return words[-1] if words else None


def partner(path: str | Path) -> str:
    """Returns the other file's `key`: `train.dec` for `train.enc`, and the reverse."""
    pure = PurePosixPath(key(path))
    if not (word := _side_word(pure.name)):
        return ""
    name = pure.name[: word.start()] + _OTHER[word[0]] + pure.name[word.end() :]
    return str(pure.with_name(name))


def partner_on_disk(path: Path) -> Path | None:
    if not (wanted := partner(path)):
        return None
    return next((p for p in path.parent.iterdir() if key(p) == wanted and not p.is_dir()), None)


def holds_prompts(file: File) -> bool:
    word = _side_word(file.name)
    return bool(word and word[0] in _REPLIES)


def read(file: File, other: File | None) -> list[Conversation]:
    if other is None:
        name = partner(file.name)
        raise UserError(f"{file.path} is one of two parallel files. Put {name} beside it.")
    if not holds_prompts(file):
        file, other = other, file
    prompts, replies = list(text.lines(file)), list(text.lines(other))
    common = min(len(prompts), len(replies))
    if any(line.strip() for line in prompts[common:] + replies[common:]):
        raise UserError(
            f"{file.path} has {len(prompts):,} lines and {other.path} has {len(replies):,}, so "
            f"line {common + 1:,} has no partner.\n"
            "The pairs may be misaligned. Give both files the same number of lines."
        )
    return chained(zip(prompts, replies, strict=False))
