"""The limit on what a file may expand to, which every reader shares.

A small file can stand for a huge amount of data: through compression, YAML's aliases, Parquet's
dictionaries, a workbook's shared strings, or intents that pair every pattern with every response.
"""

from common.base.errors import UserError
from common.base.host_memory import spelled

MAX_RATIO = 1000
ALWAYS_ALLOWED = 256 << 20
MAX_EXPANDED_BYTES = 4 << 30
MAX_DEPTH = 100  # Of nested lists and objects.


class Expansion:
    """Counts the bytes that a file of `size` bytes expands to. Call `add` before using them."""

    def __init__(self, path: str, size: int):
        self._path, self.total = path, 0
        self.limit = min(max(MAX_RATIO * size, ALWAYS_ALLOWED), MAX_EXPANDED_BYTES)

    def add(self, size: int, cause: str) -> None:
        """`cause` completes the message, as in "when it is unpacked"."""
        self.total += size
        if self.total > self.limit:
            raise UserError(
                f"{self._path} expands to more than {spelled(self.limit)} {cause}, which is the "
                "limit for a file of its size.\nUse a part of the data, or save it as plain CSV "
                "or JSON Lines, which are limited only by this machine's memory."
            )
