import numpy as np
import pytest

from common.data import DriftCheck, PredictionSettings, infer_schema
from common.data.tables.drift import columns_that_matter
from common.data.tables.reading import from_columns


def houses(rows, seed, **changes):
    random = np.random.default_rng(seed)
    columns = {
        "area": random.lognormal(7.5, 0.35, rows).round(),
        "balance": random.standard_t(3, rows),
        "debt": random.exponential(500, rows) * (random.random(rows) < 0.2),
        "age": np.where(random.random(rows) < 0.2, np.nan, random.integers(18, 80, rows)),
        "city": random.choice(["Braga", "Faro", "Porto"], rows),
        "street": [f"s{n}" for n in random.zipf(1.5, rows)],
        "sold": np.datetime64("2023-01-01") + random.integers(200, size=rows),
        "year": random.integers(2015, 2024, rows),
        "y": random.integers(2, size=rows),
    }
    changed = {name: change(columns[name]) for name, change in changes.items()}
    return from_columns(columns | changed, "t")


def judged(trained, table, tmp_path):
    schema = infer_schema(trained, PredictionSettings(label="y"))
    DriftCheck.fit(schema, trained, schema.encode(trained), list(schema.columns)).save(tmp_path)
    check, features = DriftCheck.load(tmp_path, schema), schema.encode(table)
    check.count(table, features)
    marks = check.marks(table, features)
    assert check.has_marks == marks.astype(bool).any()
    return check.drifted(), marks


@pytest.mark.parametrize(("trained", "new"), [(100, 100), (300, 5), (300, 300), (3000, 1000)])
def test_new_rows_like_the_training_data_pass_even_if_time_has_moved_on(trained, new, tmp_path):
    for seed in range(3):
        later = houses(
            new, seed + 9, sold=lambda days: days + 400, year=lambda years: 0 * years + 2025
        )
        drifted, marks = judged(houses(trained, seed), later, tmp_path)
        assert not drifted
        assert set(marks) == {""}


@pytest.mark.parametrize("odd", [1500, 0, -999, 10**7])
def test_other_units_are_found_whatever_outliers_training_had(odd, tmp_path):
    trained = houses(500, 0, area=lambda areas: np.r_[[odd] * 15, areas[15:]])
    drifted, _ = judged(trained, houses(50, 1, area=lambda areas: areas / 10.76), tmp_path)
    assert list(drifted) == ["area"]
    assert "out of range in 100%" in drifted["area"]


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("city", "PT-13", "unseen"),
        ("city", "", "missing"),
        ("age", "", "missing"),
        ("sold", "", "missing"),
    ],
)
def test_a_column_that_is_mostly_unusual_has_drifted(name, value, kind, tmp_path):
    table = houses(40, 1, **{name: lambda cells: [value] * 40})
    assert judged(houses(300, 0), table, tmp_path)[0][name].startswith(kind)


@pytest.mark.parametrize(("rows", "changed"), [(1, 1), (5, 5), (200, 1), (200, 40)])
def test_in_a_short_file_or_in_some_rows_the_rows_are_marked(rows, changed, tmp_path):
    is_changed = np.arange(rows) < changed
    table = houses(
        rows,
        1,
        area=lambda areas: np.where(is_changed, areas / 10.76, areas),
        city=lambda cities: np.where(is_changed, "PT-13", cities),
    )
    drifted, marks = judged(houses(300, 0), table, tmp_path)
    assert not drifted
    assert marks.tolist() == ["area out of range; city unseen"] * changed + [""] * (rows - changed)


def test_a_column_that_the_model_hardly_uses_is_not_checked():
    assert columns_that_matter({"a": 900.0, "b": 30.0, "noise": 0.5}, 10.0, 1000.0) == ["a", "b"]


def test_a_column_that_does_not_matter_is_named_only_beside_one_that_does():
    trained = houses(300, 0)
    schema = infer_schema(trained, PredictionSettings(label="y"))
    for factor in (1, 0.093):
        check = DriftCheck.fit(schema, trained, schema.encode(trained), ["area"])
        table = houses(40, 1, area=lambda areas, f=factor: areas * f, city=lambda _: ["PT"] * 40)
        check.count(table, schema.encode(table))
        assert ("city" in check.describe("t")) == check.has_marks == (factor != 1)
        assert not any("city" in mark for mark in check.marks(table, schema.encode(table)))
