from . import devices as devices, serving as serving
from .base import console as console
from .base.backend import keras as keras, tf as tf
from .base.errors import UserError as UserError
from .base.flags import flag as flag
from .base.settings.run import RunSettings as RunSettings
from .data.splits import Splits as Splits
from .data.tables import explanations as explanations, scorecard as scorecard
from .hardware.gradients import Loss as Loss
from .training import estimator_loop as estimator_loop, export as export
from .training.chat import converse as converse
from .training.recipe import Recipe as Recipe
from .training.results import to_json as to_json
from .training.run import Run as Run
