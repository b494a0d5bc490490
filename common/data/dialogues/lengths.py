"""Whether --max_length suits the data."""

import numpy as np

from common.base import console
from common.base.errors import UserError
from common.data.dialogues.splitting import SMALL_SET


def within_length(
    prompts: np.ndarray, replies: np.ndarray, max_length: int, longest: int
) -> np.ndarray:
    """Which pairs to train on, given the lengths of their sides: those whose reply fits.

    Where the limit costs a small set anything, or a large one a fifth of its prompts or replies,
    a warning names the limit that is needed. `longest` is the most that the flag takes.
    """
    kept, is_small = replies <= max_length, len(replies) < SMALL_SET
    share = 1 if is_small else 0.95
    needed = max(int(np.quantile(side, share, method="higher")) for side in (prompts, replies))
    advice = f"For a run that fits them, pass --max_length={min(needed, longest)}"
    if not kept.any():
        raise UserError(f"Every reply is over --max_length={max_length}. {advice}.")
    dropped, cut = int((~kept).sum()), int((prompts[kept] > max_length).sum())
    trained = console.count(len(kept) - dropped, "pair")
    console.say(f"Training on {trained}; dropped {dropped:,} whose reply is over --max_length.")
    if max(dropped, cut) > (0 if is_small else len(kept) / 5) and max_length < longest:
        console.warn(
            f"--max_length={max_length} leaves out {dropped:,} of {len(kept):,} pairs, and cuts "
            f"the prompts of {cut:,} more.\n{advice} and another --model_dir."
        )
    return kept
