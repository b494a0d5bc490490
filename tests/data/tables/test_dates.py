import datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings, strategies as st

from common import UserError, tf
from common.data import Schema, TaskSettings, infer_schema
from common.data.tables import dates
from common.data.tables.reading import from_columns

DAYS = ["%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d.%m.%Y", "%d/%m/%y", "%d-%b-%y", "%A, %B %d, %Y"]
TIMES = ["", " %H:%M:%S", " %I:%M:%S %p", "T%H:%M:%S.%f+02:00", " at %H:%M:%S GMT"]


def parts_of(moment):
    hours = moment.hour + moment.minute / 60 + moment.second / 3600
    days = (moment.date() - datetime.date(1970, 1, 1)).days
    return [days + hours / 24, moment.timetuple().tm_yday, moment.isoweekday(), hours]


@settings(max_examples=15)
@given(st.datetimes(datetime.datetime(1940, 1, 1), datetime.datetime(2039, 12, 31)))
def test_any_moment_in_any_spelling_comes_back(moment):
    midnight = datetime.datetime.combine(moment, datetime.time())
    cells = [moment.strftime(day + time) for day in DAYS for time in TIMES]
    expected = [parts_of(moment if time else midnight) for _ in DAYS for time in TIMES]
    np.testing.assert_allclose(dates.parse(pa.chunked_array([cells]), "dmy"), expected)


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
    np.testing.assert_allclose(dates.parse(pa.chunked_array([cells]), "mdy"), expected)
    np.testing.assert_allclose(dates.parse_in_graph(tf.constant(cells), "mdy"), expected, 1e-6)


def schema_of(cells):
    table = from_columns({"when": cells * 6, "y": [0, 0, 1] * 2 * len(cells)}, "t")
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


def test_an_order_that_nothing_shows_is_said(capsys):
    assert schema_of(["01/02/2021", "03/04/2021"]).dates["when"].order == "mdy"
    assert "read month first. If that is wrong, pass --date_order=dmy" in capsys.readouterr().err
