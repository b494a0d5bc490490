"""What has changed for stored runs that read a table."""

import contextlib
import json
from pathlib import Path

from common.base.flags import Value

FORMER_FLAGS: dict[str, Value] = {
    "reader_version": 1,
    "text_columns": "",
    "table_layout": "plain",
    "task": "auto",
    "split_by_time": "",
    "split_by_group": "",
    "group_duplicates": False,
    "dash": "missing",
    "first_year": 1940,
    "time_zone": "ignore",
}


def settings(saved: dict[str, Value], assets: Path) -> dict[str, Value]:
    """A split by time may depend on a guessed order of day and month, which the schema has."""
    if not saved["split_by_time"] or saved.get("date_order") != "auto":
        return saved
    with contextlib.suppress(OSError, ValueError, LookupError):
        dates = json.loads((assets / "schema.json").read_bytes())["dates"]
        (order,) = {column["order"] for column in dates.values()}
        return saved | {"date_order": order}
    # With no saved value, the run accepts a --date_order if its time column needs one.
    return {name: value for name, value in saved.items() if name != "date_order"}
