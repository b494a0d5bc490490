import dataclasses
import io
import json

import numpy as np
import pytest

from common.base.errors import UserError
from common.data.files.archives import File
from common.data.tables.inference import infer_schema
from common.data.tables.reading import from_columns, read_table
from common.data.tables.schema import Schema
from common.data.tables.settings import ColumnSettings
from common.data.tables.synthetic import synthetic_census

ROWS = range(40)
COLUMNS = {
    "id": [1000 + i for i in ROWS],
    "email": [f"{i}@example.org" for i in ROWS],
    "price": [None if i == 3 else i * 37.5 for i in ROWS],
    "rooms": [i % 4 for i in ROWS],
    "zip": [("01234", "09876")[i % 2] for i in ROWS],
    "colour": [("Red", "red", "Blue", "?")[i % 4] for i in ROWS],
    "planet": ["Earth" for _ in ROWS],
    "gender": ["MF"[i % 2] for i in ROWS],
    "sold": [("YES", "no.", "Yes")[i % 3] for i in ROWS],
}


def infer(**flags):
    return infer_schema(from_columns(COLUMNS, "t"), ColumnSettings(**{"label": "Sold", **flags}))


def test_each_column_is_recognised():
    schema = infer()
    assert list(schema.numeric) == ["price", "rooms"]
    assert schema.categorical == {
        "colour": ["red", "blue"],
        "gender": ["f", "m"],
        "zip": ["01234", "09876"],
    }
    assert list(schema.ignored) == ["email", "id", "planet"]
    assert (schema.label.negative, schema.label.positive) == ("no", "yes")
    assert Schema.load(schema.dump()) == schema


def test_the_user_overrules_it():
    schema = infer(numeric_columns="ID", categorical_columns="rooms", exclude_columns="price")
    assert list(schema.numeric) == ["id"]
    assert list(schema.categorical) == ["colour", "gender", "rooms", "zip"]


def test_missing_and_unseen_values_are_encoded():
    new = {"zip": ["5", "09876"], "colour": ["BLUE", ""], "rooms": ["n/a", "9"], "price": [1, 2]}
    features = infer(exclude_columns="gender").encode(from_columns(new, "t"))
    np.testing.assert_array_equal(features.numbers, [[1, np.nan], [2, 9]])
    assert features.categories.tolist() == [[2, 0], [0, 2]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"label": "rooms"}, "must have two values, and rooms has 4"),
        ({"label": "nope"}, "no column nope.*--label"),
        ({"exclude_columns": "prize"}, "no column prize"),
        ({"positive_label": "maybe"}, "must be 'yes' or 'no'"),
        ({"numeric_columns": "colour"}, "line 1: colour is 'Red', not a number"),
    ],
)
def test_mistakes_are_named(flags, message):
    with pytest.raises(UserError, match=message):
        infer(**flags)


def schema_of(columns, **flags):
    columns = {"y": [i % 2 for i in range(len(next(iter(columns.values()))))], **columns}
    return infer_schema(from_columns(columns, "t"), ColumnSettings(label="y", **flags))


def table_of(content, mark=""):
    table = read_table(File("t.csv", lambda: io.BytesIO(content.encode())))
    return dataclasses.replace(table, decimal_separator=mark)


def test_race_and_gender_are_left_out_of_adult_alone():
    adult = {{"gender": "sex"}.get(name, name): v for name, v in synthetic_census(99).items()}
    assert {"race", "sex", "fnlwgt"} <= set(schema_of(adult).ignored)
    assert {"race", "sex"} <= set(schema_of(adult, exclude_columns="").categorical)
    hens = {name: adult[name] for name in ("age", "race", "sex")}
    assert not schema_of(hens).ignored


def test_only_a_word_that_means_id_makes_a_column_one():
    amounts = np.random.default_rng(0).choice(90_000, 40, replace=False)
    inputs = ["amount_paid", "bid", "total_unpaid", "uric_acid"]
    ids = ["CustomerID", "id_number", "loan_id", "userid"]
    schema = schema_of(dict.fromkeys(inputs + ids, amounts) | {"voterid": 15_600_000 + amounts})
    assert list(schema.numeric) == inputs


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        *(("1", "2"), ("0", "1"), ("-1", "1"), ("2.0", "4.0"), ("-", "+"), ("N", "Y"), ("f", "t")),
        *(("Nein", "Ja"), ("<=50K", ">50K"), ("none", "severe"), ("not spam", "spam")),
        *(("unpaid", "paid"), ("rejected", "approved")),
    ],
)
@pytest.mark.parametrize("positives", [10, 30])
def test_the_positive_label_is_the_one_a_person_expects(negative, positive, positives):
    labels = [positive] * positives + [negative] * (39 - positives) + ["?"]
    table = from_columns({"x": [i % 3 for i in ROWS], "approved": labels}, "t")
    schema = infer_schema(table, ColumnSettings(label="approved"))
    expected = [1] * positives + [0] * (39 - positives) + [np.nan]
    np.testing.assert_array_equal(schema.label.encode(table), expected)
    assert f"positive label is {schema.label.positive!r}" in schema.describe()


def test_between_two_other_words_the_rarer_is_positive():
    assert schema_of({"x": [0, 1] * 6, "y": ["m", "m", "f"] * 4}).label.positive == "f"


def test_words_among_numbers_count_as_missing_and_are_named(capsys):
    columns = {
        "children": ["0", "1", "2"] * 12 + ["3+", "3+", "many", "1"],
        "dose": [f"{i}.5" for i in range(30)] + ["<0.1", "trace"] * 5,
    }
    values = schema_of(columns).encode(from_columns(columns, "t")).numbers
    np.testing.assert_allclose(values[-3:], [[3, np.nan], [np.nan, 0.1], [1, np.nan]])
    log = capsys.readouterr().err
    assert "line 39: children is 'many', not a number. It counts as missing." in log
    assert "line 32: dose is 'trace', not a number. It counts as missing, as do 4 more." in log


def trained_on(delimiter, *values):
    rows = [f"{value}{delimiter}{i % 2}" for i, value in enumerate(values * 2)]
    table = table_of("\n".join([f"x{delimiter}y", *rows]))
    return Schema.load(infer_schema(table, ColumnSettings(label="y")).dump())


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("beside", ["7", "2,5", "2.5", "1.000.000"])
@pytest.mark.parametrize(("mark", "value"), [(",", 1.234), (".", 1234)])
def test_another_row_never_changes_how_a_number_is_read(delimiter, beside, mark, value):
    schema = trained_on(";", f"0{mark}5", f"2000{mark}5")
    table = table_of(f'a{delimiter}x\nq{delimiter}"1,234"\nq{delimiter}"{beside}"\n')
    if (mark, beside) in {(",", "2.5"), (".", "2,5"), (".", "1.000.000")}:  # Unlike in training.
        with pytest.raises(UserError, match="--decimal_mark"):
            schema.encode(table)
    else:
        assert schema.encode(table).numbers[0, 0] == pytest.approx(value)


def test_a_file_with_another_decimal_mark_is_read_rightly_or_refused(capsys):
    densities = trained_on(",", "0.99", "1.002")
    german = "a;x\nq;1,001\nq;0,99\n"
    assert densities.encode(table_of(german)).numbers[:, 0] == pytest.approx([1.001, 0.99])
    assert not capsys.readouterr().err

    prices = trained_on(",", "0.99", "2000.5")
    with pytest.raises(UserError, match=r"line 2: x is '1,001'.*\n.*--decimal_mark=comma"):
        prices.encode(table_of(german))
    assert prices.encode(table_of(german, ",")).numbers[0, 0] == pytest.approx(1.001)


def test_a_schema_with_no_saved_mark_reads_each_file_by_itself():
    stored = json.loads(trained_on(",", "0.5", "2000.5").dump())
    del stored["numeric"]["x"]["decimal_mark"]
    schema = Schema.load(json.dumps(stored).encode())
    assert schema.encode(table_of("a;x\nq;1,250\nq;0,5\n")).numbers.tolist() == [[1.25], [0.5]]


def test_an_accent_or_a_space_typed_in_another_way_is_the_same_category():
    columns = {"city": ["São Paulo", "São Paulo", "Sa\u0303o Paulo", "São\u00a0Paulo", "a", "a"]}
    ids = schema_of(columns).encode(from_columns(columns, "t")).categories
    assert ids[:, 0].tolist() == [1, 1, 1, 1, 2, 2]


def test_the_means_centre_each_ramp():
    values = np.random.default_rng(0).exponential(size=400).astype(np.float32)
    column = schema_of({"x": values}).numeric["x"]
    across = (values[:, None] - column.knots[:-1]) / np.diff(column.knots)
    assert column.means == pytest.approx(across.clip(0, 1).mean(axis=0))
