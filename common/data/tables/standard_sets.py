"""Tables from the TFDS catalogue, such as Adult."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
from tensorflow_datasets.core import DatasetBuilder

from common.data.catalogue import standard
from common.data.files.archives import report_skipped
from common.data.tables import reading
from common.data.tables.reading import Table
from common.data.tables.settings import TableSettings


def adult_or_none(settings: TableSettings, fallback: str) -> tuple[Table, Table | None] | None:
    """Adult's training and test rows, or None after a notice that `fallback` will be used."""
    builder = standard.prepared_or_none(standard.ADULT, settings, fallback)
    return _from_tfds(builder) if builder else None


def by_name(name: str, settings: TableSettings) -> tuple[Table, Table | None]:
    return _from_tfds(standard.by_name(name, settings))


def _from_tfds(builder: DatasetBuilder) -> tuple[Table, Table | None]:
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
