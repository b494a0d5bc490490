"""Tasks, leaks, splits and folds."""

import dataclasses
import itertools

import numpy as np
import pytest

from common import UserError
from common.data import Schema, TaskSettings, infer_schema
from common.data.tables import splitting
from common.data.tables.reading import from_columns

RANDOM = np.random.default_rng(0)
NOISE = RANDOM.normal(size=120)


def schema_of(columns, **flags):
    table = from_columns({"noise": NOISE, **columns}, "t")
    return Schema.load(infer_schema(table, TaskSettings(label="y", **flags)).dump())


@pytest.mark.parametrize(
    ("values", "task"),
    [
        (["yes", "no", "None"], "binary"),
        (["none", "mild", "severe"], "multiclass"),
        ([3, 4, 5, 6], "multiclass"),
        ([0.5, 1.0, 1.5], "regression"),
        ([f"${i},000" for i in range(1, 41)], "regression"),
    ],
)
def test_the_task_is_inferred_and_said(values, task, capsys):
    assert schema_of({"y": np.resize(values, 120)}).label.task == task
    assert f"The task is {task}" in capsys.readouterr().err


@pytest.mark.parametrize("word", ["NA", "n/a", "null", "Missing", "-"])
@pytest.mark.parametrize("others", [["AS", "EU"], ["AS", "EU", "SA"]])
def test_a_word_that_may_be_a_class_must_be_settled(word, others):
    columns = {"y": np.resize([*others, word, ""], 120)}
    with pytest.raises(UserError, match="--na_label=class"):
        schema_of(columns)
    table = from_columns({"y": [word, ""]}, "t")
    kept, dropped = (schema_of(columns, na_label=each).label for each in ("class", "missing"))
    assert set(kept.values) == {*others, word}
    assert np.isnan(kept.encode(table)).tolist() == [False, True]
    assert np.isnan(dropped.encode(table)).all()


def test_an_input_that_has_both_none_and_blanks_tells_them_apart():
    schema = schema_of({"y": NOISE > 0, "pool": np.resize(["None", "", "Big"], 120)})
    assert schema.categorical["pool"] == ["big", "none"]


def with_dash(meaning, **columns):
    table = from_columns({name: np.resize(each, 120) for name, each in columns.items()}, "t")
    table = dataclasses.replace(table, dash=meaning)
    return table, Schema.load(infer_schema(table, TaskSettings(label="y")).dump())


@pytest.mark.parametrize("dash", ["-", "\u2013", "$ -", "$   -", "- €"])
@pytest.mark.parametrize("values", [["1.5", "2.5"], ["1", "2"]])
def test_a_dash_in_a_numeric_label_must_be_settled(dash, values):
    columns = {"x": NOISE, "y": [dash, *values]}
    with pytest.raises(UserError, match="--dash=zero or --dash=missing"):
        with_dash("", **columns)
    for meaning, expected in (("zero", 0), ("missing", np.nan)):
        table, schema = with_dash(meaning, **columns)
        np.testing.assert_equal(schema.label.encode(table)[0], expected)


def test_a_dash_in_an_input_is_missing_only_if_the_column_writes_its_zeros():
    for meaning, values, expected in (("", [0, 7], np.nan), ("zero", [5, 7], 0)):
        table, schema = with_dash(meaning, x=["-", *values], y=[0, 1])
        np.testing.assert_equal(schema.encode(table).numbers[0, 0], expected)
    with pytest.raises(UserError, match="--dash=zero"):
        with_dash("", x=["-", 5, 7], y=[0, 1])
    with pytest.raises(UserError, match="--dash=zero"):
        with_dash("", x=[0, 5, 7], y=[0, 1])[1].encode(from_columns({"x": ["-"]}, "t"))


def test_a_label_that_does_not_fit_its_task_is_refused():
    with pytest.raises(UserError, match="a regression predicts numbers"):
        schema_of({"y": list("abc") * 40}, task="regression")
    with pytest.raises(UserError, match="120 values in 120 rows"):
        schema_of({"y": [f"name {i}" for i in range(120)]})


def test_classes_keep_their_spelling_and_a_new_one_is_marked():
    label = schema_of({"y": ["Cat", "Cat", "CAT", "Dog", "Eel", "Eel"] * 20}).label
    assert label.values == ["Cat", "Dog", "Eel"]
    codes = label.encode(from_columns({"y": ["eel", "fox", ""]}, "t"))
    np.testing.assert_array_equal(codes, [2, -1, np.nan])


@pytest.mark.parametrize("kind", ["binary", "multiclass", "regression"])
def test_only_a_column_that_gives_the_label_away_is_warned_of(kind, capsys):
    cause = np.random.default_rng(1).normal(size=120)
    y = {"binary": cause > 0, "multiclass": np.digitize(cause, [-1, 1]), "regression": cause}[kind]
    schema_of({"y": y, "helpful": cause + NOISE / 2, "refund": np.exp(cause)})
    assert "--exclude_columns=refund.\n" in capsys.readouterr().err


def test_a_split_by_time_puts_the_future_last():
    days = [f"{day}/{month}/2024" for month in range(1, 6) for day in range(1, 21)] * 2
    table = from_columns({"day": days, "rank": [*range(100)] * 2}, "t")
    ranks = [set(part.numbers("rank")) for part in splitting.split(table, True, by_time="Day")]
    assert ranks == [set(range(80)), set(range(80, 90)), set(range(90, 100))]


def test_no_group_is_in_two_splits_or_two_folds():
    table = from_columns({"who": np.random.default_rng(0).integers(40, size=300)}, "t")
    splits = splitting.split(table, True, by_group="who")
    folds = splitting.folds_of(table, np.zeros(300), 5, by_group="who")
    for parts in (splits, [table.take(np.flatnonzero(folds == i)) for i in range(5)]):
        assert sum(map(len, parts)) == 300
        assert min(map(len, parts)) > 20
        for one, other in itertools.combinations(parts, 2):
            assert not set(one.categories("who")) & set(other.categories("who"))
