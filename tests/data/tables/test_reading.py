import csv
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.base.errors import UserError
from common.data.files.archives import File, files_in
from common.data.tables import adult, reading

CLEAN = 'city,unit_price\n"Paris, TX",1234.5\nMalmö,\nOslo,-0.25\n'


def read(content, mark=""):
    content = content.encode() if isinstance(content, str) else content
    return reading.read_table(File("t.csv", lambda: io.BytesIO(content)), mark)


def parquet():
    buffer = io.BytesIO()
    columns = {"City": ["Paris, TX", "Malmö", "Oslo"], "Unit Price": [1234.5, None, -0.25]}
    pq.write_table(pa.table(columns), buffer)
    return buffer.getvalue()


SAVED = {
    "clean": CLEAN,
    "parquet": parquet(),
    "german": "City;Unit Price\r\nParis, TX;1.234,5\r\nMalmö;#N/A\r\nOslo;-0,25".encode("cp1252"),
    "french": "sep=;\ncity;unit-price\nParis, TX;1\u202f234,50 €\nMalmö;-\nOslo;\u22120,25\n",
    "thousands": 'CITY,UNIT_PRICE\n"Paris, TX","$1,234.50"\nMalmö,NULL\nOslo,(0.25)\n',
    "tabs": "unit_price\tcity\n1234.5\tParis, TX\nNaN\tMalmö\n-.25\tOslo\n".encode("utf-16"),
    "title": "Prices in May\n\n" + CLEAN,
    "padded title": "Prices in May,\n,\n" + CLEAN + ",\n\n",
    "padded": 'city , unit_price\n "Paris, TX" , 1234.5 \nMalmö , n/a\nOslo , -2.5e-1\n',
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
}


@pytest.mark.parametrize("how", SAVED)
def test_every_way_of_saving_reads_the_same(how):
    table = read(SAVED[how])
    assert sorted(table.names) == ["city", "unit_price"]
    assert table.cells["city"].to_pylist() == ["Paris, TX", "Malmö", "Oslo"]
    np.testing.assert_array_equal(table.numbers("unit_price"), [1234.5, np.nan, -0.25])


def test_bare_quotes_in_a_tsv_are_text():
    table = read('a\tb\n"open\t1\n5" disk\t2\nclose"\t3\n')
    assert table.cells["a"].to_pylist() == ['"open', '5" disk', 'close"']


@pytest.mark.parametrize(
    ("content", "mark", "value"),
    [
        ("a,x\nq,1.234\n", "", 1.234),
        ('a,x\nq,"1,234"\n', "", 1234),
        ("a;x\n0,5;1.234\n", "", 1234),
        ("a;x\n0.5;1.234\n", "", 1.234),
        ("a;x\nq;1,234\n", ",", 1.234),
    ],
)
def test_the_rest_of_the_file_or_a_flag_settles_a_doubtful_number(content, mark, value):
    assert read(content, mark).numbers("x").tolist() == [value]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;x\nq;7\nq;1,234\n", r"line 3: x is '1,234'.*\n.*--decimal_mark"),
        ("a,x\nq,1\n\nq,abc\n", "line 4: x is 'abc', not a number"),
        ("a,x\nq,1\nq,2\nq,1,5\n", "line 4: 3 cells, but 2 columns"),
        ('a,x\nq,1\n"q,2\nq,3\n', "line 3: a quoted cell is not closed"),
        ("q,1.5\nr,2\n", "line 1: these are values, not names"),
        ("x,X\n1,2\n", "2 columns named x"),
        ("a,x\n", "has no rows"),
        ("", "is empty"),
        (",".join(f"c{i}" for i in range(2001)), "Keep at most 2,000"),
        (parquet()[:-20], "damaged"),
    ],
    ids=range(10),
)
def test_what_is_ambiguous_is_named(content, message):
    with pytest.raises(UserError, match=message):
        read(content).numbers("x")


@given(
    st.lists(
        st.tuples(st.text('ab ,;"\né').map(str.strip), st.integers(-(10**9), 10**9)), min_size=1
    ),
    st.sampled_from(",;\t"),
    st.sampled_from([",.", ".,", " ,", "'."]),
)
def test_any_rows_survive_a_spreadsheet(rows, delimiter, marks):
    buffer, local = io.StringIO(), str.maketrans(",.", marks)
    cells = [(word, f"{cents / 100:,.2f}".translate(local)) for word, cents in rows]
    csv.writer(buffer, delimiter=delimiter).writerows([("word", "x"), *cells])
    table = read(buffer.getvalue())
    assert table.cells["word"].to_pylist() == [word for word, _ in rows]
    assert table.numbers("x").tolist() == [cents / 100 for _, cents in rows]


def test_adults_raw_files_load_as_they_are(real_data):
    train, test = map(reading.read_table, adult.find(files_in(real_data / "census")))
    assert (len(train), len(test), tuple(test.names)) == (32_561, 16_281, adult.COLUMNS)
    assert test.numbers("age")[0] == 25
