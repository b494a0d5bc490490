"""Tasks, leaks, splits and folds."""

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
