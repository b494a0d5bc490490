"""A score never includes a row that was trained on, or another row of the same customer."""

import csv
import datetime
import itertools

import numpy as np
import pytest

from common import UserError
from common.data import TaskSettings, infer_schema, load_tables
from common.data.tables import splitting
from common.data.tables.reading import joined


@pytest.fixture
def save(tmp_path):
    def save(columns, name="table.csv", **dialect):
        with open(tmp_path / name, "w", newline="") as file:
            csv.writer(file, **dialect).writerows([columns, *zip(*columns.values(), strict=True)])
        return str(tmp_path / name)

    return save


@pytest.fixture
def load(save):
    def load(columns, **flags):
        settings = TaskSettings(data=save(columns), label="y", **flags)
        tables = load_tables(settings)
        return tables, infer_schema(joined([tables.train, tables.validation]), settings)

    return load


def people(count, copies=1, seed=0):
    """Each person's label is noise."""
    random = np.random.default_rng(seed)
    columns = {
        "x": random.normal(size=count).round(6),
        "income": random.choice(90_000, count, replace=False),
        "city": random.choice(["New York", "Oslo", "Rome"], count),
        "y": random.integers(2, size=count),
    }
    return {name: np.tile(values, copies) for name, values in columns.items()}


def passengers(count, seed=0):
    random = np.random.default_rng(seed)
    rank, sex = random.integers(1, 4, count), random.choice(["f", "m"], count)
    return {"class": rank, "sex": sex, "y": random.random(count) < 0.1 * rank + 0.5 * (sex == "f")}


def assert_apart(tables, name, by_group=""):
    """No value of the column is in two splits or two folds."""
    learned = joined([tables.train, tables.validation])
    folds = splitting.folds_of(learned, learned.numbers("y"), 5, by_group)
    in_folds = [learned.take(np.flatnonzero(folds == i)) for i in range(5)]
    for parts in ([tables.train, tables.validation, tables.test], in_folds):
        assert all(parts)
        for one, other in itertools.combinations(parts, 2):
            assert not set(one.numbers(name)) & set(other.numbers(name))


@pytest.mark.parametrize(("copies", "test_rows"), [(2, 40), (25, 625)])
def test_copies_stay_together_whatever_their_ids_case_and_spacing(load, copies, test_rows):
    columns = people(100, copies)
    rows = range(100 * copies)
    columns["city"] = [
        c.upper().replace(" ", "  ") if i > 99 else c for i, c in enumerate(columns["city"])
    ]
    columns["x"] = [f"{x:.8f}" if i > 99 else x for i, x in enumerate(columns["x"])]
    columns |= {"serial": rows, "ref": [f"r{i}" for i in rows], "batch": [i // 100 for i in rows]}
    tables, schema = load(columns, exclude_columns="batch")
    assert_apart(tables, "x")
    assert len(tables.test) == test_rows
    assert list(schema.numeric) == ["income", "x"]


def test_a_table_without_duplicates_is_split_as_if_nothing_were_grouped(load):
    grouped, plain = (load(people(200), group_duplicates=each)[0] for each in (True, False))
    assert grouped.test.lines.tolist() == plain.test.lines.tolist()
    folds = [splitting.folds_of(t.train, t.train.numbers("y"), 5) for t in (grouped, plain)]
    np.testing.assert_array_equal(*folds)


@pytest.mark.parametrize("groups", [8, 300])
def test_copies_in_different_groups_stay_together(load, groups):
    site = np.random.default_rng(1).integers(groups, size=400)
    tables, _ = load(people(200, 2) | {"site": site}, split_by_group="site")
    assert_apart(tables, "x", "site")
    assert_apart(tables, "site", "site")


def test_a_split_by_time_scores_no_copy_and_trains_on_no_future(load, capsys):
    columns = {name: np.r_[each, each[:20]] for name, each in people(280).items()}
    tables, _ = load(columns | {"day": range(300)}, split_by_time="day")
    assert tables.test.numbers("day").tolist() == list(range(270, 280))
    assert "not scoring 20" in capsys.readouterr().err


def visits(name="customer_id", spelling="C{}"):
    random = np.random.default_rng(1)
    ids = np.tile(random.choice(9000, 80, replace=False), 5)
    columns = people(80, 5) | {"basket": random.integers(10, 99, 400)}
    return columns | {name: [spelling.format(each) for each in ids]}


@pytest.mark.parametrize(
    ("name", "spelling"), [("customer_id", "C{}"), ("patient", "{}"), ("who", "a{}"), ("k", "{}.0")]
)
def test_a_repeated_id_stays_together_and_is_no_input(load, name, spelling):
    columns = visits(name, spelling)
    columns["income"] //= 1000
    tables, schema = load(columns)
    assert_apart(tables, "x")
    assert list(schema.ignored) == [name]


def test_an_excluded_id_still_stays_together(load):
    assert_apart(load(visits(), exclude_columns="customer_id")[0], "x")


def test_an_id_that_is_named_as_a_category_is_one(load):
    tables, schema = load(visits(), categorical_columns="customer_id")
    assert "customer_id" in schema.categorical
    assert set(tables.test.categories("customer_id")) <= set(tables.train.categories("customer_id"))


def test_a_split_by_time_with_no_new_ids_is_refused(load):
    with pytest.raises(UserError, match="--categorical_columns=customer_id"):
        load(visits() | {"day": range(400)}, split_by_time="day")


@pytest.mark.parametrize("cause", ["city", "age", "dose"])
def test_a_column_that_really_decides_the_label_is_an_input(load, cause):
    random = np.random.default_rng(0)
    city, age = random.integers(30, size=600), random.integers(18, 90, 600)
    dose = random.integers(60, size=600) * (random.random(600) < 0.5)
    y = {"city": city % 2, "age": 3 * age + random.normal(size=600), "dose": 1 * (dose > 0)}[cause]
    tables, schema = load({"city": [f"c{i}" for i in city], "age": age, "dose": dose, "y": y})
    assert not schema.ignored
    assert len(tables.test) == pytest.approx(60, abs=2)


def test_natural_repeats_are_both_trained_on_and_scored(load):
    tables, _ = load(passengers(600))
    for split in (tables.train, tables.test):
        assert len(set(zip(split.categories("class"), split.categories("sex"), strict=True))) == 6


def joined_columns(*parts):
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def test_eval_data_leaves_no_row_unused_and_scores_no_trained_row(load, save):
    def dated(columns, spelling):
        days = (
            datetime.date(2024, 1, 1) + datetime.timedelta(int(i) % 365) for i in columns["income"]
        )
        return columns | {"day": [day.strftime(spelling) for day in days]}

    old, new = people(200), people(30, seed=1)
    saved_again = dated({n: v[::-1] for n, v in joined_columns(old, new).items()}, "%d.%m.%y")
    saved_again["x"] = [f"{x:.7f}".replace(".", ",") for x in saved_again["x"]]
    later = save(dict(reversed(saved_again.items())) | {"id": range(230)}, "new.csv", delimiter=";")
    tables, _ = load(dated(old, "%Y-%m-%d") | {"id": range(200)}, eval_data=later)
    assert len(tables.train) + len(tables.validation) == 200
    assert sorted(tables.test.numbers("x")) == sorted(new["x"])


def test_eval_data_scores_no_customer_that_was_trained_on(load, save):
    columns = visits()
    later = people(20, seed=5) | {"basket": range(20)}
    later["customer_id"] = [*columns["customer_id"][:15], *"vwxyz"]
    tables, _ = load(columns, eval_data=save(later, "new.csv"))
    assert list(tables.test.categories("customer_id")) == [*"vwxyz"]


@pytest.mark.parametrize("ages", [1, 30, 100])
def test_new_rows_that_equal_trained_ones_by_chance_are_scored(load, save, ages):
    old, new = (
        passengers(count, seed)
        | {"age": np.random.default_rng(seed + 9).integers(ages, size=count)}
        for count, seed in ((600, 0), (200, 1))
    )
    for later in (new, joined_columns(old, new)):
        assert len(load(old, eval_data=save(later, "new.csv"))[0].test) == 200


def test_a_quantity_that_is_mostly_zero_is_not_an_id(real_data):
    tables = load_tables(TaskSettings(data=str(real_data / "census")))
    assert (tables.train.id_columns, len(tables.test)) == ((), 16_281)
