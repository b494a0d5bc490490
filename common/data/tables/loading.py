"""Loads a table from a file or a standard data set, and splits it."""

import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from common.base.errors import UserError
from common.base.flags import InMemory
from common.data.catalogue import adult
from common.data.files import progress
from common.data.files.archives import File, files_in, report_skipped
from common.data.splits import NAMES, Examples, Splits, fingerprint, loads
from common.data.tables import groups, overlap, reading, splitting, synthetic
from common.data.tables.reading import Table
from common.data.tables.settings import TableSettings

BUILTIN = "built-in data (a synthetic table with Adult's columns)"
FEWEST_ROWS = 20
MEMORY_GROWTH = 5  # Training takes about this many times the memory of the cells.


ROWS: Examples[Table] = Examples(
    "row",
    read=lambda path, settings: read_file(path, settings),
    keys=overlap.keys,
    select=lambda table, mask: table.take(np.flatnonzero(mask)),
    matches=overlap.matches,
)


@loads(ROWS)
def load_tables(settings: TableSettings) -> Splits[Table]:
    data = settings.data
    test: Table | None = None
    if isinstance(data, InMemory):
        name, table = str(data), read_file(data, settings)
    elif data in ("", "builtin") or data.startswith("tfds:"):
        name, table, test = _standard_tables(settings)
        data = "builtin" if name == BUILTIN else data
    else:
        _refuse_absent_frame(data)
        name = data = os.path.abspath(os.path.expanduser(data))
        files = files_in(data, settings.encoding)
        if pair := adult.find(files):
            table, test = map(reading.read_table, pair)
        else:
            (file,) = progress.watched([_table_among(files, data)], name, MEMORY_GROWTH)
            table = reading.joined(list(_chunks(file, settings)))
    if len(table) < FEWEST_ROWS:
        raise UserError(f"{name} has {len(table)} rows. Training needs at least {FEWEST_ROWS}.")

    contents = fingerprint(_contents(table))
    test = read_file(settings.eval_data, settings) if settings.eval_data else test
    table, test = _with_flags(table, settings), test and _with_flags(test, settings)
    columns, lines = {name: groups.Column.of(table, name) for name in table.names}, table.lines
    if settings.group_duplicates:
        table = groups.grouped(table, columns, settings)
    train, validation, *rest = splitting.split(
        table, test is None, settings.split_by_time, settings.split_by_group
    )
    basis = overlap.basis_of(columns, table.id_columns, settings)
    all_keys = overlap.keys_of_columns(columns, len(lines), basis)
    keys = [all_keys[np.searchsorted(lines, part.lines)] for part in (train, validation, *rest)]
    if test:
        keys.append(overlap.keys(test, basis))
    else:
        test = rest[0]
    by_split = dict(zip(NAMES, keys, strict=True))
    return Splits(train, validation, test, name, str(data), contents, basis=basis, keys=by_split)


def _standard_tables(settings: TableSettings) -> tuple[str, Table, Table | None]:
    """The data set's name, its training rows, and its test rows if it has any."""
    # TFDS is slow to import, and a user's own file does not need it.
    from common.data.catalogue.standard import ADULT
    from common.data.tables import standard_sets

    data = settings.data
    if data.startswith("tfds:"):
        return data, *standard_sets.by_name(data.removeprefix("tfds:"), settings)
    if not data and settings.data_dir and Path(settings.data_dir, "adult.data").exists():
        # tensorflow/models kept Adult's raw files in --data_dir.
        train, test = (read_file(Path(settings.data_dir, name), settings) for name in ADULT.files)
        return ADULT.title, train, test
    if not data and (tables := standard_sets.adult_or_none(settings, BUILTIN)):
        return ADULT.title, *tables
    return BUILTIN, reading.from_columns(synthetic.synthetic_census(20_000), synthetic.NAME), None


def _refuse_absent_frame(source: str | Path) -> None:
    if re.fullmatch(r"<\w+>", str(source)):
        raise UserError(
            f"This run was trained on a table in memory, {source}, which is not stored.\n"
            "Pass that table again, as in recipe.run(data=frame), or give --eval_data new rows."
        )


def one_file(source: str | Path, encoding: str = "") -> File:
    return _table_among(files_in(source, encoding), source)


def _table_among(files: list[File], source: str | Path) -> File:
    tables = files
    for suffixes in ((".csv", ".tsv", ".parquet"), (".xlsx",)):
        tables = [file for file in tables if file.name.endswith(suffixes)] or tables
    if len(tables) > 1:
        raise UserError(f"{source} holds {len(tables)} files. Name the one with the table.")
    for file in files:
        if file is not tables[0]:
            report_skipped(file.path, f"lies beside the table {tables[0].name}")
    return tables[0]


def read_file(source: str | Path, settings: TableSettings) -> Table:
    return reading.joined(list(read_file_in_chunks(source, settings)))


def read_file_in_chunks(
    source: str | Path, settings: TableSettings, keep_blank: bool = False
) -> Iterator[Table]:
    if isinstance(source, InMemory):
        chunks = reading.frame_chunks(source.table, str(source), settings.reader_version)
        return (_with_flags(chunk, settings) for chunk in chunks)
    _refuse_absent_frame(source)
    return _chunks(one_file(source, settings.encoding), settings, keep_blank)


def _chunks(file: File, settings: TableSettings, keep_blank: bool = False) -> Iterator[Table]:
    chunks = reading.read_chunks(
        file, settings.plain, settings.sheet, keep_blank, settings.reader_version
    )
    return (_with_flags(chunk, settings) for chunk in chunks)


def _with_flags(table: Table, settings: TableSettings) -> Table:
    return dataclasses.replace(
        table,
        decimal_separator=table.decimal_separator or settings.decimal_separator,
        dash=settings.dash.removeprefix("auto"),
        date_order=settings.date_order.removeprefix("auto"),
        first_year=settings.first_year,
        time_zone=settings.time_zone.removeprefix("auto"),
    )


def _contents(table: Table) -> Iterator[str]:
    for name in sorted(table.names):
        yield name
        yield "\n".join(table.cells[name].to_numpy()).lower()
