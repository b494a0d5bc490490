"""Trains a recipe once for each combination of flags, and ranks the runs by validation loss.

    python -m common.sweep RECIPE [flags]
    python -m common.sweep census --dropout=0 --dropout=0.3 --seed=1 --seed=2

RECIPE is a name, a module or a file, and the flags are its own. One that is given several times
is an axis. Each run gets a folder under --model_dir (unset: runs/NAME-sweep), and a card as one
comes free. The same command resumes the sweep. docs/sweeps.md has the rest.
"""

import sys

from common.base import console, errors
from common.sweep import sweep


def main() -> None:
    console.tolerate_any_text()
    with errors.reported():
        if len(sys.argv) == 1 or {"-h", "--help"} & set(sys.argv):
            print(__doc__.strip())
        else:
            sys.exit(sweep.run(sys.argv[1], sys.argv[2:]))


if __name__ == "__main__":
    main()
