"""The types that a recipe uses to answer a request, and the rules for ending a reply."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from common.base.errors import UserError
from common.base.flags import Flags
from common.data.messages import Message

S = TypeVar("S", bound=Flags)

MAX_REPLY_TOKENS = 4096  # This applies even if the request and the recipe allow more.


@dataclass(frozen=True)
class Question:
    """One chat request. Where a field is None, the recipe's flag applies."""

    messages: Sequence[Message]  # The last one is the user's.
    seed: int = 0  # Below 2**31. It is random unless the request gives one.
    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    stop: Sequence[str] = ()  # The server applies these and `max_tokens` itself.
    may_truncate: bool = False  # Whether the server may leave out the oldest turns.

    def applied_to(self, settings: S) -> S:
        """Returns `settings` with this request's values in place of the flags of the same names."""
        names = ("seed", "temperature", "top_p", "max_tokens")
        chosen = {name: getattr(self, name) for name in names if hasattr(settings, name)}
        return dataclasses.replace(settings, **{n: v for n, v in chosen.items() if v is not None})


class Reply(NamedTuple):
    prompt_tokens: int
    # The text of each token. Yield it lazily, and yield None now and then while reading a long
    # prompt: if the client has left, the server stops at the next item.
    pieces: Iterable[str | None]
    max_tokens: int  # A reply that gets this long ends there, and counts as cut off.


class End(NamedTuple):
    reason: Literal["stop", "length"]
    prompt_tokens: int
    completion_tokens: int


Answer = Callable[[Question], Reply]
Recent = Callable[[Sequence[Message]], Sequence[Message]]  # Keeps the newest messages.


def text_pieces(ids: Iterable[int], decode: Callable[[list[int]], str]) -> Iterator[str]:
    """Yields the text that each token adds. An incomplete character waits for its last token."""
    tokens: list[int] = []
    shown = 0
    for id_ in ids:
        tokens.append(id_)
        piece = decode(tokens).rstrip("\N{REPLACEMENT CHARACTER}")[shown:]
        shown += len(piece)
        yield piece


def begin_reply(question: Question, answer: Answer, recent: Recent) -> tuple[Reply, int]:
    """Returns the reply, and the number of old messages that were left out of its prompt."""
    if not question.may_truncate:
        return answer(question), 0
    system = [message for message in question.messages if message.role == "system"]
    turns = [message for message in question.messages if message.role != "system"]
    kept = recent(turns)
    while True:
        try:
            reply = answer(dataclasses.replace(question, messages=[*system, *kept]))
            return reply, len(turns) - len(kept)
        except UserError:
            starts = [i for i, message in enumerate(kept) if i and message.role == "user"]
            if not starts:
                raise
            kept = kept[starts[(len(starts) - 1) // 2] :]  # Try without the older half.


def reply_events(question: Question, reply: Reply) -> Iterator[str | End]:
    """Yields some text, which may be empty, for each piece, and then an `End`."""
    limit = min(question.max_tokens or MAX_REPLY_TOKENS, reply.max_tokens)
    overlap = max(map(len, question.stop), default=1) - 1
    held, tokens = "", 0  # The last characters are held back, as they may begin a stop sequence.
    for piece in reply.pieces:
        if piece is not None:
            held, tokens = held + piece, tokens + 1
        if stops := [held.index(stop) for stop in question.stop if stop in held]:
            yield held[: min(stops)]
            yield End("stop", reply.prompt_tokens, tokens)
            return
        if tokens >= limit:
            break
        safe = max(len(held) - overlap, 0)
        yield held[:safe]
        held = held[safe:]
    yield held
    yield End("length" if tokens >= limit else "stop", reply.prompt_tokens, tokens)
