"""One table gives the same inputs however a spreadsheet, pandas or a person has written it."""

import datetime
import io
import re
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings, strategies as st

from common import UserError, tf
from common.base.flags import InMemory
from common.data import PredictionSettings, RawColumns, Schema, infer_schema, read_file
from common.data.files.archives import File
from common.data.tables import blocks, reading
from common.data.tables.folds import labelled
from common.data.tables.reading import from_columns
from common.data.tables.targets import Classes

CASES = Path(__file__).parent / "cases"


def inferred(source, label="y", **flags):
    settings = PredictionSettings(label=label, **flags)
    if isinstance(source, dict):
        table = from_columns(
            {"y": np.resize([0, 1], len(next(iter(source.values()))))} | source, "t"
        )
    else:
        table = read_file(source, settings)
    return table, Schema.load(infer_schema(table, settings).dump())


def cells(path, **flags):
    return read_file(path, PredictionSettings(**flags)).cells.to_pydict()


@pytest.mark.parametrize(
    ("trained", "given", "ids"),
    [
        (["00410", "02980"], ["410", "2980.0", "'00410", '="02980"', "41"], [1, 2, 1, 2, 0]),
        (["False", "True"], ["1", "0", "1.0", "WAHR", "10"], [2, 1, 2, 2, 0]),
        (["3", "30", "4.5"], ["3.0", "30,0", "4.50", "4,5", "300"], [1, 2, 3, 3, 0]),
        (["001", "01"], ["001", "01", "1"], [1, 2, 0]),
    ],
)
def test_a_respelled_category_is_the_same_one_in_the_export_too(trained, given, ids):
    _, schema = inferred({"x": trained * 6}, categorical_columns="x")
    assert schema.encode(from_columns({"x": given}, "t")).categories[:, 0].tolist() == ids
    assert RawColumns(schema).encode({"x": tf.constant(given)})[1].numpy()[:, 0].tolist() == ids


def test_true_is_1_in_a_column_of_numbers_and_in_the_label():
    _, schema = inferred({"x": [0, 0, 1] * 4})
    table = from_columns({"x": [True, False], "y": [False, True]}, "t")
    assert schema.encode(table).numbers[:, 0].tolist() == [1, 0]
    assert schema.label.encode(table).tolist() == [0, 1]


@pytest.mark.parametrize("form", ["{} kW", "{}kg", "₹{}", "EUR {}", "Rs. {}", "{} m²", "{} km/h"])
def test_a_number_with_a_unit_is_a_number(form, capsys):
    written = [form.format(f"{7 * i:,}") for i in range(130, 170)]
    table, schema = inferred({"x": written, "y": written})
    assert schema.encode(table).numbers[:, 0].tolist() == list(range(910, 1190, 7))
    assert schema.label.encode(table).tolist() == list(range(910, 1190, 7))
    other = schema.encode(from_columns({"x": ["5", "5 hp"]}, "t")).numbers[:, 0]
    np.testing.assert_array_equal(other, [5, np.nan])
    assert "'5 hp', not a number" in capsys.readouterr().err


def test_mixed_units_and_multipliers_are_not_read_as_bare_numbers():
    mixed = [f"{i} {('kg', 'lb')[i % 2]}" for i in range(40)]
    thousands = [f"{i}k" if i % 4 else f"{20 * i}" for i in range(40)]
    _, schema = inferred({"mixed": mixed, "thousands": thousands, "x": [1, 2] * 20})
    assert list(schema.numeric) == ["x"]
    assert "several units (kg, lb)" in schema.ignored["mixed"]


@pytest.mark.parametrize(
    ("name", "label", "inputs"),
    [
        ("houses", "price", {"area", "city", "sold_trend"}),
        ("reviews", "unhappy", {"plan", "review"}),
        ("percent_twin", "won", {"shots", "goals", "goals_percent"}),
        ("percent_twin", "Goals %", {"shots", "goals", "won"}),
        ("rupees", "tip", {"bill", "guests"}),
        ("unit_after_number", "price", {"power", "doors"}),
    ],
)
def test_these_columns_are_inputs(name, label, inputs):
    _, schema = inferred(CASES / f"{name}.csv", label)
    assert {*schema.numeric, *schema.categorical, *schema.text} >= inputs


def test_a_column_keeps_its_name_in_a_file_that_lacks_its_twin(tmp_path):
    _, schema = inferred(CASES / "percent_twin.csv", "Goals")
    (tmp_path / "f.csv").write_text("Shots,Goals %,Won\n8,25,no\n")
    table = read_file(tmp_path / "f.csv", PredictionSettings()).named_as(schema.columns)
    assert schema.encode(table).numbers.tolist() == [[25, 8]]


def test_a_column_keeps_its_name_in_a_scored_file_too(tmp_path):
    _, schema = inferred(CASES / "percent_twin.csv", "won", exclude_columns="goals")
    (tmp_path / "f.csv").write_text(f"Shots,Goals %,Won\n8,25,{schema.label.positive}\n")
    _, features, labels = labelled(read_file(tmp_path / "f.csv", PredictionSettings()), schema)
    assert (features.numbers.tolist(), labels.tolist()) == ([[25, 8]], [1])


def test_a_label_of_n_a_with_dots_is_missing():
    table, schema = inferred({"x": [1, 5, 7] * 30, "y": ["yes", "no"] * 42 + ["n.a.", "N.A."] * 3})
    assert schema.label.task == "binary"
    assert np.isnan(schema.label.encode(table)).sum() == 6
    stored = Classes("y", ["yes", "no", "n.a."], [0.4, 0.4, 0.2])  # A run that has it as a class.
    assert stored.encode(table)[-1] == 2


def test_a_second_header_is_not_data(capsys):
    table, schema = inferred(CASES / "survey_two_headers.csv", "Would you come back?")
    assert (schema.label.task, table.lines[0]) == ("binary", 3)
    assert "line 2" in capsys.readouterr().err


def saved(tmp_path, rows, formats=None, merged=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for name, number_format in (formats or {}).items():
        book.active[name].number_format = number_format
    for name in merged:
        book.active.merge_cells(name)
    book.save(tmp_path / "f.xlsx")
    return tmp_path / "f.xlsx"


def test_a_percentage_is_read_as_its_csv_shows_it(tmp_path):
    rows = [["a", "rate"], ["p", 0.15], ["q", 0.07], ["r", 1], ["s", 9]]
    path = saved(tmp_path, rows, {"B2": "0%", "B3": "0.0%", "B4": "0%", "B5": '0"%"'})
    assert cells(path)["rate"] == ["15%", "7%", "100%", "9"]
    assert cells(path, reader_version=1)["rate"][0] == "0.15"


def test_a_merged_cell_fills_the_data_but_not_the_title(tmp_path):
    rows = [["Sales"], ["a", "b", "c"], ["p", 1, 2], [None, 3, None], ["q", 5, 6]]
    path = saved(tmp_path, rows, merged=["A1:C1", "A3:A4", "B4:C4"])
    assert cells(path) == {"a": list("ppq"), "b": list("135"), "c": list("236")}


def test_a_formula_with_no_saved_value_is_refused_unless_it_is_a_total(tmp_path):
    with pytest.raises(UserError, match=r"formula in cell B3 .* no saved value"):
        cells(saved(tmp_path, [["a", "b"], ["p", 1], ["q", "=B2*2"]]))
    assert cells(saved(tmp_path, [["a", "b"], ["p", 1], ["Total", "=B2"]]))["b"] == ["1"]


def test_a_strict_workbook_is_read(tmp_path):
    usual = saved(tmp_path, [["a", "b"], ["p", 1]])
    with zipfile.ZipFile(usual) as old, zipfile.ZipFile(tmp_path / "s.xlsx", "w") as new:
        for name in old.namelist():
            pattern = rb"http://schemas.openxmlformats.org/(spreadsheetml|officeDocument)/2006/"
            new.writestr(name, re.sub(pattern, rb"http://purl.oclc.org/ooxml/\1/", old.read(name)))
    assert cells(tmp_path / "s.xlsx") == cells(usual)


def test_a_duration_is_in_hours_in_every_format(tmp_path):
    spans = [datetime.timedelta(minutes=90), datetime.timedelta(hours=26)]
    paths = [saved(tmp_path, [["a", "x"], *(["p", span] for span in spans)]), tmp_path / "f.csv"]
    pd.DataFrame({"a": "p", "x": spans}).to_csv(paths[1], index=False)
    for unit in ("s", "ns"):
        paths.append(tmp_path / f"{unit}.parquet")
        pq.write_table(pa.table({"x": pa.array(spans, pa.duration(unit))}), paths[-1])
    for path in paths:
        assert read_file(path, PredictionSettings()).numbers("x").tolist() == [1.5, 26]


@pytest.mark.parametrize("name", [None, "row"])
@pytest.mark.parametrize("how", ["parquet", "csv", "memory"])
def test_a_pandas_index_is_no_input(tmp_path, how, name):
    index = pd.Index(np.random.default_rng(0).choice(9000, 40, replace=False), name=name)
    frame = pd.DataFrame({"x": [1.5, 2.5] * 20, 7: ["a", 3] * 20, "y": [0, 1] * 20}, index)
    if how == "memory":
        source = InMemory.of(frame)
    else:
        frame = frame.rename_axis(None) if how == "csv" else frame
        getattr(frame.rename(columns=str).astype({"7": str}), f"to_{how}")(source := tmp_path / "f")
    assert sorted(inferred(source)[1].columns) == ["7", "x"]


def test_parquet_that_expands_too_far_is_refused(tmp_path):
    column = pa.DictionaryArray.from_arrays(np.zeros(5000, np.int32), ["x" * 100_000])
    pq.write_table(pa.table({"a": column}), tmp_path / "f", compression="zstd")
    with pytest.raises(UserError, match="expands to more than"):
        cells(tmp_path / "f")


LINES = ["p,1,x"] * 9 + ['"q, ""r""",2, y ', ' "s,t",3,z', '"u\nv",4,w', "", ",,", "a,b,c"]
LINES += ["Total,9,", ",total,9", "A note", "A note,,", "p,1,x,", "p,1", '"p"q,1,x', ",5,"]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(LINES), max_size=14), st.booleans(), st.booleans())
def test_the_fast_reader_gives_the_same_rows_as_the_slow_one(lines, keep_blank, plain):
    content = "\n".join(["a,b,c", *["p,1,x"] * 210, *lines]).encode()

    def read(top_lines):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(blocks, "TOP_LINES", top_lines)
            patch.setattr(blocks, "BLOCK_LINES", 3)
            file = File("t", lambda: io.BytesIO(content))
            try:
                table = reading.joined(list(reading.read_chunks(file, plain, "", keep_blank)))
            except UserError:
                return "refused"
            return table.cells.to_pydict(), table.lines.tolist()

    assert read(205) == read(1000)
