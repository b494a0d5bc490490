"""The last word on a script: where it computed, and which claimed devices it left idle."""

from dataclasses import dataclass

from common.base import console
from common.base.backend import tf
from common.hardware import local, started
from common.hardware.hardware import Hardware
from common.launch.placement import Placement
from common.launch.sharing import Sharing


@dataclass
class Usage:
    hardware: Hardware
    sharing: Sharing | None = None
    placement: Placement | None = None
    own_strategy: tf.distribute.Strategy | None = None

    def report(self) -> None:
        hardware = self.hardware
        names = dict(zip(hardware.devices, local.card_labels() or hardware.names, strict=True))
        used = [name for device, name in names.items() if self._used(device)]
        idle = [name for name in names.values() if name not in used]
        how = f", under the script's own {type(self.own_strategy).__name__}"
        where = " + ".join(used) or ("this machine's CPU" if self.placement else "the CPU")
        console.say(f"Computed on {where}{how if self.own_strategy else ''}.")
        if idle and (len(names) > 1 or self.placement or "GPU" in hardware.devices[0]):
            console.warn(f"{' and '.join(idle)} {self._verdict(len(idle), bool(used))}")

    def _used(self, device: str) -> bool:
        if self.placement:
            return self.placement.used
        if not started.has_started():
            return False
        name = device.partition("device:")[2]
        if self.sharing and self.sharing.used:
            return True
        if self.own_strategy:
            return any(name in replica for replica in self.own_strategy.extended.worker_devices)
        if device != self.hardware.devices[0]:
            return False  # Holding a copy of the weights is no use.
        return "CPU" in name or tf.config.experimental.get_memory_info(name)["peak"] > 0

    def _verdict(self, idle: int, any_used: bool) -> str:
        never = f"{'was' if idle == 1 else 'were'} claimed but never used."
        if any_used and not self.own_strategy:
            return f"{never} Only fit, evaluate, predict and strategy.run share a batch."
        return never
