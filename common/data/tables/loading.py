"""Loads a table from a file or a standard data set, and splits it."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from common.base.errors import UserError
from common.base.flags import InMemory
from common.data.catalogue import adult, standard
from common.data.files import progress
from common.data.files.archives import File, files_in, report_skipped
from common.data.splits import NAMES, Examples, Splits, fingerprint, loads
from common.data.tables import groups, overlap, reading, splitting, synthetic
from common.data.tables.reading import Table
from common.data.tables.settings import TableSettings

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder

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
    elif not data and settings.data_dir and Path(settings.data_dir, "adult.data").exists():
        # tensorflow/models kept Adult's raw files in --data_dir.
        names = (Path(settings.data_dir, name) for name in standard.ADULT.files)
        name, (table, test) = standard.ADULT.title, (read_file(path, settings) for path in names)
    elif not data and (tfds := standard.prepared_or_none(standard.ADULT, settings, BUILTIN)):
        name, (table, test) = standard.ADULT.title, _from_tfds(tfds)
    elif data in ("", "builtin"):
        name, data = BUILTIN, "builtin"
        table = reading.from_columns(synthetic.synthetic_census(20_000), synthetic.NAME)
    elif data.startswith("tfds:"):
        name = data
        table, test = _from_tfds(standard.by_name(data.removeprefix("tfds:"), settings))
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


def _from_tfds(builder: "DatasetBuilder") -> tuple[Table, Table | None]:
    skipped: set[str] = set()

    def read(split: str) -> Table:
        batches = [dict(_flattened(batch, skipped)) for batch in standard.batches(builder, split)]
        columns = pa.concat_tables(map(pa.table, batches))
        return reading.from_columns(columns, f"tfds:{builder.name} ({split})")

    splits = list(builder.info.splits)
    train = read("train" if "train" in splits else splits[0])
    for name in sorted(skipped):
        report_skipped(f"the feature {name}", "has more than one value per row")
    return train, read("test") if {"train", "test"} <= set(splits) else None


def _flattened(
    batch: Mapping[str, np.ndarray | dict], skipped: set[str]
) -> Iterator[tuple[str, np.ndarray]]:
    """The features that hold one value per row, however they are nested."""
    for name, value in batch.items():
        if isinstance(value, dict):
            yield from _flattened(value, skipped)
        elif value.ndim == 1:
            yield name, value
        else:
            skipped.add(name)
