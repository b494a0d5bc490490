"""What a bot is asked and what it gives back, and where its reply ends."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from common.base.flags import Flags
from common.data.messages import Message

S = TypeVar("S", bound=Flags)

MOST_TOKENS = 4096  # In a reply, whatever the request and the bot would allow.


@dataclass(frozen=True)
class Question:
    """None leaves a choice to the recipe's flags."""

    messages: Sequence[Message]  # The last is the user's.
    seed: int = 0  # Below 2**31. It is random unless the request gives one.
    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    stop: Sequence[str] = ()  # The server sees to these, and to `max_tokens`.

    def applied_to(self, settings: S) -> S:
        """With this request's choices in place of the flags of the same names."""
        names = ("seed", "temperature", "top_p", "max_tokens")
        chosen = {name: getattr(self, name) for name in names if hasattr(settings, name)}
        return dataclasses.replace(settings, **{n: v for n, v in chosen.items() if v is not None})


class Reply(NamedTuple):
    prompt_tokens: int
    pieces: Iterable[str]  # One for each token. Make them lazily: a client may leave halfway.
    max_tokens: int  # A reply that gets this long ends there, and counts as cut off.


class End(NamedTuple):
    reason: Literal["stop", "length"]
    prompt_tokens: int
    completion_tokens: int


Answer = Callable[[Question], Reply]


def text_pieces(ids: Iterable[int], decode: Callable[[list[int]], str]) -> Iterator[str]:
    """The text that each id adds. A character of several tokens comes whole, with its last."""
    said: list[int] = []
    shown = 0
    for id_ in ids:
        said.append(id_)
        piece = decode(said).rstrip("\N{REPLACEMENT CHARACTER}")[shown:]
        shown += len(piece)
        yield piece


def answered(question: Question, answer: Answer) -> Iterator[str | End]:
    """Some text, which may be empty, for each token. Then the `End`."""
    reply = answer(question)
    limit = min(question.max_tokens or MOST_TOKENS, reply.max_tokens)
    overlap = max(map(len, question.stop), default=1) - 1
    held, tokens = "", 0  # The last characters wait, as they may begin a stop sequence.
    for tokens, piece in enumerate(itertools.islice(reply.pieces, limit), 1):
        held += piece
        if stops := [held.index(stop) for stop in question.stop if stop in held]:
            yield held[: min(stops)]
            yield End("stop", reply.prompt_tokens, tokens)
            return
        safe = max(len(held) - overlap, 0)
        yield held[:safe]
        held = held[safe:]
    yield held
    yield End("length" if tokens == limit else "stop", reply.prompt_tokens, tokens)
