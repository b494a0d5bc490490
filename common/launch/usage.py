"""The closing line: where a script computed, and which claimed devices it left idle."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from common.base import console

FIT_ACROSS_HOSTS = (
    "Keras's fit does not work across hosts.\nRun the script on one host with --gpus=all, or write "
    "it as a recipe (`make new-recipe`), which does train across hosts."
)


@dataclass
class Usage:
    """What the launcher saw of a script's work."""

    used: set[str] = field(default_factory=set)  # The labels of local devices.
    worker: str = ""
    worker_was_used: bool = False
    strategy: str = ""  # The class of the script's own strategy.
    doubt: str = ""  # Why a device may have been used without the launcher seeing it.
    hint: str = ""  # Why the script may have used only some of its devices.

    def report(self, claimed: Sequence[str]) -> None:
        """`claimed` has the labels of the GPUs or logical CPUs that were set aside."""
        used = [label for label in claimed if label in self.used]
        idle = [label for label in claimed if label not in self.used]
        if self.worker:
            (used if self.worker_was_used else idle).insert(0, self.worker)
        elif not claimed and "CPU:0" in self.used:
            used = ["CPU:0"]
        if self.doubt and not (used or idle):
            console.say(
                f"The launcher cannot tell where the script computed, because {self.doubt}."
            )
        elif used or not self.doubt:
            where = " + ".join(used) or ("this machine's CPU" if self.worker else "the CPU")
            how = f", under the script's own {self.strategy}" if self.strategy else ""
            console.say(f"Computed on {where}{how}.")
        names = f"{' and '.join(idle)} {'was' if len(idle) == 1 else 'were'}"
        if idle and self.doubt:
            console.say(f"The launcher cannot tell whether {names} used, because {self.doubt}.")
        elif idle:
            console.warn(f"{names} claimed but never used. {self.hint if used else ''}".strip())
