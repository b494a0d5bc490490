"""Compact storage for many sequences of ids."""

import array
from collections.abc import Iterable, Sequence

import numpy as np


class Packed:
    """Sequences of ids in one flat array. Python lists would take ten times the memory."""

    def __init__(self, ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray):
        self.ids, self.starts, self.lengths = ids, starts, lengths

    @classmethod
    def of(cls, sequences: Iterable[Sequence[int]]) -> "Packed":
        ids, lengths = array.array("i"), []
        for sequence in sequences:
            ids.extend(sequence)
            lengths.append(len(sequence))
        return cls.end_to_end(np.array(ids, np.int32), np.array(lengths, np.int64))

    @classmethod
    def end_to_end(cls, ids: np.ndarray, lengths: np.ndarray) -> "Packed":
        return cls(ids, np.cumsum(lengths) - lengths, lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: np.ndarray) -> "Packed":
        """Selects sequences by their indices or by a mask, without copying the ids."""
        return Packed(self.ids, self.starts[rows], self.lengths[rows])

    def flat(self) -> np.ndarray:
        """The ids of all the sequences, in order."""
        shifts = self.starts - (np.cumsum(self.lengths) - self.lengths)
        return self.ids[np.repeat(shifts, self.lengths) + np.arange(self.lengths.sum())]

    def last(self, count: int) -> "Packed":
        """Keeps the last `count` ids of each sequence."""
        lengths = np.minimum(self.lengths, count)
        return Packed(self.ids, self.starts + self.lengths - lengths, lengths)

    def starting_with(self, id_: int) -> "Packed":
        return self._inserted(id_, at_end=False)

    def ending_with(self, id_: int) -> "Packed":
        return self._inserted(id_, at_end=True)

    def _inserted(self, id_: int, at_end: bool) -> "Packed":
        parts = []
        for rows in np.array_split(np.arange(len(self)), len(self) // 100_000 + 1):
            part = self[rows]
            ends = np.cumsum(part.lengths)
            parts.append(np.insert(part.flat(), ends if at_end else ends - part.lengths, id_))
        return Packed.end_to_end(np.concatenate(parts), self.lengths + 1)

    def padded(self, width: int) -> np.ndarray:
        """[rows, width], with zeros on the right."""
        rows = np.zeros((len(self), width), np.int32)
        rows[np.arange(width) < self.lengths[:, None]] = self.flat()
        return rows
