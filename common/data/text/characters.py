"""A vocabulary of Unicode characters."""

import numpy as np

from common.base import console
from common.base.errors import UserError

UNKNOWN = 0  # The id of any character that the training text lacks.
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
        self.start = int(self.ids[ord("\n")]) or 1  # What a model reads before any text.

    @staticmethod
    def learn(text: str) -> bytes:
        distinct = sorted(set(text))
        if len(distinct) > MAX_CHARACTERS:
            raise UserError(
                f"The text has {len(distinct):,} different characters, and the limit is "
                f"{MAX_CHARACTERS:,}. Check that it is text."
            )
        return "".join(distinct).encode()

    @staticmethod
    def extend(stored: bytes, text: str) -> bytes:
        """`stored`, followed by the characters of `text` that it lacks."""
        known = stored.decode()
        new = "".join(sorted(set(Characters.learn(known + text).decode()) - set(known)))
        if new:
            console.say(f"Adding {console.count(len(new), 'new character')}: {new[:200]!r}")
        return stored + new.encode()

    def __len__(self) -> int:
        return len(self.points)

    def encode(self, text: str) -> np.ndarray:
        """In the narrowest type that fits, and a piece at a time, to spare memory."""
        starts = range(0, max(len(text), 1), _CHUNK)
        return np.concatenate([self.ids[_code_points(text[i : i + _CHUNK])] for i in starts])

    def decode(self, ids: np.ndarray) -> str:
        return "".join(map(chr, self.points[ids]))
