"""Reads the regular parts of a long CSV with Arrow, which is ten times as fast as `csv`.

Everything else goes to `delimited`: the top of the file, and any stretch of lines that has a blank
or ragged row, a line break in a cell, or unusual quoting. The rows are the same either way.
"""

import functools
import itertools
import operator
import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from common.data.files import delimited, text
from common.data.files.archives import File
from common.data.files.delimited import Layout, Row

TOP_LINES = 1000  # More than the search for the header looks at.
BLOCK_LINES = 16_384
BLOCK_CELLS = 1_000_000


class Block(list[str]):
    """Many consecutive rows, held as columns.

    As a list, it holds the cells of its last row. Code that expects one row can thus pass it on.
    """

    def __init__(self, columns: list[pa.ChunkedArray]):
        super().__init__(column[-1].as_py() for column in columns)
        self.columns, self.size = columns, len(columns[0])

    def rows(self, last_line: int) -> Iterator[Row]:
        cells = zip(*(column.to_pylist() for column in self.columns), strict=True)
        return enumerate(map(list, cells), last_line - self.size + 1)


def rows(file: File, layout: Layout, keep_blank: bool) -> Iterator[Row]:
    """Like `delimited.rows`, except that the cells of a row may be a `Block`."""
    lines, done = text.lines(file), 0
    size = min(BLOCK_LINES, BLOCK_CELLS // layout.width + 1)
    while batch := list(itertools.islice(lines, size if done else TOP_LINES)):
        if done and (block := _regular(batch, layout)):
            done += len(batch)
            yield done, block
            continue
        first, end = done + 1, done + len(batch)

        def counted(batch: list[str] = batch) -> Iterator[str]:
            nonlocal done
            for line in itertools.chain(batch, lines):  # A quoted cell may run past the batch.
                done += 1
                yield line

        for row in delimited.parse(
            counted(), layout.delimiter, layout.quoted, file.path, keep_blank, first_line=first
        ):
            yield row
            if done >= end:
                break


def _regular(lines: list[str], layout: Layout) -> Block | None:
    """The lines as a block, if each is one full row that both parsers read alike."""
    content, delimiter = "\n".join(lines), re.escape(layout.delimiter)
    if layout.quoted and '"' in content:
        cell = rf'("([^"]|"")*"|[^"{delimiter}]*)'
        well_quoted = pc.match_substring_regex(pa.array(lines), rf"^{cell}({delimiter}{cell})*$")
        if not pc.all(well_quoted).as_py():
            return None
    names = list(map(str, range(layout.width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(content.encode()),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=1 << 30, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=layout.delimiter, quote_char=layout.quoted and '"'),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != len(lines):
        return None
    columns = [pc.utf8_trim_whitespace(column) for column in table.columns]
    filled = (pc.binary_length(column).to_numpy().clip(max=1) for column in columns)
    # A row with fewer than two cells may be blank, or a note.
    return Block(columns) if functools.reduce(operator.add, filled).min() >= 2 else None
