import datetime

import numpy as np
import openpyxl
import pytest

from common import UserError
from common.data import TableSettings, print_predictions, read_file

ROWS = [["Day", "Unit Price", "City"], [datetime.date(2024, 3, 5), 1.234, "Oslo"], [None, 7, None]]


@pytest.fixture
def workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.title, book.active["A1"] = "Notes", "Made up."
    for title, copies in (("Sales", 2), ("Few", 1)):
        sheet = book.create_sheet(title)
        for row in (["Report"], [None, "Sales by day"], []):
            sheet.append(row)
        for row in ROWS[:1] + ROWS[1:] * copies:
            sheet.append([None, *row])
    book.save(tmp_path / "book.xlsx")
    return tmp_path / "book.xlsx"


def test_a_table_is_found_under_its_title_on_the_longest_sheet(workbook, capsys):
    table = read_file(workbook, TableSettings())
    assert table.names == ["day", "unit_price", "city"]
    assert table.cells["day"].to_pylist() == ["2024-03-05", ""] * 2
    assert table.numbers("unit_price").tolist() == [1.234, 7] * 2
    assert table.lines.tolist() == [5, 6, 7, 8]
    assert "the sheet 'Sales'" in capsys.readouterr().err


def test_a_blank_row_keeps_its_place_among_the_predictions(tmp_path, capsys):
    book = openpyxl.Workbook()
    for row in (["age", "city"], [25, "Oslo"], [], [75, "Rome"]):
        book.active.append(row)
    book.save(tmp_path / "book.xlsx")
    settings = TableSettings(data=str(tmp_path / "book.xlsx"))
    print_predictions(settings, lambda table: np.zeros(len(table)))
    assert capsys.readouterr().out.split()[1:] == ["25,Oslo,0", ",,0", "75,Rome,0"]


def test_a_sheet_is_chosen_by_name_or_number(workbook):
    assert [len(read_file(workbook, TableSettings(sheet=each))) for each in ("few", "3")] == [2, 2]
    with pytest.raises(UserError, match="--sheet one of 'Notes', 'Sales', 'Few'"):
        read_file(workbook, TableSettings(sheet="Costs"))
