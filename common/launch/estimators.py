"""Gives the RunConfig of a script's Estimator the chosen devices and threads (TensorFlow 2.15)."""

import inspect
from collections.abc import Callable

from common.base.backend import quiet, tf
from common.base.errors import UserError
from common.launch.patching import wrap
from common.launch.script_devices import ScriptDevices
from common.launch.sessions import Sessions

_PLACEMENT_ARGUMENTS = ("train_distribute", "experimental_distribute", "device_fn")


def install(run_config: type, devices: ScriptDevices, sessions: Sessions) -> None:
    def create(original: Callable, *arguments: object, **keywords: object) -> None:
        given = inspect.signature(original).bind(*arguments, **keywords).arguments
        config = given["session_config"] = sessions.config(given.get("session_config"))
        names = list(devices.labels(config))
        has_placement = any(given.get(name) for name in _PLACEMENT_ARGUMENTS)
        if len(names) > 1 and not has_placement:
            with devices.configuring(), quiet():
                # The default all-reduce fails on sparse gradients whose sizes differ.
                reduction = tf.distribute.ReductionToOneDevice()
                given["train_distribute"] = _SplitsBatches(names, reduction)
        original(**given)

    wrap(run_config, "__init__", create)


class _SplitsBatches(tf.distribute.MirroredStrategy):
    """An Estimator gives each replica a whole batch, which would multiply the batch size."""

    def make_input_fn_iterator(self, input_fn: Callable, *_: object) -> object:
        dataset = input_fn(tf.distribute.InputContext())
        if not isinstance(dataset, tf.data.Dataset):
            raise UserError(
                "To train on several devices, input_fn must return a tf.data.Dataset.\n"
                "Return one, or pass --gpus=1."
            )
        return self.make_dataset_iterator(dataset)
