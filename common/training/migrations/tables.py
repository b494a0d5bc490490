"""What has changed for stored runs that read a table."""

from pathlib import Path

from common.base.flags import Value

FORMER_FLAGS: dict[str, Value] = {
    "table_layout": "plain",
    "split_by_time": "",
    "split_by_group": "",
}


def settings(saved: dict[str, Value], assets: Path) -> dict[str, Value]:
    return saved
