"""Checks the pairs against --max_length, so that none is left out unnoticed."""

from collections.abc import Sequence

import numpy as np

from common.base import console
from common.base.errors import UserError
from common.data.dialogues.conversation import quoted
from common.data.dialogues.splitting import SMALL_SET, Pair

_EXAMPLES = 5  # How many of the pairs that do not fit are shown.


def within_length(
    prompts: np.ndarray,
    replies: np.ndarray,
    max_length: int,
    longest: int,
    pairs: Sequence[Pair] = (),
) -> np.ndarray:
    """Returns a mask of the pairs whose reply fits in `max_length` tokens.

    `prompts` and `replies` hold lengths in tokens, and `longest` is the flag's upper limit. With
    `pairs`, messages quote the pairs that do not fit.
    """
    kept, is_small = replies <= max_length, len(replies) < SMALL_SET
    share = 1 if is_small else 0.95
    needed = max(int(np.quantile(side, share, method="higher")) for side in (prompts, replies))
    advice = f"To fit them, pass --max_length={min(needed, longest)}"
    too_long = listed([pairs[i] for i in np.flatnonzero(~kept)] if pairs else [])
    dropped, cut = int((~kept).sum()), int((prompts[kept] > max_length).sum())
    if is_small and dropped and max_length >= longest:
        raise UserError(
            f"{dropped:,} of the replies cannot be learned, because --max_length is at most "
            f"{longest:,} tokens.{too_long}\nShorten or split those replies, or use "
            "recipes.finetune. To leave them out, pass a smaller --max_length."
        )
    if not kept.any():
        raise UserError(f"Every reply is over --max_length={max_length}. {advice}.")

    trained = console.count(len(kept) - dropped, "pair")
    console.say(
        f"Training on {trained}; dropped {dropped:,} whose reply is over --max_length={max_length}."
    )
    if max(dropped, cut) > (0 if is_small else len(kept) / 5) and max_length < longest:
        console.warn(
            f"--max_length={max_length} leaves out {dropped:,} of {len(kept):,} pairs, and cuts "
            f"the prompts of {cut:,} more.{too_long}\n{advice} and another --model_dir."
        )
    return kept


def listed(pairs: Sequence[Pair]) -> str:
    """Formats the first few pairs for a message, each on a new line."""
    more = [f"and {len(pairs) - _EXAMPLES:,} more"] if len(pairs) > _EXAMPLES else []
    return "".join(f"\n  {line}" for line in [*map(quoted, pairs[:_EXAMPLES]), *more])
