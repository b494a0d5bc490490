"""Converts typed columns, from Parquet, Arrow or pandas, to the text that a CSV would hold."""

import re
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from common.base.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

_PER_HOUR = {"s": 3600.0, "ms": 3.6e6, "us": 3.6e9, "ns": 3.6e12}


def as_arrow(frame: "pd.DataFrame | pa.Table") -> pa.Table:
    """Takes a pandas DataFrame, or any table that Arrow can import."""
    if not hasattr(frame, "set_axis"):
        return pa.table(frame)
    names = [" ".join(map(str, n)) if isinstance(n, tuple) else str(n) for n in frame.columns]
    frame = frame.set_axis([f"column {i}" for i in range(len(names))], axis=1)
    for name, dtype in frame.dtypes.items():
        # Arrow refuses a column of mixed types, and stores periods and intervals as numbers.
        if re.match("object|period|interval|category", str(dtype)):
            frame[name] = frame[name].astype(object).map(str, na_action="ignore")
    table = pa.Table.from_pandas(frame)
    renamed = table.rename_columns([*names, *table.column_names[len(names) :]])
    return renamed.replace_schema_metadata(table.schema.metadata)


def index_positions(table: pa.Table) -> list[int]:
    """The positions of the columns in which pandas has stored a DataFrame's index."""
    listed = (table.schema.pandas_metadata or {}).get("index_columns", [])
    return [i for i, name in enumerate(table.column_names) if name in listed]


def as_text(column: pa.ChunkedArray, where: str, durations_in_hours: bool) -> pa.ChunkedArray:
    if durations_in_hours and pa.types.is_duration(column.type):
        ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
        column = pc.divide(ticks, _PER_HOUR[column.type.unit])
    try:
        return pc.utf8_trim_whitespace(column.cast(pa.string()).fill_null(""))
    except pa.ArrowException:
        raise UserError(f"{where} holds {column.type}. Drop that column.") from None
