"""Tables, split at random by a fixed seed, and the flags that say how to read them."""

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
from common.data.tables import reading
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
        if pair := adult.find(files_in(data, settings.encoding)):
            table, test = (reading.read_table(file, settings.mark) for file in pair)
        else:
            table = read_file(data, settings)
    if len(table) < FEWEST_ROWS:
        raise UserError(f"{name} has {len(table)} rows. Training needs at least {FEWEST_ROWS}.")

    contents = fingerprint(_contents(table))
    test = read_file(settings.eval_data, settings) if settings.eval_data else test
    order, tenth = np.random.default_rng(0).permutation(len(table)), len(table) // 10
    validation, rest = order[:tenth], order[tenth:]
    if test is None:
        test, rest = table.take(np.sort(rest[:tenth])), rest[tenth:]
    train = table.take(np.sort(rest))
    return Splits(train, table.take(np.sort(validation)), test, name, data, contents)


def one_file(source: str | Path, encoding: str = "") -> File:
    files = files_in(source, encoding)
    if len(files) > 1:
        files = [f for f in files if f.name.endswith((".csv", ".tsv", ".parquet"))] or files
    if len(files) > 1:
        raise UserError(f"{source} holds {len(files)} files. Name the one with the table.")
    return files[0]


def read_file(source: str | Path, settings: TableSettings) -> Table:
    return reading.read_table(one_file(source, settings.encoding), settings.mark, settings.plain)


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
