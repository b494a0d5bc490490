import dataclasses
import functools

import numpy as np
import pytest

from common.data import infer_schema, with_automatic_defaults
from common.data.tables.reading import from_columns
from recipes import census


@functools.cache
def table_of(task, rows):
    random = np.random.default_rng(0)
    classes = {"binary": 2, "multiclass": 3, "regression": 1000}[task]
    table = from_columns({"x": random.random(rows), "y": random.integers(classes, size=rows)}, "t")
    return infer_schema(table, census.Settings(label="y")), table


def resolved(task, rows, **flags):
    return with_automatic_defaults(census.Settings(**flags), *table_of(task, rows))


@pytest.mark.parametrize(
    ("task", "rows", "expected"),
    [
        ("binary", 100, (300, 0.3, 0.003, 0.3)),
        ("binary", 20_000, (666, 0.3, 0.009, 4.0)),
        ("multiclass", 100, (600, 0.3, 0.003, 0.3)),
        ("multiclass", 10_000, (2000, 0.1, 0.009, 1.0)),
        ("regression", 2000, (600, 0.0, 0.0051, 0.3)),
        ("regression", 12_000, (1000, 0.0, 0.024, 0.3)),
    ],
)
def test_the_defaults_follow_the_task_and_the_number_of_rows(task, rows, expected):
    got = resolved(task, rows)
    assert (got.train_steps, got.dropout, got.learning_rate, got.column_rate_scale) == expected
    assert got.members == (10 if task == "multiclass" else 5)
    assert resolved(task, rows, dropout=-1.0, train_steps=0) == got
    assert with_automatic_defaults(got, *table_of(task, rows)) == got


def test_a_given_value_is_kept_even_if_it_equals_the_plain_default():
    given = {"learning_rate": 0.003, "dropout": 0.0, "train_steps": 2000, "embedding_dim": 8}
    given |= {"column_rate_scale": 10.0, "epochs_between_evals": 7, "members": 5}
    assert given.items() <= dataclasses.asdict(resolved("multiclass", 10_000, **given)).items()
    assert resolved("binary", 100, train_steps=0, train_epochs=2.0).total_steps(5) == 10


def test_only_a_small_table_of_automatic_length_stops_early():
    assert resolved("binary", 100).patience == 6
    assert resolved("binary", 100, patience=0).patience == 0
    assert resolved("binary", 100, train_steps=300).patience == 0
    assert resolved("binary", 100, train_epochs=50.0).patience == 0
    assert resolved("binary", 20_000).patience == 0


def test_a_long_run_gets_a_lower_learning_rate():
    rates = [resolved("binary", 20_000, train_steps=n).learning_rate for n in (1000, 1500, 10**5)]
    assert rates == [0.009, 0.006, 0.003]


def test_only_the_default_embedding_size_shrinks_for_very_many_columns():
    schema, table = table_of("binary", 100)
    schema = dataclasses.replace(schema, categorical={f"c{i}": ["a"] for i in range(999)})
    for flags, width in (({}, 2), ({"embedding_dim": 8}, 8)):
        settings = with_automatic_defaults(census.Settings(**flags), schema, table)
        assert settings.embedding_dim == width
