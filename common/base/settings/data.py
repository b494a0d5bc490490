"""The flags that say where the data is and how to read it."""

from dataclasses import dataclass

from common.base.flags import Flags, flag


@dataclass(frozen=True)
class DataSettings(Flags):
    """The data."""

    data: str = flag(
        "", "A file, folder or archive; tfds:NAME; or builtin. Unset: the standard data set."
    )
    eval_data: str = flag("", "The file that --mode=eval scores. In training, the test set.")
    data_dir: str = flag(
        "", "The TFDS cache. Unset: $TFDS_DATA_DIR, then ~/tensorflow_datasets.", short="dd"
    )
    download_if_missing: bool = flag(True, "Download the data set if need be.", saved=False)

    @property
    def may_fall_back(self) -> bool:
        """Whether built-in data may stand in for a standard set that is not at hand."""
        return True
