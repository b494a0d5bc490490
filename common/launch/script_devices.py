"""Configures a script's devices at the last moment, so that its own choices come first.

TensorFlow starts in two stages. Listing the devices fixes what CUDA_VISIBLE_DEVICES shows, and the
first op or session fixes everything else. `ScriptDevices` does its work just before each stage.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator

from common.base import console, internals as core
from common.base.backend import tf
from common.base.errors import UserError
from common.base.settings.devices import DeviceSettings
from common.hardware import connect, local, precision
from common.hardware.gpus import acquire
from common.hardware.gpus.choice import Choice
from common.hardware.gpus.inventory import Gpu
from common.hardware.hardware import Hardware
from common.hardware.membership import remote_address
from common.hardware.remote.client import Connection
from common.launch import imports, internals
from common.launch.claim import Claim, ignoring_children, label
from common.launch.patching import preceded_by, wrap


class _ScriptHardware(Hardware):
    """A script's weights stay on the first device, from where `sharing` splits each step."""

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        with Hardware.scope(dataclasses.replace(self, names=self.names[:1])):
            yield


class ScriptDevices:
    def __init__(self, claim: Claim):
        self.claim = claim
        self.remote: Connection | None = None
        self.on_connect: Callable[[], None] = lambda: None
        # The hooks ignore the launcher's own calls, and all calls until `connect_now` succeeds.
        self.is_configuring = not claim.is_held
        self._listed: Choice | None = None  # The GPUs that TensorFlow lists, in its order.
        self._hardware: Hardware | None = None
        self._has_started = self._is_cluster_task = False
        self._lock = threading.RLock()

    @property
    def settings(self) -> DeviceSettings:
        return self.claim.settings

    def install(self) -> None:
        if self.claim.is_held:  # Otherwise `connect_now` follows.
            local.configure(self.settings)
        internals.LIST_DEVICES.wrap(preceded_by(self._before_listing))
        internals.START_CONTEXT.wrap(preceded_by(self.start))
        for setter in (
            internals.SET_VISIBLE_DEVICES,
            internals.SET_MEMORY_GROWTH,
            internals.SET_LOGICAL_DEVICES,
        ):
            setter.wrap(self._configure_late)
        for name in ("set_inter_op_parallelism_threads", "set_intra_op_parallelism_threads"):
            wrap(tf.config.threading, name, self._configure_late)
        for server in (internals.START_CLIENT_SERVER, internals.START_COLLECTIVE_SERVER):
            server.wrap(preceded_by(self._before_opening_a_port))
        wrap(tf.distribute.Server, "__init__", preceded_by(self._before_opening_a_port))
        for config in (tf.config, tf.compat.v1.config):
            wrap(config, "experimental_connect_to_cluster", self._connect_to_cluster)

    @contextlib.contextmanager
    def configuring(self) -> Iterator[None]:
        with self._lock, imports.our_package(), ignoring_children():
            before, self.is_configuring = self.is_configuring, True
            try:
                yield
            finally:
                self.is_configuring = before

    def start(self) -> None:
        """Connects to the worker if there is one, and says where the script will compute."""
        if self._has_started and (self.remote or "TF_CONFIG" not in os.environ):
            return
        with self._lock:
            if self.is_configuring:
                return
            if self.worker() and not self.remote:
                with self.configuring():
                    self._connect()
            elif not self._has_started:
                self._before_listing()
                self._announce()
            self._has_started = True

    def connect_now(self) -> None:
        """For `devices.setup`, which must also work where TensorFlow has started already."""
        with self.configuring():
            if self.worker():
                self._connect()
            else:
                local.configure(self.settings)
                self._take_local_devices(claimed=None)
                self._announce()
            self.claim.hold(self._listed or Choice())
            self._has_started = True
        self.is_configuring = False

    def labels(self, session: tf.compat.v1.ConfigProto | None = None) -> dict[str, str]:
        """Maps each local device that the script, or a session, can use (`GPU:0`) to its label."""
        if self.settings.cpu_replicas:
            return {f"CPU:{i}": f"CPU:{i}" for i in range(self.settings.cpu_replicas)}
        if session and self._listed and self._listed.gpus:
            listed = {str(i): gpu for i, gpu in enumerate(self._listed.gpus)}
            indices = session.gpu_options.visible_device_list.split(",")
            gpus = [listed[i] for i in indices if i in listed][: session.device_count["GPU"]]
            return {f"GPU:{i}": label(gpu) for i, gpu in enumerate(gpus)} or {"CPU:0": "CPU:0"}
        labels, index = {}, 0
        for physical, gpu in self._visible_gpus():
            labels[f"GPU:{index}"] = label(gpu)
            index += len(tf.config.get_logical_device_configuration(physical) or [physical])
        return labels or {"CPU:0": "CPU:0"}

    def hardware(self) -> Hardware:
        """With several devices this starts TensorFlow, so that they cannot change later."""
        self.start()
        if not self._hardware:
            with self.configuring():
                names = tuple(self.labels())
                devices = tuple(f"/job:localhost/replica:0/task:0/device:{name}" for name in names)
                if names[1:]:
                    tf.config.list_logical_devices()
                strategy = tf.distribute.get_strategy()
                native = precision.is_bfloat16_native(devices)
                self._hardware = _ScriptHardware(strategy, devices, names, native_bfloat16=native)
                if self.settings.asked_precision != "auto":
                    self._hardware = precision.chosen(self._hardware, self.settings.asked_precision)
        return self._hardware

    def worker(self) -> str | None:
        return self.settings.remote or (
            None if self._is_cluster_task else remote_address(os.environ)
        )

    def _visible_gpus(self) -> list[tuple[tf.config.PhysicalDevice, Gpu]]:
        if not (self._listed and self._listed.gpus):
            return []
        visible = tf.config.get_visible_devices("GPU")
        is_claimed = self._listed.gpus[0].uuid  # If not, only the visible ones were counted.
        counted = tf.config.list_physical_devices("GPU") if is_claimed else visible
        listed = zip(counted, self._listed.gpus, strict=False)
        return [(physical, gpu) for physical, gpu in listed if physical in visible]

    def _before_listing(self) -> None:
        if self._listed:
            return
        with self._lock:
            if self._listed or self.is_configuring:
                return
            with self.configuring():
                selected = self.claim.selected_by_script()
                listed = self._take_local_devices(selected)
                self.claim.drop([gpu for gpu in selected.gpus if gpu not in listed.gpus])
        if listed.obstacle and not self.worker():  # The script may stop once it finds no GPU.
            self._announce()

    def _take_local_devices(self, claimed: Choice | None) -> Choice:
        if self.settings.cpu_replicas:
            local.take_devices(self.settings)
            self._listed, self.claim.is_announced = Choice(), True
        else:
            self._listed = local.take_gpus(self.settings, claimed)
        return self._listed

    def _announce(self) -> None:
        if self.claim.is_announced or not self._listed:
            return
        choice = self._listed
        visible = tuple(gpu for _, gpu in self._visible_gpus())
        if visible != choice.gpus:
            choice = dataclasses.replace(choice, gpus=visible, reason="the script asks for it")
        cpu = f"the CPU ({console.count(local.thread_counts(self.settings)[1], 'thread')})"
        acquire.announce(choice, self.settings.request, self.settings.require_gpus, cpu)
        self.claim.is_announced = True

    def _connect(self) -> None:
        worker = self.worker() or ""
        if self.settings.cpu_replicas:
            raise UserError(f"TF_CONFIG names the worker {worker}. Unset it to use --cpu_replicas.")
        if not core.has_started():  # Otherwise the script may be using its local GPU.
            if core.has_listed_devices():
                tf.config.set_visible_devices([], "GPU")
            if self.claim.is_held:
                self.claim.drop(self.claim.choice.gpus)
        settings = dataclasses.replace(self.settings, remote=worker)
        self._hardware = connect.connect(settings, for_script=True)
        self.remote = self._hardware.remote
        self._listed = self._listed or Choice()
        self.on_connect()

    def _configure_late(self, original: Callable, *arguments: object, **keywords: object) -> None:
        """The launcher may have started TensorFlow before the script configures it."""
        try:
            original(*arguments, **keywords)
        except RuntimeError as error:
            if not self._hardware:  # The script itself started TensorFlow.
                raise
            console.warn(f"the device flags override a setting in the script: {error}.")

    def _before_opening_a_port(self) -> None:
        if self.is_configuring:
            return
        if not self.settings.trust_network:
            raise UserError(
                "The script starts a TensorFlow server. Its port has no authentication, so anyone "
                "who can reach this machine could run code as you.\nIf you trust the network and "
                "the other users, pass --trust_network. To compute on one other machine, use "
                "--remote=ssh://HOST instead."
            )
        self._is_cluster_task = True  # So a worker in TF_CONFIG is this process, not another.

    def _connect_to_cluster(
        self, original: Callable, *arguments: object, **keywords: object
    ) -> None:
        self.start()
        if not self.remote:  # Otherwise the launcher has made the connection already.
            original(*arguments, **keywords)
