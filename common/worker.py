"""Serves this machine's GPU to a recipe or a script that runs elsewhere with --remote.

python -m common.worker                      reachable through an ssh tunnel alone
python -m common.worker --listen=ADDRESS     reachable by anyone on that network
"""

import sys

from common.base import errors, flags
from common.hardware.remote.serving import Settings, serve


def main() -> None:
    with errors.reported():
        serve(Settings(**flags.parse(Settings, sys.argv, __doc__)))


if __name__ == "__main__":
    main()
