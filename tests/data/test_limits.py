"""A small file cannot take much memory, and data that will not fit is refused early."""

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common.base import host_memory
from common.base.errors import UserError
from common.data.dialogues import reading
from common.data.files import delimited, limits, parquet, progress, text, workbooks
from common.data.files.archives import files_in


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_EXPANDED_BYTES", 1 << 20)


def repeated(count):
    return pa.array(["x" * 10_000] * count)


COLUMNS = {
    "dictionary": (repeated, {}),
    "large text": (lambda n: repeated(n).cast(pa.large_string()), {}),
    "categories": (lambda n: repeated(n).dictionary_encode(), {}),
    "prefixes": (repeated, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
    "compressed": (repeated, {"use_dictionary": False}),
    "nested": (lambda n: [[{"role": "user", "content": "x" * 10_000}]] * n, {"row_group_size": 7}),
    "map": (lambda n: pa.array([[("k", "x" * 10_000)]] * n, pa.map_(pa.utf8(), pa.utf8())), {}),
    "numbers": (lambda n: [0] * 1250 * n, {}),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_parquet_is_measured_before_its_first_batch(tmp_path, small_limit, name):
    column, options = COLUMNS[name]

    def batches(count):
        pq.write_table(pa.table({"a": column(count)}), tmp_path / "f", **options)
        return parquet.batches(files_in(tmp_path / "f")[0])

    assert pa.Table.from_batches(batches(80)).to_pydict() == pa.table({"a": column(80)}).to_pydict()
    with pytest.raises(UserError, match="expands to more than 1 MiB"):
        next(batches(120))


def test_the_empty_cells_of_a_workbook_count(tmp_path, small_limit):
    book = openpyxl.Workbook()
    for row in range(1, 20):
        book.active.cell(row, 16_000, "far")
    book.save(tmp_path / "f.xlsx")
    with workbooks.opened(files_in(tmp_path / "f.xlsx")[0]) as (sheet,):
        assert next(sheet.rows())[1][-1] == "far"
        with pytest.raises(UserError, match="expands to more than"):
            list(sheet.rows())


def test_spaces_after_closing_quotes_are_dropped_from_a_very_wide_row(tmp_path):
    (tmp_path / "f").write_text('"a"" ,b" ,' * 90_000 + '"c\n" ,d" \n'.replace('" ,d', '"" ,d'))
    rows = delimited.rows(files_in(tmp_path / "f")[0], delimited.Layout(",", True, 2))
    assert list(rows) == [(1, ['a" ,b'] * 90_000 + ['c\n" ,d'])]


def test_data_that_will_not_fit_is_refused_after_a_sample(tmp_path, monkeypatch):
    (tmp_path / "f").write_text("line\n" * 400_000)
    lines = []
    monkeypatch.setattr(progress, "CHECK_BYTES", 100_000)
    monkeypatch.setattr(host_memory, "used", lambda: 1000 * len(lines))
    monkeypatch.setattr(host_memory, "available", lambda: 300_000_000 - 1000 * len(lines))
    (file,) = progress.watched(files_in(tmp_path / "f"), "f", growth=2)
    with pytest.raises(UserError, match=r"needs about .* of memory"):
        for line in text.lines(file):
            lines.append(line)
    assert len(lines) < 60_000


def test_slow_reading_shows_progress(tmp_path, monkeypatch, capsys):
    (tmp_path / "f").write_text("line\n" * 40_000)
    text.read_text(tmp_path / "f")
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    text.read_text(tmp_path / "f")
    assert capsys.readouterr().err.endswith(": 100%\n")


@pytest.mark.parametrize(
    ("entry", "folder", "names"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/docker/abc",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_the_limit_of_a_job_or_a_container_counts(tmp_path, monkeypatch, entry, folder, names):
    limit, usage, cache = names
    (tmp_path / folder).mkdir()
    for name, content in {limit: "1000", usage: "900", "memory.stat": f"{cache} 200"}.items():
        (tmp_path / folder / name).write_text(content)
    (tmp_path / "own").write_text(f"3:cpu:/\n{entry}\n")
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "OWN_CGROUPS", tmp_path / "own")
    assert host_memory.available() == 300


@pytest.mark.parametrize("lines", ["Tea?\nYes.\n", "User: Tea?\nBot: Yes.\n"])
def test_a_transcript_that_will_not_fit_is_refused_before_it_is_held(tmp_path, monkeypatch, lines):
    (tmp_path / "f").write_text(lines * 10_000)
    monkeypatch.setattr(progress, "CHECK_BYTES", 50_000)
    monkeypatch.setattr(host_memory, "used", lambda: 0)
    monkeypatch.setattr(host_memory, "available", lambda: 5 << 20)
    with pytest.raises(UserError, match="needs about 11 MiB"):
        reading.read(tmp_path / "f")
