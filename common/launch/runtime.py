"""Adapts TensorFlow and each version of Keras to the chosen devices, as the script imports them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from common.base import internals as core
from common.base.backend import keras, tf
from common.base.errors import UserError
from common.launch import estimators, internals, script_run
from common.launch.claim import Claim
from common.launch.fits.watch import Fits
from common.launch.patching import preceded_by, wrap
from common.launch.placement import Placement
from common.launch.script_devices import ScriptDevices
from common.launch.sessions import Sessions
from common.launch.usage import FIT_ACROSS_HOSTS, Usage

if TYPE_CHECKING:
    from common.launch.sharing import Sharing


class Runtime:
    def __init__(self, claim: Claim):
        self.devices = ScriptDevices(claim)
        self._sessions = Sessions(self.devices)
        self._fits = script_run.current and Fits(script_run.current, self.devices)
        self._placement: Placement | None = None
        self._sharing: Sharing | None = None
        self._own_strategy: tf.distribute.Strategy | None = None
        self._named_devices: set[str] = set()  # Those that the script passed to `tf.device`.
        self._adapted: list[ModuleType] = []
        self._has_tried_sharing = False

    def install(self) -> None:
        internals.require(internals.FOR_EVERY_SCRIPT, "run a script")
        self.devices.on_connect = self._place_on_worker
        self.devices.install()
        self._sessions.install()
        if self._fits:
            self._fits.install()
        internals.NEW_STRATEGY.wrap(self._create_strategy)
        before_weights = preceded_by(self._before_weights)
        internals.NEW_VARIABLE.wrap(before_weights)
        wrap(tf.GradientTape, "__init__", before_weights)
        for name in ("get_strategy", "has_strategy"):
            wrap(tf.distribute, name, before_weights)
        for name in ("disable_eager_execution", "disable_v2_behavior"):
            wrap(tf.compat.v1, name, preceded_by(self._stop_sharing))
        for api in {tf, tf.compat.v1, tf.compat.v2}:
            wrap(api, "device", self._name_device)

    def adapt_imported(self) -> None:
        """Adapts each library that has been imported since the last call."""
        for name in ("keras", "tf_keras", "tensorflow_estimator"):
            module = sys.modules.get(name)
            if not module or module in self._adapted:
                continue
            self._adapted.append(module)
            if name == "tensorflow_estimator":
                from tensorflow_estimator import estimator

                estimators.install(estimator.RunConfig, self.devices, self._sessions)
            elif _runs_on_tensorflow(module):
                self._adapt_keras(module)

    def _adapt_keras(self, module: ModuleType) -> None:
        wrap(module.layers.Layer, "__init__", preceded_by(self._before_weights))
        if self._fits:
            self._fits.adapt_keras(module, _is_keras_3(module))
        wrap(module.Model, "fit", preceded_by(self._before_fit))
        if self._placement:
            self._placement.adapt_keras(module, _is_keras_3(module))
        if not _is_keras_3(module):
            self._stop_sharing()
            for optimizer in module.optimizers.Optimizer.__subclasses__():
                wrap(optimizer, "__init__", _use_lr)
        if self.devices.claim.is_held:
            self.set_precision()

    def set_precision(self) -> None:
        precision = self.devices.settings.asked_precision
        if precision not in ("auto", "float32"):
            for module in filter(_runs_on_tensorflow, self._adapted):
                module.mixed_precision.set_global_policy(f"mixed_{precision}")

    def _place_on_worker(self) -> None:
        remote = self.devices.remote
        assert remote
        remote.on_loss = lambda: "Its weights are gone. The script's files are as it left them."
        self._placement = Placement(remote.device)
        self._placement.install()
        for module in filter(_runs_on_tensorflow, self._adapted):
            self._placement.adapt_keras(module, _is_keras_3(module))

    def _before_weights(self) -> None:
        """Starts to share batches just before the script creates its first layer or weight.

        That starts TensorFlow, so the script must have had its chance to configure it.
        """
        if self._has_tried_sharing or self.devices.is_configuring or not tf.executing_eagerly():
            return
        self.devices.start()
        self._has_tried_sharing = True
        keras_modules = list(filter(_runs_on_tensorflow, self._adapted))
        several = len(self.devices.labels()) > 1 and not self.devices.remote
        if several and not self._own_strategy and keras_modules == [keras] and _is_keras_3(keras):
            with self.devices.configuring():
                from common.launch.sharing import Sharing

                # The script may have entered a strategy before it called `devices.setup`.
                if not tf.distribute.has_strategy():
                    self._sharing = Sharing(self.devices.hardware().devices)
                    self._sharing.install()
        elif not several and self.devices.settings.asked_precision != "auto":
            self.devices.hardware()  # It warns if the device lacks that precision.

    def _stop_sharing(self) -> None:
        if self._sharing:
            self._sharing.withdraw()

    def _create_strategy(
        self, original: Callable, strategy: tf.distribute.Strategy, extended: object
    ) -> None:
        original(strategy, extended)
        if not self.devices.is_configuring and not type(strategy).__name__.startswith("_Default"):
            self._own_strategy = strategy
            self._stop_sharing()
            self.devices.start()

    def _before_fit(self) -> None:
        strategy = self._own_strategy
        is_keras_3 = not any(map(_is_keras_2, self._adapted))
        if strategy and is_keras_3 and internals.IS_MULTI_WORKER.of(strategy.extended)():
            raise UserError(FIT_ACROSS_HOSTS)

    def _name_device(self, original: Callable, *arguments: object, **keywords: object) -> object:
        name = getattr(arguments[0], "name", arguments[0]) if arguments else None
        if isinstance(name, str) and tf.compat.v1.executing_eagerly_outside_functions():
            self._named_devices.add(name.upper())  # For graph mode, `Sessions` knows better.
        return original(*arguments, **keywords)

    def usage(self) -> Usage:
        remote, labels = self.devices.remote, self.devices.labels()
        used = set(self._sessions.used)
        if core.has_started():
            used.update(label for name, label in labels.items() if self._ran_eagerly_on(name))
        on_worker = any("/JOB:WORKER" in device for device in self._eager_devices())
        hint = ""
        if self._sharing and not self._own_strategy:
            hint = "Only fit, evaluate, predict and strategy.run split a batch between devices."
        elif not self._own_strategy:
            hint = (
                "A session or a Keras 2 model uses several devices only if the script names them "
                "or has a strategy of its own."
            )
        return Usage(
            used=used,
            worker=remote.name if remote else "",
            worker_was_used=self._sessions.used_worker or (core.has_started() and on_worker),
            strategy=type(self._own_strategy).__name__ if self._own_strategy else "",
            doubt="its session ran on a server of its own" if self._sessions.is_unknown else "",
            hint=hint,
            steps=self._sharing.steps if self._sharing else (),
        )

    def _ran_eagerly_on(self, name: str) -> bool:
        if "GPU" in name and not tf.config.experimental.get_memory_info(name)["peak"]:
            return False
        has_computed = self._sharing.used if self._sharing else "GPU" in name
        if has_computed:
            return True
        # Any other device may hold a copy of the weights, which is not computing.
        is_default = name.endswith(":0") and not (self._own_strategy and "CPU" in name)
        return is_default or any(device.endswith(name) for device in self._eager_devices())

    def _eager_devices(self) -> set[str]:
        """The devices that a `tf.device` or the script's strategy named, in upper case."""
        replicas = self._own_strategy.extended.worker_devices if self._own_strategy else ()
        return self._named_devices | {device.upper() for device in replicas}


def _is_keras_3(module: ModuleType) -> bool:
    return module.__name__ == "keras" and not module.__version__.startswith("2.")


def _is_keras_2(module: ModuleType) -> bool:
    return "keras" in module.__name__ and not _is_keras_3(module)


def _runs_on_tensorflow(module: ModuleType) -> bool:
    return _is_keras_2(module) or (_is_keras_3(module) and module.backend.backend() == "tensorflow")


def _use_lr(original: Callable, optimizer: object, *arguments: object, **keywords: object) -> None:
    """Since version 2.11, Keras 2 ignores `lr=` and trains at the default learning rate."""
    if "lr" in keywords and not arguments:
        keywords.setdefault("learning_rate", keywords.pop("lr"))
    original(optimizer, *arguments, **keywords)
