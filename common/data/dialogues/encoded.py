"""Pairs of prompts and replies as batches of subword ids."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from common.base.errors import UserError
from common.base.settings.data import DataSettings
from common.data.dialogues.buckets import Batch, bucketed
from common.data.dialogues.lengths import listed, within_length
from common.data.dialogues.splitting import SMALL_SET, Pair
from common.data.dialogues.subwords import END, PAD, START, Subwords

MAX_SUBWORDS = 2048  # In a prompt or a reply.
USUAL_LENGTH = 32  # Most lines of a conversation fit in this many subwords.
LARGE_CORPUS = 20_000  # With this many pairs, leaving out the longest replies saves much time.

Ids = list[list[int]]


def encode_pairs(pairs: Sequence[Pair], subwords: Subwords, max_length: int) -> tuple[Ids, Ids]:
    """Prompts keep their last `max_length` subwords, and replies are left whole.

    Every prompt begins with START, so no row is ever fully masked, which cuDNN would refuse.
    """
    prompts, replies = (subwords.encode(side) for side in zip(*pairs, strict=True))
    return [[START, *ids[-max_length:]] for ids in prompts], [[*ids, END] for ids in replies]


class EncodedPairs:
    """The training pairs. They are encoded like `encode_pairs`, but take far less memory."""

    def __init__(self, pairs: Sequence[Pair], subwords: Subwords):
        self._pairs, self.is_short = pairs, len(pairs) < SMALL_SET
        self._prompts = subwords.packed([prompt for prompt, _ in pairs])
        self._replies = subwords.packed([reply for _, reply in pairs])

    def automatic_length(self, source: DataSettings | None = None) -> int:
        """Chooses the maximum length of a prompt or a reply, so that every pair fits.

        A large corpus gets USUAL_LENGTH instead. If more than a fifth of its prompts or replies
        are longer than that, it gets the length that fits 95% of them. With `source`, an error
        gives the file and the line of a reply that cannot fit.
        """
        sides = self._prompts.lengths, self._replies.lengths
        if len(self._pairs) < LARGE_CORPUS:
            self._require_replies_to_fit(source)
            needed = max(side.max() for side in sides) + 1  # A reply at the limit looks cut off.
        elif max(np.mean(side > USUAL_LENGTH) for side in sides) > 0.2:
            needed = max(np.quantile(side, 0.95, method="higher") for side in sides)
        else:
            needed = USUAL_LENGTH
        return int(np.clip(needed, USUAL_LENGTH, MAX_SUBWORDS))

    def _require_replies_to_fit(self, source: DataSettings | None) -> None:
        too_long = list(itertools.compress(self._pairs, self._replies.lengths > MAX_SUBWORDS))
        if too_long:
            raise UserError(
                f"A reply can have at most {MAX_SUBWORDS:,} subwords, and these have more:"
                f"{listed(too_long, source)}\nShorten or split them, or use recipes.finetune. "
                "To leave them out, pass a smaller --max_length."
            )

    def batches(
        self, max_length: int, batch_size: int, seed: int
    ) -> tuple[Callable[[int], Batch], int]:
        """Returns the function from a step to its batch, and the number of steps in an epoch."""
        lengths = self._prompts.lengths, self._replies.lengths
        kept = within_length(*lengths, max_length, MAX_SUBWORDS, self._pairs)
        prompts = self._prompts[kept].last(max_length).starting_with(START)
        return bucketed(prompts, self._replies[kept].ending_with(END), batch_size, seed)


def with_prompt_dropout(
    batch_at: Callable[[int], Batch], rate: float, seed: int
) -> Callable[[int], Batch]:
    """Blanks a fraction of the prompts, so that the model also learns p(reply) with no prompt.

    `MutualInformation` needs that distribution.
    """

    def with_blanks(step: int) -> Batch:
        prompts, replies = batch_at(step)
        dropped = np.random.default_rng([seed, step, 2]).random(len(prompts)) < rate
        prompts[dropped, 1:] = PAD
        return prompts, replies

    return with_blanks
