"""Checks the pairs against --max_length, so that none is left out unnoticed."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from common.base import console
from common.base.errors import UserError
from common.base.settings.data import DataSettings
from common.data.dialogues.conversation import quoted
from common.data.dialogues.splitting import SMALL_SET, Pair
from common.data.files import text
from common.data.files.archives import files_in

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
    too_long = listed([pairs[i] for i in np.flatnonzero(~kept).tolist()] if pairs else [])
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


def listed(pairs: Sequence[Pair], settings: DataSettings | None = None) -> str:
    """Formats the first few pairs for a message, with their lines in `settings.data`."""
    shown = pairs[:_EXAMPLES]
    places = _places(shown, settings) if settings and shown else {}
    lines = [places.get(pair, "") + quoted(pair) for pair in shown]
    if len(pairs) > _EXAMPLES:
        lines.append(f"and {len(pairs) - _EXAMPLES:,} more")
    return "".join(f"\n  {line}" for line in lines)


def _places(pairs: Sequence[Pair], settings: DataSettings) -> dict[Pair, str]:
    """Returns the file and line of each pair whose prompt or reply starts on exactly one line."""
    path = Path(settings.data).expanduser()
    if not settings.data or not (path.is_file() or path.is_dir()):
        return {}
    found: dict[str, list[str]] = {side[:40]: [] for pair in pairs for side in pair}
    for file in files_in(path, settings.encoding):
        with contextlib.suppress(UserError):  # The file is not text, or has very long lines.
            for number, line in enumerate(text.lines(file), 1):
                for start in filter(line.__contains__, found):
                    found[start].append(f"{file.path}, line {number}: ")
    sides = ((pair, found[side[:40]]) for pair in pairs for side in reversed(pair))
    return {pair: places[0] for pair, places in sides if len(places) == 1}
