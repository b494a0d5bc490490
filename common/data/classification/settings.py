"""The flags that say where a classifier's texts are, and when it declines."""

from dataclasses import dataclass
from typing import ClassVar

from common.base.errors import UserError
from common.base.flags import flag
from common.data.tables.settings import TableSettings


@dataclass(frozen=True)
class TextSettings(TableSettings):
    """Texts, labels and replies."""

    # These flags of a table are about numbers, dates and its own way of splitting.
    unlisted: ClassVar[tuple[str, ...]] = (
        *("decimal_mark", "dash", "date_order", "first_year", "time_zone", "reader_version"),
        *("split_by_time", "split_by_group", "group_duplicates"),
    )

    text_column: str = flag(
        "",
        "The column of texts, or several to join, as in subject,body. By default, it is found by "
        "its name.",
        inherited=False, reading=True,
    )  # fmt: skip
    label: str = flag(
        "", "The column to predict. By default, it is found by its name.",
        inherited=False, reading=True,
    )  # fmt: skip
    min_confidence: str = flag(
        "auto",
        "Decline a text whose predicted class has a lower probability than this, from 0 to 1. "
        "0 answers every text. auto chooses the threshold from the training data.",
        inherited=False,
    )
    fallback: str = flag(
        "Sorry, I do not know the answer to that.",
        "The reply of --mode=chat and --mode=serve to a question that is declined.",
    )
    transcript: str = flag("", "File to which --mode=chat appends the conversation.", saved=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            is_valid = self.min_confidence == "auto" or 0 <= float(self.min_confidence) <= 1
        except ValueError:
            is_valid = False
        if not is_valid:
            raise UserError(f"--min_confidence={self.min_confidence} must be auto, or from 0 to 1.")
        if self.split_by_time or self.split_by_group:
            raise UserError(
                "The text classifier has no --split_by_time or --split_by_group. "
                "Put the rows to test on in another file, and pass it as --eval_data."
            )
