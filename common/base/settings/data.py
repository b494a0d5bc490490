"""The flags that say where the data is and how to read it."""

from dataclasses import dataclass

from common.base.errors import UserError
from common.base.flags import Flags, flag

FIRST_RELEASE = "1.0"  # The format of a run that release 1.0 began: it reads and splits as then.
DIALOGUE_FORMATS = (
    *("auto", "pairs", "lines", "script", "whatsapp", "subtitles", "json", "yaml", "dailydialog"),
    FIRST_RELEASE,
)


@dataclass(frozen=True)
class DataSettings(Flags):
    """The data."""

    data: str = flag(
        "", "A file, folder or archive; tfds:NAME; or builtin. Unset: the standard data set."
    )
    eval_data: str = flag("", "The file that --mode=eval scores. In training, the test set.")
    encoding: str = flag(
        "", "That of --data and --eval_data, such as cp1251. Unset: Unicode or Windows-1252."
    )
    dialogue_format: str = flag(
        "auto", "For a chatbot, if its files fit several: a pair a row, a turn a line, and so on.",
        choices=DIALOGUE_FORMATS, formerly=FIRST_RELEASE,
    )  # fmt: skip
    hold_out: str = flag(
        "auto", "For a chatbot, whether to keep pairs back to score. auto: not of a small set.",
        choices=("auto", "always", "never"), fixed=True,
    )  # fmt: skip
    data_dir: str = flag(
        "", "The TFDS cache. Unset: $TFDS_DATA_DIR, then ~/tensorflow_datasets.", short="dd"
    )
    download_if_missing: bool = flag(True, "Download the data set if need be.", saved=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UserError(
                f"--encoding={self.encoding} is unknown. Give one of Python's names for an "
                "encoding, such as utf-8, cp1251, iso-8859-2 or shift-jis."
            ) from None

    @property
    def may_fall_back(self) -> bool:
        """Whether built-in data may stand in for a standard set that is not at hand."""
        return True
