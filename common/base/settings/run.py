"""The flags that every recipe has."""

import math
from dataclasses import dataclass

from common.base.errors import UserError
from common.base.flags import flag
from common.base.settings.data import DataSettings
from common.base.settings.devices import DeviceSettings


@dataclass(frozen=True)
class RunSettings(DataSettings, DeviceSettings):
    """Flags of every recipe."""

    mode: str = flag("train", "What to do.", saved=False)
    preset: str = flag("", "A named set of flags. Flags that you give overrule it.", saved=False)
    model_dir: str = flag("", "The run folder. Unset: runs/NAME.", short="md", saved=False)
    export_dir: str = flag(
        "", "Where to write a SavedModel, with --mode=export or after training.",
        short="ed", saved=False,
    )  # fmt: skip
    checkpoint: str = flag("best", "Which weights to use.", choices=("best", "last"), saved=False)
    clean: bool = flag(False, "Start over in place of resuming.", saved=False)
    init_from: str = flag(
        "", "Start a new run from the weights of the one in this folder.", fixed=True, formerly=""
    )

    train_steps: int = flag(
        0, "Steps in all. Given alone, it lifts --train_epochs.", low=0, high=10**9
    )
    train_epochs: float = flag(
        0.0, "Passes over the data. Given alone, it lifts --train_steps.",
        short="te", low=0, high=10**6,
    )  # fmt: skip
    batch_size: int = flag(
        32, "Rows a step, over all devices.", short="bs", low=1, high=2**18, fixed=True
    )
    learning_rate: float = flag(0.001, "The peak learning rate.", low=1e-12)
    seed: int = flag(0, "Seeds all that is random.", low=0, high=2**31 - 1, fixed=True)
    max_minutes: float = flag(0.0, "Then save and stop, ready to resume.", low=0, saved=False)
    checkpoint_secs: float = flag(60.0, "Save at least this often.", low=0, saved=False)
    profile: bool = flag(False, "Trace ten steps for TensorBoard's profiler.", saved=False)

    @property
    def may_fall_back(self) -> bool:
        return self.mode == "train"

    def total_steps(self, steps_per_epoch: int) -> int:
        """Training ends at --train_steps or --train_epochs, whichever comes first."""
        limits = [self.train_steps, math.ceil(self.train_epochs * steps_per_epoch)]
        if not any(limits):
            raise UserError("There is nothing to train. Set --train_steps or --train_epochs.")
        return min(limit for limit in limits if limit)
