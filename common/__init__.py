"""The front door: what every recipe needs. docs/reference.md describes each name."""

import sys
from typing import TYPE_CHECKING

from common import _moved
from common.base import faces

if TYPE_CHECKING:
    from common import devices
    from common.base import console
    from common.base.backend import keras, tf
    from common.base.errors import UserError
    from common.base.flags import flag
    from common.base.settings.run import RunSettings
    from common.data.splits import Splits
    from common.hardware.gradients import Loss
    from common.training import estimator_loop, explanations, export, scorecard, serving
    from common.training.chat import converse
    from common.training.recipe import Recipe
    from common.training.results import to_json
    from common.training.run import Run

__all__ = [
    "Loss",
    "Recipe",
    "Run",
    "RunSettings",
    "Splits",
    "UserError",
    "console",
    "converse",
    "devices",
    "estimator_loop",
    "explanations",
    "export",
    "flag",
    "keras",
    "scorecard",
    "serving",
    "tf",
    "to_json",
]
__getattr__ = faces.lazily(__name__)
_moved.install()

if any(word.lstrip("-").startswith(("run_on", "flagfile")) for word in sys.argv[1:]):
    from common.hardware.elsewhere import entry

    entry.ahead_of_tensorflow()
