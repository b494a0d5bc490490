"""The flags that say where the data is and how to read it."""

from dataclasses import dataclass
from typing import ClassVar

from common.base.errors import UserError
from common.base.flags import Flags, flag

DIALOGUE_FORMATS = (
    *("auto", "pairs", "lines", "script", "whatsapp", "subtitles", "json", "yaml", "dailydialog"),
)


@dataclass(frozen=True)
class DataSettings(Flags):
    """Data."""

    unlisted: ClassVar[tuple[str, ...]] = ("dialogue_format", "hold_out")

    data: str = flag(
        "",
        "The training data: a file, a folder, an archive, tfds:NAME or builtin. "
        "The default is the recipe's standard data set.",
        path=True,
    )
    eval_data: str = flag(
        "", "A file to use as the test set, in training or with --mode=eval.", path=True
    )
    encoding: str = flag(
        "",
        "Text encoding of data files that are not UTF-8 and have no byte-order mark, such as "
        "cp1252.",
    )
    dialogue_format: str = flag(
        "auto", "Format of the dialogue files. auto detects it.", choices=DIALOGUE_FORMATS
    )
    hold_out: str = flag(
        "auto",
        "Whether to hold out examples for validation and testing. auto trains on the whole "
        "of a small set, such as an FAQ.",
        choices=("auto", "always", "never"),
        fixed=True,
    )
    split_version: int = flag(
        2,
        "Version of the rules that split the data. A stored run keeps the version it began with.",
        low=1,
        high=2,
        fixed=True,
    )
    data_dir: str = flag(
        "",
        "The TensorFlow Datasets cache. The default is $TFDS_DATA_DIR or ~/tensorflow_datasets.",
        short="dd",
        path=True,
    )
    download_if_missing: bool = flag(
        True, "Download the standard data set if it is not in the cache.", saved=False
    )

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
        """Whether built-in data may replace a standard data set that is not available."""
        return True
