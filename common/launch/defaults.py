"""Makes the chosen devices the default for whatever code runs next. It imports no TensorFlow."""

import atexit
import importlib
import os
import re
import sys
from typing import TYPE_CHECKING

from common.base import console
from common.base.errors import UserError
from common.base.settings.devices import DeviceSettings
from common.hardware.gpus import acquire
from common.hardware.membership import read_membership
from common.launch import advice, imports
from common.launch.claim import Claim, label
from common.launch.usage import FIT_ACROSS_HOSTS, Usage

if TYPE_CHECKING:
    from common.hardware.hardware import Hardware
    from common.launch.runtime import Runtime

_JOINS_HOSTS = re.compile(
    rb"^[^#\n]*((MultiWorkerMirrored|ParameterServer)Strategy|\.Server)\(", re.MULTILINE
)
_OTHER_FRAMEWORKS = ("cupy", "jax", "mxnet", "numba.cuda", "torch")

_launch: "_Launch | None" = None


def prepare(settings: DeviceSettings, source: bytes) -> None:
    """Claims GPUs for a script. TensorFlow is set up later, when the script imports it."""
    global _launch
    _check(settings, source)
    if settings.log_device_placement:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "0")  # Placements are logged as INFO.
    _launch = _Launch(settings)
    _launch.claim.acquire()
    _launch.watch()


def setup(given: dict[str, object]) -> "Hardware":
    """Sets the devices up at once. A second call must repeat the flags of the first."""
    global _launch
    if not _launch:
        settings = DeviceSettings(**given)  # type: ignore[arg-type]
        _check(settings, b"")
        _launch = _Launch(settings)
        _launch.watch()
        advice.follow_tracebacks([], sys.argv)
    settings = _launch.claim.settings
    changed = [name for name, value in given.items() if getattr(settings, name) != value]
    if changed and _launch.claim.is_held:
        raise UserError(
            f"The devices are already set up, with {changed[0]}={getattr(settings, changed[0])!r}."
            "\nRestart the kernel (or Python) to change them."
        )
    importlib.import_module("tensorflow")
    assert _launch.runtime
    devices = _launch.runtime.devices
    if not _launch.claim.is_held:  # An earlier call may have failed, with other flags.
        _launch.claim.settings = DeviceSettings(**given)  # type: ignore[arg-type]
        devices.connect_now()
        _launch.runtime.set_precision()
    return devices.hardware()


def _check(settings: DeviceSettings, source: bytes) -> None:
    if settings.accumulate > 1:
        raise UserError(
            "--accumulate works only in recipes. In a script, pass gradient_accumulation_steps to "
            "the optimizer."
        )
    if not _JOINS_HOSTS.search(source) and read_membership(os.environ):
        raise UserError(
            f"TF_CONFIG or Slurm makes this one of several hosts, but {FIT_ACROSS_HOSTS}\n"
            "If the script joins the hosts itself, run: python -m common.devices -- python SCRIPT"
        )


class _Launch:
    def __init__(self, settings: DeviceSettings):
        self.claim = Claim(settings)
        self.runtime: Runtime | None = None
        self._process = os.getpid()
        self._backend = ""  # Keras's backend, once Keras is imported.

    def watch(self) -> None:
        imports.Watcher(self._on_import).install()
        atexit.register(self._report)

    def _on_import(self) -> None:
        if "tensorflow" in sys.modules and not self.runtime:
            from common.launch.runtime import Runtime

            runtime = Runtime(self.claim)
            runtime.install()
            self.runtime = runtime
        if "keras" in sys.modules and not self._backend:
            self._backend = sys.modules["keras"].backend.backend()
            if self._backend != "tensorflow":
                self._explain_other_backend()
        if self.runtime:
            self.runtime.adapt_imported()

    def _explain_other_backend(self) -> None:
        settings = self.claim.settings
        if settings.remote or settings.cpu_replicas:
            flag = "--remote" if settings.remote else "--cpu_replicas"
            raise UserError(
                f"{flag} needs TensorFlow, but the script runs Keras on {self._backend}.\n"
                f"Leave out {flag}. --run_on works with any backend."
            )
        if self.claim.is_held:
            acquire.announce(self.claim.selected_by_script(), settings.request, required=False)
            self.claim.is_announced = True
        console.say(
            f"Keras runs on {self._backend}, as KERAS_BACKEND or keras.json asks. GPU claims and "
            "--run_on apply. Splitting batches between GPUs, memory growth, soft placement, "
            "--remote, --precision and the thread flags do not, because they need TensorFlow."
        )

    def _report(self) -> None:
        if os.getpid() != self._process or not self.claim.is_held:
            return
        asked = os.environ.get("KERAS_BACKEND") or self._backend
        if self._backend == "tensorflow" and asked != "tensorflow":
            console.warn(
                f"KERAS_BACKEND={asked} had no effect. It must be set before TensorFlow or Keras "
                "is imported, and Keras 2 ignores it."
            )
        with imports.our_package():
            usage = self.runtime.usage() if self.runtime else Usage()
        if self.claim.settings.remote and not self.runtime:
            console.warn("--remote had no effect, because the script did not import TensorFlow.")
        usage.doubt = self._doubt() or usage.doubt
        replicas = [f"CPU:{i}" for i in range(self.claim.settings.cpu_replicas)]
        usage.report(replicas or list(map(label, self.claim.choice.gpus)))

    def _doubt(self) -> str:
        if self._backend not in ("", "tensorflow"):
            return f"Keras ran on {self._backend}"
        if self.claim.has_children:
            return "the script started other processes"
        if not self.runtime:
            return "the script did not use TensorFlow"
        others = [name for name in _OTHER_FRAMEWORKS if name in sys.modules]
        return f"the script also imported {others[0]}" if others else ""
