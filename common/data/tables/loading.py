"""Tables in three splits, and the flags that say how to read and split them."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from common.base.errors import UserError
from common.base.flags import flag
from common.base.settings.run import RunSettings
from common.data.catalogue import adult, standard
from common.data.files.archives import File, files_in
from common.data.splits import Splits, fingerprint
from common.data.tables import reading, splitting, workbooks
from common.data.tables.reading import Table
from common.data.tables.synthetic import synthetic_census

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder

BUILTIN = "built-in data (a synthetic table with Adult's columns)"
FEWEST_ROWS = 20


@dataclasses.dataclass(frozen=True)
class TableSettings(RunSettings):
    """Reading a table."""

    decimal_mark: str = flag(
        "auto", "For numbers such as 1,234.", choices=("auto", "point", "comma"), saved=False
    )
    table_layout: str = flag(
        "auto",
        "auto finds the header, and leaves out rows of units and totals. "
        "plain takes the first full row for the header, and all later ones for data.",
        choices=("auto", "plain"),
        formerly="plain",
        inherited=False,
    )
    sheet: str = flag("", "The name or number of a workbook's sheet.", inherited=False)
    date_order: str = flag(
        "auto",
        "For dates such as 03/04/05: day, month and year in which order.",
        choices=("auto", "dmy", "mdy", "ymd"),
        inherited=False,
    )
    split_by_time: str = flag(
        "", "Validate and test on the latest rows by this column.", fixed=True, formerly=""
    )
    split_by_group: str = flag(
        "", "Keep rows with the same value in this column in one split.", fixed=True, formerly=""
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.split_by_time and self.split_by_group:
            raise UserError("Pass --split_by_time or --split_by_group, not both.")

    @property
    def plain(self) -> bool:
        return self.table_layout == "plain"

    @property
    def mark(self) -> str:
        return {"point": ".", "comma": ","}.get(self.decimal_mark, "")


def load_tables(settings: TableSettings) -> Splits[Table]:
    data = settings.data
    test: Table | None = None
    if not data and settings.data_dir and Path(settings.data_dir, "adult.data").exists():
        # tensorflow/models kept Adult's raw files in --data_dir.
        names = (Path(settings.data_dir, name) for name in standard.ADULT.files)
        name, (table, test) = standard.ADULT.title, (read_file(path, settings) for path in names)
    elif not data and (tfds := standard.prepared_or_none(standard.ADULT, settings, BUILTIN)):
        name, (table, test) = standard.ADULT.title, _from_tfds(tfds)
    elif data in ("", "builtin"):
        name, data = BUILTIN, "builtin"
        table = reading.from_columns(synthetic_census(20_000), "the synthetic table")
    elif data.startswith("tfds:"):
        name = data
        table, test = _from_tfds(standard.by_name(data.removeprefix("tfds:"), settings))
    else:
        name = data = os.path.abspath(os.path.expanduser(data))
        if pair := adult.find(_files_in(data, settings.encoding)):
            table, test = (reading.read_table(file, settings.mark) for file in pair)
        else:
            table = read_file(data, settings)
    if len(table) < FEWEST_ROWS:
        raise UserError(f"{name} has {len(table)} rows. Training needs at least {FEWEST_ROWS}.")

    contents = fingerprint(_contents(table))
    test = read_file(settings.eval_data, settings) if settings.eval_data else test
    train, validation, *rest = splitting.split(
        table, test is None, settings.split_by_time, settings.split_by_group
    )
    return Splits(train, validation, rest[0] if test is None else test, name, data, contents)


def _files_in(source: str | Path, encoding: str) -> list[File]:
    """A workbook is an archive too, but is to be read whole."""
    path = Path(source).expanduser()
    if workbooks.is_workbook(path):
        return [File(str(path), lambda: path.open("rb"))]
    return files_in(source, encoding)


def one_file(source: str | Path, encoding: str = "") -> File:
    files = _files_in(source, encoding)
    for suffixes in ((".csv", ".tsv", ".parquet"), (".xlsx",)):
        files = [file for file in files if file.name.endswith(suffixes)] or files
    if len(files) > 1:
        raise UserError(f"{source} holds {len(files)} files. Name the one with the table.")
    return files[0]


def read_file(source: str | Path, settings: TableSettings) -> Table:
    return reading.joined(list(read_file_in_chunks(source, settings)))


def read_file_in_chunks(source: str | Path, settings: TableSettings) -> Iterator[Table]:
    file, order = one_file(source, settings.encoding), settings.date_order.removeprefix("auto")
    return reading.read_chunks(file, settings.mark, settings.plain, settings.sheet, order)


def _contents(table: Table) -> Iterator[str]:
    for name in sorted(table.names):
        yield name
        yield "\n".join(table.cells[name].to_numpy()).lower()


def _from_tfds(builder: "DatasetBuilder") -> tuple[Table, Table | None]:
    def read(split: str) -> Table:
        batches = [dict(_flattened(batch)) for batch in standard.batches(builder, split)]
        columns = pa.concat_tables(map(pa.table, batches))
        return reading.from_columns(columns, f"tfds:{builder.name} ({split})")

    splits = list(builder.info.splits)
    train = read("train" if "train" in splits else splits[0])
    return train, read("test") if {"train", "test"} <= set(splits) else None


def _flattened(batch: Mapping[str, np.ndarray | dict]) -> Iterator[tuple[str, np.ndarray]]:
    """The features that hold one value a row, however they are nested."""
    for name, value in batch.items():
        if isinstance(value, dict):
            yield from _flattened(value)
        elif value.ndim == 1:
            yield name, value
