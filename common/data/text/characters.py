"""A vocabulary of Unicode characters."""

import numpy as np

from common.base import console
from common.base.errors import UserError

UNKNOWN = 0  # The id of any character that is not in the training text.
MAX_CHARACTERS = 30_000
_CHUNK = 1 << 22


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "replace"), np.uint32)


class Characters:
    def __init__(self, stored: bytes):
        """`stored` comes from `learn`."""
        self.points = np.concatenate([[0xFFFD], _code_points(stored.decode())]).astype(np.int32)
        self.ids = np.full(0x110000, UNKNOWN, np.min_scalar_type(len(self.points)))
        self.ids[self.points[1:]] = np.arange(1, len(self.points))
        self.start = int(self.ids[ord("\n")]) or 1  # The id that a model reads before any text.

    @staticmethod
    def learn(text: str) -> bytes:
        distinct = sorted(set(text))
        if len(distinct) > MAX_CHARACTERS:
            raise UserError(
                f"The text has {len(distinct):,} different characters, and the limit is "
                f"{MAX_CHARACTERS:,}. Check that --data is a text file."
            )
        return "".join(distinct).encode()

    @staticmethod
    def extend(stored: bytes, text: str) -> bytes:
        """Appends the new characters of `text` to the `stored` vocabulary."""
        known = stored.decode()
        new = "".join(sorted(set(Characters.learn(known + text).decode()) - set(known)))
        if new:
            console.say(f"Adding {console.count(len(new), 'new character')}: {new[:200]!r}")
        return stored + new.encode()

    def __len__(self) -> int:
        return len(self.points)

    def encode(self, text: str) -> np.ndarray:
        """Returns the ids in the smallest integer type. It works in chunks, to save memory."""
        starts = range(0, max(len(text), 1), _CHUNK)
        return np.concatenate([self.ids[_code_points(text[i : i + _CHUNK])] for i in starts])

    def decode(self, ids: np.ndarray) -> str:
        return "".join(map(chr, self.points[ids]))
