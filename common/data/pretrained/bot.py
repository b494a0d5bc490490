"""A language model as a chatbot: it replies to messages, and is scored on pairs."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from common.base import console
from common.base.backend import Nest
from common.base.errors import UserError
from common.data.dialogues.chats import Chat, pair_by_pair, with_system
from common.data.dialogues.lengths import listed
from common.data.messages import Message
from common.data.pretrained.chat_format import ChatFormat
from common.data.pretrained.generation import LanguageModel, TokenGenerator
from common.data.pretrained.packing import UNSCORED, scoring_rows
from common.data.pretrained.settings import GenerationSettings

MAX_SCORED_TOKENS = 8192  # In one pair. The memory for attention grows with the square of this.


class _Hardware(Protocol):
    """The part of `devices.Hardware` that a bot uses."""

    def function(
        self, fn: Callable[..., Nest], *, keeps_state: bool, compiled: bool
    ) -> Callable[..., Nest]: ...

    def evaluate(self, fn: Callable[..., Nest], data: Nest, /) -> dict[str, float]: ...


class StreamedReply(NamedTuple):
    """Has the fields of `serving.Reply`."""

    prompt_tokens: int
    pieces: Iterator[str]
    max_tokens: int


class PretrainedBot:
    def __init__(
        self,
        model: LanguageModel,
        loss_fn: Callable[..., Nest],
        format: ChatFormat,
        settings: GenerationSettings,
        hardware: _Hardware,
        system: str = "",
    ):
        """`loss_fn(model, rows)` scores replies. `system` replaces --system when chatting."""
        self.format, self.settings, self.system = format, settings, system or settings.system
        self.generator = TokenGenerator(model, format.size, hardware.function)
        self._context_length = model.config.positions
        self._evaluate = partial(hardware.evaluate, partial(loss_fn, model))

    def stream(self, messages: Sequence[Message], settings: GenerationSettings) -> StreamedReply:
        """Returns the reply to the messages, which is generated as its pieces are read."""
        prompt, limit = self._prompt(messages), self._context_length
        max_tokens = min(settings.max_tokens, limit - len(prompt))
        if max_tokens < 1:
            raise UserError(f"That is {len(prompt):,} tokens. The model reads {limit:,} at most.")
        tokens = itertools.islice(self.generator.tokens(prompt, settings), max_tokens)
        tokens_to_end = itertools.takewhile(lambda token: token not in self.format.ends, tokens)
        decode = self.format.decoder()
        return StreamedReply(len(prompt), (decode(t) or "" for t in tokens_to_end), max_tokens)

    def answer(self, turns: list[Message], line: str) -> Iterator[str]:
        """Yields the reply to a line, then adds both to `turns` and trims that to --history."""
        settings, limit = self.settings, self._context_length
        question = Message("user", line)
        room = len(self._prompt([question])) + settings.history
        room = min(room, limit - min(settings.max_tokens, limit // 2))
        recent = turns[:]
        while recent and len(self._prompt([*recent, question])) > room:
            # After each cut, the remaining turns must be read again. So cut half of them at once.
            del recent[: 2 * math.ceil(len(recent) / 4)]
        reply = ""
        for piece in self.stream([*recent, question], settings).pieces:
            reply += piece
            yield piece
        turns[:] = [*recent, question, Message("assistant", reply)]

    def _prompt(self, messages: Sequence[Message]) -> list[int]:
        if self.system and all(message.role != "system" for message in messages):
            messages = [Message("system", self.system), *messages]
        return self.format.prompt(messages)

    def score(self, chats: Sequence[Chat], max_pairs: int = 0) -> dict[str, float]:
        """Scores each reply, given only its own prompt. `max_pairs` takes an even sample."""
        scores = self.assess(chats, max_pairs)
        del scores["pairs"]
        return scores

    def assess(self, chats: Sequence[Chat], max_pairs: int = 0) -> dict[str, float]:
        """Returns the scores of `score`, and the number of pairs that they are based on."""
        pairs = self._short_enough(pair_by_pair(chats, max_pairs))
        batches = scoring_rows(with_system(pairs, self.settings.system), self.format)
        loss = self._evaluate(batches)["loss"]
        bits = loss * sum((rows.targets != UNSCORED).sum() for rows in batches) / math.log(2)
        size = sum(len(reply.encode()) + 1 for pair in pairs for _, reply in pair.exchanges)
        return {
            "loss": loss,
            "perplexity": math.exp(min(loss, 100)),
            "bits_per_byte": bits / size,
            "pairs": float(len(pairs)),
        }

    def _short_enough(self, pairs: Sequence[Chat]) -> list[Chat]:
        kept, too_long = [], []
        for pair in pairs:
            text = " ".join(pair.exchanges[0])
            might_be_long = len(text.encode()) > MAX_SCORED_TOKENS  # This avoids tokenizing most.
            if might_be_long and len(self._prompt([Message("user", text)])) > MAX_SCORED_TOKENS:
                too_long += pair.exchanges
            else:
                kept.append(pair)
        problem = f"pairs of over {MAX_SCORED_TOKENS:,} tokens cannot be scored:{listed(too_long)}"
        if not kept:
            raise UserError(f"There is nothing to score, because {problem}\nShorten them.")
        if too_long:
            console.warn(problem)
        return kept

    def sample(self, chats: Sequence[Chat]) -> str:
        """Returns the first 40 tokens of the replies to five of the prompts."""
        lines = []
        for system, [(prompt, _)] in pair_by_pair(chats, 5):
            messages = [Message("system", system)] if system else []
            reply = self.stream([*messages, Message("user", prompt[-200:])], self.settings)
            start = "".join(itertools.islice(reply.pieces, 40))
            lines += [f"you> {prompt[-200:]}", f"bot> {start}"]
        return "\n".join(lines)
