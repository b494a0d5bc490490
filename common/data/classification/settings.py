"""The flags that say where a classifier's texts are, and when it declines."""

from dataclasses import dataclass

from common.base.errors import UserError
from common.base.flags import flag
from common.data.tables.settings import TableSettings


@dataclass(frozen=True)
class TextSettings(TableSettings):
    """Texts, labels and replies."""

    # These flags of a table are about numbers, dates and its own way of splitting.
    unlisted = (
        *("decimal_mark", "dash", "date_order", "first_year", "time_zone"),
        *("split_by_time", "split_by_group", "group_duplicates"),
    )

    text_column: str = flag(
        "", "The column of texts. By default, it is found by its name.",
        inherited=False, reading=True,
    )  # fmt: skip
    label: str = flag(
        "", "The column to predict. By default, it is found by its name.",
        inherited=False, reading=True,
    )  # fmt: skip
    min_confidence: float = flag(
        -1.0,
        "Decline a text whose predicted class has a lower probability than this. 0 answers every "
        "text. -1 chooses the threshold from the training data.",
        low=-1, high=1, inherited=False,
    )  # fmt: skip
    fallback: str = flag(
        "Sorry, I do not know the answer to that.",
        "The reply of --mode=chat and --mode=serve to a question that is declined.",
    )
    transcript: str = flag("", "File to which --mode=chat appends the conversation.", saved=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if -1 < self.min_confidence < 0:
            raise UserError(f"--min_confidence={self.min_confidence} must be -1, or from 0 to 1.")
        if self.split_by_time or self.split_by_group:
            raise UserError(
                "The text classifier has no --split_by_time or --split_by_group. "
                "Put the rows to test on in another file, and pass it as --eval_data."
            )
