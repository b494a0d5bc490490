"""What is special about UCI Adult's raw files, which have no header."""

from collections.abc import Sequence

from common.data.files.archives import File

LABEL = "income_bracket"
# The names that tensorflow/models gave them.
COLUMNS = (
    *("age", "workclass", "fnlwgt", "education", "education_num", "marital_status", "occupation"),
    *("relationship", "race", "gender", "capital_gain", "capital_loss", "hours_per_week"),
    *("native_country", LABEL),
)
NUMERIC = ("age", "fnlwgt", "education_num", "capital_gain", "capital_loss", "hours_per_week")
# Protected attributes, and the census's sampling weight.
NOT_INPUTS = ("race", "gender", "sex", "fnlwgt")


def is_row(cells: Sequence[str]) -> bool:
    """Whether these cells look like a person in Adult, with or without the label."""
    if len(cells) not in (len(COLUMNS), len(COLUMNS) - 1):
        return False
    row = dict(zip(COLUMNS, cells, strict=False))
    has_numbers = all(row[name][:1].isdigit() for name in NUMERIC)
    return has_numbers and row["gender"].lower() in ("male", "female")


def has_its_columns(names: Sequence[str]) -> bool:
    """Copies of Adult rename or drop a few columns."""
    return len(set(names) & {*COLUMNS, "sex"}) >= 9


def find(files: list[File]) -> tuple[File, File] | None:
    by_name = {file.name: file for file in files}
    if "adult.data" in by_name and "adult.test" in by_name:
        return by_name["adult.data"], by_name["adult.test"]
    return None
