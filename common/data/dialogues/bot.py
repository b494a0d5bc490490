"""A sequence-to-sequence model as a chatbot: its replies, scores and attention, from text."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from common.base.backend import Nest
from common.data.dialogues.buckets import each_once
from common.data.dialogues.encoded import encode_pairs
from common.data.dialogues.search import ReplySearch
from common.data.dialogues.splitting import Pair
from common.nn.decoding import Sampling
from common.nn.metrics.pictures import heat_map
from common.nn.metrics.replies import reply_metrics

_PICTURE_SIZE = 40  # The attention picture shows at most this many subwords on each side.


class _Hardware(Protocol):
    def function(self, fn: Callable[..., Nest]) -> Callable[..., Nest]: ...

    def evaluate(self, fn: Callable[..., Nest], data: Nest) -> dict[str, float]: ...


class Chatbot:
    """Replies with `search`, or by sampling if `sampling` has a temperature above 0.

    `loss_fn(batch)` gives the loss of each subword of the replies, and `model(prompts, replies)`
    returns the logits and the attention weights.
    """

    def __init__(
        self,
        search: ReplySearch,
        sampling: Sampling,
        loss_fn: Callable[..., Nest],
        hardware: _Hardware,
    ):
        self.subwords, self._max_length = search.subwords, search.max_length
        self._sampling, self._loss_fn, self._hardware = sampling, loss_fn, hardware
        self._search = hardware.function(search.reply)
        self._attention = hardware.function(lambda *pair: search.model(*pair)[1])
        self._turns = 0

    def exchange(self, prompt: str, sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids that the model reads of a prompt, and the ids of its reply."""
        ids = self.subwords.encode([" ".join(prompt.split())])[0]
        read = np.array(ids[-self._max_length :], np.int32)
        return read, self._search(read, sampling.as_numpy() if sampling.temperature else None)

    def reply(self, prompt: str) -> str:
        """Each call takes the next seed, so that a sampling bot does not repeat itself."""
        sampling = self._sampling._replace(seed=(self._sampling.seed + self._turns) % 2**31)
        self._turns += 1
        return self.subwords.decode(self.exchange(prompt, sampling)[1])

    def score(self, pairs: Sequence[Pair]) -> dict[str, float]:
        prompts, replies = encode_pairs(pairs, self.subwords, self._max_length)
        loss = self._hardware.evaluate(self._loss_fn, each_once(prompts, replies))["loss"]
        bits = loss * sum(map(len, replies)) / math.log(2)
        size = sum(len(reply.encode()) + 1 for _, reply in pairs)
        return {"loss": loss, "perplexity": math.exp(min(loss, 100)), "bits_per_byte": bits / size}

    def full_score(self, pairs: Sequence[Pair]) -> dict[str, float]:
        """Adds to `score` the scores with shuffled prompts, and `reply_metrics` for 200 prompts.

        The more the model uses the prompt, the worse it scores when the prompts are shuffled.
        """
        order = np.random.default_rng(0).permutation(len(pairs))
        shuffled = self.score([(pairs[i][0], pairs[j][1]) for j, i in enumerate(order)])
        prompts, references = zip(*(pairs[i] for i in order[:200]), strict=True)
        variety = reply_metrics([self.reply(prompt) for prompt in prompts], references)
        return self.score(pairs) | {f"shuffled_{k}": v for k, v in shuffled.items()} | variety

    def sample(self, pairs: Sequence[Pair]) -> str:
        """Returns a transcript of the replies to five short prompts from `pairs`."""
        prompts = [prompt for prompt, _ in pairs if len(prompt) < 70] or [pairs[0][0]]
        chosen = prompts[:: math.ceil(len(prompts) / 5)]
        return "\n".join(f"you> {prompt}\nbot> {self.reply(prompt)}" for prompt in chosen)

    def attention_picture(self, prompt: str) -> np.ndarray:
        """Draws the attention of the reply to a prompt. Several heads are averaged."""
        pair = (prompt, self.reply(prompt))
        prompts, replies = encode_pairs([pair], self.subwords, self._max_length)
        weights = self._attention(np.array(prompts, np.int32), np.array(replies, np.int32))
        weights = weights.reshape(-1, *weights.shape[-2:]).mean(axis=0)
        shown = slice(_PICTURE_SIZE)
        rows, columns = ([self.subwords.pieces[i] for i in ids[0]] for ids in (replies, prompts))
        return heat_map(weights[shown, shown], rows[shown], columns[shown])
