"""Matches categories however a spreadsheet has respelled them: 00410 and 410, or True and 1."""

import collections

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.data.tables.numbers import FALSE, TRUE

# These rewrite a lower-case value. Arrow and TensorFlow both run them, so an export agrees.
RESPELLING = [
    (r"[\s\p{Zs}]+", " "),
    (r"""^'|^="(.*)"$""", r"\1"),  # Two ways to make a spreadsheet keep a code as text.
    (f"^({'|'.join(TRUE)})$", "1"),
    (f"^({'|'.join(FALSE)})$", "0"),
    (r"^(-?\d+),(\d\d?)$", r"\1.\2"),
    (r"^(?:\+|(-))?0*(\d+(\.\d*)?)$", r"\1\2"),
    (r"^(-?\d+)\.0*$|^(-?\d+\.\d*?)0+$", r"\1\2"),
]


def respelled(values: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """One spelling for all the lower-case values that may mean the same."""
    for pattern, replacement in RESPELLING:
        values = pc.replace_substring_regex(values, pattern, replacement)
    return values


def respelled_ids(known: list[str]) -> dict[str, int]:
    """The id of each respelled value. If training had both 01 and 001, then 1 is neither."""
    plain = respelled(pa.array(known, pa.string())).to_pylist()
    uses = collections.Counter(plain)
    return {value: i for i, value in enumerate(plain, 1) if uses[value] == 1}


def category_ids(cells: pa.ChunkedArray, known: list[str]) -> np.ndarray:
    """Ids from 1, and 0 for an unknown value. Unicode forms of one text are one category."""
    distinct = pc.unique(cells)
    values, vocabulary = pc.utf8_lower(distinct), pa.array(known, pa.string())
    found = pc.index_in(values, vocabulary)
    if found.null_count:
        values, vocabulary = (pc.utf8_normalize(each, "NFKD") for each in (values, vocabulary))
        found = pc.coalesce(found, pc.index_in(values, vocabulary))
    ids = np.asarray(found.fill_null(-1)) + 1
    if len(unknown := np.flatnonzero(ids == 0)):
        by_spelling = respelled_ids(vocabulary.to_pylist())
        ids[unknown] = [by_spelling.get(v, 0) for v in respelled(values.take(unknown)).to_pylist()]
    return ids[np.asarray(pc.index_in(cells, distinct))]


def by_frequency(cells: pa.ChunkedArray) -> list[tuple[str, int]]:
    values, counts = (each.to_pylist() for each in pc.value_counts(cells).flatten())
    return sorted(zip(values, counts, strict=True), key=lambda pair: (-pair[1], pair[0]))
