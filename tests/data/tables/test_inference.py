import numpy as np
import pytest

from common.base.errors import UserError
from common.data.tables.inference import ColumnSettings, infer_schema
from common.data.tables.reading import from_columns
from common.data.tables.schema import Schema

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
    assert schema.categorical == {"colour": ["red", "blue"], "zip": ["01234", "09876"]}
    assert list(schema.ignored) == ["email", "gender", "id", "planet"]
    assert (schema.label.negative, schema.label.positive) == ("no", "yes")
    assert Schema.load(schema.dump()) == schema


def test_the_user_overrules_it():
    schema = infer(numeric_columns="ID", categorical_columns="rooms", exclude_columns="price")
    assert list(schema.numeric) == ["id"]
    assert list(schema.categorical) == ["colour", "gender", "rooms", "zip"]


def test_missing_and_unseen_values_are_encoded():
    new = {"zip": ["5", "09876"], "colour": ["BLUE", ""], "rooms": ["n/a", "9"], "price": [1, 2]}
    features = infer().encode(from_columns(new, "t"))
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
