"""Makes the chosen devices the default for whatever Keras code runs next."""

import atexit
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from common.base.backend import keras, tf  # First, as it sets TensorFlow's switches.

# isort: split
from tensorflow.python.distribute.distribute_lib import StrategyBase
from tensorflow.python.eager.context import Context

from common.base import console
from common.base.errors import UserError
from common.base.settings.devices import DeviceSettings
from common.hardware import connect, started
from common.hardware.hardware import Hardware
from common.hardware.membership import read_membership
from common.launch.patching import around
from common.launch.placement import Placement
from common.launch.sharing import Sharing
from common.launch.usage import Usage

_JOINS_HOSTS = re.compile(rb"^[^#\n]*(MultiWorkerMirrored|ParameterServer)Strategy\(", re.MULTILINE)
_FIT_ACROSS_HOSTS = (
    "Keras's fit does not work across hosts.\nRun the script on one host with --gpus=all, or write "
    "it as a recipe (`make new-recipe`), which does train across hosts."
)


class _Applied(NamedTuple):
    settings: DeviceSettings
    hardware: Hardware


_applied: _Applied | None = None


def setup(given: dict[str, object]) -> Hardware:
    """`apply`, unless the flags that are `given` hold already."""
    if not _applied:
        return apply(DeviceSettings(**given))  # type: ignore[arg-type]
    if changed := [name for name, v in given.items() if getattr(_applied.settings, name) != v]:
        raise UserError(
            f"The devices are set up already, with {changed[0]}="
            f"{getattr(_applied.settings, changed[0])!r}.\n"
            "Restart the kernel (or Python) to change them."
        )
    return _applied.hardware


def apply(settings: DeviceSettings, source: bytes = b"") -> Hardware:
    """`source` is the script's, if it is known."""
    global _applied
    _check(settings, source)
    hardware = connect.connect(settings, for_script=True)
    _applied = _Applied(settings, hardware)
    usage = Usage(hardware)
    if hardware.remote:
        hardware.remote.on_loss = lambda: (
            "Its weights are gone. The script's files are as it left them."
        )
        usage.placement = Placement(hardware.devices[0])
        usage.placement.install()
    elif not hardware.alone:
        usage.sharing = Sharing(hardware.strategy)
        usage.sharing.install()
    if started.has_started():
        _tolerate_late_configuration()
    if hardware.precision != "float32":
        keras.config.set_dtype_policy(f"mixed_{hardware.precision}")
    _yield_to_own_strategy(usage)
    process = os.getpid()
    atexit.register(lambda: usage.report() if os.getpid() == process else None)
    return hardware


def _check(settings: DeviceSettings, source: bytes) -> None:
    if settings.accumulate > 1:
        raise UserError(
            "--accumulate is for recipes. In a script, give the optimizer "
            "gradient_accumulation_steps."
        )
    if not _JOINS_HOSTS.search(source) and read_membership(os.environ):
        raise UserError(
            f"TF_CONFIG or Slurm makes this one of several hosts, but {_FIT_ACROSS_HOSTS}\n"
            "For a script that joins them itself: python -m common.devices -- python SCRIPT"
        )


def _yield_to_own_strategy(usage: Usage) -> None:
    @around(StrategyBase, "__init__")
    def make_strategy(original: Callable, strategy: StrategyBase, extended: object) -> None:
        original(strategy, extended)
        if type(strategy).__name__.startswith("_Default"):
            return
        usage.own_strategy = strategy
        if usage.sharing:
            usage.sharing.withdraw()
        if strategy.extended._in_multi_worker_mode():
            around(keras.Model, "fit")(_refuse_fit)


def _refuse_fit(*arguments: object, **keywords: object) -> None:
    raise UserError(_FIT_ACROSS_HOSTS)


def _tolerate_late_configuration() -> None:
    """Many scripts begin by configuring TensorFlow, which refuses that once it has started."""

    def leniently(original: Callable, *arguments: object, **keywords: object) -> None:
        try:
            original(*arguments, **keywords)
        except RuntimeError as error:
            console.warn(f"the device flags overrule the script's own setting: {error}.")

    for name in ("set_visible_devices", "set_memory_growth", "set_logical_device_configuration"):
        around(Context, name)(leniently)
    for name in ("set_inter_op_parallelism_threads", "set_intra_op_parallelism_threads"):
        around(tf.config.threading, name)(leniently)
