"""Self-contained training scripts. Run one with `python -m recipes.NAME`."""

from common import _moved

_moved.install_for_recipes()
