import csv
import dataclasses
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common.base.errors import UserError
from common.data import TableSettings, print_predictions, read_file
from common.data.catalogue import adult
from common.data.files.archives import File, files_in
from common.data.tables import reading

CLEAN = 'city,unit_price\n"Paris, TX",1234.5\nMalmö,\nOslo,-0.25\n'


def read(content, mark="", plain=False):
    content = content.encode() if isinstance(content, str) else content
    table = reading.read_table(File("t.csv", lambda: io.BytesIO(content)), plain)
    return dataclasses.replace(table, decimal_separator=mark) if mark else table


def parquet():
    buffer = io.BytesIO()
    columns = {"City": ["Paris, TX", "Malmö", "Oslo"], "Unit Price": [1234.5, None, -0.25]}
    pq.write_table(pa.table(columns), buffer)
    return buffer.getvalue()


SAVED = {
    "clean": CLEAN,
    "parquet": parquet(),
    "german": "City;Unit Price\r\nParis, TX;1.234,5\r\nMalmö;#N/A\r\nOslo;-0,25".encode(
        "utf-8-sig"
    ),
    "french": "sep=;\ncity;unit-price\nParis, TX;1\u202f234,50 €\nMalmö;-\nOslo;\u22120,25\n",
    "thousands": 'CITY,UNIT_PRICE\n"Paris, TX","$1,234.50"\nMalmö,NULL\nOslo,(0.25)\n',
    "tabs": "unit_price\tcity\n1234.5\tParis, TX\nNaN\tMalmö\n-.25\tOslo\n".encode("utf-16"),
    "title": "Prices in May\n\n" + CLEAN,
    "padded title": "Prices in May,\n,\n" + CLEAN + ",\n\n",
    "padded": 'city , unit_price\n "Paris, TX" , 1234.5 \nMalmö , n/a\nOslo , -2.5e-1\n',
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "title with a comma": "Prices, May\n\n" + CLEAN,
    "units": CLEAN.replace("price\n", "price\n,EUR\n"),
    "totals and notes": CLEAN + "Total,1234.25\n\nSource: our books,\n",
    "code fence": f"```csv\n{CLEAN}```\n",
    "joined files": CLEAN.replace("Oslo", "city,unit_price\nOslo"),
    "bars": "city|unit_price\nParis, TX|1234,5\nMalmö|\nOslo|-0,25\n",
    "full width": CLEAN.replace("1234", "\uff11\uff12\uff13\uff14"),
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
        ("q,1.5\nr,2\n", "line 1: .*values, not names"),
        ("red,big,drop\nred,small,keep\nblue,big,drop\n", "line 1: .*values, not names"),
        ("Cars\nann,7,red,no\nbo,8,red,no\ncy,9,tan,yes\n", "line 2: .*values, not names"),
        ("a,x\nq,1,5\nq,2,5\nq,3,5\n", "line 2: 3 cells, but 2 columns"),
        ("a,x\nq,1\nq,2\nq,3\n4\n", "line 5: 1 cells, but 2 columns"),
        ("x,X\n1,2\n", "2 columns named x"),
        ("a,x\n", "has no rows"),
        ("", "is empty"),
        (",".join(f"c{i}" for i in range(2001)), "Keep at most 2,000"),
        (parquet()[:-20], "damaged"),
    ],
    ids=range(14),
)
def test_what_is_ambiguous_is_named(content, message):
    with pytest.raises(UserError, match=message):
        read(content).numbers("x")


@pytest.mark.parametrize(
    ("content", "names", "rows"),
    [
        ("0,1,2\n2,1,0\n1,2,2\n0,2,1\n", ["0", "1", "2"], 3),
        ("bread,milk\nbread,\n,milk\nbread,\n", ["bread", "milk"], 3),
        ("smoker,age\nsmoker,40\nnever,50\n", ["smoker", "age"], 2),
        (",a,x\n0,q,1\n1,r,2\n", ["column_1", "a", "x"], 2),
        ("a,x\n\nq,unknown\nq,1\nr,2\n", ["a", "x"], 3),
        ("kind,x\npart,1\ntotal,2\npart,3\ntotal,4\n", ["kind", "x"], 4),
        ("Sales,,Costs,\na,b,c,d\n1,2,3,4\n5,6,7,8\n", ["a", "b", "c", "d"], 2),
        (",Sales,Costs\na,b,c\n1,2,3\n5,6,7\n", ["a", "b", "c"], 2),
        ("Made,2024-05-01,\nBy,Sales,\na,b,c\n1,2,3\n5,6,7\n", ["a", "b", "c"], 2),
        ("a,tags\n" + "q,r;s\n" * 9, ["a", "tags"], 9),
        ("a,tags\n" + "q,r|s\n" * 9, ["a", "tags"], 9),
        ("Sales, May\na|x\n" + "q|1,5\n" * 9, ["a", "x"], 9),
    ],
)
def test_the_header_and_the_data_are_told_apart(content, names, rows):
    table = read(content)
    assert (table.names, len(table)) == (names, rows)


@pytest.mark.parametrize(
    ("content", "ages"),
    [
        ('age\n25\n""\n75\n', ["25", "", "75"]),
        ('age\n\n25\n\n75\n""\n\n', ["", "25", "", "75", ""]),
        ('Title\n\nage,a\n25,"x\n\ny"\n,\n\n75,z\n\n', ["25", "", "", "75"]),
        ("age\ta\r\n25\tx\r\n\t\r\n75\tz\r\n", ["25", "", "75"]),
        ("age,a\n25,x\nage,a\n50,y\n\n75,z\n", ["25", "", "50", "", "75"]),
        (",age\n0,25\n1,\n2,75\n", ["25", "", "75"]),
    ],
)
def test_predictions_line_up_with_their_rows(content, ages, tmp_path, capsys):
    (tmp_path / "t.csv").write_text(content)
    settings = TableSettings(data=str(tmp_path / "t.csv"))
    print_predictions(settings, lambda table: np.zeros(len(table)))
    assert [row["age"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))] == ages


def test_whatever_is_skipped_is_named(tmp_path, capsys):
    (tmp_path / "t.csv").write_text("Prices in May\n" + CLEAN)
    (tmp_path / "more.txt").write_text(CLEAN)
    read_file(tmp_path, TableSettings())
    log = capsys.readouterr().err
    assert "more.txt" in log
    assert "1 line above the header" in log


def test_a_plain_layout_keeps_every_row():
    assert len(read("a,x\n,EUR\nq,1\nr,2\nTotal,3\n", plain=True)) == 4
    assert read("400,402\n1,2\n", plain=True).names == ["400", "402"]


def test_a_bound_counts_as_its_number():
    table = read("a;x\nq;3+\nq;<0,5\nq;>= 10\nq;5 or more\nq;2\n")
    assert table.numbers("x").tolist() == [3, 0.5, 10, 5, 2]


def test_adults_raw_files_load_as_they_are(real_data):
    train, test = map(reading.read_table, adult.find(files_in(real_data / "census")))
    assert (len(train), len(test), tuple(test.names)) == (32_561, 16_281, adult.COLUMNS)
    assert test.numbers("age")[0] == 25
