import dataclasses
import datetime
import json

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from common import UserError, tf
from common.data import Schema, TaskSettings, infer_schema
from common.data.tables.dates import Dates
from common.data.tables.reading import from_columns

DAYS = ["%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d.%m.%Y", "%d/%m/%y", "%d-%b-%y", "%A, %B %d, %Y"]
TIMES = ["", " %H:%M:%S", " %I:%M:%S %p", "T%H:%M:%S.%f+02:00", " at %H:%M:%S GMT"]


def parts_of(moment):
    hours = moment.hour + moment.minute / 60 + moment.second / 3600
    days = (moment.date() - datetime.date(1970, 1, 1)).days
    return [days + hours / 24, moment.timetuple().tm_yday, moment.isoweekday(), hours]


def table_of(cells, **flags):
    return dataclasses.replace(from_columns({"when": cells}, "t"), **flags)


def read(column, cells, **flags):
    return column.read(table_of(cells, **flags), "when", warn=lambda _: None)


def read_both_ways(column, cells):
    """An exported model must agree with --mode=predict."""
    values = read(column, cells)
    np.testing.assert_allclose(column.read_in_graph(tf.constant(cells)), values, 1e-6)
    return values


def assert_refused_both_ways(column, cell, flag):
    with pytest.raises(UserError, match=flag):
        read(column, [cell])
    with pytest.raises(tf.errors.InvalidArgumentError, match="ambiguous"):
        column.read_in_graph(tf.constant([cell]))


def trained_on(cells, **flags):
    return schema_of(cells, **flags).dates["when"]


@settings(max_examples=15)
@given(st.datetimes(datetime.datetime(1940, 1, 1), datetime.datetime(2039, 12, 31)))
def test_any_moment_in_any_spelling_comes_back(moment):
    midnight = datetime.datetime.combine(moment, datetime.time())
    cells = [moment.strftime(day + time) for day in DAYS for time in TIMES]
    expected = [parts_of(moment if time else midnight) for _ in DAYS for time in TIMES]
    np.testing.assert_allclose(read(Dates("dmy", {}), cells), expected)


def test_an_exported_model_reads_odd_spellings_as_training_does():
    spelled = {
        "March 5th 2024, 3 pm": (2024, 3, 5, 15),
        "5. März 2024 14:30 Uhr": (2024, 3, 5, 14, 30),
        "5 de marzo de 2024": (2024, 3, 5),
        "Tue Mar  5 00:10:00 +0000 2024": (2024, 3, 5, 0, 10),
        "3/5/24 12:10\u202fAM": (2024, 3, 5, 0, 10),
        "2024年3月5日": (2024, 3, 5),
        "Mar-24": (2024, 3, 1),
        "2024-03": (2024, 3, 1),
        "2:30pm": (1970, 1, 1, 14, 30),
    }
    no_dates = ["", "n/a", "2023-02-29", "13/13/2020", "25:00", "=1 2|", "may", "1 2 3 4 5 6 7"]
    cells = [*spelled, *no_dates]
    expected = [parts_of(datetime.datetime(*each)) for each in spelled.values()]
    expected += [[np.nan] * 4] * len(no_dates)
    np.testing.assert_allclose(read_both_ways(Dates("mdy", {}), cells), expected)


def schema_of(cells, **flags):
    table = from_columns({"when": cells * 6, "y": [0, 0, 1] * 2 * len(cells)}, "t")
    table = dataclasses.replace(table, **flags)
    return Schema.load(infer_schema(table, TaskSettings(label="y")).dump())


@pytest.mark.parametrize("cells", [["2020.1", "2021.2"], ["10-14", "15-19"], ["jan", "feb"]])
def test_numbers_ranges_and_names_are_no_dates(cells):
    assert not schema_of(cells).dates


def test_the_order_is_saved_and_a_file_in_another_is_refused(capsys):
    schema = schema_of(["25/12/2020", "01/02/2021"])
    assert "--date_order" not in capsys.readouterr().err
    assert list(schema.numeric) == ["when_trend", "when_day_of_year", "when_day_of_week"]
    assert schema.encode(from_columns({"when": ["03/02/2021"]}, "t")).numbers[0, 1] == 34
    with pytest.raises(UserError, match=r"line 2.*\n.*--date_order=mdy"):
        schema.encode(from_columns({"when": ["03/02/2021", "12/25/2021"]}, "t"))


@pytest.mark.parametrize("spelling", ["01/{:02}/2021", "1.{}.2021", "01-{:02}-21 10:30"])
def test_an_order_that_nothing_shows_must_be_named(spelling):
    cells = [spelling.format(month) for month in range(1, 13)]
    with pytest.raises(UserError, match="--date_order=dmy"):
        schema_of(cells)
    assert read_both_ways(trained_on(cells, date_order="dmy"), ["05/07/2021"])[0, 1] == 186


def test_a_full_month_shows_which_number_is_the_day():
    assert trained_on([f"{day:02}/03/21" for day in range(1, 32)]).order == "dmy"


def test_a_run_that_saw_no_order_does_not_guess_one():
    column = trained_on(["2021-03-01", "2021-07-05"])
    assert_refused_both_ways(column, "05/07/2021", "--date_order")
    assert read(column, ["05/07/2021"], date_order="dmy")[0, 1] == 186
    assert read_both_ways(column, ["25/01/2021", "2021-01-25"])[:, 1].tolist() == [25, 25]
    assert_refused_both_ways(trained_on(["25/12/2020", "01/02/2021"]), "12/25/2021", "=mdy")


@pytest.mark.parametrize(
    ("years", "full", "short"),
    [
        ([f"{year}" for year in range(27, 53)], 2045, "45"),
        ([f"{year % 100:02}" for year in range(1925, 2006)], 1935, "35"),
        ([f"{year}" for year in range(2030, 2060)], 2045, "45"),
        ([f"{year}" for year in range(1910, 1950)], 1925, "25"),
    ],
)
def test_a_two_digit_year_lies_among_the_years_of_training(years, full, short):
    column = trained_on([f"15/06/{year}" for year in years])
    assert (np.diff(read(column, [f"15/06/{year}" for year in years])[:, 0]) > 0).all()
    values = read_both_ways(column, [f"15/06/{short}", f"15/06/{full}"])
    np.testing.assert_array_equal(values, [parts_of(datetime.datetime(full, 6, 15))] * 2)


def test_a_century_that_nothing_shows_must_be_named():
    cells = [f"15/06/{year:02}" for year in range(100)]
    with pytest.raises(UserError, match="--first_year"):
        schema_of(cells)
    assert read(trained_on(cells, first_year=1920), cells)[:, 0].argmin() == 20
    assert_refused_both_ways(trained_on(["1900-01-01", "2020-01-02"]), "1 May 10", "--first_year")


def test_one_instant_is_one_input_in_any_time_zone():
    column = trained_on(["2024-03-01T00:00:00+01:00", "2024-03-02T05:00:00+01:00"])
    cells = ["2024-12-31T23:30:00Z", "2025-01-01 00:30", "2024-12-31T11:30:00-12:00"]
    cells += ["2025-01-01 05:00:00 +0530", "Dec 31 2024 6:30 PM EST", "2025-01-01 08:30 GMT+9"]
    cells += ["Tue Dec 31 20:00:00 -0330 2024", "2025-01-01 01:30:00.000+02"]
    expected = [parts_of(datetime.datetime(2025, 1, 1, 0, 30))] * len(cells)
    np.testing.assert_allclose(read_both_ways(column, cells), expected)
    assert_refused_both_ways(column, "2025-01-01 05:00 IST", "--time_zone=ignore")


def test_a_run_that_saw_no_time_zone_does_not_guess_one():
    column, cell = trained_on(["2024-03-01 00:00", "2024-03-02 05:00"]), "2024-03-01T12:00Z"
    assert_refused_both_ways(column, cell, "--time_zone=UTC")
    assert read(column, [cell], time_zone="-05:00")[0, 3] == 7
    assert read(column, [cell], time_zone="ignore")[0, 3] == 12


def test_a_stored_schema_keeps_the_reading_that_it_was_trained_with():
    stored = json.loads(schema_of(["2024-03-01T00:00Z", "2050-03-02T05:00Z"]).dump())
    stored["dates"]["when"] = {"order": "dmy", "features": {}}
    column = Schema.load(json.dumps(stored).encode()).dates["when"]
    expected = [parts_of(datetime.datetime(1945, 6, 15, 21))]
    np.testing.assert_array_equal(read_both_ways(column, ["15/06/45 21:00+09:00"]), expected)
