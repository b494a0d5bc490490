"""The closing line: where a script computed, and which claimed devices it left idle."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from common.base import console

FIT_ACROSS_HOSTS = (
    "Keras's fit does not work across hosts.\nRun the script on one host with --gpus=all, or write "
    "it as a recipe (`make new-recipe`), which does train across hosts."
)


_VERBS = {  # For each kind of step: what it will do, and what it did.
    "train": ("train", "trained"),
    "test": ("be evaluated", "was evaluated"),
    "predict": ("predict", "predicted"),
    "run": ("run", "ran"),
}


@dataclass(eq=False)
class StepUsage:
    """Where one of a model's steps ran, when there were several devices."""

    model: str
    kind: str
    shared: bool = False  # Whether any batch ran on all the devices.
    obstacle: str = ""  # Why it runs on one device.
    unchecked: str = ""  # Why it was not compared with one device.

    def warning(self) -> str:
        return f"{self.model} will {_VERBS[self.kind][0]} on one device: {self.obstacle}."

    def where(self, devices: Sequence[str]) -> str:
        if not self.shared:
            reason = self.obstacle or "its batches had fewer rows than there are devices"
            return f"on {devices[0]} alone, because {reason}"
        check = "checked against one device"
        if self.unchecked:
            check = f"not checked, because {self.unchecked}"
        later = f", and later on {devices[0]} alone, because {self.obstacle}"
        return f"on {' + '.join(devices)} ({check}){later if self.obstacle else ''}"


def describe(steps: Sequence[StepUsage], devices: Sequence[str]) -> list[str]:
    """A sentence for each model, which says where it ran and whether that was checked."""
    verbs: dict[str, dict[str, dict[str, None]]] = {}
    for step in steps:
        places = verbs.setdefault(step.model, {})
        places.setdefault(step.where(devices), {})[_VERBS[step.kind][1]] = None
    return [
        f"{model} {'; it '.join(f'{_listed(list(did))} {at}' for at, did in places.items())}."
        for model, places in verbs.items()
    ]


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


@dataclass
class Usage:
    """What the launcher saw of a script's work."""

    used: set[str] = field(default_factory=set)  # The labels of local devices.
    worker: str = ""
    worker_was_used: bool = False
    strategy: str = ""  # The class of the script's own strategy.
    doubt: str = ""  # Why a device may have been used without the launcher seeing it.
    hint: str = ""  # Why the script may have used only some of its devices.
    steps: Sequence[StepUsage] = ()

    def report(self, claimed: Sequence[str]) -> None:
        """`claimed` has the labels of the GPUs or logical CPUs that were set aside."""
        used = [label for label in claimed if label in self.used]
        idle = [label for label in claimed if label not in self.used]
        for sentence in describe(self.steps, used + idle):
            console.say(sentence)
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
