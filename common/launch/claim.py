"""The GPUs that are claimed for a script. This works for any framework, without TensorFlow."""

import contextlib
import contextvars
import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence

from common.base import console
from common.base.settings.devices import DeviceSettings, GpuSettings
from common.hardware.gpus import acquire, claims
from common.hardware.gpus.choice import Choice
from common.hardware.gpus.grants import CVD, INHERITED
from common.hardware.gpus.inventory import Gpu
from common.hardware.membership import remote_address
from common.launch.guard.sitecustomize import Guard

_is_launcher_running = contextvars.ContextVar("is_launcher_running", default=False)


@contextlib.contextmanager
def ignoring_children() -> Iterator[None]:
    """The processes that start in this block are not the script's own."""
    token = _is_launcher_running.set(True)
    try:
        yield
    finally:
        _is_launcher_running.reset(token)


def label(gpu: Gpu) -> str:
    return f"GPU {gpu.index} ({gpu.name})"


class Claim:
    def __init__(self, settings: DeviceSettings):
        self.settings = settings
        self.choice = Choice()
        self.is_held = self.is_announced = False
        self.has_children = False  # Whether the script has started a process.
        self._guard = Guard([], functools.cache(console.warn))

    @property
    def request(self) -> GpuSettings:
        no_gpus = self.settings.cpu_replicas or self.settings.remote
        return GpuSettings(gpus="0") if no_gpus else self.settings

    def acquire(self) -> None:
        request = self.request
        choice = acquire.acquire(request.request, request.gpu_wait)
        if choice.obstacle and request.require_gpus and not remote_address(os.environ):
            acquire.announce(choice, request.request, required=True)
        self.hold(choice)

    def hold(self, choice: Choice) -> None:
        """From now on, the script and its children can reach only these GPUs."""
        self.choice, self.is_held = choice, True
        if not all(gpu.uuid for gpu in choice.gpus):
            return  # TensorFlow started before `devices.setup`, so nothing was claimed.
        self._guard.on_child = self._note_child
        self._guard.install()
        self.drop([])

    def drop(self, gpus: Sequence[Gpu]) -> None:
        """Releases GPUs that turned out to be of no use."""
        claims.release(gpu.uuid for gpu in gpus)
        kept = tuple(gpu for gpu in self.choice.gpus if gpu not in gpus)
        self.choice = dataclasses.replace(self.choice, gpus=kept)
        visible = self._guard.visible.split(",")
        self._guard.claimed = [gpu.uuid for gpu in kept]
        os.environ[CVD] = ",".join(uuid for uuid in visible if uuid in self._guard.claimed)
        os.environ[INHERITED] = ",".join(self._guard.claimed)
        self._guard.export()

    def selected_by_script(self) -> Choice:
        """The claimed GPUs that CUDA_VISIBLE_DEVICES shows now."""
        by_uuid = {gpu.uuid: gpu for gpu in self.choice.gpus}
        visible = self._guard.visible.split(",")
        gpus = tuple(by_uuid[uuid] for uuid in visible if uuid in by_uuid)
        if gpus == self.choice.gpus:
            return self.choice
        reason = f"the script sets {CVD}"
        return Choice(gpus, len(gpus), reason, cautions=self.choice.cautions if gpus else ())

    def _note_child(self) -> None:
        self.has_children |= not _is_launcher_running.get()
