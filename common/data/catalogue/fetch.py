"""Downloads and prepares the standard data sets, so that nodes with no network can use them."""

import os
import sys
from dataclasses import dataclass

from common.base import errors, flags
from common.data.catalogue import standard
from common.data.catalogue.download import Unavailable


@dataclass(frozen=True)
class Settings(flags.Flags):
    """Data."""

    data_dir: str = flags.flag("", "The TFDS cache. The compute nodes must be able to read it.")


def main() -> None:
    with errors.reported():
        settings = Settings(**flags.parse(Settings, sys.argv, __doc__))
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Preparing data needs no GPU.
        failures = []
        for data in standard.ALL:
            try:
                print(f"{data.title}: {standard.prepared(data, settings.data_dir).data_dir}")
            except Unavailable as error:
                failures.append(standard.how_to_supply(data, error))
        if failures:
            raise errors.UserError("\n".join(failures))


if __name__ == "__main__":
    main()
