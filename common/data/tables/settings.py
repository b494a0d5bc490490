"""The flags that say how to read a table, how to split it, and what its columns are."""

import re
from dataclasses import dataclass
from typing import TypeVar

from common.base.errors import UserError
from common.base.flags import flag
from common.base.settings.run import RunSettings
from common.data.catalogue import adult

Number = TypeVar("Number", int, float)


class Automatic:
    """The type of a default that `automatic` has marked."""

    is_automatic = True

    def __repr__(self) -> str:  # --help shows this as the default.
        return repr("auto")

    def __str__(self) -> str:
        return super().__repr__()


class _AutomaticInt(Automatic, int):
    pass


class _AutomaticFloat(Automatic, float):
    pass


def automatic(value: Number) -> Number:
    """Makes `auto` the default of a numeric flag. `value` applies if no rule chooses another.

    The result is otherwise an ordinary number. A value that the user gives never has this mark.
    """
    return _AutomaticInt(value) if isinstance(value, int) else _AutomaticFloat(value)


@dataclass(frozen=True)
class TableSettings(RunSettings):
    """Reading and splitting a table."""

    unlisted = (*RunSettings.unlisted, "reader_version")

    reader_version: int = flag(
        2, "Version of the rules that read a table. A stored run keeps the version it began with.",
        low=1, high=2, fixed=True,
    )  # fmt: skip
    table_layout: str = flag(
        "auto",
        "auto finds the header, and skips rows of units and totals. "
        "plain reads the first full row as the header, and every later row as data.",
        choices=("auto", "plain"), inherited=False, reading=True,
    )  # fmt: skip
    sheet: str = flag(
        "", "Name or number of the Excel sheet to read.", inherited=False, reading=True
    )
    decimal_mark: str = flag(
        "auto", "The decimal separator, for ambiguous numbers such as 1,234.",
        choices=("auto", "point", "comma"), inherited=False, reading=True,
    )  # fmt: skip
    dash: str = flag(
        "auto", "What a dash means in a column of numbers. auto stops if that is ambiguous.",
        choices=("auto", "zero", "missing"), reading=True,
    )  # fmt: skip
    date_order: str = flag(
        "auto", "Order of day, month and year, for ambiguous dates such as 03/04/05.",
        choices=("auto", "dmy", "mdy", "ymd"), inherited=False, reading=True,
    )  # fmt: skip
    first_year: int = flag(
        automatic(0),
        "Read a two-digit year as this year or one of the next 99. auto infers it from the column.",
        low=0, high=2100, inherited=False, reading=True,
    )  # fmt: skip
    time_zone: str = flag(
        "auto",
        "Time zone of the times that name none: UTC, or an offset such as +01:00. "
        "auto uses the zone of the training data. ignore reads every time without its zone.",
        inherited=False,
        reading=True,
    )
    split_by_time: str = flag(
        "", "Validate and test on the latest rows, according to this column.", fixed=True
    )
    split_by_group: str = flag(
        "", "Keep rows with the same value in this column in one split and one fold.", fixed=True
    )
    group_duplicates: bool = flag(
        True,
        "Keep duplicate rows, and rows with the same repeated ID, in one split and one fold. "
        "Turn this off only if every row is an independent observation.",
        fixed=True, inherited=False,
    )  # fmt: skip

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.split_by_time and self.split_by_group:
            raise UserError("Pass --split_by_time or --split_by_group, not both.")
        if 0 < self.first_year < 1600:
            raise UserError(f"--first_year={self.first_year} must be a full year, such as 1950.")
        if not re.fullmatch(r"auto|ignore|(?i:utc)|[+-](0\d|1[0-4]):[0-5]\d", self.time_zone):
            raise UserError(
                f"--time_zone={self.time_zone} must be auto, ignore, UTC, or an offset "
                "such as +01:00."
            )

    @property
    def plain(self) -> bool:
        return self.table_layout == "plain"

    @property
    def decimal_separator(self) -> str:
        return {"point": ".", "comma": ","}.get(self.decimal_mark, "")


@dataclass(frozen=True)
class ColumnSettings(TableSettings):
    """The table's columns."""

    label: str = flag(adult.LABEL, "The column to predict.", fixed=True)
    positive_label: str = flag(
        "", "With two classes, the class whose probability is predicted.", fixed=True
    )
    na_label: str = flag(
        "auto",
        "Whether a label such as NA or null is a class or a missing label. "
        "auto stops if that is ambiguous.",
        choices=("auto", "class", "missing"), fixed=True,
    )  # fmt: skip
    exclude_columns: str = flag(
        "auto",
        "Columns that are not inputs. auto excludes race, gender and fnlwgt from Adult, "
        "and nothing from other tables.",
        fixed=True,
    )
    numeric_columns: str = flag("", "Columns to read as numbers, such as age,height.", fixed=True)
    categorical_columns: str = flag(
        "", "Columns to read as categories, even if they look like numbers or IDs.", fixed=True
    )


@dataclass(frozen=True)
class TaskSettings(ColumnSettings):
    """The task."""

    task: str = flag(
        "auto", "The kind of prediction. auto infers it from the label.",
        choices=("auto", "binary", "multiclass", "regression"), fixed=True,
    )  # fmt: skip
    explain: int = flag(
        0, "With --mode=predict, the number of most influential columns to list for each row.",
        low=0, high=20, saved=False,
    )  # fmt: skip


@dataclass(frozen=True)
class PredictionSettings(TaskSettings):
    """Text columns and predictions."""

    text_columns: str = flag(
        "auto", "Columns to read as free text, besides those that auto detects. "
        "An empty value uses no text.", fixed=True,
    )  # fmt: skip
    threshold: str = flag(
        "auto",
        "With two classes, the lowest probability that gives a positive decision. "
        "auto chooses the one with the best F1 score on the validation rows.",
        inherited=False,
    )
    interval: float = flag(
        0.0, "In a regression, add bounds that contain this share of the labels, such as 0.9.",
        low=0, high=0.999, inherited=False,
    )  # fmt: skip
    allow_drift: bool = flag(
        False, "Predict even though a column is unlike the training data.", saved=False
    )
    group_columns: str = flag("race,gender,sex", "Also report test scores by these columns.")

    def __post_init__(self) -> None:
        for name, former in {"dropout": -1, "epochs_between_evals": 0}.items():
            if getattr(self, name, None) == former:  # Earlier commands spell `auto` like this.
                object.__setattr__(self, name, getattr(type(self), name))
        super().__post_init__()
        if not re.fullmatch(r"auto|0*\.\d+|0\.?|1(\.0*)?|\d(\.\d+)?e-0*[1-9]\d*", self.threshold):
            raise UserError(f"--threshold={self.threshold} must be auto, or a number from 0 to 1.")

    def check_task(self, task: str) -> None:
        """Refuses the flags that this task cannot use."""
        if self.threshold != "auto" and task != "binary":
            raise UserError(f"--threshold is for two classes, and this task is {task}. Drop it.")
        if self.interval and task != "regression":
            raise UserError(f"--interval is for a regression, and this task is {task}. Drop it.")
        if getattr(self, "stop_threshold", 0) and task == "regression":
            raise UserError("--stop_threshold is an accuracy, and a regression has none. Drop it.")
