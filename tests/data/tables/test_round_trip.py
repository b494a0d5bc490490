"""Any table, saved in any way that people save one, comes back the same."""

import csv
import gzip
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import assume, given, strategies as st

from common.data.files.archives import File
from common.data.tables.reading import read_table

NAMES = ["word", "unit_price", "sold"]
WORDS = st.text('ab ,;|"\né').map(str.strip)
CENTS = st.integers(-(10**9), 10**9) | st.none()
TABLES = st.lists(st.tuples(WORDS, CENTS, st.sampled_from(["yes", "no"])), min_size=1)


def assert_same(content, rows, encoding="", name="t"):
    table = read_table(File(name, lambda: io.BytesIO(content), encoding))
    words, cents, labels = zip(*rows, strict=True)
    assert sorted(table.names) == sorted(NAMES)
    assert tuple(table.cells["word"].to_pylist()) == words
    assert tuple(table.categories("sold")) == labels
    np.testing.assert_array_equal(table.numbers("unit_price"), np.array(cents, float) / 100)


@given(
    rows=TABLES,
    delimiter=st.sampled_from(",;\t"),
    marks=st.sampled_from([",.", ".,", " ,", "\u00a0,", "'."]),
    missing=st.sampled_from(["", "?", "NA", "#N/A", "null"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    order=st.permutations(range(3)),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from([[], [["Report"], []], [["Report", "", ""]], [["Made", "today", ""]]]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252", "mac-roman"]),
    pack=st.sampled_from([bytes, gzip.compress]),
)
def test_delimited_text(
    rows, delimiter, marks, missing, case, order, quoting, title, line_end, encoding, pack
):
    assume(any(cents is not None for _, cents, _ in rows))  # Numbers tell a header from a title.

    def price(cents):
        if cents is None:
            return missing
        return f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))

    cells = [[case(name.replace("_", " ")) for name in NAMES]]
    cells += [[word, price(cents), case(sold)] for word, cents, sold in rows]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writerows([*title, *([row[i] for i in order] for row in cells)])
    content = pack(text.getvalue().replace("\n", line_end).encode(encoding))
    name = "t" if pack is bytes else "t.gz"
    assert_same(content, rows, "" if encoding.startswith("utf") else encoding, name)


@given(TABLES, st.integers(1, 5))
def test_parquet(rows, rows_in_a_group):
    words, cents, labels = zip(*rows, strict=True)
    prices = pa.array([None if each is None else each / 100 for each in cents], pa.float64())
    content = io.BytesIO()
    pq.write_table(pa.table([words, prices, labels], NAMES), content, rows_in_a_group)
    assert_same(content.getvalue(), rows)
