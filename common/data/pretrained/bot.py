"""A language model as a chatbot: it replies to messages, and is scored on pairs."""

import dataclasses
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
from common.data.messages import ContextLengthExceeded, Message
from common.data.pretrained import forgetting
from common.data.pretrained.chat_format import ChatFormat
from common.data.pretrained.comparison import Examination
from common.data.pretrained.generation import LanguageModel, TokenGenerator
from common.data.pretrained.packing import UNSCORED, scoring_rows
from common.data.pretrained.settings import GenerationSettings
from common.data.splits import Splits

MAX_SCORED_TOKENS = 8192  # In one pair. The time for attention grows with the square of this.
_SAMPLE_TOKENS = 40  # The longest reply in the report at the end of training.


class _Hardware(Protocol):
    """The part of `devices.Hardware` that a bot uses."""

    def function(
        self, fn: Callable[..., Nest], *, keeps_state: bool, compiled: bool
    ) -> Callable[..., Nest]: ...

    def evaluate(self, fn: Callable[..., Nest], data: Nest, /) -> dict[str, float]: ...


class StreamedReply(NamedTuple):
    """Has the fields of `serving.Reply`."""

    prompt_tokens: int
    pieces: Iterator[str | None]  # The text of each token. None means that it is still reading.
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

    def stream(
        self, messages: Sequence[Message], settings: GenerationSettings, thinking: bool = True
    ) -> StreamedReply:
        """Returns the reply to the messages, which is generated as its pieces are read.

        Without `thinking`, a model that would reason first, such as Qwen3, answers at once.
        """
        opening, limit = self.format.encode(self.format.reply_opening), self._context_length
        prompt = self._prompt(messages) + ([] if thinking else opening)
        max_tokens = min(settings.max_tokens, limit - len(prompt))
        if max_tokens < 1:
            raise ContextLengthExceeded(
                f"The prompt has {len(prompt):,} tokens. The model reads {limit:,} at most."
            )

        def pieces() -> Iterator[str | None]:
            decode, ids, held = self.format.decoder(), [], ""
            for token in self.generator.tokens(prompt, settings):
                if token is None:
                    yield None
                    continue
                if token in self.format.ends:
                    return
                ids.append(token)
                held += decode(token) or ""
                is_opening = ids == opening[: len(ids)]  # An empty <think> block is not shown.
                yield "" if is_opening else held
                if not is_opening or ids == opening:
                    held = ""
                if len(ids) == max_tokens:
                    return

        return StreamedReply(len(prompt), pieces(), max_tokens)

    def recent(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Returns the last message, and as many turns before it as --history allows."""
        settings, limit = self.settings, self._context_length
        room = len(self._prompt(messages[-1:])) + settings.history
        room = min(room, limit - min(settings.max_tokens, limit // 2))
        while len(messages) > 1 and len(self._prompt(messages)) > room:
            # After each cut, the remaining turns must be read again. So cut half of them at once.
            earlier = len(messages) - 1
            messages = messages[min(2 * math.ceil(earlier / 4), earlier) :]
        return messages

    def answer(self, turns: list[Message], line: str) -> Iterator[str]:
        """Yields the reply to a line, then adds both to `turns` and trims that to --history."""
        messages, reply = self.recent([*turns, Message("user", line)]), ""
        for piece in filter(None, self.stream(messages, self.settings).pieces):
            reply += piece
            yield piece
        turns[:] = [*messages, Message("assistant", reply)]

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
        """Returns the start of the replies to five of the prompts."""
        lines = []
        for system, [(prompt, _)] in pair_by_pair(chats, 5):
            *_, reply = self._growing_reply(system, prompt[-200:], self.settings)
            lines += [f"you> {prompt[-200:]}", f"bot> {reply}"]
        return "\n".join(lines)

    def examine(self, data: Splits[list[Chat]], max_pairs: int) -> Examination:
        """Scores the current weights on both splits, and asks them the general questions."""
        validation = self.assess(data.validation, max_pairs)
        if data.test == data.validation and not self.settings.eval_data:
            test = validation
        else:
            test = self.assess(data.test, 0 if self.settings.eval_data else max_pairs)
        self.generator.clear_cache()  # The weights may have changed.
        greedy, replies = dataclasses.replace(self.settings, temperature=0), {}
        for question in forgetting.QUESTIONS:
            for reply in self._growing_reply("", question, greedy):
                replies[question] = reply
                if forgetting.is_correct(question, reply + "x"):  # The last word may go on.
                    break
        return Examination(validation, test, data.held_out, replies)

    def _growing_reply(
        self, system: str, prompt: str, settings: GenerationSettings
    ) -> Iterator[str]:
        """Yields the reply so far after each token, for at most `_SAMPLE_TOKENS` tokens."""
        messages = [*([Message("system", system)] if system else []), Message("user", prompt)]
        short = dataclasses.replace(settings, max_tokens=min(settings.max_tokens, _SAMPLE_TOKENS))
        pieces = self.stream(messages, short, thinking=False).pieces
        return itertools.accumulate(filter(None, pieces), initial="")
